"""Chooses the node, and the GPUs on it, for one replica.

`NodeCapacity` keeps count of what is reserved on a node. `place()` picks a node, and `shortage()`
explains why there was none.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from miniserve.policy.resources import (
    Gpus,
    Resources,
    from_units,
    reserved,
    reserved_units,
    to_units,
)


@dataclass
class NodeCapacity:
    """The resources that one node has, and those that are still free."""

    node_id: str
    total: Resources
    seq: int = 0
    """The order in which the node joined. An older node has a lower number."""
    free: dict[str, float] = field(init=False)
    gpus: Gpus = field(init=False)
    replicas: Counter[str] = field(default_factory=Counter)
    """The replicas on the node, by deployment."""
    _used_units: Counter[str] = field(init=False, default_factory=Counter)

    def __post_init__(self) -> None:
        self.free = dict(self.total)
        self.gpus = Gpus.unused(self.total.get("GPU", 0))

    @property
    def usable(self) -> dict[str, float]:
        """`free` as the node scaler needs it, with the GPUs counted by `Gpus.usable`."""
        usable = dict(self.free)
        if self.gpus:
            usable["GPU"] = self.gpus.usable
        return usable

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def has_free(self, resource: str, amount: float) -> bool:
        return reserved_units(resource, amount) <= self._free_units(resource)

    def devices_for(self, demand: Resources) -> list[int] | None:
        """The GPUs that the demand would use on this node, or None if the demand does not fit."""
        if not all(self.has_free(resource, amount) for resource, amount in demand.items()):
            return None
        if not demand.get("GPU"):
            return []
        return self.gpus.best_fit(_reserved_gpus(demand))

    def take(self, deployment: str, demand: Resources, devices: Iterable[int]) -> None:
        """Reserve the resources of one replica."""
        self._count_replicas(deployment, demand, +1)
        self.gpus.take(_reserved_gpus(demand), devices)

    def release(self, deployment: str, demand: Resources, devices: Iterable[int]) -> None:
        """Undo a `take()` that had the same arguments."""
        self._count_replicas(deployment, demand, -1)
        self.gpus.release(_reserved_gpus(demand), devices)

    def _count_replicas(self, deployment: str, demand: Resources, change: int) -> None:
        """Add `change` replicas to the counts of replicas and of used resources."""
        self.replicas[deployment] += change
        if not self.replicas[deployment]:
            del self.replicas[deployment]

        for resource, amount in demand.items():
            self._used_units[resource] += change * reserved_units(resource, amount)
            if self._used_units[resource]:
                self.free[resource] = from_units(self._free_units(resource))
            elif resource in self.total:
                self.free[resource] = self.total[resource]  # As it was given, without rounding.
            else:
                self.free.pop(resource, None)

    def _free_units(self, resource: str) -> int:
        return to_units(self.total.get(resource, 0)) - self._used_units[resource]


def _reserved_gpus(demand: Resources) -> float:
    return reserved(demand).get("GPU", 0)


class Placement(NamedTuple):
    """A node for a replica, and the indexes of the replica's GPUs on it."""

    capacity: NodeCapacity
    devices: list[int]


def place(
    deployment: str,
    demand: Resources,
    capacities: Iterable[NodeCapacity],
    max_per_node: int | None = None,
    saved_s: Mapping[str, float] = {},
) -> Placement | None:
    """The best node for one more replica, or None if none fits. Nothing is reserved yet.

    `saved_s` has the nodes with a template for the replica, and the time that it would save.
    """
    options = []
    for capacity in capacities:
        if max_per_node is not None and capacity.replicas[deployment] >= max_per_node:
            continue
        devices = capacity.devices_for(demand)
        if devices is not None:
            options.append(Placement(capacity, devices))
    if not options:
        return None
    return min(options, key=lambda option: _rank(option.capacity, deployment, demand, saved_s))


def _rank(
    capacity: NodeCapacity, deployment: str, demand: Resources, saved_s: Mapping[str, float]
) -> tuple[float, ...]:
    """The sort key of a node that the demand fits. The lowest wins, and the oldest on a tie."""
    # A node counts as warm if its template saves at least half as much as the best one.
    is_cold = saved_s.get(capacity.node_id, 0) < max(saved_s.values(), default=0) / 2
    if not demand:
        # Replicas that reserve nothing are spread over all nodes.
        return capacity.replicas[deployment], is_cold, capacity.replicas.total(), capacity.seq

    # A replica that needs no GPU takes a GPU node last.
    wastes_gpus = len(capacity.gpus) > 0 and "GPU" not in demand
    # The node with the least free is next (best fit), which lets other nodes become empty.
    gpu_first = sorted(demand, key=lambda resource: (resource != "GPU", resource))
    free_amounts = [capacity.free.get(resource, 0) for resource in gpu_first]
    return wastes_gpus, is_cold, *free_amounts, capacity.seq


def shortage(
    demand: Resources, capacities: Sequence[NodeCapacity], max_per_node: int | None = None
) -> str:
    """Explain why `place()` found no node for the demand."""
    if not capacities:
        return "no node is available"
    if any(capacity.devices_for(demand) is not None for capacity in capacities):
        return f"max_replicas_per_node is {max_per_node}, and every node with room has that many"

    reasons = []
    for resource, amount in demand.items():
        if not any(capacity.has_free(resource, amount) for capacity in capacities):
            most_free = max(capacity.free.get(resource, 0) for capacity in capacities)
            reasons.append(
                f"it needs {amount:g} {resource}, and the most free on a node is {most_free:g}"
            )
    if reasons:
        return "; ".join(reasons)

    amounts = " and ".join(f"{amount:g} {resource}" for resource, amount in demand.items())
    return f"no single node or GPU has {amounts} free"
