"""Numbering a deployment's replicas, its nodes, and its replicas on each node, all from 0.

A new replica takes the lowest free numbers, so a successor inherits its predecessor's. Once the
deployment has settled, numbers that are too high move into the gaps, and the others stay.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Numbers(NamedTuple):
    node: str
    rank: int
    node_rank: int
    local_rank: int


class _HeldNumbers:
    """Numbers in use. Two holders may have the same one, as after a canary."""

    def __init__(self) -> None:
        self.count = 0
        self._holders: Counter[int] = Counter()
        self._bits = 0
        """Bit n is set if n is held."""

    def hold(self, number: int) -> None:
        self.count += 1
        self._holders[number] += 1
        self._bits |= 1 << number

    def release(self, number: int) -> None:
        self.count -= 1
        self._holders[number] -= 1
        if not self._holders[number]:
            del self._holders[number]
            self._bits ^= 1 << number

    def lowest_free(self) -> int:
        # Adding 1 carries up to the lowest bit that is not set.
        return (~self._bits & (self._bits + 1)).bit_length() - 1

    def has_gaps(self) -> bool:
        return self._bits != (1 << self.count) - 1


class Allocator:
    """The numbers that a deployment's replicas hold."""

    def __init__(self) -> None:
        self._ranks = _HeldNumbers()
        self._node_ranks = _HeldNumbers()
        self._local_ranks: defaultdict[str, _HeldNumbers] = defaultdict(_HeldNumbers)
        self._ranks_of_node: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """For each node, how many of its replicas have each node rank. Normally all have one."""

    def lowest_free(self, node: str) -> Numbers:
        """The numbers for a new replica on the node. They are not held yet."""
        rank = self._ranks.lowest_free()
        if node not in self._local_ranks:
            return Numbers(node, rank, self._node_ranks.lowest_free(), 0)
        node_rank = next(reversed(self._ranks_of_node[node]))
        return Numbers(node, rank, node_rank, self._local_ranks[node].lowest_free())

    def hold(self, numbers: Numbers) -> None:
        self._ranks.hold(numbers.rank)
        self._local_ranks[numbers.node].hold(numbers.local_rank)
        of_node = self._ranks_of_node[numbers.node]
        if numbers.node_rank not in of_node:
            self._node_ranks.hold(numbers.node_rank)
        of_node[numbers.node_rank] += 1

    def release(self, numbers: Numbers) -> None:
        self._ranks.release(numbers.rank)
        self._local_ranks[numbers.node].release(numbers.local_rank)
        of_node = self._ranks_of_node[numbers.node]
        of_node[numbers.node_rank] -= 1
        if not of_node[numbers.node_rank]:
            del of_node[numbers.node_rank]
            self._node_ranks.release(numbers.node_rank)
        if not of_node:
            del self._ranks_of_node[numbers.node]
            del self._local_ranks[numbers.node]

    def has_gaps(self) -> bool:
        """True if `close_gaps` would change some of the held numbers."""
        if self._node_ranks.count != len(self._local_ranks):
            return True
        sets = (self._ranks, self._node_ranks, *self._local_ranks.values())
        return any(numbers.has_gaps() for numbers in sets)


def close_gaps(replicas: Sequence[Numbers]) -> list[Numbers]:
    rank_by_node = {one.node: one.node_rank for one in replicas}
    rank_by_node = dict(zip(rank_by_node, _compact(list(rank_by_node.values())), strict=True))
    old_local_ranks = defaultdict(list)
    for one in replicas:
        old_local_ranks[one.node].append(one.local_rank)
    local_ranks = {node: iter(_compact(old)) for node, old in old_local_ranks.items()}
    ranks = _compact([one.rank for one in replicas])
    return [
        Numbers(one.node, rank, rank_by_node[one.node], next(local_ranks[one.node]))
        for one, rank in zip(replicas, ranks, strict=True)
    ]


def _compact(numbers: list[int]) -> list[int]:
    """Of two that are equal, as after a canary, the first stays."""
    gaps = iter(sorted(set(range(len(numbers))) - set(numbers)))
    unclaimed = set(range(len(numbers)))
    compact = []
    for number in numbers:
        compact.append(number if number in unclaimed else next(gaps))
        unclaimed.discard(number)
    return compact
