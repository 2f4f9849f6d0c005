"""The worker's link to the controller: connecting, the hello, and heartbeats.

Replicas go on serving while the link is down. Messages to the controller are dropped meanwhile,
because the hello that opens the next link describes the whole node again.
"""

import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NoReturn

import anyio

from miniserve.exceptions import MiniserveError
from miniserve.instance.settings import NodeSettings
from miniserve.wire.auth import LinkRefusedError
from miniserve.wire.channel import Channel
from miniserve.wire.messages import FetchBlob, Heartbeat, Message, NodeHello
from miniserve.wire.reconnect import stay_connected
from miniserve.worker.replicas import ReplicaProcess
from miniserve.worker.state import NodeState

_HEARTBEAT_S = 0.5
_JOIN_TIMEOUT_S = 60
"""How long a new node tries to reach the head. A node that has joined never gives up."""
_LEAVE_TIMEOUT_S = 3
"""A leaving node that has had no controller for this long stops without waiting for Shutdown."""
_FETCH_TIMEOUT_S = 300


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

    def send(self, message: Message) -> None:
        """Send a message, or drop it if the link is down."""
        if self._channel:
            self._channel.send(message)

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
        channel = Channel(self._on_message)
        return await channel.connect(self._settings.controller_address, self._settings.credentials)

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        head = self._settings.join
        is_final = isinstance(error, LinkRefusedError) or outage_s > _JOIN_TIMEOUT_S
        if head and is_final and not self._state.has_joined:
            host, port = head
            self._state.fail(f"cannot join {host}:{port}: {error!s}")
        elif self._state.is_leaving and outage_s > _LEAVE_TIMEOUT_S:
            self._state.stop()

    async def _use(self, channel: Channel) -> None:
        """Describe the node on a new link, and wait until that link closes."""
        if not self._settings.is_head and not self._settings.admin_host:
            # Replicas listen on the address by which this node reaches the head.
            self._settings.admin_host = channel.link.transport.get_extra_info("sockname")[0]
        self._channel = channel
        channel.send(self._hello())
        for replica in self._replicas.values():
            if replica.metrics:
                channel.send(replica.metrics)
        await channel.closed.wait()
        self._channel = None

    def _hello(self) -> NodeHello:
        settings = self._settings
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
        )

    def _advertised_host(self) -> str:
        """Where routers reach this node's replicas. Empty if they listen on every address."""
        if self._settings.advertise_host:
            return self._settings.advertise_host
        if self._settings.admin_host in ("0.0.0.0", "::"):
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
