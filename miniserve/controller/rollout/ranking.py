"""The ranks of one deployment's replicas. `policy/ranks.py` has the rules."""

from collections import Counter

from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.policy import ranks
from miniserve.wire.messages import Rank


class Ranking:
    """Knows which ranks are held, so that finding a free one needs no search of the replicas."""

    def __init__(self, record: DeploymentRecord) -> None:
        self._record = record
        self._allocator = ranks.Allocator()
        self._held: dict[str, tuple[ranks.Numbers, int]] = {}
        """By the id of a replica: its numbers, and the world size that it was told."""
        self._world_sizes: Counter[int] = Counter()

    def next_rank(self, node_id: str) -> Rank:
        return self._as_rank(self._allocator.lowest_free(node_id))

    def follow(self, replica: Replica) -> None:
        """Call this when a replica's state or rank has changed. A stopping one holds no rank."""
        self.release(replica)
        if replica.node_id and replica.state not in ("leaving", "draining"):
            numbers = _numbers_of(replica)
            self._held[replica.id] = numbers, replica.rank.world_size
            self._allocator.hold(numbers)
            self._world_sizes[replica.rank.world_size] += 1

    def release(self, replica: Replica) -> None:
        if replica.id in self._held:
            numbers, world_size = self._held.pop(replica.id)
            self._allocator.release(numbers)
            self._world_sizes[world_size] -= 1

    def is_settled(self, running_count: int) -> bool:
        """True if `settle` would change nothing."""
        know_target = self._world_sizes[self._record.target]
        return len(self._held) == know_target == running_count and not self._allocator.has_gaps()

    def settle(self, running: list[Replica]) -> list[Replica]:
        """Close the gaps between the ranks, and return the replicas whose rank has changed."""
        changed = []
        new_numbers = ranks.close_gaps([_numbers_of(replica) for replica in running])
        for replica, numbers in zip(running, new_numbers, strict=True):
            if numbers != _numbers_of(replica) or replica.rank.world_size != self._record.target:
                replica.rank = self._as_rank(numbers)
                self.follow(replica)
                changed.append(replica)
        return changed

    def _as_rank(self, numbers: ranks.Numbers) -> Rank:
        return Rank(**numbers._asdict(), world_size=max(1, self._record.target))


def _numbers_of(replica: Replica) -> ranks.Numbers:
    rank = replica.rank
    return ranks.Numbers(replica.node_id, rank.rank, rank.node_rank, rank.local_rank)
