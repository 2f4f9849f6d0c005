"""`serve.run` and its kin: driving an instance from Python."""

import atexit
import contextlib
import enum
import functools
import logging
import os
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from miniserve import _context
from miniserve._unsupported import refuse_keywords
from miniserve.app import archive, graph, pickling
from miniserve.app.deployment import Application, Deployment
from miniserve.config import (
    ApplicationConfig,
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
    ServeConfig,
)
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client, NotFoundError, UnreachableError
from miniserve.instance.launch import WorkerProcess
from miniserve.routing import current
from miniserve.spec import AppSpec, Source

T = TypeVar("T")

_DELETE_TIMEOUT_S = 60

log = logging.getLogger("miniserve")

_own: WorkerProcess | None = None
"""The instance that this process started. It ends when the process does."""


@dataclass(frozen=True)
class RunTarget:
    """One application for `run_many`."""

    target: Application[Any]
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: LoggingConfig | dict[str, Any] | None = None


class Status(enum.StrEnum):
    """The status of an application, a deployment, a replica or a proxy. It equals its name."""

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name

    DEPLOYING = enum.auto()
    RUNNING = enum.auto()
    DEPLOY_FAILED = enum.auto()
    DELETING = enum.auto()
    UPDATING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    UPSCALING = enum.auto()
    DOWNSCALING = enum.auto()
    STARTING = enum.auto()
    RECOVERING = enum.auto()
    STOPPING = enum.auto()
    DRAINING = enum.auto()


@dataclass(frozen=True)
class DeploymentStatus:
    status: Status
    status_trigger: str
    replica_states: dict[Status, int]
    message: str


@dataclass(frozen=True)
class ApplicationStatus:
    status: Status
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatus]


@dataclass(frozen=True)
class ServeStatus:
    proxies: dict[str, Status] = field(default_factory=dict)
    applications: dict[str, ApplicationStatus] = field(default_factory=dict)
    target_capacity: None = None


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | dict[str, Any] | None = None,
    logging_config: LoggingConfig | dict[str, Any] | None = None,
    **others: Any,
) -> None:
    """Start an instance that ends with this process. `run` does so by itself, with the defaults."""
    refuse_keywords("start", others)
    given = {
        "proxy_location": proxy_location,
        "http_options": http_options,
        "logging_config": logging_config,
    }
    given = {key: value for key, value in given.items() if value is not None}
    config = ServeConfig.parse(given | {"applications": []}, "serve.start")
    if _find() is None:
        _launch(**config.model_dump(mode="json", exclude={"applications"}))
    elif given:
        log.warning("miniserve is already running, so the options of serve.start are ignored.")


def run(
    target: Application[T],
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: LoggingConfig | dict[str, Any] | None = None,
    **others: Any,
) -> DeploymentHandle[T]:
    """Deploy an application, wait until it runs, and return a handle to its ingress."""
    refuse_keywords("run", others)
    return run_many([RunTarget(target, name, route_prefix, logging_config)], blocking)[0]


def run_many(targets: Sequence[RunTarget], blocking: bool = False) -> list[DeploymentHandle[Any]]:
    """`run` for several applications, which start side by side."""
    began_at = time.monotonic()
    blobs: list[bytes] = []
    client = _find()
    specs = [_describe(target, blobs) for target in targets]
    if repeated := [name for name, n in Counter(spec.name for spec in specs).items() if n > 1]:
        raise ConfigError(f"two applications have the name {repeated[0]!r}. Give each its own.")
    client = client or _launch()
    for data in blobs:
        client.upload(data)
    body = {"applications": [spec.model_dump(mode="json") for spec in specs]}
    result = client.send("POST", "run", body, began_at=began_at)
    for warning in result["warnings"]:
        log.warning("%s", warning)
    client.wait_for(result)
    if blocking:
        with contextlib.suppress(KeyboardInterrupt):
            while Client.find():
                time.sleep(0.5)
    return [DeploymentHandle(spec.ingress, spec.name) for spec in specs]


