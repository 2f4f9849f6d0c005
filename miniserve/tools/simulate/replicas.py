"""A simulated replica, and the router's choice between the replicas that are ready."""

import bisect
from collections import Counter
from dataclasses import dataclass

from miniserve.policy.placement import Placement
from miniserve.policy.stop_order import Candidate, stop_order
from miniserve.spec import HEAD_NODE


@dataclass(eq=False, slots=True)
class Replica:
    """A replica that has been started."""

    placement: Placement | None
    """None if the simulation has no nodes."""
    sequence: int = 0
    """The order of becoming ready. A newer replica has a higher number."""
    running: int = 0
    """The requests that it is serving."""
    draining_since: float | None = None
    is_gone: bool = False

    @property
    def node_id(self) -> str:
        if self.placement is None:
            return ""
        return self.placement.capacity.node_id


class ReadyReplicas:
    """The replicas that take requests. While a replica is here, only this class sets `running`."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        # Sorted (running, sequence, replica) tuples, so the first is the router's choice. The list
        # is searched three times for each request, and tuples compare faster than a key function.
        self._entries: list[tuple[int, int, Replica]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, replica: Replica) -> None:
        bisect.insort(self._entries, (replica.running, replica.sequence, replica))

    def remove(self, replica: Replica) -> None:
        index = bisect.bisect_left(self._entries, (replica.running, replica.sequence))
        del self._entries[index]

    def take_slot(self) -> Replica | None:
        """Take a slot of the least busy replica, the oldest on a tie. None if all are full."""
        if not self._entries:
            return None
        running, _, replica = self._entries[0]
        if running >= self._slots:
            return None
        del self._entries[0]
        replica.running += 1
        self.add(replica)
        return replica

    def free_slot(self, replica: Replica) -> None:
        self.remove(replica)
        replica.running -= 1
        self.add(replica)

    def in_stop_order(self) -> list[Replica]:
        replicas = [replica for _, _, replica in self._entries]
        replicas_by_node = Counter(replica.node_id for replica in replicas)
        candidates = [
            Candidate(
                placed=True,
                ready=True,
                ready_order=replica.sequence,
                node=replica.node_id,
                on_head=replica.node_id == HEAD_NODE,
                node_replicas=replicas_by_node[replica.node_id],
            )
            for replica in replicas
        ]
        return [replicas[index] for index in stop_order(candidates)]
