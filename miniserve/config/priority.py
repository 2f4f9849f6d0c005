"""The three priorities of a call. Users write their names, and frames carry their numbers."""

from typing import Literal

PriorityName = Literal["high", "normal", "low"]

HIGH = 1
NORMAL = 0
LOW = -1
PRIORITIES = (HIGH, NORMAL, LOW)
"""Highest first."""

_BY_NAME = {"high": HIGH, "normal": NORMAL, "low": LOW}


def parse_priority(name: object) -> int:
    """Return the number of a priority. Raises ValueError for anything but its name."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"The priority must be 'high', 'normal' or 'low', and not {name!r}.")
    return _BY_NAME[name]
