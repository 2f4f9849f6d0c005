"""A node's first process: it claims the home folder and the ports, and then runs the worker.

Its launcher sends one line of settings, and gets one line back: `ready`, or the error. Unless the
node is detached, the end of that socket means that the launcher is gone, and the node goes too.
"""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import signal
import socket
from pathlib import Path
from typing import NoReturn

import anyio

from miniserve.config import DeploymentConfig, HTTPOptions
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home, launch_protocol
from miniserve.instance.settings import NodeSettings
from miniserve.wire.event_loop import run
from miniserve.worker import machine
from miniserve.worker.claims import _claim
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.logs.store import Logs
from miniserve.worker.node import Worker
from miniserve.worker.spawner import Spawner


def main(descriptor: str) -> NoReturn:
    launcher = socket.socket(fileno=int(descriptor))
    launcher.set_inheritable(False)
    _raise_descriptor_limit()
    spawner = Spawner()
    gc.enable()
    code = 0
    try:
        with contextlib.ExitStack() as claims:
            with launcher.makefile() as lines:
                settings = _settings(lines.readline())
            http, control = _claim(settings, claims)
            run(_run(settings, spawner, launcher, http, control))
    except (MiniserveError, OSError) as error:
        code = 2 if isinstance(error, ConfigError) else 1
        with contextlib.suppress(OSError):
            launcher.sendall(
                launch_protocol.encode_reply(launch_protocol.Failed(str(error), code == 2))
            )
    os._exit(code)


def _settings(line: str) -> NodeSettings:
    if not line:
        raise MiniserveError("the launcher has gone.")
    given = json.loads(line)
    given["http_options"] = HTTPOptions.parse(given.get("http_options", {}), "http_options")
    if text := os.environ.get(name := "MINISERVE_ROLLING_UPDATE_PERCENTAGE"):
        try:
            share: float | str = float(text)
        except ValueError:
            share = text
        default = DeploymentConfig.parse({"rolling_update_percentage": share}, name)
        given["rolling_update_percentage"] = default.rolling_update_percentage
    settings = NodeSettings.model_validate(given)
    found = machine.detect() | settings.resources
    settings.resources = {name: amount for name, amount in found.items() if amount}
    return settings


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _run(
    settings: NodeSettings,
    spawner: Spawner,
    launcher: socket.socket,
    http: list[socket.socket],
    control: list[socket.socket],
) -> None:
    logs = Logs(Path(settings.state_folder) / "logs", echoes=not settings.detached)
    logging.getLogger("miniserve").addHandler(_Handler(logs.of("worker")))
    worker = Worker(settings, spawner, logs, http, control)
    loop = asyncio.get_running_loop()

    def announce() -> None:
        if settings.join is None:
            home.publish(settings)
        with contextlib.suppress(OSError):
            launcher.sendall(
                launch_protocol.encode_reply(launch_protocol.Ready(settings.http_options.port))
            )
        if settings.detached:
            loop.remove_reader(launcher)

    def watch_lock(path: str) -> None:
        if home.is_locked(path):
            loop.call_later(0.5, watch_lock, path)
        else:
            at_once.cancel()

    with anyio.CancelScope() as at_once:
        loop.add_reader(launcher, at_once.cancel)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, worker.leave)
        if settings.exit_with:
            watch_lock(settings.exit_with)
        await worker.run(announce)
    logs.finish_echoing()


class _Handler(logging.Handler):
    def __init__(self, output: ProcessLog) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        self._output.write(f"{record.levelname} {self.format(record)}")
