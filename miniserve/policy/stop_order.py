"""Decides which replicas to stop first when a deployment has too many.

The order is:

1. Replicas that have no node, newest first.
2. Replicas that are starting, newest first.
3. Sick replicas, beginning with those that are out of service.
4. Ready replicas on a node that is draining.
5. All other ready replicas.

Ready replicas stop one node at a time, so that nodes become empty and can be removed. The node with
the fewest replicas is first. The head is last, because it is never removed. Within a node, the
newest replica is first. The names of nodes never affect the order.

There is one exception, in the last group. A replica that runs a long call is passed over while an
idle one can stop in its place.
"""

from collections.abc import Sequence
from typing import NamedTuple

from miniserve.config import DeploymentConfig

LONG_CALL_S = 1.0
"""A call that has run this long may run much longer. Most calls end well before."""
MAX_WAIT_FOR_CALLS_S = 3600
"""The longest that an automatic scale-down waits for calls. A WebSocket may never end."""


class Candidate(NamedTuple):
    """What the stop order needs to know about one replica."""

    placed: bool
    ready: bool
    ready_order: int
    """A sequence number that is higher for a newer replica.

    It is the order of becoming ready, or of being created if the replica is not ready.
    """
    on_draining_node: bool = False
    node: str = ""
    on_head: bool = False
    node_replicas: int = 0
    """The serving replicas of all deployments on the replica's node."""
    is_sick: bool = False
    is_out_of_service: bool = False
    awaited_s: float | None = None
    """The age of its oldest call that a caller still waits for. None if it is idle."""
    is_substitute: bool = False
    """True if it was started for a replica whose node was silent."""


def scale_down_waits_for_calls(config: DeploymentConfig) -> bool:
    """True if a replica that the autoscaler removes may first finish its calls."""
    has_timeout = "graceful_shutdown_timeout_s" in config.model_fields_set
    return config.scaling is not None and not has_timeout


def stop_order(candidates: Sequence[Candidate]) -> list[int]:
    """The indexes of `candidates`, beginning with the replica that should stop first."""
    newest_by_node: dict[str, int] = {}
    for candidate in candidates:
        if candidate.ready:
            newest = newest_by_node.get(candidate.node, 0)
            newest_by_node[candidate.node] = max(newest, candidate.ready_order)

    def sort_key(index: int) -> tuple[int, ...]:
        candidate = candidates[index]
        if not candidate.ready:
            return candidate.ready, candidate.placed, -candidate.ready_order
        return (
            candidate.ready,
            not candidate.is_out_of_service,
            not candidate.is_sick,
            not candidate.on_draining_node,
            not candidate.is_substitute,
            candidate.on_head,
            candidate.node_replicas,
            # Breaks a tie between nodes, and so keeps the replicas of each node together.
            -newest_by_node[candidate.node],
            -candidate.ready_order,
        )

    return _pass_over_long_calls(sorted(range(len(candidates)), key=sort_key), candidates)


def _pass_over_long_calls(order: list[int], candidates: Sequence[Candidate]) -> list[int]:
    """Move every idle replica that comes after the first one with a long call ahead of that."""
    for position, index in enumerate(order):
        candidate = candidates[index]
        must_stop = candidate.is_sick or candidate.on_draining_node or candidate.is_substitute
        if (candidate.awaited_s or 0) >= LONG_CALL_S and not must_stop:
            rest = sorted(order[position:], key=lambda i: candidates[i].awaited_s is not None)
            return order[:position] + rest
    return order
