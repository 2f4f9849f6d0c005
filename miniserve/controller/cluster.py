"""The state that all parts of the controller share: the time, nodes, routers, events and store."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from miniserve.config import HTTPOptions
from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Event, EventKind, InstanceRecord, NodeRecord
from miniserve.controller.routers import Routers
from miniserve.controller.store import Store
from miniserve.instance.settings import NodeSettings
from miniserve.policy.placement import NodeCapacity
from miniserve.policy.resources import Resources
from miniserve.wire.messages import Message, StopReplica

KEPT_EVENTS = 1000

# How long routers may need to find a new controller.
_ROUTERS_RECONNECT_S = 1.5
# An orphan has no spec to take graceful_shutdown_timeout_s from.
_ORPHAN_DRAIN_S = 20
# Two readings of the offset between the clocks never agree exactly.
_MIN_CLOCK_STEP_S = 0.1


class RecordEvent(Protocol):
    """`Cluster.record_event`, with the application and the deployment filled in."""

    def __call__(
        self, kind: EventKind, message: str, *, old: int | None = None, new: int | None = None
    ) -> Event: ...


class Cluster:
    """The shared state, and the outbox that holds messages back until the store has committed."""

    def __init__(
        self, settings: NodeSettings, store: Store, now: float, clock_offset_s: float = 0
    ) -> None:
        self.settings = settings
        self.store = store
        self.now = now
        """The time of the present step. The controller's logic never reads a clock."""
        self.started_at = now
        """When this controller started."""
        self.is_dirty = True
        """True if something has changed that the next pass should act on."""
        self.is_closing = False
        self.closing_since = 0.0
        self.is_finishing_requests = False
        """True in the first stage of closing. See `closing.py`."""
        self.is_head_worker_hung = False
        self.awaited_apps: list[str] = []
        """The applications with a route prefix in the instance's config file."""
        self.is_config_pending = False
        """True until the first attempt to apply that file has ended."""
        self.config_error = ""
        """Why the instance's config file was not applied, if it was not."""
        self.launch_obstacles: dict[str, str] = {}
        """Why a launched node has not joined, by its id."""
        self.are_launches_failing = False
        self.record = next(iter(store.load(InstanceRecord)), InstanceRecord())
        self.nodes = {record.id: ClusterNode(record, now) for record in store.load(NodeRecord)}
        self.routers = Routers(self.send)
        self.events = deque(sorted(store.load(Event), key=lambda event: event.id))
        self.can_launch_node_for: Callable[[Resources], bool] = lambda demand: False
        """Whether a node that fits a demand can be launched. The node scaler replaces this."""
        self._outbox: list[tuple[ControlChannel, Message]] = []

        self.clock_shift_s = 0.0
        """How far the wall clock was stepped since the last controller. See `stored_times.py`."""
        shift_s = clock_offset_s - self.record.clock_offset_s
        if self.record.clock_set_in == settings.folder and abs(shift_s) > _MIN_CLOCK_STEP_S:
            self.clock_shift_s = shift_s
        self.record.clock_offset_s = clock_offset_s
        self.record.clock_set_in = settings.folder
        store.put(self.record)

        # Stored HTTP options win over the instance's flags only if they were set after the flags.
        stored = self.record.http_options
        if self.record.http_options_set_in == settings.folder:
            self.http_options = settings.http_options.with_overrides(stored.model_dump())
        else:
            self.http_options = stored.with_overrides(settings.http_options.model_dump())

    @property
    def have_routers_reconnected(self) -> bool:
        """False while routers may still be looking for this controller."""
        return self.now - self.started_at > _ROUTERS_RECONNECT_S

    def begin_closing(self) -> None:
        if not self.is_closing:
            self.is_closing = True
            self.closing_since = self.now
            self.is_finishing_requests = True
            self.is_dirty = True

    def set_http_options(self, options: HTTPOptions) -> None:
        self.record.http_options = options
        self.record.http_options_set_in = self.settings.folder
        self.store.put(self.record)
        self.http_options = self.settings.http_options.with_overrides(options.model_dump())

    # Messages and events

    def send(self, channel: ControlChannel | None, message: Message) -> None:
        """Queue a message until `flush`. Without a channel, it is dropped."""
        if channel is not None:
            self._outbox.append((channel, message))

    def flush(self) -> None:
        """Commit, and only then send. So a later controller knows of all that was commanded."""
        self.store.commit()
        outbox = self._outbox
        self._outbox = []
        for channel, message in outbox:
            channel.send(message)

    def record_event(
        self,
        kind: EventKind,
        message: str,
        *,
        app: str | None = None,
        deployment: str | None = None,
        old: int | None = None,
        new: int | None = None,
    ) -> Event:
        last_id = self.events[-1].id if self.events else 0
        event = Event(
            id=last_id + 1,
            time=self.now,
            kind=kind,
            message=message,
            app=app,
            deployment=deployment,
            old=old,
            new=new,
        )
        self.events.append(event)
        self.store.put(event)
        if len(self.events) > KEPT_EVENTS:
            self.store.delete(self.events.popleft())
        return event

    # Counters

    def next_sequence(self) -> int:
        self.record.sequence += 1
        self.store.put(self.record)
        return self.record.sequence

    def next_replica_id(self, deployment: str) -> str:
        self.record.replica_number += 1
        self.store.put(self.record)
        return f"{deployment}-{self.record.replica_number}"

    # Capacity

    def open_capacities(self) -> list[NodeCapacity]:
        """The capacity of each node that new replicas may be placed on."""
        nodes = self.nodes.values()
        return [node.capacity for node in nodes if node.is_open and not self.is_avoided(node)]

    def is_avoided(self, node: ClusterNode) -> bool:
        """An outdated node may lack new code's libraries, so it is used only if launches fail."""
        return node.is_outdated and not self.are_launches_failing

    def spare_cpus(self) -> float:
        """The cores that nothing has reserved, on the open nodes and on nodes yet to launch."""
        cpus = sum(capacity.free.get("CPU", 0) for capacity in self.open_capacities())
        if self.settings.cluster is None:
            return cpus
        for name, node_type in self.settings.cluster.node_types.items():
            joined = sum(1 for node in self.nodes.values() if node.record.type == name)
            cpus += max(0, node_type.max_nodes - joined) * node_type.resources.get("CPU", 0)
        return cpus

    # Orphans

    def orphan_replicas(self, app: str) -> None:
        """Stop every replica of an application, without running any of the application's logic."""
        for node in self.nodes.values():
            replicas = [replica for replica in node.replicas.values() if replica.app == app]
            for replica in replicas:
                self.store.delete(replica)
                if replica.state == "unplaced":  # Its worker was never told to start it.
                    node.remove(replica)
                else:
                    node.make_orphan(replica)
                    self.stop_orphan(node, replica.id)

    def stop_orphan(self, node: ClusterNode, replica_id: str) -> None:
        self.send(node.channel, StopReplica(replica_id=replica_id, timeout_s=_ORPHAN_DRAIN_S))
