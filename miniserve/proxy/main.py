"""The proxy process: it accepts connections until its worker tells it to close.

The worker owns the listening socket. While a proxy restarts, new clients wait in that socket's
backlog, so none is refused.
"""

import asyncio
import contextlib
import gc
import logging
import socket
import ssl
from functools import partial
from typing import NoReturn

import anyio

from miniserve import tracing
from miniserve.config import HTTPOptions
from miniserve.exceptions import ReplicaDiedError
from miniserve.instance import child
from miniserve.instance.settings import NodeSettings
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.http1 import Connection
from miniserve.proxy.state import ProxyState
from miniserve.wire.auth import server_context
from miniserve.wire.event_loop import run
from miniserve.wire.messages import DrainProxy, Message
from miniserve.wire.sockets import enable_keepalive

# A few dozen requests in flight exceed Python's default of 700 new objects. Collecting then would
# be wasted work, as none of them is garbage yet.
_GC_THRESHOLD = 20_000
_IDLE_LINGER_S = 1
"""Closing an idle connection would fail a request that is on its way, so each gets this long."""
_CLOSE_TIMEOUT_S = 5
"""How long the last responses have to reach their clients, once the last call has ended."""
_CLOSE_POLL_S = 0.01
_ACCEPT_RETRY_S = 0.1

log = logging.getLogger("miniserve")


def main(parent: socket.socket, listener: socket.socket) -> NoReturn:
    """Run a proxy. `parent` leads to its worker, and clients connect to `listener`."""
    gc.set_threshold(_GC_THRESHOLD)
    settings = child.start_up(parent).settings
    tracer = tracing.start(settings, "proxy")
    run(_serve(settings, parent, listener))
    if tracer is not None:
        tracer.flush()
    child.exit_now(0)


async def _serve(settings: NodeSettings, parent: socket.socket, listener: socket.socket) -> None:
    proxy = ProxyState(settings)
    connections = ConnectionSet(proxy)
    should_close = anyio.Event()

    def handle_message(message: Message) -> None:
        if isinstance(message, DrainProxy):
            proxy.begin_draining()
            connections.close_after_responses()
            if message.close:
                should_close.set()

    await proxy.worker.open(parent, handle_message)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(proxy.router.run)
        tasks.start_soon(_accept_connections, listener, proxy, connections, should_close)
        await should_close.wait()
        await _finish_requests(proxy, connections)
        if proxy.access_log:
            proxy.access_log.flush()
        tasks.cancel_scope.cancel()


async def _finish_requests(proxy: ProxyState, connections: ConnectionSet) -> None:
    """Wait for each request, for up to the graceful_shutdown_timeout_s of its deployment."""
    began_at = anyio.current_time()
    overdue = ReplicaDiedError(
        "The proxy has stopped, and the request did not end within graceful_shutdown_timeout_s."
    )
    is_lingering = True
    deadline = began_at + _CLOSE_TIMEOUT_S
    while anyio.current_time() < deadline:
        await anyio.sleep(_CLOSE_POLL_S)
        closing_for_s = anyio.current_time() - began_at
        if is_lingering and (proxy.is_closing or closing_for_s > _IDLE_LINGER_S):
            is_lingering = False
            connections.close_when_idle()
        if proxy.router.finish_calls(closing_for_s, overdue):
            deadline = anyio.current_time() + _CLOSE_TIMEOUT_S
        elif len(connections) == 0:
            return


async def _accept_connections(
    listener: socket.socket,
    proxy: ProxyState,
    connections: ConnectionSet,
    should_close: anyio.Event,
) -> None:
    """Serve each client that has connected to `listener` before `should_close` is set."""
    loop = asyncio.get_running_loop()
    tls = _tls_context(proxy.options)
    make_connection = partial(Connection, proxy, connections)

    async def open_connection(sock: socket.socket) -> None:
        handshake_timeout_s = None
        if tls:
            handshake_timeout_s = proxy.options.read_timeout_s
        try:
            await loop.connect_accepted_socket(
                make_connection, sock, ssl=tls, ssl_handshake_timeout=handshake_timeout_s
            )
        except OSError:
            sock.close()

    listener.setblocking(False)
    # Accepted sockets inherit TCP keepalive. Without it, a client that vanishes during a quiet
    # stream would hold that stream's slot for ever.
    enable_keepalive(listener, TCP_KEEPIDLE=30, TCP_KEEPINTVL=10, TCP_KEEPCNT=3)
    async with anyio.create_task_group() as handshakes:

        async def accept_forever() -> NoReturn:
            while True:
                handshakes.start_soon(open_connection, await _accept(listener))

        async with anyio.create_task_group() as accepting:
            accepting.start_soon(accept_forever)
            await should_close.wait()
            accepting.cancel_scope.cancel()
        # Closing the listener would reset the connections that are in its backlog.
        with listener, contextlib.suppress(OSError):
            while True:
                sock, _ = listener.accept()
                handshakes.start_soon(open_connection, sock)


async def _accept(listener: socket.socket) -> socket.socket:
    """Wait for the next client. If accepting fails, log that once and keep trying.

    uvloop's own server is not used, because it silently drops clients when the process runs out
    of file descriptors. Here they wait in the backlog.
    """
    has_logged = False
    while True:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            await anyio.wait_readable(listener)
        except OSError as error:
            if not has_logged:
                log.error("Cannot accept connections, so they wait: %s", error)
                has_logged = True
            await anyio.sleep(_ACCEPT_RETRY_S)
        else:
            return sock


def _tls_context(options: HTTPOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    return server_context(
        options.ssl_certfile,
        options.ssl_keyfile,
        options.ssl_keyfile_password,
        options.ssl_ca_certs,
    )
