"""Numbering a deployment's replicas, its nodes, and its replicas on each node, all from 0.

A new replica takes the lowest free numbers, so a successor inherits its predecessor's. Once the
deployment has settled, numbers that are too high move into the gaps, and the others stay.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Numbers(NamedTuple):
    node: str
    rank: int
    node_rank: int
    local_rank: int


class _FreeNumbers:
    def __init__(self) -> None:
        self.taken: set[int] = set()
        self._candidates = itertools.count()

    def take(self) -> int:
        number = next(one for one in self._candidates if one not in self.taken)
        self.taken.add(number)
        return number


class Allocator:
    def __init__(self, existing: Iterable[Numbers]) -> None:
        self._ranks = _FreeNumbers()
        self._node_ranks = _FreeNumbers()
        self._rank_by_node: dict[str, int] = {}
        self._local_ranks: defaultdict[str, _FreeNumbers] = defaultdict(_FreeNumbers)
        for one in existing:
            self._ranks.taken.add(one.rank)
            self._node_ranks.taken.add(one.node_rank)
            self._rank_by_node[one.node] = one.node_rank
            self._local_ranks[one.node].taken.add(one.local_rank)

    def take(self, node: str) -> Numbers:
        if node not in self._rank_by_node:
            self._rank_by_node[node] = self._node_ranks.take()
        local_rank = self._local_ranks[node].take()
        return Numbers(node, self._ranks.take(), self._rank_by_node[node], local_rank)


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
