"""A process's router: it learns routes from the controller, and reports load to it."""

import asyncio
import os
from collections.abc import Callable
from time import monotonic

from miniserve.exceptions import DeploymentUnavailableError
from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.routing.queue import DeploymentQueue
from miniserve.routing.replica_connection import Peer
from miniserve.wire.auth import Credentials, LinkRefusedError
from miniserve.wire.channel import Channel
from miniserve.wire.link import Address
from miniserve.wire.messages import (
    DeploymentKey,
    Endpoint,
    Message,
    Prefixes,
    Route,
    RouterHello,
    RouterReport,
    Subscribe,
)
from miniserve.wire.reconnect import stay_connected

# Without a controller no replica will be started, so calls that have none stop waiting.
_CONTROLLER_PATIENCE_S = 30
_NOBODY_THERE = (FileNotFoundError, ConnectionRefusedError)


class Router:
    """It lives on one loop. While the controller is away, it goes by the routes that it has."""

    def __init__(
        self,
        controller: Address,
        credentials: Credentials,
        node_id: str,
        on_prefixes: Callable[[Prefixes], None] | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_reporting = False
        self.is_stale = False
        """Its instance has ended, though another may have started since."""
        self._address = controller
        self._credentials = credentials
        self._hello = RouterHello(node_id=node_id, pid=os.getpid(), is_proxy=bool(on_prefixes))
        self._on_prefixes = on_prefixes
        self._queues: dict[DeploymentKey, DeploymentQueue] = {}
        self._controller: Channel | None = None
        self._is_needed = asyncio.Event()
        self._acked = 0
        self._span_began = monotonic()
        self._is_report_due = False

    def queue(self, key: DeploymentKey) -> DeploymentQueue:
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = DeploymentQueue(self, key)
            self._is_needed.set()
            if self._controller:
                self._controller.send(Subscribe(key=key))
        return queue

    def reach(self, queue: DeploymentQueue, endpoint: Endpoint) -> Peer:
        is_local = endpoint.node_id == self._hello.node_id
        head = "127.0.0.1" if isinstance(self._address, str) else self._address[0]
        address = endpoint.socket if is_local else (endpoint.host or head, endpoint.port)
        return Peer(queue, endpoint.replica_id, address, self._credentials, is_local)

    async def run(self) -> None:
        if not self._hello.is_proxy:
            await self._is_needed.wait()  # Most replicas never call another.
        try:
            await stay_connected(self._connect, self._use_channel, self._on_connect_failure)
        finally:
            for queue in self._queues.values():
                queue.close()

    async def _connect(self) -> Channel:
        return await Channel(self._receive).connect(self._address, self._credentials)

    async def _use_channel(self, channel: Channel) -> None:
        self._controller = channel
        self._acked = 0
        channel.send(self._hello)
        for key in self._queues:
            channel.send(Subscribe(key=key))
        try:
            await channel.closed.wait()
        finally:
            self._controller = None
            channel.close()

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        # The head's worker keeps its socket listening for as long as the instance lives.
        is_gone = isinstance(self._address, str) and isinstance(error, _NOBODY_THERE)
        self.is_stale = is_gone or isinstance(error, LinkRefusedError)
        if self.is_stale or outage_s > _CONTROLLER_PATIENCE_S:
            self._give_up(f"miniserve is not running, or cannot be reached: {error}")

    def _give_up(self, reason: str) -> None:
        for queue in self._queues.values():
            if not any(peer.is_open or peer.calls for peer in queue.pool.members):
                queue.fail_waiting(DeploymentUnavailableError(reason))

    def _receive(self, channel: Channel, message: Message) -> None:
        if isinstance(message, Route):
            self.queue(message.key).update(message)
        elif isinstance(message, Prefixes) and self._on_prefixes:
            self._on_prefixes(message)
        else:
            return
        self._acked = message.seq
        self.report_soon()

    def begin_reporting(self) -> None:
        self.is_reporting = True
        self._span_began = monotonic()
        self.loop.call_later(TICK_S, self._tick)

    def report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            self.loop.call_soon(self._report)

    def _tick(self) -> None:
        # The last report of a busy spell is empty: that is how the controller learns of idleness.
        self.is_reporting = self._report()
        if self.is_reporting:
            self.loop.call_later(TICK_S, self._tick)

    def _report(self) -> bool:
        self._is_report_due = False
        now = monotonic()
        loads = [load for queue in self._queues.values() if (load := queue.load(now))]
        span_s, self._span_began = now - self._span_began, now
        if self._controller:
            self._controller.send(RouterReport(acked=self._acked, span_s=span_s, loads=loads))
        return bool(loads)
