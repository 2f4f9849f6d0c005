"""Packs waiting replicas onto nodes, for the launch plan in `nodes.py` and for the node scaler.

Replicas with equal demands have the same *shape*, and are counted, not listed. One node is filled,
starting with the shape that is hardest to place (first fit decreasing). That *filling* is then
repeated on equal nodes for as long as the counts allow. So the cost depends on the number of
different shapes, and not on the number of replicas.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from miniserve.policy.resources import FIT_TOLERANCE, Gpus, Resources

Shape = tuple[tuple[str, float], ...]
"""One replica's demand in a form that can be a dict key, such as `(("CPU", 2), ("GPU", 1))`."""

Filling = dict[Shape, int]
"""How many replicas of each shape one node takes."""

# Utilizations are compared at this many decimals, so that float error does not break a tie.
_UTILIZATION_DECIMALS = 6


class Backlog:
    """The replicas that have no node yet. Placing a replica removes it from the backlog."""

    def __init__(
        self, demand: Iterable[tuple[Shape, int]], type_resources: Mapping[str, Resources]
    ) -> None:
        """`demand` has shapes and their counts. `type_resources` has what each node type offers."""
        counts: Counter[Shape] = Counter()
        for amounts, count in demand:
            if not all(0 <= amount < math.inf for _, amount in amounts):
                raise ValueError(f"a demand's amounts must be 0 or more, got {dict(amounts)}")
            counts[_normalize(amounts)] += count

        self._type_resources = type_resources
        self._fitting_types = {shape: self._types_that_fit(shape) for shape in counts}
        shapes = [shape for shape, count in counts.items() if count > 0]
        shapes.sort(key=self._packing_order)
        self.waiting = {shape: counts[shape] for shape in shapes}
        """The replicas that are left, by shape, in the order in which they are placed."""

    def infeasible(self) -> dict[Shape, int]:
        """The part of `waiting` that fits no node type."""
        return {
            shape: count for shape, count in self.waiting.items() if not self._fitting_types[shape]
        }

    def place(self, free: Resources, node_count: int = 1) -> bool:
        """Place replicas on `node_count` nodes that each have `free`. Return whether any fitted."""
        unused_nodes = node_count
        while unused_nodes and self.waiting:
            filling = _fill_node(free, self.waiting)
            if not filling:
                break
            unused_nodes -= self._repeat(filling, unused_nodes)
        return unused_nodes < node_count

    def place_on_new_nodes(self, max_new_nodes: Mapping[str, int]) -> Counter[str]:
        """Place replicas on new nodes, within a limit for each type. Return the nodes by type."""
        new_nodes: Counter[str] = Counter()
        for shape in list(self.waiting):
            while shape in self.waiting:
                fillings = {
                    name: _fill_node(self._type_resources[name], self.waiting)
                    for name in self._fitting_types[shape]
                    if new_nodes[name] < max_new_nodes[name]
                }
                if not fillings:
                    break
                best_type = self._best_type(fillings)
                allowed = max_new_nodes[best_type] - new_nodes[best_type]
                new_nodes[best_type] += self._repeat(fillings[best_type], allowed)
        return new_nodes

    def _repeat(self, filling: Filling, max_nodes: int) -> int:
        """Apply a filling to as many nodes as the waiting replicas allow. Return how many nodes.

        The count is rounded down. With 10 replicas waiting, a filling of 4 applies to 2 nodes, and
        the other 2 replicas are left for the next filling.
        """
        node_count = max_nodes
        for shape, per_node in filling.items():
            node_count = min(node_count, self.waiting[shape] // per_node)

        for shape, per_node in filling.items():
            self.waiting[shape] -= node_count * per_node
            if not self.waiting[shape]:
                del self.waiting[shape]
        return node_count

    def _types_that_fit(self, shape: Shape) -> list[str]:
        return [
            name
            for name, resources in self._type_resources.items()
            if _fill_node(resources, {shape: 1})
        ]

    def _packing_order(self, shape: Shape) -> tuple[object, ...]:
        """The sort key of a shape: GPU demand, then the fewest types that fit, then the largest."""
        amounts = dict(shape)
        fitting_types = self._fitting_types[shape]
        # A shape's size is the largest share that it takes of any resource of a node.
        size = 0.0
        if fitting_types:
            resources = self._type_resources[fitting_types[0]]
            size = max((amount / resources[name] for name, amount in shape), default=0)
        return "GPU" not in amounts, len(fitting_types), -size, -amounts.get("CPU", 0), shape

    def _best_type(self, fillings: Mapping[str, Filling]) -> str:
        return max(fillings, key=lambda name: _score(self._type_resources[name], fillings[name]))


def fits(demand: Resources, free: Resources) -> bool:
    """Whether one replica with this demand fits on a node."""
    return bool(_fill_node(free, {_normalize(demand.items()): 1}))


def node_size(resources: Resources) -> tuple[float, ...]:
    """The sort key that puts small, plain nodes before large ones and those with GPUs."""
    return resources.get("GPU", 0), len(resources), resources.get("CPU", 0), sum(resources.values())


def _normalize(amounts: Iterable[tuple[str, float]]) -> Shape:
    """Sort the amounts and drop the zeros, so that equal demands have equal shapes."""
    return tuple(sorted([(name, amount) for name, amount in amounts if amount]))


def _fill_node(resources: Resources, waiting: Mapping[Shape, int]) -> Filling:
    """Fill one node with as many replicas of each shape as fit, in the order of `waiting`."""
    free = dict(resources)
    gpus = None  # Listing the devices is skipped until a shape that needs them fits otherwise.
    filling = {}
    for shape, waiting_count in waiting.items():
        # Planning spends most of its time in this loop. Most shapes do not fit, so it ends early.
        fitting: float = waiting_count
        for name, amount in shape:
            fitting_this_resource = free.get(name, 0) / amount + FIT_TOLERANCE
            if fitting_this_resource < fitting:
                fitting = fitting_this_resource
                if fitting < 1:
                    break
        if fitting < 1:
            continue

        count = int(fitting)
        gpu_amount = dict(shape).get("GPU")
        if gpu_amount:
            if gpus is None:
                gpus = Gpus.from_usable(resources["GPU"])
            count = gpus.fill(gpu_amount, count)
        if count:
            filling[shape] = count
            for name, amount in shape:
                free[name] -= amount * count
    return filling


def _score(resources: Resources, filling: Filling) -> tuple[object, ...]:
    """How good it is to launch a node with `resources` for `filling`. The highest score wins.

    A node without GPUs is best, and then the one with the fewest idle GPUs. Ties go to the fullest
    node, then to the one that takes the most replicas, and then to the smallest.
    """
    utilization = {name: 0.0 for name, amount in resources.items() if amount}
    for shape, count in filling.items():
        for name, amount in shape:
            utilization[name] += amount * count / resources[name]
    mean_utilization = sum(utilization.values()) / max(1, len(utilization))

    return (
        "GPU" not in utilization,
        round(utilization.get("GPU", 0), _UTILIZATION_DECIMALS),
        round(mean_utilization, _UTILIZATION_DECIMALS),
        sum(filling.values()),
        [-part for part in node_size(resources)],
    )
