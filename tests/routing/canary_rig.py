"""A scripted controller and in-process replicas, joined to real routers by real sockets."""

import asyncio
import contextlib
import itertools

from miniserve.replica.slots import Slots
from miniserve.routing import payloads
from miniserve.routing.router import Router
from miniserve.wire import frames
from miniserve.wire.auth import Credentials, as_server
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    CanarySplit,
    Endpoint,
    Route,
    RouterReport,
    Subscribe,
    canary_key,
)
from tests.routing.in_process import KEY, TOKEN, until

CANARY_ID = 7
CANARY_KEY = canary_key(KEY)


class Replica:
    """Answers with its name. While `gate` is clear, it holds each call."""

    def __init__(self, name, limit):
        self.name = name
        self.starts = []
        self.gate = asyncio.Event()
        self.gate.set()
        self.endpoint = None
        self.slots = Slots(limit, TOKEN)
        for kind in frames.START_KINDS:
            self.slots.handlers[kind] = self._answer

    async def _answer(self, exchange):
        self.starts.append(exchange.start)
        await self.gate.wait()
        if exchange.start.kind == frames.METHOD:
            return payloads.pack(self.name)
        return 200, (), self.name.encode()

    @property
    def pins(self):
        """What each call has carried."""
        return [start.meta.get(frames.PINS, {}) for start in self.starts]


class Rig(contextlib.AsyncExitStack):
    """A controller for one router. It publishes what the test says, and answers subscriptions."""

    def __init__(self):
        super().__init__()
        self.address = None
        self.routes = {}
        self.subscribed = set()
        self.reports = []
        self._channel = None
        self._server = None
        self._seq = itertools.count(1)

    async def __aenter__(self):
        await self.enter_async_context(asyncio.timeout(20))
        self._server = await self._listen(self._accept)
        self.address = self._server.sockets[0].getsockname()
        return self

    async def _listen(self, accept):
        server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        self.callback(server.close)
        return server

    def _accept(self):
        return Channel(self._on_message).protocol(as_server(TOKEN))

    def _on_message(self, channel, message):
        self._channel = channel
        if isinstance(message, RouterReport):
            self.reports.append(message)
        elif isinstance(message, Subscribe):
            self.subscribed.add(message.key)
            if message.key in self.routes:
                self._send(self.routes[message.key])

    def _send(self, message):
        seq = next(self._seq)
        self._channel.send(message.model_copy(update={"seq": seq}))
        return seq

    def run(self, router):
        task = asyncio.create_task(router.run())
        self.push_async_callback(asyncio.wait, [task])
        self.callback(task.cancel)
        return router

    def router(self, own_side=None):
        return self.run(Router(self.address, Credentials(TOKEN), "here", own_side=own_side))

    async def replica(self, name, limit=100):
        replica = Replica(name, limit)
        server = await self._listen(replica.slots.accept)
        _, port = server.sockets[0].getsockname()
        replica.endpoint = Endpoint(
            replica_id=name, node_id="there", socket="", host="127.0.0.1", port=port, version=name
        )
        return replica

    async def send(self, message):
        """Send a message, and wait for its ack."""
        await until(lambda: self._channel)
        seq = self._send(message)
        await until(lambda: self.reports and self.reports[-1].acked >= seq)

    async def publish(self, key, *replicas, **fields):
        fields.setdefault("max_ongoing_requests", 100)
        endpoints = [replica.endpoint for replica in replicas]
        self.routes[key] = Route(key=key, replicas=endpoints, **fields)
        if key in self.subscribed:
            await self.send(self.routes[key])

    async def withdraw(self, key):
        await self.publish(key, unavailable=f"Application {key[0]} has no deployment {key[1]}.")

    def go_down(self):
        self._server.close()
        self._channel.close()


def split(share, canary_id=CANARY_ID, has_replicas=True):
    return CanarySplit(id=canary_id, share=share, has_replicas=has_replicas)
