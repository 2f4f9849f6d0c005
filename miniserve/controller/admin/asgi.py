"""Assembles the admin port's ASGI application."""

from collections.abc import Iterable
from dataclasses import replace

from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp

from miniserve.controller.admin.guard import Guard
from miniserve.controller.admin.openapi import _Document
from miniserve.controller.admin.routing import _Operation
from miniserve.instance.settings import NodeSettings


def asgi(settings: NodeSettings, owners: Iterable[object]) -> ASGIApp:
    """The routes of these objects, matched in the order in which they are written."""
    operations: list[_Operation] = []
    for owner in (*owners, _Document(operations)):
        operations += [
            replace(member.operation, function=getattr(owner, name))
            for name, member in vars(type(owner)).items()
            if hasattr(member, "operation")
        ]
    # A name may hold a slash, which arrives decoded.
    routes = [
        Route(one.path.replace("}", ":path}"), one.answer, methods=[one.method])
        for one in operations
    ]
    return Guard(
        Starlette(routes=routes), settings, {one.path for one in operations if one.is_open}
    )
