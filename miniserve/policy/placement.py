"""Which node, and which of its GPUs, a replica gets."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from miniserve.policy.resources import _UNITS_IN_ONE, Resources, _units, _units_needed

# A node's GPUs are listed one by one, so a mistyped count must not exhaust the memory.
_MAX_GPUS = 1024


@dataclass
class NodeCapacity:
    """What one node has, and what is left of it."""

    node_id: str
    total: Resources
    seq: int = 0
    """The order of joining."""
    free: dict[str, float] = field(init=False)
    gpus: list[float] = field(init=False)
    """The free share of each GPU: two halves on different devices do not make a whole."""
    replicas: Counter[str] = field(default_factory=Counter)
    """How many of each deployment it holds."""
    _used_units: Counter[str] = field(init=False, default_factory=Counter)

    def __post_init__(self) -> None:
        self.free = dict(self.total)
        self.gpus = [1.0] * int(min(self.total.get("GPU", 0), _MAX_GPUS))

    @property
    def usable(self) -> dict[str, float]:
        """`free`, with GPUs as the untouched devices plus the largest remainder."""
        gpus = self.gpus.count(1) + max((share for share in self.gpus if share < 1), default=0)
        return self.free | ({"GPU": gpus} if self.gpus else {})

    def copy(self) -> "NodeCapacity":
        return copy.deepcopy(self)

    def has_free(self, resource: str, amount: float) -> bool:
        return _units_needed(resource, amount) <= self._free_units(resource)

    def _free_units(self, resource: str) -> int:
        return _units(self.total.get(resource, 0)) - self._used_units[resource]

    def devices_for(self, demand: Resources) -> list[int] | None:
        """The GPUs that the demand would use here, or None if it does not fit."""
        if not all(self.has_free(name, need) for name, need in demand.items()):
            return None
        wanted = demand.get("GPU", 0)
        if not wanted:
            return []
        share = _units(min(wanted, 1)) / _UNITS_IN_ONE
        count = math.ceil(wanted)
        fullest_first = sorted((left, gpu) for gpu, left in enumerate(self.gpus) if left >= share)
        if len(fullest_first) < count:
            return None
        return [gpu for _, gpu in fullest_first[:count]]

    def take(self, deployment: str, demand: Resources, devices: Iterable[int]) -> None:
        self._change(deployment, demand, devices, -1)

    def release(self, deployment: str, demand: Resources, devices: Iterable[int]) -> None:
        self._change(deployment, demand, devices, +1)

    def _change(self, name: str, demand: Resources, devices: Iterable[int], sign: int) -> None:
        self.replicas[name] -= sign
        if not self.replicas[name]:
            del self.replicas[name]
        for resource, need in demand.items():
            self._used_units[resource] -= sign * _units_needed(resource, need)
            if self._used_units[resource]:
                self.free[resource] = self._free_units(resource) / _UNITS_IN_ONE
            elif resource in self.total:
                self.free[resource] = self.total[resource]
            else:
                self.free.pop(resource, None)
        for gpu in devices:
            left = round(self.gpus[gpu] * _UNITS_IN_ONE) + sign * _units(min(demand["GPU"], 1))
            self.gpus[gpu] = left / _UNITS_IN_ONE


def place(
    deployment: str,
    demand: Resources,
    rooms: Iterable[NodeCapacity],
    max_per_node: int | None = None,
) -> tuple[NodeCapacity, list[int]] | None:
    """The best node for one more replica, with its GPUs there. Nothing is taken yet."""

    def rank(room: NodeCapacity) -> tuple[float, ...]:
        if not demand:
            return room.replicas[deployment], room.replicas.total(), room.seq
        # Best fit keeps whole nodes free, and work that needs no GPU leaves GPU nodes for last.
        wastes_gpus = bool(room.gpus) and "GPU" not in demand
        order = sorted(demand, key=lambda name: (name != "GPU", name))
        return wastes_gpus, *(room.free.get(name, 0) for name in order), room.seq

    fits = [
        (room, devices)
        for room in rooms
        if (max_per_node is None or room.replicas[deployment] < max_per_node)
        and (devices := room.devices_for(demand)) is not None
    ]
    return min(fits, key=lambda fit: rank(fit[0]), default=None)


def shortage(
    demand: Resources, rooms: Sequence[NodeCapacity], max_per_node: int | None = None
) -> str:
    """Why `place` found no node."""
    if not rooms:
        return "no node is available"
    if any(room.devices_for(demand) is not None for room in rooms):
        return f"max_replicas_per_node is {max_per_node}, and every node with room has that many"
    most = {name: max(room.free.get(name, 0) for room in rooms) for name in demand}
    short = [
        name for name in demand if not any(room.has_free(name, demand[name]) for room in rooms)
    ]
    if short:
        return "; ".join(
            f"it needs {demand[name]:g} {name}, and the most free on a node is {most[name]:g}"
            for name in short
        )
    wanted = " and ".join(f"{need:g} {name}" for name, need in demand.items())
    return f"no single node or GPU has {wanted} free"
