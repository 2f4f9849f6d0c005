"""A process's router: its queue for each deployment, and its channel to the controller.

The controller sends routes, and the router sends load reports. No call passes through the
controller, so while it is away the router keeps using the routes that it has. For any other
route it reads the node's copy, in `route_cache.py`.
"""

import asyncio
import os
from collections.abc import Callable

from miniserve.exceptions import DeploymentUnavailableError, MiniserveError
from miniserve.routing.canary import MainQueue, OwnSide
from miniserve.routing.queue import DeploymentQueue
from miniserve.routing.replica_connection import ConnectionToReplica
from miniserve.routing.report_timer import ReportTimer
from miniserve.routing.route_cache import RouteCache
from miniserve.wire.auth import Credentials, LinkRefusedError
from miniserve.wire.channel import Channel
from miniserve.wire.link import Address
from miniserve.wire.messages import (
    DeploymentKey,
    Ejection,
    Endpoint,
    Message,
    Prefixes,
    Route,
    RouteChange,
    RouterHello,
    RouterReport,
    Subscribe,
    ordinary_key,
)
from miniserve.wire.reconnect import stay_connected

# Only the controller starts replicas. After it has been unreachable for this long, calls to a
# deployment with no working replica fail.
_CONTROLLER_TIMEOUT_S = 30
# A controller that works answers a subscription within milliseconds.
_CACHE_AFTER_S = 0.25


