"""Amounts of resources, and how they are rounded."""

import math
import sys
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

Resources = Mapping[str, float]

# Amounts are counted in whole millionths. With binary floats, ten reservations of 0.1 would not
# fill one CPU exactly, and a small reservation would vanish beside a large total.
_UNITS_IN_ONE = 1_000_000


@lru_cache(maxsize=1024)
def _units(amount: float) -> int:
    """The nearest count of millionths. An amount above zero is at least one."""
    if not amount > 0:
        return 0
    finite = min(amount, sys.float_info.max)
    return max(1, round(Fraction(finite) * _UNITS_IN_ONE))


def _units_needed(resource: str, amount: float) -> int:
    """A demand for more than one GPU takes whole devices, so 1.5 takes two."""
    if resource == "GPU" and amount > 1:
        return _units(math.ceil(amount))
    return _units(amount)


def reserved(demand: Resources) -> dict[str, float]:
    """The amounts that a node sets aside for a demand, after rounding."""
    return {name: _units_needed(name, need) / _UNITS_IN_ONE for name, need in demand.items()}
