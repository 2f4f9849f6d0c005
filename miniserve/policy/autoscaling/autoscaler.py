"""The entry point of autoscaling, with the rules that hold under both policies.

- A target outside `min_replicas` and `max_replicas` moves to the nearer bound at once.
- While load reports are missing, the target stays as it is.
- Traffic gets its first replica, or `min_active_replicas`, at once.
- A request that was shed or abandoned counts as in flight for one service time.

Everything else is up to the adaptive policy or the target policy.
"""

from dataclasses import replace

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.adaptive import AdaptivePolicy
from miniserve.policy.autoscaling.custom import CustomPolicy
from miniserve.policy.autoscaling.signals import TICK_S, Decision, Moment, ReplicaCapacity, Sample
from miniserve.policy.autoscaling.target import TargetPolicy
from miniserve.policy.autoscaling.unserved import UnservedDemand


class Autoscaler:
    """Chooses one deployment's replica count. The controller and the simulator both call it."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self.custom = CustomPolicy(config) if config.policy else None
        """With a user's policy, the caller sets its `wish`."""
        built_in = AdaptivePolicy if config.is_adaptive else TargetPolicy
        self._policy = self.custom or built_in(config)
        self._unserved = UnservedDemand()
        self._called_at: float | None = None  # On the caller's clock.
        self._policy_clock = 0.0
        # On the policy's clock. Idle time counts from the end of the first sample.
        self._last_traffic_at = TICK_S
        self._is_quiet = False
        self._has_data = False

    @property
    def quiet(self) -> bool:
        """True if the deployment is idle at `min_replicas`.

        The caller may then skip `decide()` until there is traffic again.
        """
        return self._is_quiet

    @property
    def is_held_back(self) -> bool:
        """True if the policy wanted more replicas, and found that they would not help."""
        return isinstance(self._policy, AdaptivePolicy) and self._policy.is_held_back

    @property
    def note(self) -> str:
        """The reason for the current replica count, in one line, for the status."""
        if self._is_quiet:
            return f"idle, at min_replicas ({self._config.min_replicas})"
        if not self._has_data:
            return "no report of the load; count kept"
        return self._policy.explain()

    def decide(
        self, now: float, sample: Sample | None, capacity: ReplicaCapacity
    ) -> Decision | None:
        """Return the new replica count, or None if the count should stay.

        `sample` is the traffic since the previous call, or None if load reports are missing.
        """
        config = self._config
        span_s = TICK_S
        if self._called_at is not None:
            span_s = max(0.0, now - self._called_at)
        self._called_at = now

        if not config.min_replicas <= capacity.target <= config.max_replicas:
            self._is_quiet = False
            self._has_data = False
            return self._nearest_bound(capacity.target)

        self._has_data = sample is not None
        if sample is None:
            if capacity.target != config.min_replicas:
                self._is_quiet = False
            return None

        if self._is_quiet and span_s > TICK_S:
            sample = self._replay_idle_time(span_s, sample, capacity)
            span_s = TICK_S

        sample = self._unserved.add_to(sample, span_s)
        moment = self._next_moment(span_s, sample, capacity)
        count = self._policy.decide(moment)
        is_idle = moment.idle_s is not None
        # A user's policy may want replicas without any traffic, as on a schedule.
        self._is_quiet = is_idle and count == config.min_replicas and self.custom is None

        active_floor = config.min_active_replicas or 1
        if count < active_floor and capacity.target < active_floor:
            # Requests that have all been answered do not wake a deployment that is at zero.
            is_active = sample.demand > 0 or (count > 0 and not is_idle)
            if is_active:
                return _activate(active_floor, sample)

        if count == capacity.target:
            return None
        return Decision(count, self._policy.explain())

    def _nearest_bound(self, target: int) -> Decision:
        config = self._config
        count = min(max(target, config.min_replicas), config.max_replicas)
        if count == config.min_replicas:
            return Decision(count, f"min_replicas is {count}")
        return Decision(count, f"max_replicas is {count}")

    def _replay_idle_time(self, span_s: float, sample: Sample, capacity: ReplicaCapacity) -> Sample:
        """Tell the policy about the ticks that the caller skipped. Return the last tick's sample.

        The caller resumes as soon as there is traffic, so all traffic in `sample` belongs to the
        last tick. Averaged over the whole of `span_s`, a burst would look like a light load.
        """
        idle_moment = self._next_moment(span_s - TICK_S, Sample(), capacity)
        self._policy.decide(idle_moment)
        mean_in_last_tick = min(sample.peak, sample.mean * span_s / TICK_S)
        return replace(sample, mean=mean_in_last_tick)

    def _next_moment(self, span_s: float, sample: Sample, capacity: ReplicaCapacity) -> Moment:
        """Advance the policy's clock by `span_s`, and build the policy's input."""
        self._policy_clock += span_s
        now = self._policy_clock
        if sample.peak or sample.in_flight or sample.arrivals or sample.mean:
            self._last_traffic_at = now
            idle_s = None
        else:
            idle_s = max(0.0, now - self._last_traffic_at)
        return Moment(now, span_s, sample, capacity, idle_s)


def _activate(count: int, sample: Sample) -> Decision:
    """The decision to rise to `count`, the fewest replicas that a deployment with traffic has."""
    requests = sample.demand or sample.peak
    if count > 1:
        return Decision(count, f"{requests} in flight, and min_active_replicas is {count}")
    return Decision(count, f"{requests} in flight, and no replica, so 1")
