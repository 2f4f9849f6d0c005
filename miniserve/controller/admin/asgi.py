"""Assembles the admin port's ASGI application from its groups of routes."""

from starlette.applications import Starlette
from starlette.types import ASGIApp

from miniserve.controller.admin.access import AccessMiddleware
from miniserve.controller.admin.activity import ActivityRoutes
from miniserve.controller.admin.applications import ApplicationRoutes
from miniserve.controller.admin.backup import BackupRoutes
from miniserve.controller.admin.dashboard import DashboardRoutes
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.admin.diagnosis import DiagnosisRoutes
from miniserve.controller.admin.external_scaler import ExternalScalerRoutes
from miniserve.controller.admin.openapi import OpenApiRoutes
from miniserve.controller.admin.prometheus import Prometheus
from miniserve.controller.admin.routing import Operation, operations_of
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox


def create_admin_app(controller: Controller, mailbox: Mailbox, deploys: Deploys) -> ASGIApp:
    """Requests are matched against the routes in the order in which those are written."""
    groups = [
        ApplicationRoutes(controller, mailbox, deploys),
        BackupRoutes(controller.cluster.settings),
        ActivityRoutes(controller, mailbox),
        DiagnosisRoutes(controller),
        ExternalScalerRoutes(deploys),
        Prometheus(controller),
        DashboardRoutes(),
    ]
    operations: list[Operation] = []
    for group in groups:
        operations += operations_of(group)
    operations += operations_of(OpenApiRoutes(operations))

    app = Starlette(routes=[operation.starlette_route() for operation in operations])
    open_routes = [operation.starlette_route() for operation in operations if operation.is_open]
    return AccessMiddleware(app, controller.cluster.settings, open_routes)
