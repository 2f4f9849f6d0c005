"""One node as the controller knows it: its channel, its replicas and its free capacity."""

from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.records import NodeRecord, Replica
from miniserve.policy.placement import NodeCapacity
from miniserve.policy.symptoms import MemoryHistory
from miniserve.spec import full_name
from miniserve.wire.messages import TemplateInfo


class ClusterNode:
    """A node's stored record, with what the controller knows of it only in memory."""

    def __init__(self, record: NodeRecord, now: float) -> None:
        self.record = record
        self.capacity = NodeCapacity(record.id, record.resources, record.seq)
        self.channel: ControlChannel | None = None
        """None while its worker is not connected."""
        self.last_message_at = now
        self.memory_histories: dict[str, MemoryHistory] = {}
        """By the id of a replica."""
        self.silent_since: float | None = None
        """Set while its replicas are `missing`, because its worker has not been heard from."""
        self.draining_since = now
        """When it began to drain, if it has. For a new controller, when that started."""
        self.is_outdated = False
        """True if its provider would now launch it differently, for example with another image."""
        self.leaving_since: float | None = None
        """When its worker was told to end, for example by SIGTERM."""
        self.cpu: dict[str, float] = {}
        """The cores in use by each deployment, from the last heartbeat."""
        self.templates: list[TemplateInfo] = []
        """As in its worker's last report."""
        self.replicas: dict[str, Replica] = {}
        self.orphans: dict[str, Replica | None] = {}
        """Replicas that no deployment owns, by id. They are being stopped.

        An orphan of an abandoned application has its record here, and keeps its reservation until
        it exits. Any other is known only from the worker's report, for example because it was given
        up while the node was cut off. It has None here.
        """

    @property
    def is_silent(self) -> bool:
        return self.silent_since is not None

    @property
    def is_open(self) -> bool:
        """True if new replicas may be placed here. An unknown orphan hides how much is free."""
        is_available = self.channel is not None and not self.record.is_draining
        return is_available and None not in self.orphans.values()

    def count_running(self) -> int:
        return sum(1 for replica in self.replicas.values() if replica.state == "running")

    def count_reserving_orphans(self) -> int:
        return sum(1 for orphan in self.orphans.values() if orphan is not None)

    def add(self, replica: Replica) -> None:
        """Reserve a replica's resources."""
        name = full_name(replica.app, replica.deployment)
        self.capacity.take(name, replica.demand, replica.gpus)
        self.replicas[replica.id] = replica

    def remove(self, replica: Replica) -> None:
        """Release a replica's reservation, if it has one here."""
        if self.replicas.pop(replica.id, None) is not None:
            self._release(replica)

    def make_orphan(self, replica: Replica) -> None:
        self.orphans[replica.id] = self.replicas.pop(replica.id)

    def remove_orphan(self, replica_id: str) -> None:
        orphan = self.orphans.pop(replica_id, None)
        if orphan is not None:
            self._release(orphan)

    def _release(self, replica: Replica) -> None:
        name = full_name(replica.app, replica.deployment)
        self.capacity.release(name, replica.demand, replica.gpus)
