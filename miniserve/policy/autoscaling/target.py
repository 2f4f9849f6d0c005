"""The target policy: a fixed number of requests in flight per replica, with Ray Serve's options.

The *wish* is the mean of the requests in flight, divided by `target_ongoing_requests`. A change
must be wished for a whole delay before it happens:

- A rise goes to the lowest wish of the last `upscale_delay_s`.
- A fall goes to the highest wish of the last `downscale_delay_s`.
- The last replica stops after `downscale_to_zero_delay_s` without traffic.

A rise or a fall restarts the delay of its own direction. It moves a fractional *level* toward the
wish, by the share that `upscaling_factor` or `downscaling_factor` gives. The replica count is the
level rounded up, so a level of 4.16 gives 5 replicas.
"""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.reasons import format_amount
from miniserve.policy.autoscaling.signals import Moment
from miniserve.policy.autoscaling.windows import RollingMax, RollingMean, RollingMin

# If `look_back_period_s` is unset, the mean covers the shorter delay, within these limits. The
# lower limit smooths over a few ticks. The upper one keeps a long delay from also slowing the mean.
_MIN_LOOK_BACK_S = 1.0
_MAX_LOOK_BACK_S = 30.0
# The mean stays high after a burst has ended. So a rise never goes past what the peak of this
# window calls for. A shorter window would let a brief gap in the traffic block a rise.
_PEAK_WINDOW_S = 1.0
# A level this close to the wish becomes the wish. Otherwise a level that falls toward 4 would never
# reach it, and would round up to 5 for ever.
_SNAP_DISTANCE = 0.1
# Wishes and levels are rounded to this many decimals, so that float error never adds a replica. For
# example, 2.1 / 0.3 is 7.000000000000001 in binary floats, which would round up to 8.
_DECIMALS = 6


def move_level(level: float, wish: float, factor: float | None) -> float:
    """Move the level by `factor` of its distance to the wish. Unset or above 1, the factor is 1.

    The level keeps its fraction, so a small factor slows a change but never blocks it. From 100
    toward 10, a factor of 0.1 gives the levels 91, 82.9 and 75.61, and so the counts 91, 83 and 76.
    """
    share = min(factor or 1.0, 1.0)
    level += share * (wish - level)
    if abs(wish - level) <= _SNAP_DISTANCE:
        return wish
    return round(level, _DECIMALS)


