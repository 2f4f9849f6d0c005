"""`serve.run` and its kin: driving an instance from Python."""

import atexit
import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from miniserve import _context
from miniserve._unsupported import refuse_keywords
from miniserve.api.describe import RunTarget, _describe
from miniserve.app.deployment import Application
from miniserve.config import (
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
    ServeConfig,
)
from miniserve.exceptions import ConfigError
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client, NotFoundError, UnreachableError
from miniserve.instance.launch import WorkerProcess
from miniserve.instance.waiting import wait_for_deploy
from miniserve.routing import current

T = TypeVar("T")

_DELETE_TIMEOUT_S = 60

log = logging.getLogger("miniserve")

_own: WorkerProcess | None = None
"""The instance that this process started. It ends when the process does."""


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
    wait_for_deploy(client, result)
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


def owns_running_instance() -> bool:
    """True if this process has started an instance, and that instance is still running."""
    return _own is not None and _own.is_running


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
