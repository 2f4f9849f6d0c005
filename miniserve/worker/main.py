"""A node's first process: it claims the home folder and the ports, and then runs the worker.

Its launcher sends one line of settings, and gets one line back: `ready`, or the error. Unless the
node is detached, the end of that socket means that the launcher is gone, and the node goes too.
"""

import asyncio
import contextlib
import errno
import fcntl
import gc
import json
import logging
import os
import resource
import shutil
import signal
import socket
import tempfile
from pathlib import Path
from typing import NoReturn

import anyio

from miniserve.config import DeploymentConfig, HTTPOptions, ProxyLocation
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import server_context
from miniserve.wire.event_loop import run
from miniserve.worker import machine
from miniserve.worker.logs import Logs, ProcessLog
from miniserve.worker.node import Worker
from miniserve.worker.spawner import Spawner

_BACKLOG = 4096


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
            launcher.sendall(json.dumps({"error": str(error), "code": code}).encode() + b"\n")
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


def _claim(
    settings: NodeSettings, claims: contextlib.ExitStack
) -> tuple[list[socket.socket], list[socket.socket]]:
    """Everything that can be refused, before any process starts. Returns the listening sockets."""
    options, is_head = settings.http_options, settings.join is None
    if is_head:
        claims.enter_context(home.claim(settings.home))
    settings.token = home.token(settings.home, create=is_head)
    # A Unix socket's path holds about 100 bytes.
    base = tempfile.gettempdir()
    settings.folder = tempfile.mkdtemp(prefix="miniserve-", dir=base if len(base) < 60 else "/tmp")
    claims.callback(shutil.rmtree, settings.folder, ignore_errors=True)
    settings.state_folder = settings.home if settings.lasting else settings.folder
    fcntl.flock(claims.enter_context(open(f"{settings.folder}/alive", "w")), fcntl.LOCK_EX)  # noqa: SIM115

    _ = settings.credentials.server_tls
    if options.ssl_certfile:
        secret = options.ssl_keyfile, options.ssl_keyfile_password
        server_context(options.ssl_certfile, *secret, options.ssl_ca_certs)
    if settings.access_log:
        try:
            Path(settings.access_log).open("ab").close()
        except OSError as error:
            raise ConfigError(f"cannot write the access log: {error}") from None

    http = []
    if settings.proxy_location != ProxyLocation.Disabled:
        http = _listen(options.host, options.port, "--port", settings.proxies)
        options.port = http[0].getsockname()[1]
    if not is_head:
        return http, []
    settings.admin_host = settings.admin_host or options.host
    (admin,) = _listen(settings.admin_host, settings.admin_port, "--admin-port")
    settings.admin_port = admin.getsockname()[1]
    (links := socket.socket(socket.AF_UNIX)).bind(f"{settings.folder}/controller")
    links.listen(_BACKLOG)
    return http, [admin, links]


def _listen(host: str, port: int, flag: str, count: int = 1) -> list[socket.socket]:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        both = {"family": family, "backlog": _BACKLOG, "dualstack_ipv6": host == "::"}
        first = socket.create_server((host, port), **both)  # type: ignore[arg-type]
        if count == 1:
            return [first]
        # Sharing a port spreads connections evenly, but would not notice that it is in use.
        with first:
            address = host, first.getsockname()[1]
        return [socket.create_server(address, reuse_port=True, **both) for _ in range(count)]  # type: ignore[arg-type]
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            text = f"port {port} on {host} is already in use. Choose another with {flag}."
            raise MiniserveError(text) from None
        raise MiniserveError(f"cannot listen on {host}, port {port}: {error}") from None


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
            launcher.sendall(json.dumps({"port": settings.http_options.port}).encode() + b"\n")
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
