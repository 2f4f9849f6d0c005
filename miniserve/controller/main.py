"""The controller's process: its sockets, its clock and its mailbox."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import anyio
import uvicorn
import uvloop
from uvicorn.server import ServerState

from miniserve.controller.admin.asgi import create_admin_app
from miniserve.controller.admin.http_protocol import LimitedHttpProtocol
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.store import Store
from miniserve.exceptions import MiniserveError
from miniserve.instance import child, home
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import MAGIC, as_server
from miniserve.wire.channel import Channel
from miniserve.wire.link import HANDSHAKE_TIMEOUT_S, Link
from miniserve.wire.messages import Message


def main(parent: socket.socket, admin: socket.socket, links: socket.socket) -> NoReturn:
    settings = child.start_up(parent).settings
    try:
        uvloop.run(_serve(settings, parent, admin, links))
    except MiniserveError as error:
        print(error, file=sys.stderr)
    child.exit_now(1)


async def _serve(
    settings: NodeSettings, parent: socket.socket, admin: socket.socket, links: socket.socket
) -> None:
    # It reads as the date, so it can be stored and shown, but it never jumps.
    epoch = time.time() - time.monotonic()
    store = Store(os.path.join(settings.state_folder, home.STORE_FILE))
    controller = Controller(settings, store, epoch + time.monotonic())
    mailbox = Mailbox()
    scaler = None
    if settings.cluster:
        from miniserve.controller.node_scaler import Scaler

        scaler = Scaler(settings.cluster, controller, mailbox)

    def post(channel: Channel, message: Message) -> None:
        mailbox.tell(partial(controller.receive, channel, message))

    def accept_link() -> Link:
        channel = Channel(post, lambda lost: mailbox.tell(partial(controller.on_disconnect, lost)))
        return channel.protocol(as_server(settings.token))

    def read_clock() -> None:
        controller.cluster.now = epoch + time.monotonic()

    config = uvicorn.Config(
        create_admin_app(controller, mailbox),
        http=LimitedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    accept_http = partial(LimitedHttpProtocol, config, ServerState(), {})
    loop = asyncio.get_running_loop()
    await Channel(lambda channel, message: None, child.on_worker_lost).adopt(parent)
    # Kept, and never closed: that would unlink the path, which the next controller listens on too.
    _local = await loop.create_unix_server(accept_link, sock=links, backlog=4096)
    tls = settings.credentials.server_tls
    await loop.create_server(
        lambda: _Port(accept_link, accept_http), sock=admin, ssl=tls, backlog=4096
    )

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(mailbox.run, read_clock, controller.step)
        if scaler:
            tasks.start_soon(scaler.run, tasks)
        while not controller.is_finished:
            await mailbox.next_step()
        if scaler:
            await scaler.remove_all()
        await mailbox.ask(controller.membership.dismiss_all)


class _Port(asyncio.Protocol):
    """The admin port takes both HTTP and links. The first byte says which this is."""

    def __init__(
        self, link: Callable[[], asyncio.Protocol], http: Callable[[], asyncio.Protocol]
    ) -> None:
        self._link, self._http = link, http

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._timer = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT_S, transport.close)

    def data_received(self, data: bytes) -> None:
        self._timer.cancel()
        protocol = self._link() if data[0] == MAGIC[0] else self._http()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(data)
