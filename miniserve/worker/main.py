"""The worker's process, from its first instruction to its exit.

`main` has the steps in order. `instance/launch_protocol.py` describes the messages that the
process exchanges with its launcher, and `node.py` has what happens once the event loop runs.
"""

import asyncio
import contextlib
import gc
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
from miniserve.instance import home, launch_protocol, reserve, store_file
from miniserve.instance.launch_protocol import Failed, Ready
from miniserve.instance.settings import NodeSettings
from miniserve.wire import event_loop
from miniserve.worker import machine
from miniserve.worker.claims import Claims, claim_node
from miniserve.worker.logs import NodeLogs
from miniserve.worker.logs.capture import ProcessLogHandler
from miniserve.worker.node import Worker
from miniserve.worker.spawner import Spawner

_WANTED_DESCRIPTORS = 65536
"""Each connection takes a descriptor, and the usual soft limit is only 1,024."""
_LOCK_POLL_S = 0.5
_ROLLING_UPDATE_VARIABLE = "MINISERVE_ROLLING_UPDATE_PERCENTAGE"
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
"""These are the launcher's. A server that a replica starts must not speak for the whole service."""


def main(launcher_descriptor: str, pings_descriptor: str) -> NoReturn:
    launcher = socket.socket(fileno=int(launcher_descriptor))
    launcher.set_inheritable(False)
    pings = socket.socket(fileno=int(pings_descriptor))
    pings.set_inheritable(False)
    for name in _SYSTEMD_VARIABLES:
        os.environ.pop(name, None)
    _raise_descriptor_limit()
    spawner = Spawner()  # This forks, so it comes before any thread, loop or listening socket.
    gc.enable()
    try:
        settings = _read_settings(launcher)
        with claim_node(settings) as claims:
            event_loop.run(_run_node(settings, spawner, claims, launcher, pings))
            if settings.lasting:
                store_file.checkpoint(os.path.join(settings.home, home.STORE_FILE))
    except ConfigError as error:
        _reply(launcher, Failed(str(error), is_bad_input=True))
        os._exit(2)
    except MiniserveError as error:
        _reply(launcher, Failed(str(error), is_bad_input=False))
        os._exit(1)
    except OSError as error:
        _reply(launcher, Failed(reserve.explain(error, home.path()), is_bad_input=False))
        os._exit(1)
    os._exit(0)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _read_settings(launcher: socket.socket) -> NodeSettings:
    """Validate the launcher's settings, and complete them from the environment and the machine."""
    with launcher.makefile() as lines:
        line = lines.readline()
    if not line:
        raise MiniserveError("the launcher has gone.")
    fields = launch_protocol.decode_settings(line)
    fields["http_options"] = HTTPOptions.parse(fields.get("http_options", {}), "http_options")
    percentage = os.environ.get(_ROLLING_UPDATE_VARIABLE)
    if percentage:
        fields["rolling_update_percentage"] = _parse_rolling_update_percentage(percentage)
    settings = NodeSettings.model_validate(fields)

    resources = machine.detect() | settings.resources
    settings.resources = {name: amount for name, amount in resources.items() if amount}
    return settings


def _parse_rolling_update_percentage(text: str) -> float | None:
    value: float | str
    try:
        value = float(text)
    except ValueError:
        value = text  # The option refuses it below, with the usual message.
    config = DeploymentConfig.parse({"rolling_update_percentage": value}, _ROLLING_UPDATE_VARIABLE)
    return config.rolling_update_percentage


async def _run_node(
    settings: NodeSettings,
    spawner: Spawner,
    claims: Claims,
    launcher: socket.socket,
    pings: socket.socket,
) -> None:
    """Run the worker until it has drained, or until the process that it depends on has gone."""
    loop = asyncio.get_running_loop()
    logs = NodeLogs(Path(settings.state_folder, home.LOGS_FOLDER), echoes=not settings.detached)
    logging.getLogger("miniserve").addHandler(ProcessLogHandler(logs.for_process("worker")))

    def on_ready() -> None:
        if settings.is_head:
            try:
                home.publish(settings)
            except OSError as error:
                raise MiniserveError(reserve.explain(error, settings.home)) from None
        _reply(launcher, Ready(settings.http_options.port))
        if settings.detached:
            loop.remove_reader(launcher)

    worker = Worker(settings, spawner, logs, claims, on_ready)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, worker.leave)
    pings.setblocking(False)
    loop.add_reader(pings, _answer_ping, pings)
    # Cancelling this scope ends the node without draining it.
    with anyio.CancelScope() as scope:
        # The launcher sends nothing more, so its socket becomes readable only when it closes.
        loop.add_reader(launcher, scope.cancel)
        if settings.exit_with:
            _cancel_when_unlocked(scope, os.open(settings.exit_with, os.O_RDONLY))
        await worker.run()
    logs.flush_echo()


def _answer_ping(pings: socket.socket) -> None:
    with contextlib.suppress(OSError):
        received = pings.recv(4096)
        if received:
            pings.send(received)
            return
    asyncio.get_running_loop().remove_reader(pings)  # The launcher has gone.


def _cancel_when_unlocked(scope: anyio.CancelScope, lock_file: int) -> None:
    if home.is_held(lock_file):
        asyncio.get_running_loop().call_later(_LOCK_POLL_S, _cancel_when_unlocked, scope, lock_file)
    else:
        scope.cancel()


def _reply(launcher: socket.socket, reply: Ready | Failed) -> None:
    with contextlib.suppress(OSError):  # The launcher may have gone.
        launcher.sendall(launch_protocol.encode_reply(reply))