def delete(name: str, _blocking: bool = True) -> None:
    """Drain and remove an application. A name that is not there is fine."""
    if client := Client.find():
        # Sent even if the status lacks the name, since its first deploy may be building.
        with contextlib.suppress(NotFoundError):
            client.delete(name)
        deadline = time.monotonic() + _DELETE_TIMEOUT_S
        while _blocking and name in client.status()["applications"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Application {name} is still draining.")
            time.sleep(0.02)


def shutdown() -> None:
    """Remove every application and stop the instance, if one is running."""
    global _own
    if client := Client.find():
        with contextlib.suppress(UnreachableError):  # It may end before its answer is out.
            client.send("DELETE", "applications/")
        client.wait_until_down()
    current.close()
    if _own:
        _own.stop()
        _own = None


def status() -> ServeStatus:
    """The state of every proxy and application. It is empty if no instance is running."""
    if not (client := Client.find()):
        return ServeStatus()
    found = client.status()
    applications = {}
    for name, app in found["applications"].items():
        deployments = {
            key: DeploymentStatus(
                Status(one["status"]),
                one["status_trigger"],
                dict(Counter(Status(replica["state"]) for replica in one["replicas"])),
                one["message"],
            )
            for key, one in app["deployments"].items()
        }
        facts = Status(app["status"]), app["message"], app["last_deployed_time_s"]
        applications[name] = ApplicationStatus(*facts, deployments)
    proxies = {node: Status(proxy["status"]) for node, proxy in found["proxies"].items()}
    return ServeStatus(proxies, applications)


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


def _find() -> Client | None:
    if _context.is_importing:
        raise ConfigError(
            "the module starts serving as it is imported. Put serve.run and serve.start under "
            '`if __name__ == "__main__":`.'
        )
    return Client.find()


def _launch(**settings: Any) -> Client:
    global _own
    current.close()
    # Nobody types the admin address of a script's instance: commands find it in the home folder.
    node = WorkerProcess(admin_port=0, admin_host="127.0.0.1", **settings)
    node.wait_until_ready()
    _own, owner = node, os.getpid()
    atexit.register(lambda: node.stop() if os.getpid() == owner else None)
    return Client.require()


def _describe(run: RunTarget, blobs: list[bytes]) -> AppSpec:
    if not isinstance(run.target, Application):
        hint = f": write {run.target.name}.bind()" if isinstance(run.target, Deployment) else ""
        raise TypeError(f"serve.run takes a bound application, not {run.target!r}{hint}.")
    options = {
        "name": run.name,
        "route_prefix": run.route_prefix,
        "logging_config": run.logging_config,
    }
    config = ApplicationConfig.parse(options | {"import_path": ""}, "serve.run")
    deployments = graph.flatten(run.target, lambda callee: DeploymentHandle(callee, config.name))
    source = Source(cwd=os.getcwd(), sys_path=[os.path.abspath(path) for path in sys.path])
    is_unknown = False
    if folder := _folder_of(deployments):
        try:
            blobs.append(archive.pack(folder))
            source.folder, source.archive = folder, archive.blob_name(blobs[-1])
        except ConfigError as error:
            log.warning(
                "No copy of the source is kept, so a rollback would use the files: %s", error
            )
            is_unknown = True

    spec = graph.describe(deployments, config.name, source)
    spec.route_prefix, spec.logging_config = config.route_prefix, config.logging_config
    for bound, described in zip(deployments, spec.deployments, strict=True):
        try:
            data, has_code = pickling.dumps_noting_code((bound.target, bound.args, bound.kwargs))
        except Exception as error:
            raise TypeError(
                f"Deployment {bound.name} or one of its arguments cannot be serialised: {error}. "
                "Make such objects in the constructor, or define the class in a module of its own."
            ) from None
        blobs.append(data)
        described.pickled = archive.blob_name(data)
        described.pickled_code = os.urandom(8).hex() if has_code or is_unknown else ""
    return spec


def _folder_of(deployments: list[graph.Bound]) -> str | None:
    """The import root of the user's own code, going by the ingress first."""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for bound in reversed(deployments):
        name = bound.target.__module__
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if not file or file.startswith(installed) or name.startswith("miniserve."):
            continue
        parts = (getattr(module, "__package__", None) or "").split(".")
        return os.path.abspath(
            os.path.join(os.path.dirname(file), *[".."] * len([*filter(None, parts)]))
        )
    return None
