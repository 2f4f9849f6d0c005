"""Which replicas go first when there are too many."""

from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    placed: bool
    ready: bool
    age: int
    """A sequence number, higher for the newer: of becoming ready, or else of being asked for."""
    outdated: bool = False
    node: str = ""
    on_head: bool = False
    node_replicas: int = 0
    """Serving replicas of all deployments on its node."""


def stop_order(candidates: Sequence[Candidate]) -> list[int]:
    """Indexes into `candidates`, the first to stop first. Names never decide anything."""
    newest_on: dict[str, int] = {}
    for one in candidates:
        if one.ready:
            newest_on[one.node] = max(newest_on.get(one.node, 0), one.age)

    def rank(index: int) -> tuple[int, ...]:
        one = candidates[index]
        if not one.ready:
            return 0, one.placed, -one.age
        # One node is finished before the next is begun, so that nodes empty and can be removed.
        return 1, not one.outdated, one.on_head, one.node_replicas, -newest_on[one.node], -one.age

    return sorted(range(len(candidates)), key=rank)
