"""How many replicas the adaptive policy keeps after the need for them has passed.

Stopping a replica saves its cost, but if the load comes back, requests wait for a whole start-up.
There are four reasons to keep one, and the reason that asks for the most replicas wins:

    normal hold      the highest need of the last 10 s + 5 start-ups + one service time
    small fall       a need of the last 60 s that was only a little higher
    learned floor    the count that would have served the recent traffic best (`replay.py`)
    given count      a count from outside, such as `initial_replicas`, until traffic has been seen

The last two look back over the *memory*. It grows with the time by which a start-up exceeds the
allowed wait, because a start-up that is over within that wait makes no request late.
"""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.replay import Replay
from miniserve.policy.autoscaling.signals import Count, Moment
from miniserve.policy.autoscaling.windows import RollingMax

# Even replicas that start at once are held this long, so that the count does not follow noise.
_NORMAL_HOLD_BASE_S = 10
# The seconds added to the normal hold for each second that a replica takes to start.
_NORMAL_HOLD_PER_STARTUP_S = 5

# A small fall saves little and is the one most often undone, so it waits this long.
_SMALL_FALL_HOLD_S = 60.0
# A fall is small if it starts from at most `ratio × the new count + replicas`. A fall from 6 to 4
# is small, because 1.25 × 4 + 1 = 6. A fall from 7 to 4 is not.
_SMALL_FALL_RATIO = 1.25
_SMALL_FALL_REPLICAS = 1

# The seconds of memory for each second by which a start-up exceeds the allowed wait, and the most.
# A longer memory sees rarer bursts, and pays for longer after the last one.
_MEMORY_PER_LATE_S = 200
_MAX_MEMORY_S = 1800.0
# Limits the time that is paid for after all traffic has ended.
_MAX_IDLE_S = 600.0
# A given count is kept for the whole memory if this share of it has been needed. If a tenth of that
# has been needed, it is kept for a tenth of the memory.
_CONFIRMING_SHARE = 0.5


class Hold:
    """Remembers past needs, and says how many replicas to keep for them.

    A need is a fractional number of replicas.
    """

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._normal_window = RollingMax()
        self._small_fall_window = RollingMax()
        self._memory_window = RollingMax()
        self._replay = Replay(config.target_wait_s)
        self._given_count = 0
        self._given_at = 0.0

    def keep(self, now: float, count: int) -> None:
        """Hold a count that the policy did not choose, such as the first."""
        self._given_count = count
        self._given_at = now

    def update(self, moment: Moment, need: float, startup_s: float, service_s: float) -> Count:
        """Record the current need, and return the replicas to keep. A need of 2.1 keeps 3."""
        now = moment.now
        hold_s = _NORMAL_HOLD_BASE_S + _NORMAL_HOLD_PER_STARTUP_S * startup_s + service_s
        late_s = startup_s - self._config.target_wait_s
        memory_s = max(hold_s, min(_MEMORY_PER_LATE_S * late_s, _MAX_MEMORY_S))
        if (moment.idle_s or 0) >= _MAX_IDLE_S:
            self._memory_window.clear()
        most_needed = math.ceil(self._memory_window.add(now, need, memory_s))

        held = self._hold_recent_need(now, need, hold_s)

        if memory_s > hold_s:
            self._replay.observe(
                moment,
                fewest=self._within_bounds(held.replicas),
                most=self._within_bounds(most_needed),
                startup_s=startup_s,
                service_s=service_s,
                memory_s=memory_s,
            )
            if most_needed > held.replicas:
                floor = min(self._replay.best_floor(), most_needed)
                if floor > held.replicas:
                    held = Count(floor, f"a replay of the last {memory_s:.0f} s favours {floor}")

        given = self._given_count
        if given:
            trust = min(1, most_needed / (_CONFIRMING_SHARE * given))
            if now - self._given_at > max(hold_s, trust * memory_s):
                self._given_count = 0
            elif given > held.replicas:
                held = Count(given, f"too little traffic seen to go below {given}")
        return held

    def _hold_recent_need(self, now: float, need: float, hold_s: float) -> Count:
        """Apply the normal hold, and that of a small fall."""
        replicas = math.ceil(self._normal_window.add(now, need, hold_s))
        need_before_fall = self._small_fall_window.add(now, need, _SMALL_FALL_HOLD_S)
        small_fall_limit = _SMALL_FALL_RATIO * replicas + _SMALL_FALL_REPLICAS
        # A fall to zero is never small: an idle deployment stops after the normal hold.
        if 0 < replicas < need_before_fall <= small_fall_limit:
            replicas = math.ceil(need_before_fall)
            hold_s = _SMALL_FALL_HOLD_S
        return Count(replicas, f"the last {hold_s:.0f} s needed up to {replicas}")

    def _within_bounds(self, replicas: int) -> int:
        return min(max(replicas, self._config.min_replicas), self._config.max_replicas)
