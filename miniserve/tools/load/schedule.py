"""How much load to offer at each moment: constant levels, ramps and steps."""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from miniserve.exceptions import ConfigError

DEFAULT_DURATION_S = 10.0
_NUMBER = r"((?:0|[1-9][0-9]{0,8})(?:\.[0-9]+)?|\.[0-9]+)"
_STAGE = re.compile(rf"{_NUMBER}(?:\.\.{_NUMBER})?(?::{_NUMBER}s?)?")


class Stage(NamedTuple):
    """A level, in clients or in requests a second, that moves evenly from `first` to `last`."""

    first: float
    last: float
    seconds: float


def parse_stages(
    flag: str, text: str, most: int, duration_s: float | None, *, counted: bool = False
) -> list[Stage]:
    """Read `50`, `10..200`, `50,100,200` or `0..200:30,200:60`.

    Stages with no time of their own share what is left of the duration. A `counted` run ends by
    its number of requests, so a constant level needs no duration.
    """
    levels, times = [], []
    for part in text.split(","):
        if not (match := _STAGE.fullmatch(part.strip())):
            forms = "a level (50), a ramp (10..200) or stages with their seconds (50:10,200:30)"
            raise ConfigError(f"{flag} should be {forms}, got {text!r}.")
        levels.append((float(match[1]), float(match[2] or match[1])))
        times.append(float(match[3]) if match[3] else None)
    if not 0 < max(map(max, levels)) <= most or 0 in times:
        raise ConfigError(
            f"{flag} should peak above 0 and at most at {most:,}, with no stage of 0 s, "
            f"got {text!r}."
        )
    if counted and duration_s is None and times == [None] and levels[0][0] == levels[0][1]:
        return [Stage(*levels[0], math.inf)]
    left = (duration_s or DEFAULT_DURATION_S) - sum(filter(None, times))
    if None in times and left <= 0:
        raise ConfigError(f"{flag} {text} leaves a stage no time. Give a longer --duration.")
    return [
        Stage(*level, seconds or left / times.count(None))
        for level, seconds in zip(levels, times, strict=True)
    ]


def level_at(stages: Sequence[Stage], now: float) -> float:
    for first, last, seconds in stages:
        if now < seconds:
            return first + (last - first) * now / seconds
        now -= seconds
    return 0


def due_times(stages: Sequence[Stage], *, poisson: bool = False) -> Iterator[float]:
    """When each request is due: request n, when the area under the rate has reached n."""
    draw = random.Random(0)  # Seeded, so that two runs offer the same load.
    gaps = iter(lambda: draw.expovariate(1), None) if poisson else itertools.repeat(1.0)
    start = area = 0.0
    for first, last, seconds in stages:
        whole, slope = (first + last) / 2 * seconds, (last - first) / seconds
        while area < whole - 1e-9:
            # Solves first·t + slope·t²/2 = area, in a form that also holds with no slope.
            rate = math.sqrt(max(0, first**2 + 2 * slope * area))
            yield start + (2 * area / (first + rate) if area else 0)
            area += next(gaps)
        start, area = start + seconds, max(0, area - whole)
