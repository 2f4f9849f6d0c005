"""How long a simulated replica takes to start. All replicas share one template, if there is any."""

import math

from miniserve.config import DeploymentConfig


class Startup:
    def __init__(self, config: DeploymentConfig, cold_s: float, warm_s: float | None) -> None:
        self._cold_s = cold_s
        self._warm_s = cold_s if warm_s is None or config.warm_start == "off" else warm_s
        self._keep_warm_s = config.keep_warm_s
        self._has_been_measured = False
        self._has_template = False
        self._dropped_at = math.inf

    def _now_s(self, now: float) -> float:
        if now >= self._dropped_at:
            self._has_template = False
        return self._warm_s if self._has_template else self._cold_s

    def known_s(self, now: float) -> float | None:
        """What the autoscaler is told."""
        return self._now_s(now) if self._has_been_measured else None

    def begin(self, now: float) -> float:
        """Return how long the replica that starts now takes."""
        seconds = self._now_s(now)
        self._dropped_at = math.inf
        return seconds

    def on_ready(self) -> None:
        self._has_been_measured = True
        self._has_template = True

    def on_last_replica_gone(self, now: float) -> None:
        self._dropped_at = now + self._keep_warm_s
