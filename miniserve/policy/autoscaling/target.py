"""The target policy: so many requests in flight a replica, with Ray Serve's knobs."""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.signals import Moment
from miniserve.policy.autoscaling.windows import Highest, Mean

_PEAK_WINDOW_S = 1.0
_SNAP = 0.1


def move(level: float, wish: float, factor: float | None) -> float:
    """One decision's step. The fraction is carried, so a small factor slows and never blocks."""
    level += min(factor or 1.0, 1.0) * (wish - level)
    # Rounded, or 100 - 0.1 * 90 could come out a hair above 91 and count as 92.
    return wish if abs(wish - level) <= _SNAP else round(level, 6)


class TargetPolicy:
    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        shorter_delay_s = min(config.upscale_delay_s, config.downscale_delay_s)
        self._mean = Mean(config.look_back_period_s or min(max(shorter_delay_s, 1.0), 30.0))
        self._peaks, self._highs, self._negated_lows = Highest(), Highest(), Highest()
        self._level: float | None = None
        self._rose_at = self._fell_at = 0.0
        self._wish = 0.0
        self._idle_s: float | None = None

    def decide(self, moment: Moment) -> int:
        config, now, count = self._config, moment.now, moment.fleet.target
        if self._level is None or math.ceil(self._level) != count:
            self._level, self._rose_at, self._fell_at = count, now, now
        self._idle_s = moment.idle_s
        is_idle = self._idle_for(config.downscale_delay_s)
        if is_idle:
            self._mean.zero()
            self._highs.clear()

        load = self._mean.add(moment.span_s, moment.sample.mean)
        self._wish = wish = round(load / config.target_ongoing_requests, 6)
        highest = self._highs.add(now, wish, config.downscale_delay_s)
        lowest = -self._negated_lows.add(now, -wish, config.upscale_delay_s)
        peak = self._peaks.add(now, moment.sample.peak, _PEAK_WINDOW_S)
        lowest = min(lowest, round(peak / config.target_ongoing_requests, 6))

        zero_delay_s = config.downscale_to_zero_delay_s
        zero_delay_s = config.downscale_delay_s if zero_delay_s is None else zero_delay_s
        floor = max(config.min_replicas, 0 if self._idle_for(zero_delay_s) else 1)
        if count == 1 and floor == 0:
            if now - self._fell_at >= min(zero_delay_s, config.downscale_delay_s):
                self._level = 0
            return math.ceil(self._level)
        if not is_idle:
            floor = max(floor, config.min_active_replicas or 1)

        if lowest > count and count < config.max_replicas and moment.sample.in_flight:
            if now - self._rose_at >= config.upscale_delay_s:
                level = move(self._level, lowest, config.upscaling_factor)
                self._level, self._rose_at = min(level, config.max_replicas), now
                self._wish = lowest
        elif max(highest, floor) <= count - 1 and now - self._fell_at >= config.downscale_delay_s:
            level = move(self._level, highest, config.downscaling_factor)
            self._level, self._fell_at = max(level, floor), now
            self._wish = highest
        return math.ceil(self._level)

    def _idle_for(self, delay_s: float) -> bool:
        return self._idle_s is not None and self._idle_s >= delay_s

    def explain(self) -> str:
        config, wanted, count = self._config, math.ceil(self._wish), math.ceil(self._level or 0)
        each = config.target_ongoing_requests
        text = f"{self._wish * each:.1f} in flight, target {each:g} each"
        if self._idle_s and (not wanted or not count):
            text = f"0 in flight for {self._idle_s:.1f} s"
        if wanted > count == config.max_replicas:
            return f"{text}; {wanted} wanted, but max_replicas caps it at {count}"
        if wanted < count == config.min_replicas:
            return f"{text}; min_replicas is {count}"
        if wanted < count == config.min_active_replicas:
            return f"{text}; min_active_replicas is {count}"
        if wanted > count > 0:
            pace = _pace("up", config.upscale_delay_s, config.upscaling_factor)
            return f"{text}; {wanted} wanted, {pace}"
        if count == 1 and not wanted and config.downscale_to_zero_delay_s is not None:
            return f"{text}; downscale_to_zero_delay_s is {config.downscale_to_zero_delay_s:g}"
        if wanted < count:
            pace = _pace("down", config.downscale_delay_s, config.downscaling_factor)
            return f"{text}; {wanted} wanted, {pace}"
        return text


def _pace(way: str, delay_s: float, factor: float | None) -> str:
    slowed = f" and {way}scaling_factor {factor:g}" if factor and factor < 1 else ""
    return f"paced by {way}scale_delay_s {delay_s:g}{slowed}"
