"""What surrounds a user's policy: the figures that it is given, and the limits on its wish.

The caller runs the policy elsewhere, and sets `wish`. The count follows the lowest wish of
`upscale_delay_s` upwards, and the highest of `downscale_delay_s` downwards, as in `target.py`.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.signals import Moment
from miniserve.policy.autoscaling.target import LookBack, look_back_s, move_level
from miniserve.policy.autoscaling.windows import RollingMax, RollingMin

_MAX_NAMES = 100


class CustomPolicy:
    def __init__(self, config: AutoscalingConfig) -> None:
        self.wish: float | None = None
        """None keeps the present count: the policy has not answered yet, or has failed."""
        self._config = config
        self._load = LookBack(config)
        self._queued = LookBack(config)
        self._figures = {"total_num_requests": 0.0, "total_queued_requests": 0.0}
        self._stats: dict[str, defaultdict[str, deque[tuple[float, float]]]] = {}
        """By replica and then by name: times and values."""
        self._lowest_wish = RollingMin()
        self._highest_wish = RollingMax()
        self._level: float | None = None
        self._last_rise_at = 0.0
        self._last_fall_at = 0.0
        self._zero_wished_since: float | None = None

    def add_stats(self, replica_id: str, values: Mapping[str, float], now: float) -> None:
        series = self._stats.setdefault(replica_id, defaultdict(deque))
        for name, value in values.items():
            if name in series or len(series) < _MAX_NAMES:
                series[name].append((now, value))
        self._forget_old_stats(replica_id, now)

    def _forget_old_stats(self, replica_id: str, now: float) -> None:
        since = now - max(1, look_back_s(self._config))
        for points in self._stats[replica_id].values():
            while points and points[0][0] < since:
                points.popleft()

    def inputs(self, now: float, target: int, running: Sequence[str]) -> dict[str, Any]:
        """What `app/policy_host.py` makes a context of. It is plain JSON."""
        self._stats = {one: self._stats[one] for one in running if one in self._stats}
        raw_metrics: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for replica_id, series in self._stats.items():
            self._forget_old_stats(replica_id, now)
            for name, points in series.items():
                if points:
                    raw_metrics[name][replica_id] = list(points)
        return {
            "config": self._config.model_dump(mode="json"),
            "now": now,
            "target": target,
            "running": list(running),
            "raw_metrics": raw_metrics,
            **self._figures,
        }

    def decide(self, moment: Moment) -> int:
        config = self._config
        now = moment.now
        target = moment.capacity.target
        self._figures["total_num_requests"] = self._load.add(moment, moment.sample.mean)
        self._figures["total_queued_requests"] = self._queued.add(moment, moment.sample.queued)
        if self._level is None or math.ceil(self._level) != target:
            self._level = target
            self._last_rise_at = now
            self._last_fall_at = now

        wish = target if self.wish is None else self.wish
        rise_to = self._lowest_wish.add(now, wish, config.upscale_delay_s)
        fall_to = self._highest_wish.add(now, wish, config.downscale_delay_s)
        floor = self._floor(moment, wish)
        if target == 0 and wish > 0:  # A rise from zero has no delay.
            self._level = min(max(wish, floor), config.max_replicas)
        elif rise_to > target and now - self._last_rise_at >= config.upscale_delay_s:
            level = move_level(self._level, rise_to, config.upscaling_factor)
            self._level = min(level, config.max_replicas)
            self._last_rise_at = now
        elif target == 1 and floor == 0:
            self._level = 0
        elif fall_to <= target - 1 and now - self._last_fall_at >= config.downscale_delay_s:
            level = move_level(self._level, fall_to, config.downscaling_factor)
            self._level = max(level, min(floor, target))
            self._last_fall_at = now
        return math.ceil(self._level)

    def _floor(self, moment: Moment, wish: float) -> int:
        """The last replica stays until both the wish and the traffic have been zero for a while."""
        config = self._config
        if wish > 0 or moment.idle_s is None:
            self._zero_wished_since = None
            active_floor = config.min_active_replicas if moment.idle_s is None else None
            return max(1, active_floor or config.min_replicas)
        if self._zero_wished_since is None:
            self._zero_wished_since = moment.now
        delay_s = config.downscale_to_zero_delay_s
        if delay_s is None:
            delay_s = config.downscale_delay_s
        is_due = moment.now - self._zero_wished_since >= delay_s
        return max(config.min_replicas, 0 if is_due else 1)

    def explain(self) -> str:
        assert self._config.policy is not None
        name = self._config.policy.policy_function
        if self.wish is None:
            return f"{name} has given no count, so the count is kept"
        text = f"{name} wants {round(self.wish, 2):g}"
        if math.ceil(self.wish) != math.ceil(self._level or 0):
            text += f"; the delays, factors and bounds allow {math.ceil(self._level or 0)}"
        return text
