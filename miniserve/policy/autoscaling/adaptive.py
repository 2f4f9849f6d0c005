"""The adaptive policy: the fewest replicas that keep 99% of queue waits below `target_wait_s`.

The policy counts in slots. A slot runs one request at a time, and a replica has
`max_ongoing_requests` of them. `AdaptivePolicy.decide()` takes these steps at each tick:

1. Estimate the offered load, which is the arrival rate times the service time (`estimators.py`).
2. Work out the steady need: replicas for the load, plus spare slots because arrivals are random.
3. Keep the highest steady need of the recent past, in case the load comes back (`hold.py`).
4. Work out the urgent need: replicas for the load, plus slots to clear the queue. If it is higher,
   use it. It is not held, so the extra replicas leave once the queue is gone.
5. Cancel a change that comes at a bad time, such as a fall while requests are queued.
6. Apply the limits: the CPUs that are available, and the configured bounds.

For example, 20 requests a second of 0.5 s each are a load of 10 slots. With a start-up time of 9 s,
the load may drift to 10.6 before another replica could be ready. An allowed wait of 1 s calls for
1.5 spare slots. With 5 slots a replica, the steady need is 12.1 / 5 = 2.4, so the count is 3.

The constants were tuned in the simulator, so each comment says what its value trades off. After
changing one, compare cost and lateness with `bench/autoscaling.py --shapes`.
"""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.estimators import CpuEstimator, LoadEstimator, StallDetector
from miniserve.policy.autoscaling.hold import Hold
from miniserve.policy.autoscaling.signals import Moment

# The start-up time that is assumed until a replica has started. A longer one would make the first
# holds longer, and give the first queue fewer replicas.
_ASSUMED_STARTUP_S = 1.0

# The accepted chance of a late request at the estimated load. It is above the goal of 1% because
# the hold keeps the highest recent estimate, which adds a margin of its own.
_LATE_PROBABILITY = 0.03
# The coefficients of an approximation of Erlang's C formula. See `spare_slots()`.
_ERLANG_LINEAR = 1.2
_ERLANG_QUADRATIC = 0.3
# A smaller load counts as none, which avoids a division by zero.
_NEGLIGIBLE_LOAD = 1e-9
# Load wanders like a random walk: by this share, times the square root of the seconds. The policy
# adds the drift of one start-up time. A larger share costs replicas when the load is steady.
_DRIFT = 0.02
# A rate estimate outlasts its traffic, so the slots are capped at this multiple of the peak in
# flight. A lower cap would follow a fall sooner, and leave fewer spare slots.
_MAX_SLOTS_PER_REQUEST = 1.3
# The smallest need while there is any traffic. It rounds up to one replica.
_MIN_NEED_WITH_TRAFFIC = 1e-6

# The queue is backed up once a request has to wait for this share of the allowed wait. A smaller
# share would react sooner, and more often to a queue that would have cleared by itself.
_BACKED_UP_WAIT_SHARE = 0.5
# A queue is to be cleared in one start-up time plus this. Without it, a very short start-up time
# would call for a slot for every queued request.
_CLEARING_MARGIN_S = 2
# The most slots that are added to the load for clearing a queue, as a share of the load. The
# requests in a long queue are late already, so clearing it faster would gain little.
_MAX_CLEARING_SHARE = 0.5
# After a rise, no fall is allowed for one start-up time plus this, so that the new replicas serve
# before they are judged. A longer time keeps the replicas of a short burst for longer.
_SETTLING_S = 10

# CPU counts as full at this utilization. The rest is headroom for random arrivals.
_FULL_CPU = 0.85
# CPU figures lag by up to half a second. So the first rise above one replica for each CPU waits
# this long, until the figures can show whether the replicas are CPU-bound.
_CPU_LAG_S = 0.75
# CPU-bound replicas beyond one for each CPU are stopped only if this share of the CPUs is in use.
# With less in use, a shortage of CPUs is not what slows them down.
_CONTENDED_CPU_SHARE = 0.5

# A shorter idle time is only a gap between requests, so the explanation still gives the rate.
_MIN_REPORTED_IDLE_S = 1


def spare_slots(load: float, service_s: float, wait_s: float) -> float:
    """The slots beyond the load with which random arrivals seldom wait longer than `wait_s`.

    In Erlang's queue (M/M/c) with x spare slots, a request has to wait with a probability close to
    exp(-1.2 b - 0.3 b²), where b = x / √load. If it has to, it waits longer than `wait_s` with the
    probability exp(-x × wait_s / service_s). Setting the product of the two to the accepted
    probability gives a quadratic equation in x, and this function returns its positive root.
    """
    if load < _NEGLIGIBLE_LOAD:
        return 0.0
    # The equation is: quadratic × x² + linear × x = constant.
    quadratic = _ERLANG_QUADRATIC / load
    linear = _ERLANG_LINEAR / math.sqrt(load) + wait_s / service_s
    constant = -math.log(_LATE_PROBABILITY)
    return 2 * constant / (linear + math.sqrt(linear * linear + 4 * quadratic * constant))


