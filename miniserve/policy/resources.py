"""How amounts of resources are rounded and compared, and how replicas share a node's GPUs.

An amount is rounded in one place: `reserved()` turns what a deployment asks for into what a node
sets aside for it. Placement counts those amounts, and the node scaler is given the same ones, so
the two agree on whether a replica fits a node.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self

Resources = Mapping[str, float]
"""Amounts by resource name, such as `{"CPU": 2, "GPU": 0.5}`."""

FIT_TOLERANCE = 1e-9
"""Added to `free / needed` to get how many replicas fit, because 0.3 / 0.1 is just under 3."""

# A unit is a millionth. With binary floats, ten reservations of 0.1 would not fill one CPU exactly,
# and a small reservation would vanish beside a large total.
_UNITS_IN_ONE = 1_000_000
# A node's GPUs are listed one by one, so a mistyped count must not exhaust the memory.
_MAX_GPUS = 1024
# The decimals that a float below 1 holds exactly. What lies beyond them is float error.
_FLOAT_DECIMALS = sys.float_info.dig


@lru_cache(maxsize=1024)
def to_units(amount: float) -> int:
    """The nearest count of millionths. An amount above zero is at least one."""
    if not amount > 0:  # Also true for NaN.
        return 0
    finite = min(amount, sys.float_info.max)
    return max(1, round(Fraction(finite) * _UNITS_IN_ONE))


def from_units(units: int) -> float:
    return units / _UNITS_IN_ONE


def reserved_units(resource: str, amount: float) -> int:
    """The millionths that a node sets aside for one amount of a demand. See `reserved()`."""
    if resource == "GPU" and amount > 1:
        return to_units(math.ceil(amount))
    return to_units(amount)


def reserved(demand: Resources) -> dict[str, float]:
    """The amounts that a node sets aside for a demand.

    An amount is rounded to the nearest millionth, but never to zero: 2/3 becomes 0.666667, and 1e-7
    becomes 0.000001. A demand for more than one GPU takes whole devices: 1.5 becomes 2.
    """
    return {name: from_units(reserved_units(name, amount)) for name, amount in demand.items()}


@dataclass
class Gpus:
    """The GPUs of one node, each with the share of it that is free.

    A demand for a fraction must fit within one device, so two GPUs hold two replicas of 0.6, not
    three. A demand for one GPU or more takes whole devices.
    """

    free_shares: list[float]
    """From 0 to 1, by device index."""

    @classmethod
    def unused(cls, count: float) -> Self:
        """`count` devices that are all free. A count of 2.5 gives two."""
        return cls([1.0] * int(min(count, _MAX_GPUS)))

    @classmethod
    def from_usable(cls, amount: float) -> Self:
        """The reverse of `usable`: 2.25 gives a device with 0.25 free, and two unused ones."""
        gpus = cls.unused(amount + FIT_TOLERANCE)
        remainder = amount - len(gpus)
        if 0 < remainder < 1:
            gpus.free_shares.insert(0, remainder)
        return gpus

    def __len__(self) -> int:
        return len(self.free_shares)

    @property
    def usable(self) -> float:
        """The unused devices, plus the largest free share of a used one.

        Free shares of 1, 0.5 and 0.5 give 1.5: two halves on different devices are not a whole GPU.
        """
        partly_free = [share for share in self.free_shares if share < 1]
        return self.free_shares.count(1) + max(partly_free, default=0)

    def best_fit(self, amount: float) -> list[int] | None:
        """The devices for one replica, or None if it does not fit. Nothing is taken yet.

        The fullest devices that have room are chosen, which keeps the others whole.
        """
        fullest_first = sorted(range(len(self)), key=self.free_shares.__getitem__)
        return self._first_with_room(amount, fullest_first)

    def fill(self, amount: float, max_replicas: int) -> int:
        """Take devices for up to `max_replicas` equal replicas, and return how many fit.

        The launch plan calls this. Devices are tried in index order (first fit), and the results of
        the public `nodes_to_launch()` depend on that order.
        """
        share = min(amount, 1.0)
        replicas = 0
        while replicas < max_replicas:
            devices = self._first_with_room(amount, range(len(self)))
            if devices is None:
                break
            fitting = self.free_shares[devices[0]] / share + FIT_TOLERANCE
            count = int(min(fitting, max_replicas - replicas))
            self._add(devices, -share * count)
            replicas += count
        return replicas

    def take(self, amount: float, devices: Iterable[int]) -> None:
        self._add(devices, -min(amount, 1.0))

    def release(self, amount: float, devices: Iterable[int]) -> None:
        self._add(devices, min(amount, 1.0))

    def _first_with_room(self, amount: float, candidates: Sequence[int]) -> list[int] | None:
        """The first of the candidate devices that together hold one replica, or None."""
        share = min(amount, 1.0)
        devices = []
        for device in candidates:
            if self.free_shares[device] / share + FIT_TOLERANCE >= 1:
                devices.append(device)
                if len(devices) >= amount:
                    return devices
        return None

    def _add(self, devices: Iterable[int], share: float) -> None:
        for device in devices:
            # Dropping the float error makes a device exactly 1 again when all of it is released.
            self.free_shares[device] = round(self.free_shares[device] + share, _FLOAT_DECIMALS)
