"""How much load to offer at each moment: constant levels, ramps and steps."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from miniserve.exceptions import ConfigError

DEFAULT_DURATION_S = 10.0
MAX_RATE = 1_000_000

_NUMBER = r"(?:0|[1-9][0-9]{0,8})(?:\.[0-9]+)?|\.[0-9]+"
_STAGE = re.compile(
    rf"(?P<first>{_NUMBER})(?:\.\.(?P<last>{_NUMBER}))?(?::(?P<seconds>{_NUMBER})s?)?"
)

# Keeps a rounding error from adding one more request at the very end of a stage.
_TOLERANCE = 1e-9


class Stage(NamedTuple):
    """A level, in clients or in requests a second, that moves linearly from `first` to `last`."""

    first: float
    last: float
    seconds: float


class _WrittenStage(NamedTuple):
    """A stage as the user wrote it, perhaps without its seconds."""

    first: float
    last: float
    seconds: float | None


def parse_stages(
    flag: str, text: str, max_level: int, duration_s: float | None, *, counted: bool = False
) -> list[Stage]:
    """Read the value of `flag`: `50`, `10..200`, `50,100,200` or `0..200:30,200:60`.

    Stages with no seconds of their own share what is left of the duration. A `counted` run ends by
    its number of requests, so a constant level needs no duration.
    """
    stages = _split_stages(flag, text)
    peak = max(max(stage.first, stage.last) for stage in stages)
    if not 0 < peak <= max_level or any(stage.seconds == 0 for stage in stages):
        raise ConfigError(
            f"{flag} should peak above 0 and at most at {max_level:,}, with no stage of 0 s, "
            f"got {text!r}."
        )

    is_constant = stages == [_WrittenStage(first=peak, last=peak, seconds=None)]
    if is_constant and counted and duration_s is None:
        return [Stage(peak, peak, math.inf)]

    fixed_times = [stage.seconds for stage in stages if stage.seconds is not None]
    untimed_count = len(stages) - len(fixed_times)
    share_s = 0.0
    if untimed_count > 0:
        share_s = ((duration_s or DEFAULT_DURATION_S) - sum(fixed_times)) / untimed_count
        if share_s <= 0:
            raise ConfigError(f"{flag} {text} leaves a stage no time. Give a longer --duration.")
    return [Stage(stage.first, stage.last, stage.seconds or share_s) for stage in stages]


def _split_stages(flag: str, text: str) -> list[_WrittenStage]:
    stages = []
    for part in text.split(","):
        match = _STAGE.fullmatch(part.strip())
        if match is None:
            forms = "a level (50), a ramp (10..200) or stages with their seconds (50:10,200:30)"
            raise ConfigError(f"{flag} should be {forms}, got {text!r}.")
        first = float(match["first"])
        last = float(match["last"] or first)
        seconds = float(match["seconds"]) if match["seconds"] else None
        stages.append(_WrittenStage(first, last, seconds))
    return stages


def level_at(stages: Sequence[Stage], now: float) -> float:
    """The level `now` seconds into the run. It is 0 after the last stage."""
    for first, last, seconds in stages:
        if now < seconds:
            return first + (last - first) * now / seconds
        now -= seconds
    return 0


def due_times(stages: Sequence[Stage], *, poisson: bool = False) -> Iterator[float]:
    """The time at which each request is due, if the levels are requests a second.

    The area under the rate is a number of requests, so request n is due when that area reaches n.
    With `poisson`, the area from one request to the next is random, with a mean of 1.
    """
    generator = random.Random(0)  # Seeded, so that two runs offer the same load.
    stage_start = 0.0
    area = 0.0  # From the start of the stage to the next request.
    for stage in stages:
        stage_area = (stage.first + stage.last) / 2 * stage.seconds
        while area < stage_area - _TOLERANCE:
            yield stage_start + _time_to_reach(area, stage)
            if poisson:
                area += generator.expovariate(1)
            else:
                area += 1
        stage_start += stage.seconds
        area = max(0, area - stage_area)


def _time_to_reach(area: float, stage: Stage) -> float:
    """The seconds from the start of a stage until the area under its rate is `area`."""
    if area == 0:
        return 0
    # Solves first·t + slope·t²/2 = area, in a form that also holds with no slope.
    slope = (stage.last - stage.first) / stage.seconds
    final_rate = math.sqrt(max(0, stage.first**2 + 2 * slope * area))
    return 2 * area / (stage.first + final_rate)
