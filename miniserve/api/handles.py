"""Getting a handle to a running application or deployment by its name."""

import functools
from typing import Any

from miniserve import _context
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import MiniserveError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client
from miniserve.routing import route_cache
from miniserve.wire.messages import Directory


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """Return a handle to the ingress of a running application.

        handle = serve.get_app_handle("default")
        print(handle.remote("some text").result())

    Inside a deployment this needs no controller, so a handler may call it for every request.
    Raises MiniserveError if no instance is running, or if it has no application of that name.
    """
    ingresses = _directory().ingresses
    if name not in ingresses:
        raise MiniserveError(f"There is no application {name!r}. {name_hint(name, ingresses)}")
    return DeploymentHandle(ingresses[name], name)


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
    return _look_up_cached(deployment_name, app_name)


def _look_up(deployment_name: str, app_name: str) -> DeploymentHandle[Any]:
    deployments = _directory().deployments.get(app_name, [])
    if deployment_name not in deployments:
        hint = name_hint(deployment_name, deployments)
        raise KeyError(f"Application {app_name} has no deployment {deployment_name!r}. {hint}")
    return DeploymentHandle(deployment_name, app_name)


_look_up_cached = functools.cache(_look_up)


def _directory() -> Directory:
    """In a replica, the node's copy. Elsewhere, and under an older head, ask the controller."""
    if route_cache.of_node is not None:
        directory = route_cache.of_node.directory()
        if directory is not None:
            return directory
    apps = Client.require().status()["applications"]
    return Directory(
        ingresses={name: app["ingress"] for name, app in apps.items()},
        deployments={name: list(app["deployments"]) for name, app in apps.items()},
    )
