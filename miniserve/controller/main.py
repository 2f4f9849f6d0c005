"""The controller's process: it connects `Controller` to sockets, a clock and a mailbox."""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import anyio
import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from miniserve.controller.admin.asgi import create_admin_app
from miniserve.controller.admin.deploys import Deploys
from miniserve.controller.admin.http_protocol import LimitedHttpProtocol
from miniserve.controller.core import Controller
from miniserve.controller.custom_policies import CustomPolicies
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.node_probe import drop_dead_nodes
from miniserve.controller.store import Store
from miniserve.exceptions import MiniserveError
from miniserve.instance import child, home
from miniserve.instance.settings import NodeSettings
from miniserve.instance.worker_link import WorkerLink
from miniserve.wire import event_loop
from miniserve.wire.auth import MAGIC, as_server
from miniserve.wire.channel import Channel
from miniserve.wire.link import HANDSHAKE_TIMEOUT_S, Link
from miniserve.wire.messages import Message, RestoreFiles

_LISTEN_BACKLOG = 4096

ProtocolFactory = Callable[[], asyncio.Protocol]

log = logging.getLogger("miniserve")


def main(parent: socket.socket, admin: socket.socket, links: socket.socket) -> NoReturn:
    """Run the controller on sockets that the head's worker holds.

    `parent` leads to that worker, `admin` listens on the admin port, and `links` listens for the
    other processes of the head.
    """
    settings = child.start_up(parent).settings
    try:
        event_loop.run(_serve(settings, parent, admin, links))
    except MiniserveError as error:
        print(error, file=sys.stderr)
    child.exit_now(1)


async def _serve(
    settings: NodeSettings, parent: socket.socket, admin: socket.socket, links: socket.socket
) -> None:
    # The clock reads as the date, so that it can be stored and shown, but it never jumps.
    clock_offset_s = time.time() - time.monotonic()
    store = Store(os.path.join(settings.state_folder, home.STORE_FILE))
    controller = Controller(settings, store, clock_offset_s + time.monotonic(), clock_offset_s)
    mailbox = Mailbox()
    deploys = Deploys(controller, mailbox)
    scaler = None
    if settings.cluster:
        from miniserve.controller.node_scaler import NodeScalerDriver

        scaler = NodeScalerDriver(settings.cluster, controller, mailbox)
    config_file = None
    if settings.config_file:
        from miniserve.controller.config_file import ConfigFile

        config_file = ConfigFile(Path(settings.config_file), controller, mailbox, deploys)

    accept_link = partial(_accept_link, controller, mailbox)
    accept_http = _http_protocol_factory(create_admin_app(controller, mailbox, deploys))
    loop = asyncio.get_running_loop()
    # These must never be closed. That would unlink the path, which the next controller needs.
    link_servers = [await loop.create_unix_server(accept_link, sock=links, backlog=_LISTEN_BACKLOG)]
    await loop.create_server(
        partial(_AdminPortProtocol, accept_link, accept_http),
        sock=admin,
        ssl=settings.credentials.server_tls,
        backlog=_LISTEN_BACKLOG,
    )
    worker = WorkerLink(settings)

    def prepare_step() -> None:
        controller.cluster.now = clock_offset_s + time.monotonic()
        controller.cluster.is_head_worker_hung = worker.is_worker_hung

    async def restore_files() -> None:
        try:
            await mailbox.ask(store.restore_file)
            if not os.path.exists(settings.controller_socket):
                path = settings.controller_socket
                link_servers.append(await loop.create_unix_server(accept_link, path))
        except (OSError, MiniserveError) as error:
            log.error("Cannot restore the controller's files: %s", error)

    def handle_worker_message(message: Message) -> None:
        if isinstance(message, RestoreFiles):
            tasks.start_soon(restore_files)

    # The mailbox never returns. After the last line, the worker ends this process.
    async with anyio.create_task_group() as tasks:
        await worker.open(parent, handle_worker_message)
        tasks.start_soon(mailbox.run, prepare_step, controller.step)
        tasks.start_soon(drop_dead_nodes, controller, mailbox)
        tasks.start_soon(CustomPolicies(controller, mailbox).run, tasks)
        if scaler:
            tasks.start_soon(scaler.run, tasks)
        if config_file:
            tasks.start_soon(config_file.run, scaler.wait_for_first_list if scaler else None)
        while not controller.is_finished:
            await mailbox.next_step()
        if scaler:
            await scaler.remove_all()
        await mailbox.ask(controller.membership.dismiss_all)


def _accept_link(controller: Controller, mailbox: Mailbox) -> Link:
    """The protocol for a connection from a worker or a router."""

    def on_message(channel: Channel, message: Message) -> None:
        mailbox.tell(partial(controller.receive, channel, message))

    def on_disconnect(channel: Channel) -> None:
        mailbox.tell(partial(controller.on_disconnect, channel))

    channel = Channel(on_message, on_disconnect)
    return channel.protocol(as_server(controller.cluster.settings.token))


def _http_protocol_factory(admin_app: ASGIApp) -> ProtocolFactory:
    """Uvicorn's HTTP protocol around the admin API. Links share the port, so it has no Server."""
    config = uvicorn.Config(
        admin_app,
        http=LimitedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    return partial(LimitedHttpProtocol, config, ServerState(), {})


class _AdminPortProtocol(asyncio.Protocol):
    """Hands a connection to the link protocol or to the HTTP protocol, by its first byte."""

    def __init__(self, accept_link: ProtocolFactory, accept_http: ProtocolFactory) -> None:
        self._accept_link = accept_link
        self._accept_http = accept_http

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._timer = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT_S, transport.close)

    def data_received(self, data: bytes) -> None:
        self._timer.cancel()
        protocol = self._accept_link() if data[0] == MAGIC[0] else self._accept_http()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(data)
