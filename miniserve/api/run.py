"""Starting and stopping an instance from Python, and deploying and deleting its applications.

These functions call the admin API of the instance that `Client.find` finds. If none is running,
`start` and `run` launch one that ends with this process.
"""

import atexit
import contextlib
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from miniserve import _context
from miniserve._unsupported import refuse_keywords
from miniserve.api.describe import Canary, RunTarget, describe
from miniserve.app import graph
from miniserve.app.deployment import Application
from miniserve.app.snapshot.capture import NO_EXTRAS_WARNING
from miniserve.config import (
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
    ServeConfig,
    TracingConfig,
    gRPCOptions,
)
from miniserve.exceptions import ConfigError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client, Json, NotFoundError, UnreachableError
from miniserve.instance.launch import WorkerProcess
from miniserve.instance.waiting import describe_canary, wait_for_deploy
from miniserve.routing import current
from miniserve.spec import AppSpec

T = TypeVar("T")

_DELETE_TIMEOUT_S = 60
# A shorter interval returns sooner and polls more. A delete is brief, but `blocking` can last days.
_DELETE_POLL_S = 0.02
_BLOCKING_POLL_S = 0.5

log = logging.getLogger("miniserve")

_own_worker: WorkerProcess | None = None
"""The worker of the instance that this process launched, if it launched one."""


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | dict[str, Any] | None = None,
    logging_config: LoggingConfig | dict[str, Any] | None = None,
    *,
    grpc_options: gRPCOptions | dict[str, Any] | None = None,
    tracing_config: TracingConfig | dict[str, Any] | None = None,
    **others: Any,
) -> None:
    """Start an instance with no applications. The instance ends when this process does.

        serve.start(http_options={"port": 9000})
        serve.run(app)

    `serve.run` starts an instance by itself, so call this only to change the defaults. If an
    instance is already running, the options are ignored with a warning. As in Ray Serve,
    `detached` has no effect: for an instance that outlives the script, run `miniserve start`.

    Raises ConfigError if an option is invalid.
    """
    refuse_keywords("start", others)
    arguments = {
        "proxy_location": proxy_location,
        "http_options": http_options,
        "logging_config": logging_config,
        "grpc_options": grpc_options,
        "tracing_config": tracing_config,
    }
    options = {name: value for name, value in arguments.items() if value is not None}
    config = ServeConfig.parse(options | {"applications": []}, "serve.start")
    _refuse_during_import()
    if _context.is_unpickling:
        return
    if Client.find() is None:
        settings = config.model_dump(mode="json", exclude={"applications", "grpc_options"})
        _launch(**settings, config_folders=[os.path.abspath(folder) for folder in sys.path[:1]])
        if config.grpc_options is not None:
            try:
                Client.require().set_grpc_options(config.grpc_options.model_dump(mode="json"))
            except ConfigError:
                shutdown()
                raise
    elif options:
        log.warning("miniserve is already running, so the options of serve.start are ignored.")


def run(
    target: Application[T],
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: LoggingConfig | dict[str, Any] | None = None,
    *,
    canary: Canary | None = None,
    message: str = "",
    external_scaler_enabled: bool = False,
    **others: Any,
) -> DeploymentHandle[T]:
    """Deploy an application, wait until it is running, and return a handle to its ingress.

        handle = serve.run(Model.bind(), route_prefix="/model")
        print(handle.remote("some text").result())

    An application that already has this `name` is updated. With `route_prefix=None`, only handles
    can reach the application. If no instance is running, one is started that ends with this
    process. With `blocking=True`, the call returns only after Ctrl-C or when the instance stops.

    With `canary=10`, an update gets 10% of the requests until `miniserve promote`, and the call
    returns once it has that share. `canary=[5, 25]` takes timed steps, and the call returns after
    the last. A dict has the options of `canary` in a config file. `message` is kept in the history.

    Raises ConfigError if an option is invalid, TypeError if a deployment or one of its arguments
    cannot be pickled, and DeployFailedError if the application does not start.
    """
    refuse_keywords("run", others)
    run_target = RunTarget(
        target,
        name,
        route_prefix,
        logging_config,
        canary=canary,
        message=message,
        external_scaler_enabled=external_scaler_enabled,
    )
    (handle,) = run_many([run_target], blocking)
    return handle


