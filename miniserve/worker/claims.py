"""Claiming a node's folders and ports.

Everything that can refuse a node happens here, before any child starts. The worker keeps the
listening sockets, so that connections wait in their backlogs while a child is restarted.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from miniserve import tracing
from miniserve.config import ProxyLocation
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home, reserve
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import server_context
from miniserve.wire.sockets import listen_on
from miniserve.worker.folder import NodeFolder, make_temporary_folder

_BACKLOG = 4096


class Claims:
    """A node's folder and its listening sockets."""

    def __init__(self, settings: NodeSettings, folder: NodeFolder) -> None:
        self.folder = folder
        self.proxy_listeners = _listen_for_proxies(settings)
        """One for each proxy."""
        self._settings = settings
        if settings.is_head:
            self._admin_listener = _listen_on_admin_port(settings)
            self._listen_for_links()

    def controller_listeners(self) -> list[socket.socket]:
        """The admin port and the controller's Unix socket, for a controller that is starting."""
        path = self._settings.controller_socket
        # After a cleaner has removed the file, the last controller may have bound one of its own.
        if not os.path.exists(path) or not _is_listening(path):
            self._link_listener.close()
            self._listen_for_links()
        return [self._admin_listener, self._link_listener]

    def close_http_port(self) -> None:
        for listener in self.proxy_listeners:
            listener.close()

    def _listen_for_links(self) -> None:
        path = self._settings.controller_socket
        Path(path).unlink(missing_ok=True)
        self._link_listener = socket.socket(socket.AF_UNIX)
        self._link_listener.bind(path)
        self._link_listener.listen(_BACKLOG)


@contextlib.contextmanager
def claim_node(settings: NodeSettings) -> Iterator[Claims]:
    """Claim what the node needs, and record the token, folders and ports in `settings`.

    On exit, the node's folder is removed and the home is released.
    """
    with contextlib.ExitStack() as claims:
        if settings.is_head:
            claims.enter_context(home.claim(settings.home))
        if settings.lasting:
            reserve.adjust(settings.home)
        settings.token = home.token(settings.home, create=settings.is_head)

        settings.folder = make_temporary_folder()
        folder = NodeFolder(settings.folder, settings.lock_file)
        claims.callback(folder.remove)
        folder.claim()
        settings.state_folder = settings.home if settings.lasting else settings.folder

        _check_certificates(settings)
        _check_access_log(settings)
        tracing.check_installed(settings.tracing_config)
        yield Claims(settings, folder)


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # A full backlog must not block the worker.
        return probe.connect_ex(path) != errno.ECONNREFUSED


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


def _listen_on_admin_port(settings: NodeSettings) -> socket.socket:
    if not settings.admin_host:
        settings.admin_host = settings.http_options.host
    (listener,) = _listen(settings.admin_host, settings.admin_port, "--admin-port")
    settings.admin_port = listener.getsockname()[1]
    return listener


def _listen(host: str, port: int, flag: str, count: int = 1) -> list[socket.socket]:
    """Open `count` sockets on one port. An error names `flag` as the way to choose another."""
    try:
        exclusive = listen_on(host, port, _BACKLOG)
        if count == 1:
            return [exclusive]
        # SO_REUSEPORT spreads connections evenly, but would not notice that the port is in use.
        # The exclusive socket has checked that.
        with exclusive:
            bound_port = exclusive.getsockname()[1]
        return [listen_on(host, bound_port, _BACKLOG, reuse_port=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MiniserveError(
                f"port {port} on {host} is already in use. Choose another with {flag}."
            ) from None
        raise MiniserveError(f"cannot listen on {host}, port {port}: {error}") from None
