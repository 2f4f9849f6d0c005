"""Packs waiting replicas onto nodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from miniserve.policy.resources import Resources

if TYPE_CHECKING:
    from miniserve.policy.nodes import Node, NodeType

Shape = tuple[tuple[str, float], ...]

# In binary floats 0.3 / 0.1 is just under 3.
_SLACK = 1e-9


def fits(demand: Iterable[tuple[str, float]], free: Resources) -> bool:
    return bool(_fill(free, {tuple(item for item in demand if item[1]): 1}))


class Backlog:
    """The demand that has no node yet, by shape, in the order in which it gets room."""

    def __init__(self, demand: Iterable[tuple[Shape, int]], types: Mapping[str, NodeType]) -> None:
        counts: Counter[Shape] = Counter()
        for items, count in demand:
            if not all(0 <= amount < math.inf for _, amount in items):
                raise ValueError(f"a demand's amounts must be 0 or more, got {dict(items)}")
            counts[tuple(sorted(item for item in items if item[1]))] += count
        self._types = types
        self._fitting = {
            shape: [name for name, kind in types.items() if fits(shape, kind.resources)]
            for shape in counts
        }
        self.left = {shape: counts[shape] for shape in sorted(+counts, key=self._rank)}

    def _rank(self, shape: Shape) -> tuple[object, ...]:
        """GPUs first, then what has the least choice of types, then the largest."""
        amounts = dict(shape)
        offers = [self._types[name].resources for name in self._fitting[shape]]
        size = max((need / offers[0][name] for name, need in shape), default=0) if offers else 0
        return "GPU" not in amounts, len(offers), -size, -amounts.get("CPU", 0), shape

    def infeasible(self) -> list[tuple[Shape, int]]:
        return [(shape, count) for shape, count in self.left.items() if not self._fitting[shape]]

    def plan(self, nodes: list[Node]) -> dict[str, int]:
        """Give the demand the room on `nodes`, and return the new nodes for the rest, by type."""
        have = Counter(node.type for node in nodes)
        rooms = Counter(tuple(node.free.items()) for node in nodes)
        needed: Counter[str] = Counter()
        for name, kind in self._types.items():
            if (short := min(kind.min_nodes, kind.max_nodes) - have[name]) > 0:
                needed[name] = short
                rooms[tuple(kind.resources.items())] += short
        # Plain, small nodes first, which leaves the others to the demand that needs them.
        for room in sorted(rooms, key=lambda room: _size(dict(room))):
            self.place(dict(room), rooms[room])

        spare = {name: t.max_nodes - have[name] - needed[name] for name, t in self._types.items()}
        for shape in list(self.left):
            offers = {name: self._types[name].resources for name in self._fitting[shape]}
            while shape in self.left and (names := [name for name in offers if spare[name] > 0]):
                fillings = {name: _fill(offers[name], self.left) for name in names}
                best = max(names, key=lambda name: _merit(offers[name], fillings[name]))
                count = self._repeat(fillings[best], spare[best])
                needed[best] += count
                spare[best] -= count
        return dict(needed)

    def place(self, free: Resources, nodes: int = 1) -> bool:
        """Take out what fits on that many equal nodes, and say whether anything did."""
        unused = nodes
        while unused and self.left and (filling := _fill(free, self.left)):
            unused -= self._repeat(filling, unused)
        return unused < nodes

    def _repeat(self, filling: dict[Shape, int], most: int) -> int:
        nodes = min(most, *(self.left[shape] // count for shape, count in filling.items()))
        for shape, count in filling.items():
            self.left[shape] -= nodes * count
            if not self.left[shape]:
                del self.left[shape]
        return nodes


def _fill(resources: Resources, demand: Mapping[Shape, int]) -> dict[Shape, int]:
    """How many of each shape one node takes."""
    free, filling = dict(resources), {}
    gpus = _Gpus(free.get("GPU", 0))
    for shape, waiting in demand.items():
        room: float = waiting
        for name, need in shape:
            if (times := free.get(name, 0) / need + _SLACK) < room:
                room = times
                if room < 1:
                    break
        else:
            if count := gpus.take(dict(shape).get("GPU", 0), int(room)):
                filling[shape] = count
                for name, need in shape:
                    free[name] -= need * count
    return filling


class _Gpus:
    """A fraction must fit within one device: two GPUs hold two replicas of 0.6, not three."""

    def __init__(self, free: float) -> None:
        self.whole = int(free + _SLACK)
        self.parts = [max(0.0, free - self.whole)]

    def take(self, need: float, most: int) -> int:
        if not need:
            return most
        if need >= 1:
            count = min(most, self.whole // math.ceil(need))
            self.whole -= count * math.ceil(need)
            return count
        count = index = 0
        while count < most and (index < len(self.parts) or self.whole):
            if index == len(self.parts):
                self.whole -= 1
                self.parts.append(1.0)
            more = int(min(most - count, self.parts[index] / need + _SLACK))
            self.parts[index] -= more * need
            count, index = count + more, index + 1
        return count


def _size(resources: Resources) -> tuple[float, ...]:
    return resources.get("GPU", 0), len(resources), resources.get("CPU", 0), sum(resources.values())


def _merit(resources: Resources, filling: Mapping[Shape, int]) -> tuple[object, ...]:
    """No idle GPUs, then the fullest node, then the one that takes most, then the smallest."""
    used = {name: 0.0 for name, amount in resources.items() if amount}
    for shape, count in filling.items():
        for name, need in shape:
            used[name] += need * count / resources[name]
    mean = sum(used.values()) / max(1, len(used))
    smallness = [-part for part in _size(resources)]
    return round(used.get("GPU", 2), 6), round(mean, 6), sum(filling.values()), smallness
