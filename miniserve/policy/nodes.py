"""Which nodes to launch for the replicas that have no room.

Equal demands and equal nodes are counted, not listed. One node is filled, hardest demand first,
and that filling is repeated for as long as the counts allow. So past one pass over the input, the
cost follows the number of different shapes, whatever the length of the backlog.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from operator import methodcaller

from miniserve.policy.backlog import Backlog
from miniserve.policy.resources import Resources

__all__ = ["LaunchPlan", "Node", "NodeType", "nodes_to_launch"]


@dataclass(frozen=True, slots=True)
class NodeType:
    """A kind of node that may be launched."""

    resources: Resources
    max_nodes: int
    min_nodes: int = 0


@dataclass(frozen=True, slots=True)
class Node:
    """A node that runs, or is on its way. One of an unknown type is capacity all the same."""

    type: str
    free: Resources
    launching: bool = False


@dataclass(frozen=True, slots=True)
class LaunchPlan:
    needed: dict[str, int]
    """New nodes by type, for all the demand that `max_nodes` leaves room for."""
    launch: dict[str, int]
    """The part of them that the throttle lets start now."""
    infeasible: list[dict[str, float]]
    """The demands that have no room, and that no type fits."""


def nodes_to_launch(
    demand: Iterable[Resources],
    nodes: Iterable[Node],
    node_types: Mapping[str, NodeType],
    upscaling_speed: float = 0.2,
) -> LaunchPlan:
    """Plan the nodes for `demand`, which holds what each waiting replica reserves."""
    counted = Counter(map(tuple, map(methodcaller("items"), demand)))
    backlog = Backlog(counted.items(), node_types)
    nodes = list(nodes)
    needed = backlog.plan(nodes)
    infeasible = [dict(shape) for shape, count in backlog.infeasible() for _ in range(count)]
    return LaunchPlan(needed, throttle(needed, nodes, upscaling_speed), infeasible)


def throttle(needed: Mapping[str, int], nodes: list[Node], speed: float) -> dict[str, int]:
    """What may start now. Types take turns, so that a long wait for one starves no other."""
    pending = sum(node.launching for node in nodes)
    # Through str: in binary floats, 0.29 * 100 floors to 28.
    limit = Decimal(str(speed)) * (len(nodes) - pending) if len(nodes) > pending else 0
    allowed = int(min(max(5, limit) - pending, sum(needed.values())))
    launch = dict.fromkeys(needed, 0)
    while allowed > 0:
        short = [name for name in needed if launch[name] < needed[name]][:allowed]
        turn = allowed // len(short)
        for name in short:
            more = min(turn, needed[name] - launch[name])
            launch[name] += more
            allowed -= more
    return {name: count for name, count in launch.items() if count}