class LookBack:
    """A figure over the look-back period, as `aggregation_function` reduces it."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._function = config.aggregation_function
        self._window_s = look_back_s(config)
        self._mean = RollingMean(self._window_s)
        self._extreme = RollingMin() if self._function == "min" else RollingMax()

    def add(self, moment: Moment, value: float) -> float:
        if self._function == "mean":
            return self._mean.add(moment.span_s, value)
        return self._extreme.add(moment.now, value, self._window_s)

    def fill_with_zero(self) -> None:
        self._mean.fill_with_zero()
        if isinstance(self._extreme, RollingMax):
            self._extreme.clear()


class TargetPolicy:
    """Chooses the replica count at which each replica has `target_ongoing_requests` in flight."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._zero_delay_s = config.downscale_delay_s
        if config.downscale_to_zero_delay_s is not None:
            self._zero_delay_s = config.downscale_to_zero_delay_s

        self._in_flight = LookBack(config)
        self._peak_in_flight = RollingMax()
        self._highest_wish = RollingMax()
        self._lowest_wish = RollingMin()
        self._level: float | None = None
        self._last_rise_at = 0.0
        self._last_fall_at = 0.0
        self._idle_s: float | None = None
        self._reported_wish = 0.0  # The wish behind the last decision, for `explain()`.

    def decide(self, moment: Moment) -> int:
        """Return the replica count."""
        config = self._config
        now = moment.now
        sample = moment.sample
        target = moment.capacity.target
        self._idle_s = moment.idle_s

        # If this policy did not choose the target, start from it and restart both delays.
        if self._level is None or math.ceil(self._level) != target:
            self._level = target
            self._last_rise_at = now
            self._last_fall_at = now

        # After a whole downscale delay without traffic, the wish is zero. Earlier traffic that is
        # still in the mean would otherwise add the look-back period to the delay.
        is_idle = self._has_been_idle_for(config.downscale_delay_s)
        if is_idle:
            self._in_flight.fill_with_zero()
            self._highest_wish.clear()

        # Work out how far a rise or a fall could go.
        wish = self._replicas_for(self._in_flight.add(moment, sample.mean))
        peak = self._peak_in_flight.add(now, sample.peak, _PEAK_WINDOW_S)
        lowest_wish = self._lowest_wish.add(now, wish, config.upscale_delay_s)
        rise_to = min(lowest_wish, self._replicas_for(peak))
        fall_to = self._highest_wish.add(now, wish, config.downscale_delay_s)
        self._reported_wish = wish

        # The last replica has its own delay, and no factor slows its stop.
        may_reach_zero = config.min_replicas == 0 and self._has_been_idle_for(self._zero_delay_s)
        if may_reach_zero and target == 1:
            if now - self._last_fall_at >= min(self._zero_delay_s, config.downscale_delay_s):
                self._level = 0
            return math.ceil(self._level)

        if not is_idle and config.min_active_replicas:
            floor = config.min_active_replicas
        elif is_idle and may_reach_zero:
            floor = 0
        else:
            floor = max(config.min_replicas, 1)

        # A change must be worth a whole replica after rounding up. From a target of 5, a wish of
        # 5.1 is a rise, 4.1 is no change, and 4 is a fall.
        wants_rise = rise_to > target and target < config.max_replicas and sample.demand > 0
        wants_fall = max(fall_to, floor) <= target - 1
        if wants_rise:
            if now - self._last_rise_at >= config.upscale_delay_s:
                level = move_level(self._level, rise_to, config.upscaling_factor)
                self._level = min(level, config.max_replicas)
                self._last_rise_at = now
                self._reported_wish = rise_to
        elif wants_fall and now - self._last_fall_at >= config.downscale_delay_s:
            level = move_level(self._level, fall_to, config.downscaling_factor)
            self._level = max(level, floor)
            self._last_fall_at = now
            self._reported_wish = fall_to
        return math.ceil(self._level)

    def _replicas_for(self, in_flight: float) -> float:
        return round(in_flight / self._config.target_ongoing_requests, _DECIMALS)

    def _has_been_idle_for(self, delay_s: float) -> bool:
        return self._idle_s is not None and self._idle_s >= delay_s

    def explain(self) -> str:
        """The numbers behind the last decision, in one line."""
        wanted = math.ceil(self._reported_wish)
        count = math.ceil(self._level or 0)
        if self._idle_s and (wanted == 0 or count == 0):
            wanted = 0
            traffic = f"0 in flight for {self._idle_s:.1f} s"
        else:
            per_replica = self._config.target_ongoing_requests
            in_flight = format_amount(self._reported_wish * per_replica, per_replica, wanted)
            traffic = f"{in_flight} in flight, target {per_replica:g} each"

        if wanted > count:
            return f"{traffic}; {self._why_fewer_than_wanted(wanted, count)}"
        if wanted < count:
            return f"{traffic}; {self._why_more_than_wanted(wanted, count)}"
        return traffic

    def _why_fewer_than_wanted(self, wanted: int, count: int) -> str:
        config = self._config
        if count == config.max_replicas:
            return f"{wanted} wanted, but max_replicas caps it at {count}"
        pace = _describe_pace("up", config.upscale_delay_s, config.upscaling_factor)
        return f"{wanted} wanted, {pace}, so {count}"

    def _why_more_than_wanted(self, wanted: int, count: int) -> str:
        config = self._config
        if count == config.min_replicas:
            return f"min_replicas is {count}"
        if count == config.min_active_replicas:
            return f"min_active_replicas is {count}"
        if count == 1 and config.downscale_to_zero_delay_s is not None:
            return f"downscale_to_zero_delay_s is {config.downscale_to_zero_delay_s:g}, so 1"
        pace = _describe_pace("down", config.downscale_delay_s, config.downscaling_factor)
        return f"{wanted} wanted, {pace}, so {count}"


def look_back_s(config: AutoscalingConfig) -> float:
    """The length of the window over which the requests in flight are averaged."""
    if config.look_back_period_s is not None:
        return config.look_back_period_s
    shorter_delay_s = min(config.upscale_delay_s, config.downscale_delay_s)
    return min(max(shorter_delay_s, _MIN_LOOK_BACK_S), _MAX_LOOK_BACK_S)


def _describe_pace(direction: str, delay_s: float, factor: float | None) -> str:
    """Name the options that slow a change. `direction` is "up" or "down"."""
    text = f"paced by {direction}scale_delay_s {delay_s:g}"
    if factor is not None and factor < 1:
        text += f" and {direction}scaling_factor {factor:g}"
    return text
