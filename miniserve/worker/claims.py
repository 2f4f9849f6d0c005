"""Claiming a node's folders and ports.

Everything that can refuse a node happens here, before any child starts. The worker keeps the
listening sockets, so that connections wait in their backlogs while a child is restarted.
"""

import contextlib
import errno
import fcntl
import shutil
import socket
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from miniserve.config import ProxyLocation
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import server_context

_BACKLOG = 4096
_MAX_TEMP_PATH_LENGTH = 60
"""A Unix socket's whole path holds about 100 bytes, and the node's folder and a name must fit."""


class Listeners(NamedTuple):
    """A node's listening sockets."""

    proxies: list[socket.socket]
    """One for each proxy."""
    controller: list[socket.socket]
    """The admin port and the controller's Unix socket. Empty except on the head."""


@contextlib.contextmanager
def claim_node(settings: NodeSettings) -> Iterator[Listeners]:
    """Claim what the node needs, and record the token, folders and ports in `settings`.

    On exit, the node's folder is removed and the home is released.
    """
    with contextlib.ExitStack() as claims:
        if settings.is_head:
            claims.enter_context(home.claim(settings.home))
        settings.token = home.token(settings.home, create=settings.is_head)

        settings.folder = _make_temporary_folder()
        claims.callback(shutil.rmtree, settings.folder, ignore_errors=True)
        settings.state_folder = settings.home if settings.lasting else settings.folder
        lock = claims.enter_context(open(settings.lock_file, "w"))
        fcntl.flock(lock, fcntl.LOCK_EX)

        _check_certificates(settings)
        _check_access_log(settings)
        yield Listeners(_listen_for_proxies(settings), _listen_for_controller(settings))


def _make_temporary_folder() -> str:
    parent = tempfile.gettempdir()
    if len(parent) >= _MAX_TEMP_PATH_LENGTH:
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="miniserve-", dir=parent)


def _check_certificates(settings: NodeSettings) -> None:
    """Load each TLS context once, so that a bad file stops the node before any child fails."""
    _ = settings.credentials.server_tls
    http = settings.http_options
    if http.ssl_certfile:
        server_context(
            http.ssl_certfile, http.ssl_keyfile, http.ssl_keyfile_password, http.ssl_ca_certs
        )


def _check_access_log(settings: NodeSettings) -> None:
    if not settings.access_log:
        return
    try:
        Path(settings.access_log).open("ab").close()
    except OSError as error:
        raise ConfigError(f"cannot write the access log: {error}") from None


def _listen_for_proxies(settings: NodeSettings) -> list[socket.socket]:
    if settings.proxy_location == ProxyLocation.Disabled:
        return []
    http = settings.http_options
    sockets = _listen(http.host, http.port, "--port", count=settings.proxies)
    http.port = sockets[0].getsockname()[1]
    return sockets


def _listen_for_controller(settings: NodeSettings) -> list[socket.socket]:
    if not settings.is_head:
        return []
    if not settings.admin_host:
        settings.admin_host = settings.http_options.host
    (admin,) = _listen(settings.admin_host, settings.admin_port, "--admin-port")
    settings.admin_port = admin.getsockname()[1]

    local = socket.socket(socket.AF_UNIX)
    local.bind(settings.controller_socket)
    local.listen(_BACKLOG)
    return [admin, local]


def _listen(host: str, port: int, flag: str, count: int = 1) -> list[socket.socket]:
    """Open `count` sockets on one port. An error names `flag` as the way to choose another."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listen = partial(
            socket.create_server, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
        exclusive = listen((host, port))
        if count == 1:
            return [exclusive]
        # SO_REUSEPORT spreads connections evenly, but would not notice that the port is in use.
        # The exclusive socket has checked that.
        with exclusive:
            bound_port = exclusive.getsockname()[1]
        return [listen((host, bound_port), reuse_port=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MiniserveError(
                f"port {port} on {host} is already in use. Choose another with {flag}."
            ) from None
        raise MiniserveError(f"cannot listen on {host}, port {port}: {error}") from None
