"""Getting a handle to a running application or deployment by its name."""

import functools
from typing import Any

from miniserve import _context
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import MiniserveError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """Return a handle to the ingress of a running application.

        handle = serve.get_app_handle("default")
        print(handle.remote("some text").result())

    Each call asks the controller, so keep the handle. Raises MiniserveError if no instance is
    running, or if it has no application of that name.
    """
    apps = Client.require().status()["applications"]
    if name not in apps:
        raise MiniserveError(f"There is no application {name!r}. {name_hint(name, apps)}")
    return DeploymentHandle(apps[name]["ingress"], name)


def get_deployment_handle(
    deployment_name: str, app_name: str | None = None
) -> DeploymentHandle[Any]:
    """Return a handle to any deployment of a running application.

    Inside a deployment, `app_name` defaults to the caller's own application. Elsewhere it is
    required. Raises KeyError if there is no such deployment, and MiniserveError if no instance is
    running.
    """
    replica = _context.replica
    if replica is None:
        if app_name is None:
            raise MiniserveError("Outside a deployment, get_deployment_handle needs app_name.")
        return _look_up(deployment_name, app_name)
    if app_name is None:
        app_name = replica.app_name
    # A handler may call this for every request, and a request must not wait for the controller.
    return _look_up_cached(deployment_name, app_name)


def _look_up(deployment_name: str, app_name: str) -> DeploymentHandle[Any]:
    """Ask the controller whether the deployment exists, and return a handle to it."""
    apps = Client.require().status()["applications"]
    deployments = apps.get(app_name, {}).get("deployments", {})
    if deployment_name not in deployments:
        hint = name_hint(deployment_name, deployments)
        raise KeyError(f"Application {app_name} has no deployment {deployment_name!r}. {hint}")
    return DeploymentHandle(deployment_name, app_name)


_look_up_cached = functools.cache(_look_up)
