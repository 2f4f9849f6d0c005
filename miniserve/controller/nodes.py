"""One node, as the controller knows it."""

from dataclasses import dataclass, field

from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.records import NodeRecord, Replica
from miniserve.policy.placement import NodeCapacity
from miniserve.spec import full_name


@dataclass(eq=False)
class ClusterNode:
    record: NodeRecord
    heard_at: float
    channel: ControlChannel | None = None
    leaving_since: float | None = None
    """Set when its worker has been told to end."""
    replicas: dict[str, Replica] = field(default_factory=dict)
    strays: set[str] = field(default_factory=set)
    """Replicas given up while it was cut off. Until they exit, its free room is unknown."""
    abandoned: dict[str, Replica] = field(default_factory=dict)
    """Stopping replicas that no deployment owns. Each keeps its reservation until it exits."""
    cpu: dict[str, float] = field(default_factory=dict)
    capacity: NodeCapacity = field(init=False)

    def __post_init__(self) -> None:
        self.capacity = NodeCapacity(self.record.id, self.record.resources, self.record.seq)

    def count_running(self) -> int:
        return sum(replica.state == "running" for replica in self.replicas.values())

    def add(self, replica: Replica) -> None:
        self.capacity.take(full_name(replica.app, replica.deployment), replica.demand, replica.gpus)
        self.replicas[replica.id] = replica

    def remove(self, replica: Replica) -> None:
        """Release the replica's reservation, if it has one here."""
        if self.replicas.pop(replica.id, None) or self.abandoned.pop(replica.id, None):
            name = full_name(replica.app, replica.deployment)
            self.capacity.release(name, replica.demand, replica.gpus)
