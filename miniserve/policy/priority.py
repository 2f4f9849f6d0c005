"""How priorities share slots: whose turn it is, and how many a lower priority must leave free.

The highest priority that waits goes first. `Turns` makes the exception that prevents starvation.

Going first is not enough if the running calls are long, because a call is never interrupted. So
`Headroom` keeps some of a replica's slots for a higher priority, while that priority has traffic.
"""

import math
from collections.abc import Callable, Collection, Sequence

from miniserve.config.priority import PRIORITIES

PASSES_BEFORE_TURN = 19
"""A lower priority gets a turn after this many calls in a row have passed it: 5% of the calls."""
# It gets none while it holds more than this share of the busy slots, which long calls would do.
_STARVED_SLOT_SHARE = 0.1

# The time over which a priority's busy slots are averaged.
_LOAD_WINDOW_S = 5.0
# The weight of the latest call in a priority's mean duration.
_DURATION_WEIGHT = 0.2
# Waiting for a call that is this many times longer than one's own would more than double a latency.
_LONG_RATIO = 1.25
# How long after a higher priority's last call slots are kept for it, if the lower calls are long.
_LONG_HOLD_S = 30.0
# The same, if they are not known to be long.
_SHORT_HOLD_S = 2.0
# A replica with this many slots loses little by keeping one free, even among short calls. A free
# slot lets a call join the next batch, and not the one after it.
_MANY_SLOTS = 10
# Slots are kept for the mean load plus this many standard deviations (square-root staffing).
_DEVIATIONS = 2


class Turns:
    """Chooses the priority that gets a free slot."""

    def __init__(self) -> None:
        self._passes = dict.fromkeys(PRIORITIES, 0)

    def is_due(self, priority: int) -> bool:
        """True if the priority has been passed over so often that it goes next."""
        return self._passes[priority] >= PASSES_BEFORE_TURN

    def choose(
        self,
        waiting: Collection[int],
        list_running: Callable[[], Sequence[int]],
        refused: Collection[int] = (),
    ) -> int:
        """Return one of the `waiting` priorities, and count a pass for those below it.

        `list_running` returns the priority of each running call. The `refused` priorities may have
        no call waiting, because their calls were shed. They are passed over too.
        """
        chosen = max(waiting)
        for priority in sorted(waiting, reverse=True):
            if priority < chosen and self.is_due(priority):
                self._passes[priority] = 0
                running = list_running()
                if running.count(priority) <= _STARVED_SLOT_SHARE * len(running):
                    chosen = priority
                    break
        for priority in PRIORITIES:
            has_demand = priority in waiting or priority in refused
            if priority == chosen or not has_demand:
                self._passes[priority] = 0
            elif priority < chosen:
                self._passes[priority] += 1
        return chosen


class _Usage:
    """One priority's recent use of a replica."""

    def __init__(self) -> None:
        self.seen_at = -math.inf
        self.duration_s: float | None = None
        """The mean duration of its calls. None until one has ended."""
        self._load = 0.0
        self._load_at = 0.0

    def load(self, now: float) -> float:
        """The mean number of slots that its calls have kept busy."""
        return self._load * math.exp((self._load_at - now) / _LOAD_WINDOW_S)

    def record_end(self, duration_s: float, now: float) -> None:
        self.seen_at = now
        self._load = self.load(now) + min(duration_s / _LOAD_WINDOW_S, 1)
        self._load_at = now
        if self.duration_s is None:
            self.duration_s = duration_s
        self.duration_s += _DURATION_WEIGHT * (duration_s - self.duration_s)


class Headroom:
    """Decides how many of a replica's slots the lower priorities may hold."""

    def __init__(self) -> None:
        self._usage = {priority: _Usage() for priority in PRIORITIES}

    def record_start(self, priority: int, now: float) -> None:
        self._usage[priority].seen_at = now

    def record_end(self, priority: int, duration_s: float, now: float) -> None:
        self._usage[priority].record_end(duration_s, now)

    def slots_for(self, priority: int, limit: int, now: float) -> int:
        """How many of `limit` slots this priority and those below it may hold. At least one."""
        own = self._usage[priority]
        kept = 0
        for other in PRIORITIES:
            if other > priority:
                kept += _slots_to_keep(self._usage[other], own, limit, now)
        return max(1, limit - kept)


def _slots_to_keep(higher: _Usage, lower: _Usage, limit: int, now: float) -> int:
    absent_s = now - higher.seen_at
    if lower.duration_s is None or higher.duration_s is None:
        return int(absent_s < _SHORT_HOLD_S)
    if lower.duration_s <= _LONG_RATIO * higher.duration_s:
        return int(absent_s < _SHORT_HOLD_S and limit >= _MANY_SLOTS)
    if absent_s >= _LONG_HOLD_S:
        return 0
    load = higher.load(now)
    return max(1, math.ceil(load + _DEVIATIONS * math.sqrt(load)))
