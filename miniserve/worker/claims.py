"""Claiming a node's folders and ports."""

import contextlib
import errno
import fcntl
import shutil
import socket
import tempfile
from pathlib import Path

from miniserve.config import ProxyLocation
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import server_context

_BACKLOG = 4096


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
