"""The settings that tuning tries.

A *ladder* is a list of settings that differ in one option, from the cheapest to the most cautious.
A higher rung nearly always makes requests wait less, so a ladder can be bisected.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Settings = dict[str, Any]
"""Options of a deployment: `num_replicas` or `autoscaling_config`."""
Ladder = list[Settings]

# The target policy's requests in flight for each replica, as shares of its slots.
_TARGET_SHARES = (1.5, 1.2, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05)
_UPSCALE_DELAYS_S = (0, 5)
_DOWNSCALE_DELAYS_S = (30, 120, 600)
# A ceiling, as a multiple of the fixed count that meets the goal. A low one prevents overshooting.
_LOW_CEILING = 1
_HIGH_CEILING = 3
_MAX_FLOORS = 15


class Bounds(NamedTuple):
    """No settings go beyond these replica counts."""

    low: int
    high: int


def fixed_counts(bounds: Bounds) -> Ladder:
    return [{"num_replicas": count} for count in range(max(1, bounds.low), bounds.high + 1)]


def autoscaled(
    bounds: Bounds, fixed_count: int, slots: int, target_waits_s: Sequence[float]
) -> Iterator[Ladder]:
    """`fixed_count` is the lowest that meets the goal. A floor that high would save nothing."""
    step = 1 + (fixed_count - bounds.low) // _MAX_FLOORS
    floors = list(range(bounds.low, fixed_count, step))
    if not floors:
        return
    high_ceiling = min(bounds.high, _HIGH_CEILING * fixed_count)
    ceilings = sorted({_LOW_CEILING * fixed_count, high_ceiling})

    for ceiling, wait_s in itertools.product(ceilings, target_waits_s):
        yield [_autoscaling(floor, fixed_count, ceiling, target_wait_s=wait_s) for floor in floors]

    two_floors = sorted({floors[0], floors[len(floors) // 2]})
    for floor, up_s, down_s in itertools.product(
        two_floors, _UPSCALE_DELAYS_S, _DOWNSCALE_DELAYS_S
    ):
        yield [
            _autoscaling(
                floor,
                fixed_count,
                high_ceiling,
                target_ongoing_requests=round(share * slots, 2),
                upscale_delay_s=up_s,
                downscale_delay_s=down_s,
            )
            for share in _TARGET_SHARES
        ]


def _autoscaling(floor: int, initial: int, ceiling: int, **options: float) -> Settings:
    """A deploy starts with enough replicas, so that the first requests do not wait for a start."""
    counts = {"min_replicas": floor, "max_replicas": ceiling, "initial_replicas": initial}
    return {"autoscaling_config": counts | options}
