"""What a client sees when a frame of an unknown kind names its request or its WebSocket.

The proxy and the replica run on the test's own loop, and are joined by a real link.
"""

import asyncio
import contextlib
from functools import partial

import pytest
import sniffio
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from miniserve.instance.settings import NodeSettings
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.http1 import Connection
from miniserve.proxy.prefixes import PrefixEntry, PrefixTable
from miniserve.proxy.state import ProxyState
from miniserve.replica.slots import Slots
from miniserve.wire import frames
from tests.routing.in_process import TOKEN, Deployment, until
from tests.support.raw_http import head

UNKNOWN = 99


class Stack:
    """A proxy and a replica with one slot. A call to any path but /ok runs until cancelled."""

    def __init__(self):
        self.port = 0
        self.link = None
        self.exchange = None
        self.deployment = Deployment()
        self.slots = Slots(1, TOKEN)
        self.slots.handlers[frames.HTTP] = self._answer
        self.slots.handlers[frames.WEBSOCKET] = self._answer

    async def _answer(self, exchange):
        if exchange.start.path_and_query == b"/ok":
            return 200, (), b"ok"
        if exchange.start.path_and_query == b"/begun":
            status = 200 if exchange.start.kind == frames.HTTP else 101
            exchange.send(frames.make_head(exchange.call_id, status, ()))
            await exchange.send_data(b"first", 5)
        self.exchange = exchange
        return await asyncio.Future()

    async def send_unknown_frame(self, sender):
        await until(lambda: self.exchange)
        frame = (UNKNOWN, self.exchange.call_id)
        if sender == "replica":
            self.exchange.send(frame)
        else:
            self.link.send(frame)

    @contextlib.asynccontextmanager
    async def get(self, target):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(head(target, "Connection: close"))
            yield reader

    async def open_websocket(self, target):
        return await connect(f"ws://127.0.0.1:{self.port}{target}", proxy=None)

    async def assert_slot_is_freed_on_the_same_link(self):
        async with self.get("/ok") as reader:
            assert (await reader.read()).endswith(b"\r\n\r\nok")
        assert self.exchange.is_cancelled
        assert self.link.is_open


@contextlib.asynccontextmanager
async def running_stack(home):
    stack = Stack()
    async with stack.deployment as deployment, asyncio.timeout(20):
        await deployment.add(stack.slots.accept)
        proxy = ProxyState(NodeSettings(home=str(home), token=TOKEN))
        proxy.prefixes = PrefixTable([PrefixEntry("/", deployment.queue)])
        accept = partial(Connection, proxy, ConnectionSet(proxy))
        server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        deployment.callback(server.close)
        stack.port = server.sockets[0].getsockname()[1]
        stack.link = deployment.queue.pool.candidates[0].link
        yield stack


@pytest.fixture(autouse=True)
def as_in_a_replica(monkeypatch):
    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # See wire/event_loop.py.


@pytest.mark.parametrize(("sender", "status"), [("replica", 502), ("router", 500)])
async def test_an_unanswered_request_gets_an_error(tmp_path, sender, status):
    async with running_stack(tmp_path) as stack, stack.get("/held") as reader:
        await stack.send_unknown_frame(sender)
        assert (await reader.read()).startswith(b"HTTP/1.1 %d " % status)
        await stack.assert_slot_is_freed_on_the_same_link()


@pytest.mark.parametrize("sender", ["replica", "router"])
async def test_a_streamed_response_ends_without_its_last_chunk(tmp_path, sender):
    async with running_stack(tmp_path) as stack, stack.get("/begun") as reader:
        await reader.readuntil(b"first\r\n")
        await stack.send_unknown_frame(sender)
        assert await reader.read() == b""
        await stack.assert_slot_is_freed_on_the_same_link()


@pytest.mark.parametrize(("sender", "status"), [("replica", 502), ("router", 500)])
async def test_a_websocket_handshake_gets_an_error(tmp_path, sender, status):
    async with running_stack(tmp_path) as stack:
        opening = asyncio.create_task(stack.open_websocket("/held"))
        await stack.send_unknown_frame(sender)
        with pytest.raises(InvalidStatus) as refused:
            await opening
        assert refused.value.response.status_code == status
        await stack.assert_slot_is_freed_on_the_same_link()


@pytest.mark.parametrize("sender", ["replica", "router"])
async def test_an_open_websocket_closes_with_1011(tmp_path, sender):
    async with running_stack(tmp_path) as stack, await stack.open_websocket("/begun") as socket:
        assert await socket.recv() == b"first"
        await stack.send_unknown_frame(sender)
        with pytest.raises(ConnectionClosed) as closed:
            await socket.recv()
        assert closed.value.rcvd.code == 1011
        await stack.assert_slot_is_freed_on_the_same_link()
