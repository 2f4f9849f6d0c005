"""How long the adaptive policy keeps replicas after the need for them has passed.

Stopping a replica saves its cost, but if the load comes back, requests wait for a whole start-up.
So the policy keeps the highest need of a recent window, and the slower the start-up, the longer
the window. There are three windows, and the one that asks for the most replicas wins:

    normal hold           every need              10 s + 5 start-ups + one service time
    returning-burst hold  a burst that came back  75 × (start-up - allowed wait), up to 600 s
    small-fall hold       a need that fell a bit  60 s

The returning-burst hold is never shorter than the normal one.

The constants are tuned values. A larger one makes fewer requests late, and costs replica time.
"""

import math
from typing import NamedTuple

from miniserve.policy.autoscaling.windows import RollingMax

# Even replicas that start at once are held this long, so that the count does not follow noise.
_NORMAL_HOLD_BASE_S = 10
# The seconds added to the normal hold for each second that a replica takes to start.
_NORMAL_HOLD_PER_STARTUP_S = 5

# The seconds of hold for each second by which a start-up exceeds the allowed wait. A start-up that
# is over within the allowed wait makes no request late, so it needs no longer hold.
_BURST_HOLD_PER_LATE_S = 75
# Limits the idle time that is paid for after the last burst.
_MAX_BURST_HOLD_S = 600.0

# A small fall saves little and is the one most often undone, so it waits this long.
_SMALL_FALL_HOLD_S = 60.0
# A fall is small if it starts from at most `ratio × the new count + replicas`. A fall from 6 to 4
# is small, because 1.25 × 4 + 1 = 6. A fall from 7 to 4 is not.
_SMALL_FALL_RATIO = 1.25
_SMALL_FALL_REPLICAS = 1


class HeldCount(NamedTuple):
    """A replica count that was needed at some time within the last `window_s` seconds."""

    replicas: int
    window_s: float


class Hold:
    """Remembers recent needs, and says how many replicas to keep for them.

    A need is a fractional number of replicas.
    """

    def __init__(self, target_wait_s: float) -> None:
        self._target_wait_s = target_wait_s
        self._normal_window = RollingMax()
        self._small_fall_window = RollingMax()
        # These two have the same length. The first holds every need, to recognise one that comes
        # back. The second holds only the needs that did come back.
        self._history_window = RollingMax()
        self._repeated_window = RollingMax()
        self._normal_max = 0.0
        self._history_max = 0.0

    def keep(self, now: float, count: int) -> None:
        """Give the normal hold to a count that the policy did not choose, such as the first."""
        self._normal_window.add(now, count, math.inf)

    def update(
        self, now: float, need: float, *, is_sudden: bool, startup_s: float, service_s: float
    ) -> HeldCount:
        """Record the current need, and return the replicas to keep.

        `is_sudden` tells a burst from a gradual rise. A need is rounded up: 2.1 keeps 3 replicas.
        """
        normal_hold_s = _NORMAL_HOLD_BASE_S + _NORMAL_HOLD_PER_STARTUP_S * startup_s + service_s
        late_s = startup_s - self._target_wait_s
        burst_hold_s = max(normal_hold_s, min(_BURST_HOLD_PER_LATE_S * late_s, _MAX_BURST_HOLD_S))

        # This compares the need with earlier ones, so it comes before the need is recorded.
        repeated_need = self._repeated_part(need, is_sudden)
        held_repeated_need = self._repeated_window.add(now, repeated_need, burst_hold_s)
        self._history_max = self._history_window.add(now, need, burst_hold_s)
        self._normal_max = self._normal_window.add(now, need, normal_hold_s)
        need_before_fall = self._small_fall_window.add(now, need, _SMALL_FALL_HOLD_S)

        normal_count = math.ceil(self._normal_max)
        held = HeldCount(normal_count, normal_hold_s)
        if held_repeated_need > held.replicas:
            held = HeldCount(math.ceil(held_repeated_need), burst_hold_s)
        # A fall to zero is never small: an idle deployment stops after the normal hold.
        if need_before_fall > held.replicas and normal_count > 0:
            is_small = need_before_fall <= _SMALL_FALL_RATIO * normal_count + _SMALL_FALL_REPLICAS
            if is_small:
                held = HeldCount(math.ceil(need_before_fall), _SMALL_FALL_HOLD_S)
        return held

    def _repeated_part(self, need: float, is_sudden: bool) -> float:
        """The part of `need` that repeats an earlier burst whose normal hold has ended, or 0.

        If a burst returns after we scaled down, it is treated as periodic and is held for longer.
        Any traffic after an idle time counts as a burst.
        """
        was_idle = self._normal_max == 0
        if not is_sudden and not was_idle:
            return 0
        repeated_need = min(need, self._history_max)
        if repeated_need > self._normal_max:
            return repeated_need
        return 0
