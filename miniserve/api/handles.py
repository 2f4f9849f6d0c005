"""Finding handles by name."""

import functools
from typing import Any

from miniserve import _context
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import MiniserveError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """A handle to the ingress of a running application."""
    apps = Client.require().status()["applications"]
    if name not in apps:
        raise MiniserveError(f"There is no application {name!r}. {name_hint(name, apps)}")
    return DeploymentHandle(apps[name]["ingress"], name)


def get_deployment_handle(
    deployment_name: str, app_name: str | None = None
) -> DeploymentHandle[Any]:
    """A handle to any deployment. Inside a replica, the application defaults to its own."""
    if app_name is None:
        if _context.replica is None:
            raise MiniserveError("Outside a deployment, get_deployment_handle needs app_name.")
        app_name = _context.replica.app_name
    # Handlers ask on every request, which must not wait for the controller.
    return (_remembered if _context.replica else _look_up)(deployment_name, app_name)


def _look_up(deployment_name: str, app_name: str) -> DeploymentHandle[Any]:
    names = Client.require().status()["applications"].get(app_name, {}).get("deployments", {})
    if deployment_name not in names:
        hint = name_hint(deployment_name, names)
        raise KeyError(f"Application {app_name} has no deployment {deployment_name!r}. {hint}")
    return DeploymentHandle(deployment_name, app_name)


_remembered = functools.cache(_look_up)
