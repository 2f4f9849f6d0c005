"""The worker's link to the controller: connecting, the hello, and heartbeats.

Replicas go on serving while the link is down. Messages to the controller are dropped meanwhile,
because the hello that opens the next link describes the whole node again.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NoReturn

import anyio

from miniserve import __version__
from miniserve.exceptions import MiniserveError
from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import LinkRefusedError
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    FetchBlob,
    Heartbeat,
    Message,
    NodeEvent,
    NodeHello,
    Ping,
    Welcome,
)
from miniserve.wire.reconnect import stay_connected
from miniserve.worker.replicas import ReplicaProcess
from miniserve.worker.state import NodeState

_HEARTBEAT_S = 0.5
_JOIN_TIMEOUT_S = 60
"""How long a new node tries to reach the head. A node that has joined never gives up."""
_LEAVE_TIMEOUT_S = 3
"""A leaving node that has had no controller for this long stops without waiting for Shutdown."""
_FETCH_TIMEOUT_S = 300
_EVENT_TIMEOUT_S = 5
_MAX_QUEUED_EVENTS = 50

log = logging.getLogger("miniserve")


class ControllerLink:
    """Stays connected to the controller, and passes each of its messages to `on_message`."""

    def __init__(
        self,
        settings: NodeSettings,
        state: NodeState,
        replicas: Mapping[str, ReplicaProcess],
        on_message: Callable[[Channel, Message], None],
    ) -> None:
        self._settings = settings
        self._state = state
        self._replicas = replicas
        """The worker's own mapping, which the worker keeps up to date."""
        self._on_message = on_message
        self._incarnation = uuid.uuid4().hex
        self._channel: Channel | None = None
        self._is_connected = asyncio.Event()
        self._events: asyncio.Queue[str] = asyncio.Queue(_MAX_QUEUED_EVENTS)
        self._controller_answers_pings = False
        self._is_head_name_unknown = False
        """On Kubernetes, that shows that the instance's manifests have been deleted."""
        self._silent_s = 0.0
        """While the node is leaving: the time since the last message, or since the link closed."""

    def send(self, message: Message) -> None:
        """Send a message, or drop it if the link is down."""
        if self._channel:
            self._channel.send(message)

    def record_event(self, sentence: str) -> None:
        """Log a warning, and have the controller record it once it can be reached."""
        log.warning("%s", sentence)
        with contextlib.suppress(asyncio.QueueFull):
            self._events.put_nowait(sentence)

    async def send_events(self) -> NoReturn:
        while True:
            event = NodeEvent(message=await self._events.get())
            while not await self._try_to_send(event):
                await anyio.sleep(_HEARTBEAT_S)

    async def _try_to_send(self, event: NodeEvent) -> bool:
        await self._is_connected.wait()
        if self._channel is None:
            return False
        try:
            # An older controller never answers, and a paused one reads the event later.
            with contextlib.suppress(TimeoutError):
                await self._channel.ask(event, _EVENT_TIMEOUT_S)
        except ConnectionError:
            return False
        return True

    async def stop_if_left_alone(self) -> None:
        """Stop a leaving node whose controller is away or hangs, and so cannot send Shutdown."""
        await self._state.wait_until_leaving()
        while self._silent_s < self._patience_s():
            await anyio.sleep(_HEARTBEAT_S)
            self._silent_s += _HEARTBEAT_S  # Counted in steps, which leaves out a pause of our own.
            self.send(Ping())
        self._state.stop()

    def _patience_s(self) -> float:
        settings = self._settings
        patience_s: float = _LEAVE_TIMEOUT_S
        if self._channel is not None:
            if not self._controller_answers_pings:
                return math.inf
            # Its own worker replaces a hung controller first.
            patience_s += 1.5 * settings.hang_timeout_s
        is_pod = settings.node_type is not None and settings.exit_with is None
        if is_pod and self._replicas and not self._is_head_name_unknown:
            # The head's pod may be evicted together with this one, and returns soon.
            patience_s = max(patience_s, settings.drain_timeout_s / 2)
        return patience_s

    async def fetch_blob(self, digest: str) -> bytes:
        if self._channel is None:
            raise MiniserveError("the controller is away, so the code cannot be fetched.")
        blob: bytes = await self._channel.ask(FetchBlob(digest=digest), _FETCH_TIMEOUT_S)
        return blob

    async def run(self) -> None:
        """Connect, and reconnect whenever the link closes, until the node stops."""
        await stay_connected(
            self._connect, self._use, self._on_connect_failure, lambda: self._state.is_stopping
        )

    async def _connect(self) -> Channel:
        channel = Channel(self._handle_message)
        return await channel.connect(self._settings.controller_address, self._settings.credentials)

    def _handle_message(self, channel: Channel, message: Message) -> None:
        self._silent_s = 0
        if isinstance(message, Welcome):
            self._is_head_name_unknown = False
            self._controller_answers_pings = message.answers_pings
        self._on_message(channel, message)

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        # Not only EAI_NONAME: a cluster's DNS that has no upstream reports a temporary failure.
        self._is_head_name_unknown = isinstance(error, socket.gaierror)
        head = self._settings.join
        is_final = isinstance(error, LinkRefusedError) or outage_s > _JOIN_TIMEOUT_S
        if head and is_final and not self._state.has_joined:
            host, port = head
            self._state.fail(f"cannot join {host}:{port}: {error!s}")

    async def _use(self, channel: Channel) -> None:
        """Describe the node on a new link, and wait until that link closes."""
        if not self._settings.is_head and not self._settings.admin_host:
            self._settings.admin_host = self._host_for_replicas(channel)
        self._channel = channel
        self._is_connected.set()
        channel.send(self._hello())
        for replica in self._replicas.values():
            if replica.metrics:
                channel.send(replica.metrics)
        await channel.closed.wait()
        self._channel = None
        self._is_connected.clear()
        self._silent_s = 0

    def _host_for_replicas(self, channel: Channel) -> str:
        """The advertised address if this machine has it, or else the one that leads to the head."""
        advertised = self._settings.advertise_host
        if advertised:
            for family in (socket.AF_INET, socket.AF_INET6):
                with contextlib.suppress(OSError), socket.socket(family) as trial:
                    socket.inet_pton(family, advertised)  # Other nodes resolve a name themselves.
                    trial.bind((advertised, 0))
                    return advertised
        host: str = channel.link.transport.get_extra_info("sockname")[0]
        return host

    def _hello(self) -> NodeHello:
        settings = self._settings
        leaving_for_s = 0.0
        if self._state.leaving_since is not None:
            leaving_for_s = anyio.current_time() - self._state.leaving_since
        return NodeHello(
            node_id=settings.node_id,
            incarnation=self._incarnation,
            node_type=settings.node_type,
            resources=settings.resources,
            host=self._advertised_host(),
            pid=os.getpid(),
            http_port=settings.http_options.port,
            is_leaving=self._state.is_leaving,
            replicas=[replica.report for replica in self._replicas.values()],
            release=__version__,
            drain_timeout_s=settings.drain_timeout_s,
            leaving_for_s=leaving_for_s,
            keeps_routes=True,
            reads_route_changes=True,
        )

    def _advertised_host(self) -> str:
        """Where routers reach this node's replicas. Empty if they listen on every address."""
        if self._settings.advertise_host:
            return self._settings.advertise_host
        if self._settings.admin_host in home.WILDCARDS:
            return ""
        return self._settings.admin_host

    async def send_heartbeats(self) -> NoReturn:
        """Show that the node is alive, and report how much CPU its replicas use."""
        was_busy = False
        while True:
            await anyio.sleep(_HEARTBEAT_S)
            cores = self._sample_cores_by_deployment()
            is_busy = bool(cores)
            # The head counts as alive while its link is open. When it is idle it sends nothing
            # after the first empty report, which lets the controller sleep.
            if is_busy or was_busy or not self._settings.is_head:
                self.send(Heartbeat(cpu=cores))
            was_busy = is_busy

    def _sample_cores_by_deployment(self) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for replica in self._replicas.values():
            cores = replica.sample_cores()
            if cores:
                totals[replica.deployment_full_name] += cores
        return totals
