"""Plans which nodes to launch for the replicas that fit on no running node.

The names in `__all__` are public. A plan is made in three steps:

1. Place the waiting replicas on the nodes that exist, or that `min_nodes` calls for.
2. Choose new nodes for the rest, within `max_nodes`.
3. Throttle the launches to `upscaling_speed`.

The packing itself is in `backlog.py`. Equal demands and equal nodes are counted, not listed, so
after one pass over the input the cost depends only on how many different ones there are.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from miniserve.policy.backlog import Backlog, node_size
from miniserve.policy.resources import Resources

__all__ = ["LaunchPlan", "Node", "NodeType", "nodes_to_launch"]

# The launches that may be pending at any speed. A share of the running nodes alone would keep a
# small or empty cluster from growing.
_MIN_PENDING_LAUNCHES = 5


@dataclass(frozen=True, slots=True)
class NodeType:
    """A kind of node that may be launched, with what one such node offers."""

    resources: Resources
    max_nodes: int
    min_nodes: int = 0


@dataclass(frozen=True, slots=True)
class Node:
    """A node that is running or launching. Its free resources count even if its type is unknown."""

    type: str
    free: Resources
    launching: bool = False


@dataclass(frozen=True, slots=True)
class LaunchPlan:
    """The result of `nodes_to_launch()`."""

    needed: dict[str, int]
    """The new nodes, by type, for all of the demand that `max_nodes` allows."""
    launch: dict[str, int]
    """The part of `needed` that the throttle allows to start now."""
    infeasible: list[dict[str, float]]
    """The demands that fit neither an existing node nor any node type."""


def nodes_to_launch(
    demand: Iterable[Resources],
    nodes: Iterable[Node],
    node_types: Mapping[str, NodeType],
    upscaling_speed: float = 0.2,
) -> LaunchPlan:
    """Plan the nodes for `demand`, which has the resources of each waiting replica."""
    nodes = list(nodes)
    shape_counts = Counter(tuple(resources.items()) for resources in demand)
    type_resources = {name: node_type.resources for name, node_type in node_types.items()}
    backlog = Backlog(shape_counts.items(), type_resources)

    needed = plan_new_nodes(backlog, nodes, node_types)
    launch = throttle(needed, nodes, upscaling_speed)
    infeasible: list[dict[str, float]] = []
    for shape, count in backlog.infeasible().items():
        infeasible.extend(dict(shape) for _ in range(count))
    return LaunchPlan(needed, launch, infeasible)


def plan_new_nodes(
    backlog: Backlog, nodes: Sequence[Node], node_types: Mapping[str, NodeType]
) -> dict[str, int]:
    """Place the backlog on `nodes` and then on new nodes. Return the new nodes by type."""
    existing = Counter(node.type for node in nodes)
    nodes_by_free = Counter(tuple(node.free.items()) for node in nodes)

    needed: Counter[str] = Counter()
    for name, node_type in node_types.items():
        below_minimum = min(node_type.min_nodes, node_type.max_nodes) - existing[name]
        if below_minimum > 0:
            needed[name] = below_minimum
            nodes_by_free[tuple(node_type.resources.items())] += below_minimum

    # Small, plain nodes are filled first, which leaves the others to the demand that needs them.
    for free in sorted(nodes_by_free, key=lambda free: node_size(dict(free))):
        backlog.place(dict(free), nodes_by_free[free])

    max_new_nodes = {
        name: node_type.max_nodes - existing[name] - needed[name]
        for name, node_type in node_types.items()
    }
    needed.update(backlog.place_on_new_nodes(max_new_nodes))
    return dict(needed)


def throttle(needed: Mapping[str, int], nodes: Sequence[Node], speed: float) -> dict[str, int]:
    """The part of `needed` that may be launched now.

    The limit on pending launches is `speed` times the running nodes, rounded down, and at least 5.
    At a speed of 0.2, 34 running nodes allow 6. If 2 are pending already, 4 more may start.
    """
    pending = sum(1 for node in nodes if node.launching)
    running = len(nodes) - pending
    max_pending = Decimal(_MIN_PENDING_LAUNCHES)
    if running:  # The speed may be infinite, and infinity times zero is undefined.
        # Through str: in binary floats, 0.29 * 100 floors to 28.
        max_pending = max(max_pending, Decimal(str(speed)) * running)
    allowed = min(max_pending - pending, Decimal(sum(needed.values())))
    return _share_launches(int(allowed), needed)


def _share_launches(allowed: int, needed: Mapping[str, int]) -> dict[str, int]:
    """Divide the launches evenly between the types, so that a large need starves no other type.

    Earlier types get the remainder: 5 launches for two types that both need more give 3 and 2.
    """
    launch = dict.fromkeys(needed, 0)
    while allowed > 0:
        unmet_types = [name for name in needed if launch[name] < needed[name]]
        share = max(1, allowed // len(unmet_types))
        for name in unmet_types:
            count = min(share, needed[name] - launch[name], allowed)
            launch[name] += count
            allowed -= count
    return {name: count for name, count in launch.items() if count}
