"""A router and replicas on the test's own loop, joined by real sockets and with no controller."""

import asyncio
import contextlib

from miniserve._context import RequestContext
from miniserve.handle import DeploymentResponse
from miniserve.replica.slots import Slots
from miniserve.routing import payloads
from miniserve.routing.method_call import MethodCall
from miniserve.routing.router import Router
from miniserve.wire.auth import Credentials
from miniserve.wire.frames import METHOD
from miniserve.wire.messages import Endpoint, Route

TOKEN = "token"
KEY = ("app", "Model")


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


def replica(handler, limit=1):
    slots = Slots(limit, TOKEN)
    slots.handlers[METHOD] = handler
    return slots


class Deployment(contextlib.AsyncExitStack):
    """One deployment as a router sees it."""

    def __init__(self):
        super().__init__()
        self.router = Router("", Credentials(TOKEN), "here")
        self.router._report_timer.is_ticking = True  # A report would reset the figures.
        self.queue = self.router.queue(KEY)
        self.endpoints = []
        self.callback(self.queue.close)

    async def add(self, accept, version="", **route):
        """Listen with the protocol factory `accept`, and wait until the router has connected."""
        server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        self.callback(server.close)
        address = {"socket": "", "host": "127.0.0.1", "port": server.sockets[0].getsockname()[1]}
        seq = len(self.endpoints) + 1
        endpoint = Endpoint(replica_id=f"r{seq}", node_id="there", version=version, **address)
        self.endpoints.append(endpoint)
        self.queue.update(Route(key=KEY, seq=seq, replicas=self.endpoints, **route))
        await until(lambda: not any(each.is_connecting for each in self.queue.pool.candidates))

    def call(self, meta=None):
        call = MethodCall(self.router, "id", "", "", "__call__", False, payloads.pack({}), {})
        if meta:
            call.meta = meta
        call.begin(KEY, RequestContext())
        return DeploymentResponse(call)
