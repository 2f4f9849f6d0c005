"""Figures that look wrong even if no request has failed. They are hints, and decide nothing."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

SLOW_S = 1.0
"""A p99 above this is always pointed out."""
_SLOWDOWN = 3
_MIN_SLOWDOWN_S = 0.1
_MIN_USUAL_SECONDS = 30

_STUCK_S = 5
_STUCK_TIMES_P99 = 3

_GROWTH_WINDOWS_S = (16 * 3600, 2 * 3600, 900, 120, 12)
_GROWTH_PARTS = 4
_MIN_SHARE_OF_A_PART = 0.08
"""Memory must rise in every part of a window. Loading a model or a cache is a single step."""
_MIN_GROWTH_BYTES = 32 * 2**20
_MIN_GROWTH_SHARE = 0.1
_SAMPLES_BEFORE_THINNING = 128
_MAX_GAP_BY_AGE = 0.15


def usual_p99_s(earlier_p99s: Sequence[float]) -> float | None:
    """From the p99 of each earlier second that had calls. None if there are too few."""
    if len(earlier_p99s) < _MIN_USUAL_SECONDS:
        return None
    return median(earlier_p99s)


def is_slow(p99_s: float, usual_s: float | None) -> bool:
    if p99_s >= SLOW_S:
        return True
    return usual_s is not None and p99_s >= max(_SLOWDOWN * usual_s, usual_s + _MIN_SLOWDOWN_S)


def looks_stuck(unanswered_s: float, usual_s: float | None) -> bool:
    """True if a call has gone without any answer for much longer than calls take."""
    return unanswered_s >= max(_STUCK_S, _STUCK_TIMES_P99 * (usual_s or 0))


class Growth(NamedTuple):
    added_bytes: int
    seconds: float


class MemoryHistory:
    """One replica's sizes. The older they are, the fewer are kept, so a year needs about 200."""

    def __init__(self) -> None:
        self.samples: list[tuple[float, int]] = []
        """Times and sizes, oldest first. A size holds until the next."""
        self._thinning_at = _SAMPLES_BEFORE_THINNING

    def add(self, now: float, size: int) -> None:
        self.samples.append((now, size))
        if len(self.samples) < self._thinning_at:
            return
        kept = self.samples[:1]
        for sample, (next_at, _) in pairwise(self.samples[1:]):
            kept_at, _ = kept[-1]
            if next_at - kept_at > _MAX_GAP_BY_AGE * (now - next_at):
                kept.append(sample)
        self.samples = [*kept, self.samples[-1]]
        self._thinning_at = max(_SAMPLES_BEFORE_THINNING, len(self.samples) * 3 // 2)

    def steady_growth(self, now: float) -> Growth | None:
        """The growth over the longest window in which the size rose steadily, if there is one."""
        if not self.samples:
            return None
        age_s = now - self.samples[0][0]
        for window_s in sorted({age_s, *_GROWTH_WINDOWS_S}, reverse=True):
            if not min(_GROWTH_WINDOWS_S) <= window_s <= age_s:
                continue
            parts = range(_GROWTH_PARTS, -1, -1)
            sizes = [self._size_at(now - window_s * part / _GROWTH_PARTS) for part in parts]
            added = sizes[-1] - sizes[0]
            smallest_rise = min(after - before for before, after in pairwise(sizes))
            is_large = added >= max(_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE * sizes[0])
            if is_large and smallest_rise >= _MIN_SHARE_OF_A_PART * added:
                return Growth(added, window_s)
        return None

    def _size_at(self, moment: float) -> int:
        index = bisect_right(self.samples, moment, key=lambda sample: sample[0])
        _, size = self.samples[max(0, index - 1)]
        return size
