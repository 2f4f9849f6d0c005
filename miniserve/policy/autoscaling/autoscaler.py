"""The rules that hold under both autoscaling policies."""

from dataclasses import replace

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.adaptive import AdaptivePolicy
from miniserve.policy.autoscaling.signals import TICK_S, Decision, Moment, ReplicaCapacity, Sample
from miniserve.policy.autoscaling.target import TargetPolicy


class Autoscaler:
    """Chooses one deployment's replica count. The controller and the simulator both call it."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._policy = AdaptivePolicy(config) if config.is_adaptive else TargetPolicy(config)
        self._called_at: float | None = None
        self._clock = 0.0
        self._busy_at = TICK_S
        self._quiet = False
        self._has_data = False

    @property
    def quiet(self) -> bool:
        """Whether no decision can come without new traffic."""
        return self._quiet

    @property
    def note(self) -> str:
        """Why the count is what it is, in one line."""
        if self._quiet:
            return f"idle, at min_replicas ({self._config.min_replicas})"
        return self._policy.explain() if self._has_data else "no report of the load; count kept"

    def decide(self, now: float, sample: Sample | None, fleet: ReplicaCapacity) -> Decision | None:
        """Take the traffic since the last call (None: no data). Answer if the count changes."""
        span_s = TICK_S if self._called_at is None else max(0.0, now - self._called_at)
        self._called_at = now
        self._has_data = sample is not None
        low, high = self._config.min_replicas, self._config.max_replicas
        if not low <= fleet.target <= high:
            self._quiet = self._has_data = False
            count = min(max(fleet.target, low), high)
            return Decision(count, f"{'min' if count == low else 'max'}_replicas is {count}")
        if sample is None:
            self._quiet = self._quiet and fleet.target == low
            return None

        if self._quiet and span_s > TICK_S:
            # Nobody called during the quiet spell, and any traffic began in its last tick.
            self._policy.decide(self._moment(span_s - TICK_S, Sample(), fleet))
            sample = replace(sample, mean=min(sample.peak, sample.mean * span_s / TICK_S))
            span_s = TICK_S
        moment = self._moment(span_s, sample, fleet)
        count = self._policy.decide(moment)
        self._quiet = count == low and moment.idle_s is not None

        floor = self._config.min_active_replicas or 1
        has_traffic = sample.in_flight or (count and moment.idle_s is None)
        if has_traffic and max(count, fleet.target) < floor:
            cause = f"min_active_replicas is {floor}" if floor > 1 else "no replica"
            return Decision(floor, f"{sample.in_flight or sample.peak} in flight, and {cause}")
        return None if count == fleet.target else Decision(count, self._policy.explain())

    def _moment(self, span_s: float, sample: Sample, fleet: ReplicaCapacity) -> Moment:
        self._clock += span_s
        if sample.in_flight or sample.peak or sample.arrivals or sample.mean:
            self._busy_at = self._clock
            return Moment(self._clock, span_s, sample, fleet, None)
        return Moment(self._clock, span_s, sample, fleet, max(0.0, self._clock - self._busy_at))