def run_many(
    targets: Sequence[RunTarget], blocking: bool = False, **others: Any
) -> list[DeploymentHandle[Any]]:
    """Like `run`, for several applications that start concurrently. Returns a handle for each.

        shop, search = serve.run_many(
            [serve.RunTarget(shop_app, "shop", "/shop"), serve.RunTarget(search_app, "search")]
        )

    Other applications of the instance keep running.
    """
    refuse_keywords("run_many", others)
    began_at = time.monotonic()
    _refuse_during_import()
    if _context.is_unpickling:
        # A replica is importing the package that has deployed it. It must not deploy again.
        return [_handle_of(target) for target in targets]
    client = Client.find()
    # Before the launch, so that a wrong argument starts no instance.
    descriptions = [describe(target) for target in targets]
    specs = [description.spec for description in descriptions]
    _refuse_repeated_names(specs)
    if client is None:
        client = _launch()
    if any(target.canary is not None for target in targets):
        client.require_deploy_options("a canary")
    if any(target.message for target in targets) and not client.knows_deploy_options():
        log.warning("The instance runs an earlier release of miniserve, which keeps no message.")
    has_extras = any(one.source.extra_archives for spec in specs for one in spec.deployments)
    if has_extras and not client.knows_deploy_options():
        log.warning(NO_EXTRAS_WARNING)

    for description in descriptions:
        for blob in description.blobs:
            client.upload(blob)
    body = {"applications": [spec.model_dump(mode="json") for spec in specs]}
    result = client.send("POST", "run", body, began_at=began_at)
    for warning in result["warnings"]:
        log.warning("%s", warning)
    status = wait_for_deploy(client, result)
    for spec in specs:
        _log_outcome(status["applications"][spec.name])

    if blocking:
        with contextlib.suppress(KeyboardInterrupt):
            while Client.find() is not None:
                time.sleep(_BLOCKING_POLL_S)
    return [DeploymentHandle(spec.ingress, spec.name) for spec in specs]


def delete(name: str, _blocking: bool = True) -> None:
    """Drain and remove an application. Does nothing if there is no application of that name.

    Waits until the application is gone, unless `_blocking` is false. Raises TimeoutError if it is
    still draining after 60 seconds, in which case the removal continues.
    """
    client = Client.find()
    if client is None:
        return
    # Sent even if the status lacks the name, since its first deploy may be building.
    with contextlib.suppress(NotFoundError):
        client.delete(name)
    if not _blocking:
        return
    deadline = time.monotonic() + _DELETE_TIMEOUT_S
    while name in client.status()["applications"]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Application {name} is still draining.")
        time.sleep(_DELETE_POLL_S)


def shutdown() -> None:
    """Remove every application and stop the instance, whichever process started it.

    Returns when the instance has stopped. Does nothing if no instance is running.
    """
    global _own_worker
    client = Client.find()
    if client is not None:
        with contextlib.suppress(UnreachableError):  # The instance may stop before it answers.
            client.send("DELETE", "applications/")
        client.wait_until_down()
    current.close()
    if _own_worker is not None:
        _own_worker.stop()
        _own_worker = None


def owns_running_instance() -> bool:
    """True if this process has launched an instance, and that instance is still running."""
    return _own_worker is not None and _own_worker.is_running


def _handle_of(target: RunTarget) -> DeploymentHandle[Any]:
    ingress = graph.flatten(target.target, make_handle=str)[-1]
    return DeploymentHandle(ingress.name, target.name)


def _log_outcome(app: Json) -> None:
    for warning in app.get("warnings", []):
        log.warning("%s: %s", app["name"], warning)
    if app.get("canary"):
        log.warning("%s: %s", app["name"], describe_canary(app))


def _launch(**settings: Any) -> Client:
    """Launch an instance that ends with this process, and return a client for it."""
    global _own_worker
    current.close()  # This process may have a router that is linked to an earlier instance.
    # Any free admin port will do, since commands read the address from the home folder.
    worker = WorkerProcess(admin_port=0, admin_host="127.0.0.1", **settings)
    worker.wait_until_ready()
    _own_worker = worker
    atexit.register(_stop_at_exit, worker, launcher_pid=os.getpid())
    return Client.require()


def _stop_at_exit(worker: WorkerProcess, launcher_pid: int) -> None:
    # A forked child inherits the exit handlers, and must leave its parent's instance running.
    if os.getpid() == launcher_pid:
        worker.stop()


def _refuse_during_import() -> None:
    """Raise ConfigError if a builder or a replica is importing the module that calls us."""
    if _context.is_importing:
        raise ConfigError(
            "the module starts serving as it is imported. Put serve.run and serve.start under "
            '`if __name__ == "__main__":`.'
        )


def _refuse_repeated_names(specs: list[AppSpec]) -> None:
    for name, count in Counter(spec.name for spec in specs).items():
        if count > 1:
            raise ConfigError(f"two applications have the name {name!r}. Give each its own.")