class AdaptivePolicy:
    """Chooses a replica count from the load, the queue, the start-up time and the CPU in use."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._load = LoadEstimator(config.target_wait_s)
        self._cpu = CpuEstimator()
        self._stall = StallDetector(config.target_wait_s)
        self._hold = Hold(config.target_wait_s)
        self._last_count: int | None = None
        self._last_rise_at = -math.inf
        # How long requests have been running while more replicas than CPUs were wanted.
        self._beyond_cpus_s = 0.0
        # For `explain()`: the last input, and the last rule that overrode the need, if any did.
        self._last_moment: Moment | None = None
        self._remark = ""

    def decide(self, moment: Moment) -> int:
        """Return the replica count. The steps are those in the module's docstring."""
        now = moment.now
        sample = moment.sample
        target = moment.capacity.target
        startup_s = moment.capacity.startup_s
        if startup_s is None:
            startup_s = _ASSUMED_STARTUP_S
        self._remark = ""

        # 1. Update the estimates.
        self._load.observe(moment)
        self._cpu.observe(moment)
        self._stall.observe(moment)
        is_backed_up = self._is_backed_up(sample.queued)

        # 2. Work out the steady need.
        steady_need = self._steady_need(moment, startup_s)

        # 3. Keep the highest recent need.
        if target != self._last_count:
            self._hold.keep(now, target)
        held = self._hold.update(
            now,
            steady_need,
            is_sudden=self._load.is_burst or is_backed_up,
            startup_s=startup_s,
            service_s=self._load.service_s,
        )
        # A past need keeps replicas, but never starts one. If 8 are held, 5 exist and 2.4 are
        # needed now, the count stays at 5.
        count = min(held.replicas, max(target, math.ceil(steady_need)))
        if count > steady_need + 1:
            self._remark = f"{count} needed within the last {held.window_s:.0f} s"

        # 4. Add replicas to clear the queue.
        urgent_need = self._urgent_need(moment, startup_s, is_backed_up)
        if urgent_need > count:
            count = urgent_need
            self._remark = ""

        # 5. Cancel a change that comes at a bad time.
        if count < target:
            is_settling = now - self._last_rise_at < startup_s + _SETTLING_S
            if is_settling:
                count = target
                self._remark = "kept while a rise takes effect"
            elif sample.queued:
                count = target
                self._remark = "kept while requests are queued"
            else:
                # Running requests keep their slots: 11 requests on 5 slots each keep 3 replicas.
                occupied_replicas = math.ceil(sample.running / moment.capacity.slots)
                count = min(target, max(count, occupied_replicas))
        elif not sample.in_flight:
            count = target  # No replica is started while no request could use it.

        # 6. Apply the limits.
        count = self._limit_to_cpus(count, moment)
        count = self._limit_to_bounds(count, target)

        if count > target:
            self._last_rise_at = now
        self._last_count = count
        self._last_moment = moment
        return count

    def _is_backed_up(self, queued: int) -> bool:
        """Whether the queue is long enough to use up much of the allowed wait (Little's law)."""
        queued_at_allowed_wait = self._load.rate * self._config.target_wait_s
        return queued > queued_at_allowed_wait * _BACKED_UP_WAIT_SHARE

    def _steady_need(self, moment: Moment, startup_s: float) -> float:
        """The replicas that the traffic needs for as long as it lasts, not yet rounded."""
        if moment.idle_s is not None:
            return 0.0
        sample = moment.sample
        capacity = moment.capacity

        load = self._load.busy_slots * (1 + _DRIFT * math.sqrt(startup_s))
        slots = load + spare_slots(load, self._load.service_s, self._config.target_wait_s)
        # The cap is rounded down, so that one request never gets a second slot: a peak of 1 allows
        # 1 slot, a peak of 3 allows 3, and a peak of 10 allows 13.
        slots = min(slots, int(_MAX_SLOTS_PER_REQUEST * sample.peak))
        if self._stall.is_stalled:
            extra_slots = max(1, self._slots_to_clear_queue(sample.queued, startup_s))
            slots = max(slots, sample.running + extra_slots)
        need = slots / capacity.slots

        # The load on crowded replicas can prevent a fall, but never causes a rise.
        need_if_crowded = self._load.busy_slots_if_crowded(moment) / capacity.slots
        if need_if_crowded > need:
            need = max(need, min(need_if_crowded, capacity.target))

        if self._cpu.is_cpu_bound:
            # A replica helps only if there is a request for it, and a CPU to run it.
            need_for_cpu = min(self._cpu.replicas_filled_by(load) / _FULL_CPU, sample.peak)
            need = min(max(need, need_for_cpu), capacity.cpus)

        min_need = self._config.min_active_replicas or _MIN_NEED_WITH_TRAFFIC
        return max(need, min_need)

    def _urgent_need(self, moment: Moment, startup_s: float, is_backed_up: bool) -> int:
        """The replicas that serve the load and also clear the queue."""
        sample = moment.sample
        capacity = moment.capacity
        load = self._load.busy_slots
        slots_for_queue = self._slots_to_clear_queue(sample.queued, startup_s)

        slots_for_growth = 0.0
        if is_backed_up:
            # The queue shows that the latest rate is real, and not noise.
            load = max(load, self._load.short_term_rate * self._load.service_s)
            # The queue will keep growing until the new replicas are ready.
            missing_slots = max(0, load - capacity.ready * capacity.slots)
            slots_for_growth = missing_slots * startup_s / (startup_s + _CLEARING_MARGIN_S)

        extra_slots = min(slots_for_queue + slots_for_growth, load * _MAX_CLEARING_SHARE)
        # A batch that arrived all at once leaves a long queue and hardly any arrival rate.
        slots = max(load + extra_slots, slots_for_queue)
        # Rounded up, with at most one slot for each request. If 40 slots are wanted for 12
        # requests in flight, at 5 slots a replica, the need is 12 / 5 = 2.4, which gives 3.
        return math.ceil(min(slots, sample.in_flight) / capacity.slots)

    def _slots_to_clear_queue(self, queued: int, startup_s: float) -> float:
        """The slots that would serve the queued requests in about one start-up time."""
        if not queued:
            return 0.0
        # If no request has completed for a while, they take longer than the mean says.
        service_s = max(self._load.service_s, self._load.unanswered_s)
        slots_per_request = min(1, service_s / (startup_s + _CLEARING_MARGIN_S))
        return queued * slots_per_request

    def _limit_to_cpus(self, wanted: int, moment: Moment) -> int:
        """Lower `wanted` if more replicas would only compete for the same CPUs."""
        sample = moment.sample
        capacity = moment.capacity
        max_replicas = self._config.max_replicas
        # One replica for each whole CPU, and at least one: 3.5 CPUs allow 3, and 0.5 allow 1.
        cpu_limit = max(1, int(min(capacity.cpus, max_replicas)))

        if wanted <= cpu_limit:
            self._beyond_cpus_s = 0.0
        elif sample.running:
            self._beyond_cpus_s += moment.span_s
        if wanted < cpu_limit or cpu_limit >= max_replicas:
            return wanted

        # Replicas that already exist beyond the limit may stay, unless they compete for CPU.
        ceiling = max(cpu_limit, capacity.target)
        if self._cpu.is_cpu_bound:
            self._remark = f"CPU-bound, and capped at {cpu_limit} by the CPUs that it can have"
            if sample.cpu >= cpu_limit * _CONTENDED_CPU_SHARE:
                return cpu_limit
            return min(wanted, ceiling)

        if wanted <= ceiling:
            return wanted
        if sample.cpu >= _FULL_CPU * capacity.cpus:
            self._remark = f"{wanted} wanted, but its {capacity.cpus:g} CPUs are full"
            return ceiling
        if capacity.target <= cpu_limit and self._beyond_cpus_s <= _CPU_LAG_S:
            self._remark = f"{wanted} wanted, once it proves not to be CPU-bound"
            return ceiling
        return wanted

    def _limit_to_bounds(self, wanted: int, target: int) -> int:
        """Apply `max_replicas`, `min_replicas` and `min_active_replicas`."""
        config = self._config
        if wanted > config.max_replicas:
            self._remark = f"{wanted} wanted, but max_replicas caps it at {config.max_replicas}"
            return config.max_replicas

        floor = config.min_replicas
        if wanted > 0 and config.min_active_replicas:
            floor = config.min_active_replicas
            if wanted <= floor:
                self._remark = f"min_active_replicas is {floor}"
        if wanted < config.min_replicas:
            self._remark = f"min_replicas is {config.min_replicas}"
        # Here the floor only limits a fall. `Autoscaler` decides on a rise to the floor.
        return max(wanted, min(floor, target))

    def explain(self) -> str:
        """The numbers behind the last decision, in one line."""
        assert self._last_moment is not None
        traffic = self._describe_traffic(self._last_moment)
        if self._remark:
            return f"{traffic}; {self._remark}"
        return traffic

    def _describe_traffic(self, moment: Moment) -> str:
        sample = moment.sample
        service_s = self._load.service_s
        if moment.idle_s is not None and moment.idle_s >= _MIN_REPORTED_IDLE_S:
            return f"0 in flight for {moment.idle_s:.0f} s"
        if not service_s:
            return f"{sample.in_flight} in flight, of a length not yet known"

        rate = self._load.rate
        if sample.queued:
            rate = max(rate, self._load.short_term_rate)
        parts = [
            f"{rate:.1f} requests/s × {service_s:.3g} s = {rate * service_s:.1f} busy slots",
            f"{moment.capacity.slots} a replica",
        ]
        if sample.queued:
            parts.append(f"{sample.queued} queued")
        if self._cpu.is_cpu_bound:
            parts.append(f"{sample.cpu:.1f} CPUs in use")
        return ", ".join(parts)
