"""A simulated request and replica, and the router's choice between the replicas that are ready."""

import bisect
from collections import Counter
from dataclasses import dataclass, field

from miniserve.policy.placement import Placement
from miniserve.policy.priority import Headroom
from miniserve.policy.stop_order import Candidate, stop_order
from miniserve.spec import HEAD_NODE


@dataclass(eq=False, slots=True)
class Request:
    """One line of the trace."""

    id: int
    """The request's position in the trace."""
    arrived_at: float
    duration_s: float
    priority: int
    is_patient: bool = False
    replica: "Replica | None" = None
    sent_at: float = 0.0
    started_at: float | None = None
    """Later than `sent_at` if the request waited for a batch."""
    has_ended: bool = False


@dataclass(eq=False, slots=True)
class Replica:
    """A replica that has been started."""

    placement: Placement | None
    """None if the simulation has no nodes."""
    sequence: int = 0
    """The order of becoming ready. A newer replica has a higher number."""
    requests: dict[Request, None] = field(default_factory=dict)
    """An ordered set of the requests that it is serving, oldest first."""
    headroom: Headroom = field(default_factory=Headroom)
    draining_since: float | None = None
    is_gone: bool = False

    @property
    def node_id(self) -> str:
        if self.placement is None:
            return ""
        return self.placement.capacity.node_id

    def admits(self, priority: int, slots: int, now: float) -> bool:
        """Whether a request may take a slot, or the free ones are kept for a higher priority."""
        held = sum(request.priority <= priority for request in self.requests)
        return len(self.requests) < slots and held < self.headroom.slots_for(priority, slots, now)

    def awaited_s(self, now: float) -> float | None:
        """The age of its oldest request, or None if it is idle."""
        for request in self.requests:
            return now - request.sent_at
        return None


class ReadyReplicas:
    """The replicas that take requests. Only this class changes a replica's `requests`."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.keeps_headroom = False
        """False if all requests have one priority, so that no slot is ever kept free."""
        # Sorted (running, sequence, replica) tuples, so the first is the router's choice. The list
        # is searched three times for each request, and tuples compare faster than a key function.
        self._entries: list[tuple[int, int, Replica]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, replica: Replica) -> None:
        bisect.insort(self._entries, (len(replica.requests), replica.sequence, replica))

    def remove(self, replica: Replica) -> None:
        index = bisect.bisect_left(self._entries, (len(replica.requests), replica.sequence))
        del self._entries[index]

    @property
    def has_free_slot(self) -> bool:
        return bool(self._entries) and self._entries[0][0] < self.slots

    def choose(self, priority: int, now: float) -> Replica | None:
        """The least busy replica that admits the priority. There must be a free slot."""
        for _, _, replica in self._entries:
            if not self.keeps_headroom or replica.admits(priority, self.slots, now):
                return replica
        return None

    def start(self, request: Request, replica: Replica) -> None:
        self.remove(replica)
        replica.requests[request] = None
        self.add(replica)
        if self.keeps_headroom:
            replica.headroom.record_start(request.priority, request.sent_at)

    def finish(self, request: Request, replica: Replica, now: float) -> None:
        """Free a slot. The replica may be draining."""
        is_ready = replica.draining_since is None
        if is_ready:
            self.remove(replica)
        del replica.requests[request]
        if is_ready:
            self.add(replica)
        if self.keeps_headroom:
            replica.headroom.record_end(request.priority, now - request.sent_at, now)

    def in_stop_order(self, now: float) -> list[Replica]:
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
                awaited_s=replica.awaited_s(now),
            )
            for replica in replicas
        ]
        return [replicas[index] for index in stop_order(candidates)]
