"""The proxy process. Its worker owns the listening socket, so a restart refuses nobody."""

import asyncio
import gc
import logging
import socket
from functools import partial
from typing import NoReturn

import anyio

from miniserve.instance import child
from miniserve.instance.settings import NodeSettings
from miniserve.proxy.http1 import Connection
from miniserve.proxy.state import Edge
from miniserve.wire.auth import server_context
from miniserve.wire.channel import Channel
from miniserve.wire.event_loop import run
from miniserve.wire.link import enable_keepalive
from miniserve.wire.messages import DrainProxy, Message

_FLUSH_S = 5
"""How long the last responses have to reach their clients, once the replicas have gone."""

log = logging.getLogger("miniserve")


def main(parent: socket.socket, listener: socket.socket) -> NoReturn:
    # A few dozen requests in flight pass the default of 700 objects, and none is garbage yet.
    gc.set_threshold(20_000)
    run(_serve(child.start_up(parent).settings, parent, listener))
    child.exit_now(0)


async def _serve(settings: NodeSettings, parent: socket.socket, listener: socket.socket) -> None:
    edge, closing = Edge(settings), anyio.Event()

    def obey(channel: Channel, message: Message) -> None:
        if isinstance(message, DrainProxy):
            edge.is_draining = True
            if message.close:
                closing.set()

    await Channel(obey, child.on_worker_lost).adopt(parent)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(edge.router.run)
        async with anyio.create_task_group() as accepting:
            accepting.start_soon(_accept, edge, listener)
            await closing.wait()
            accepting.cancel_scope.cancel()
        for connection in list(edge.connections):
            connection.close_when_idle()
        with anyio.move_on_after(_FLUSH_S):
            while edge.connections:
                await anyio.sleep(0.01)
        if edge.access_log:
            edge.access_log.flush()
        tasks.cancel_scope.cancel()


async def _accept(edge: Edge, listener: socket.socket) -> None:
    """uvloop's own server drops connections without a word when descriptors run out."""
    options, loop = edge.options, asyncio.get_running_loop()
    tls = None
    if options.ssl_certfile:
        secret = options.ssl_keyfile, options.ssl_keyfile_password
        tls = server_context(options.ssl_certfile, *secret, options.ssl_ca_certs)

    async def welcome(sock: socket.socket) -> None:
        timeout_s = edge.options.read_timeout_s if tls else None
        try:
            await loop.connect_accepted_socket(
                partial(Connection, edge), sock, ssl=tls, ssl_handshake_timeout=timeout_s
            )
        except OSError:
            sock.close()

    listener.setblocking(False)
    # Accepted sockets inherit this. Without it, a client that vanished holds a quiet stream's slot.
    enable_keepalive(listener, TCP_KEEPIDLE=30, TCP_KEEPINTVL=10, TCP_KEEPCNT=3)
    is_failing = False
    with listener:
        async with anyio.create_task_group() as handshakes:
            while True:
                try:
                    handshakes.start_soon(welcome, listener.accept()[0])
                    is_failing = False
                except (BlockingIOError, ConnectionAbortedError):
                    await anyio.wait_readable(listener)
                except OSError as error:
                    if not is_failing:
                        log.error("Cannot accept connections, so they wait: %s", error)
                    is_failing = True
                    await anyio.sleep(0.1)
