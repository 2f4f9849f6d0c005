"""The adaptive policy: the fewest replicas that keep queue waits short."""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.signals import Moment
from miniserve.policy.windows import Highest


class AdaptivePolicy:
    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._rate = self._service = self._done = self._load = 0.0
        self._needs = Highest()
        self._count: int | None = None

    def decide(self, moment: Moment) -> int:
        config, sample, fleet = self._config, moment.sample, moment.fleet
        keep = 0.99**sample.completed
        self._service = self._service * keep + sample.service_s
        self._done = self._done * keep + sample.completed
        service_s = self._service / self._done if self._done else sample.oldest_s
        window_s = max(service_s, config.target_wait_s)
        self._rate += (sample.arrivals - self._rate * min(moment.span_s, window_s)) / window_s
        self._load = min(self._rate * service_s, sample.peak)
        startup_s = fleet.startup_s or 1.0
        backlog = sample.queued * min(1, service_s / (startup_s + 2))
        need = math.ceil(max(self._load * 1.25, backlog) / fleet.slots)
        if moment.idle_s is None:
            need = max(need, config.min_active_replicas or 1)
        hold_s = 10 + 10 * startup_s
        if self._count != fleet.target:
            self._needs.add(moment.now, fleet.target, hold_s)
        count = int(self._needs.add(moment.now, need, hold_s))
        if not sample.in_flight:
            count = min(count, fleet.target)
        self._count = min(max(count, config.min_replicas), config.max_replicas)
        return self._count

    def explain(self) -> str:
        return f"{self._rate:.1f} requests/s keep {self._load:.1f} slots busy"
