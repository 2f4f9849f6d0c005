"""What every application in the controller works with: the time, nodes, routers and store."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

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
_ROUTERS_RETURN_S = 1.5
_UNOWNED_DRAIN_S = 20


class RecordEvent(Protocol):
    """`Cluster.record_event`, with the application and the deployment filled in."""

    def __call__(
        self, kind: EventKind, message: str, *, old: int | None = None, new: int | None = None
    ) -> Event: ...


class Cluster:
    def __init__(self, settings: NodeSettings, store: Store, now: float) -> None:
        self.settings = settings
        self.store = store
        self.now = self.started_at = now
        self.is_dirty = True
        """Something has changed that a pass should act on."""
        self.is_closing = False
        self.record = next(iter(store.load(InstanceRecord)), InstanceRecord())
        self.nodes = {record.id: ClusterNode(record, now) for record in store.load(NodeRecord)}
        self.routers = Routers(self.send)
        self.events = deque(sorted(store.load(Event), key=lambda event: event.id))
        self.can_launch_node_for: Callable[[Resources], bool] = lambda demand: False
        """Whether a node that fits the demand can be launched."""
        self.http_options = self.record.http_options.with_overrides(
            settings.http_options.model_dump()
        )
        if self.record.http_options_set_in == settings.folder:
            self.set_http_options(self.record.http_options)
        self._outbox: list[tuple[ControlChannel, Message]] = []

    @property
    def have_routers_reconnected(self) -> bool:
        """Routers need a moment to find a new controller. Until then, silence means nothing."""
        return self.now - self.started_at > _ROUTERS_RETURN_S

    def set_http_options(self, options: HTTPOptions) -> None:
        self.record.http_options, self.record.http_options_set_in = options, self.settings.folder
        self.store.put(self.record)
        self.http_options = self.settings.http_options.with_overrides(options.model_dump())

    def send(self, channel: ControlChannel | None, message: Message) -> None:
        """It leaves after the commit, so a new controller knows of every command's subject."""
        if channel is not None:
            self._outbox.append((channel, message))

    def stop_unowned(self, node: ClusterNode, replica_id: str) -> None:
        """Stop a replica that no deployment owns."""
        self.send(node.channel, StopReplica(replica_id=replica_id, timeout_s=_UNOWNED_DRAIN_S))

    def abandon_replicas(self, app: str) -> None:
        """Stop every replica of an application, without running any of its logic."""
        for node in self.nodes.values():
            for replica in [one for one in node.replicas.values() if one.app == app]:
                self.store.delete(replica)
                if replica.state == "unplaced":  # Its worker was never told to start it.
                    node.remove(replica)
                else:
                    node.abandoned[replica.id] = node.replicas.pop(replica.id)
                    self.stop_unowned(node, replica.id)

    def flush(self) -> None:
        self.store.commit()
        outbox, self._outbox = self._outbox, []
        for channel, message in outbox:
            channel.send(message)

    def next_age(self) -> int:
        self.record.sequence += 1
        self.store.put(self.record)
        return self.record.sequence

    def next_replica_id(self, deployment: str) -> str:
        self.record.replica_number += 1
        self.store.put(self.record)
        return f"{deployment}-{self.record.replica_number}"

    def open_capacities(self) -> list[NodeCapacity]:
        reachable = (node for node in self.nodes.values() if node.channel)
        return [node.capacity for node in reachable if not (node.record.is_draining or node.strays)]

    def spare_cpus(self) -> float:
        """The cores that nothing has reserved, here and on nodes yet to launch."""
        cpus = sum(room.free.get("CPU", 0) for room in self.open_capacities())
        for name, kind in self.settings.cluster.node_types.items() if self.settings.cluster else ():
            joined = sum(node.record.type == name for node in self.nodes.values())
            cpus += max(0, kind.max_nodes - joined) * kind.resources.get("CPU", 0)
        return cpus

    def record_event(self, kind: EventKind, message: str, **details: Any) -> Event:
        number = self.events[-1].id + 1 if self.events else 1
        event = Event(id=number, time=self.now, kind=kind, message=message, **details)
        self.events.append(event)
        self.store.put(event)
        if len(self.events) > KEPT_EVENTS:
            self.store.delete(self.events.popleft())
        return event