class Router:
    """Use it only on the event loop that created it.

    A proxy passes `on_prefixes`, and a replica passes `own_side`.
    """

    def __init__(
        self,
        controller: Address,
        credentials: Credentials,
        node_id: str,
        on_prefixes: Callable[[Prefixes], None] | None = None,
        own_side: OwnSide | None = None,
        cache: RouteCache | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_stale = False
        """True if the router's instance has ended. Another may have started since."""
        self.own_side = own_side
        self._controller_address = controller
        self._credentials = credentials
        self._node_id = node_id
        self._on_prefixes = on_prefixes
        self._is_proxy = on_prefixes is not None
        self._main_queues: dict[DeploymentKey, MainQueue] = {}
        self._queues: dict[DeploymentKey, DeploymentQueue] = {}
        """The main queues, and those of canaries."""
        self._has_queue = asyncio.Event()
        self._controller: Channel | None = None
        self._acked_seq = 0
        self._cache = cache
        self._cache_timer: asyncio.TimerHandle | None = None
        self._is_controller_late = False
        """True from a use of the cache until the controller's next message."""
        self._awaits_prefixes = self._is_proxy
        self._report_timer = ReportTimer(self._send_report)

    @property
    def is_connected(self) -> bool:
        """True while the router has a channel to the controller."""
        return self._controller is not None

    def queue(self, key: DeploymentKey) -> MainQueue:
        """Return the deployment's queue. The first use subscribes to the deployment's routes."""
        queue = self._main_queues.get(key)
        if queue is None:
            queue = MainQueue(key, self._report_timer, self._connect_to_replica, self)
            self._main_queues[key] = queue
            self.subscribe(queue)
        return queue

    def canary_queues(self, key: DeploymentKey) -> list[DeploymentQueue]:
        return [one for one in self._queues.values() if one.key != key == ordinary_key(one.key)]

    def private_queue(self, key: DeploymentKey) -> DeploymentQueue:
        """A queue that gets no routes, and whose load is not reported. Its owner closes it."""
        return DeploymentQueue(key, self._report_timer, self._connect_to_replica)

    def subscribe(self, queue: DeploymentQueue) -> None:
        """Keep a new queue up to date with the routes of its key, and report its load."""
        self._queues[queue.key] = queue
        self._has_queue.set()
        if self._controller is not None:
            self._controller.send(Subscribe(key=queue.key))
        self._read_cache_soon()

    def finish_calls(self, closing_for_s: float, error: MiniserveError) -> bool:
        """For a proxy that is closing: fail the calls that are overdue. True if others remain."""
        has_calls = False
        for queue in self._queues.values():
            if closing_for_s < queue.route.drain_timeout_s:
                has_calls = has_calls or queue.has_calls
            else:
                queue.fail_calls(error)
        return has_calls

    async def run(self) -> None:
        """Stay connected to the controller until cancelled, and then fail every call."""
        if not self._is_proxy:
            # Most replicas never call another deployment, and so need no link to the controller.
            await self._has_queue.wait()
        self._read_cache_soon()
        try:
            await stay_connected(self._connect, self._use_channel, self._on_connect_failure)
        finally:
            self._cache = None
            for queue in self._queues.values():
                queue.close()

    def _connect_to_replica(
        self, queue: DeploymentQueue, endpoint: Endpoint
    ) -> ConnectionToReplica:
        is_local = endpoint.node_id == self._node_id
        address: Address
        if is_local:
            address = endpoint.socket
        elif endpoint.host:
            address = (endpoint.host, endpoint.port)
        else:
            address = (self._controller_host(), endpoint.port)
        return ConnectionToReplica(queue, endpoint.replica_id, address, self._credentials, is_local)

    def _controller_host(self) -> str:
        if isinstance(self._controller_address, str):  # A Unix socket, so it is this machine.
            return "127.0.0.1"
        host, _ = self._controller_address
        return host

    # The node's copy of the routes.

    def _read_cache_soon(self) -> None:
        if self._cache is not None and self._cache_timer is None:
            delay_s = 0 if self._is_controller_late else _CACHE_AFTER_S
            self._cache_timer = self.loop.call_later(delay_s, self._read_cache)

    def _read_cache(self) -> None:
        """Take whatever the controller has not sent yet from the cache. None of it is acked."""
        self._cache_timer = None
        if self._cache is None:
            return
        if self._awaits_prefixes:
            prefixes = self._cache.prefixes()
            if prefixes is not None:
                self._is_controller_late = True
                self._apply_prefixes(prefixes)
        for key, queue in list(self._queues.items()):
            if queue.route.seq == 0:
                route = self._cache.route(key)
                if route is not None:
                    self._is_controller_late = True
                    queue.update(route)

    # The channel to the controller.

    async def _connect(self) -> Channel:
        channel = Channel(self._handle_message)
        return await channel.connect(self._controller_address, self._credentials)

    async def _use_channel(self, channel: Channel) -> None:
        self._controller = channel
        self._acked_seq = 0
        hello = RouterHello(
            node_id=self._node_id,
            pid=os.getpid(),
            is_proxy=self._is_proxy,
            reads_route_changes=True,
        )
        channel.send(hello)
        for key in self._queues:
            channel.send(Subscribe(key=key))
        if self._ejections():
            self._report_timer.report_soon()
        try:
            await channel.closed.wait()
        finally:
            self._controller = None
            channel.close()

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        self._read_cache()
        # A process on a node ends with it, so there the socket's file has only been removed.
        self.is_stale = self._cache is None and self._shows_that_instance_ended(error)
        if self.is_stale or outage_s > _CONTROLLER_TIMEOUT_S:
            reason = f"miniserve is not running, or cannot be reached: {error}"
            for queue in self._queues.values():
                if not queue.has_reachable_replica():
                    queue.fail_queued(DeploymentUnavailableError(reason))

    def _shows_that_instance_ended(self, error: Exception) -> bool:
        if isinstance(error, LinkRefusedError):
            return True
        # The head's worker keeps the Unix socket listening for as long as the instance lives.
        is_unix_socket = isinstance(self._controller_address, str)
        return is_unix_socket and isinstance(error, FileNotFoundError | ConnectionRefusedError)

    def _handle_message(self, channel: Channel, message: Message) -> None:
        if isinstance(message, RouteChange):
            message = message.apply_to(self._queues[message.route.key].route)
        if isinstance(message, Route):
            queue = self._queues.get(message.key) or self.queue(message.key)
            queue.update(message)
        elif isinstance(message, Prefixes):
            self._apply_prefixes(message)
        else:
            return
        self._is_controller_late = False
        # The controller waits for this ack, for example before it stops a replica.
        self._acked_seq = message.seq
        self._report_timer.report_soon()

    def _apply_prefixes(self, prefixes: Prefixes) -> None:
        if self._on_prefixes is not None:
            self._awaits_prefixes = False
            self._on_prefixes(prefixes)

    def _send_report(self, now: float, span_s: float) -> bool:
        """Report the load of the last span. Returns whether there was any."""
        loads = []
        for queue in self._queues.values():
            if queue.outliers.release_held_back():
                queue.dispatch()
            load = queue.take_load(now)
            if load is not None:
                loads.append(load)
        if self._controller is not None:
            report = RouterReport(
                acked=self._acked_seq, span_s=span_s, loads=loads, ejections=self._ejections()
            )
            self._controller.send(report)
        return bool(loads)

    def _ejections(self) -> list[Ejection]:
        ejections = []
        for key, queue in self._queues.items():
            for replica, probation in queue.outliers.ejected.items():
                comparison = probation.comparison
                ejection = Ejection(
                    key=key,
                    replica_id=replica.replica_id,
                    cause=comparison.cause,
                    figures=comparison.describe(),
                )
                ejections.append(ejection)
        return ejections
