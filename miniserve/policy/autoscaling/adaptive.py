"""The adaptive policy: the fewest replicas that keep 99% of queue waits below `target_wait_s`.

The policy counts in slots. A slot runs one request at a time, and a replica has
`max_ongoing_requests` of them. `AdaptivePolicy.decide()` takes these steps at each tick:

1. Estimate the offered load, which is the arrival rate times the service time (`estimators.py`).
2. Work out the steady need: replicas for the load, plus spare slots because arrivals are random.
   CPU use and the wait for batches (`batches.py`) can ask for more.
3. Keep replicas that were needed earlier, in case the load comes back (`hold.py`).
4. Work out the urgent need: replicas for the load, plus slots to clear the queue. If it is higher,
   use it. It is not held, so the extra replicas leave once the queue is gone.
5. Cancel a change that comes at a bad time, such as a fall while requests are queued.
6. Apply the limits: a bottleneck elsewhere (`bottlenecks.py`), the CPUs, and the configured bounds.

Each step that changes the count adds a clause to the reason (`reasons.py`).

For example, 20 requests a second of 0.5 s each are a load of 10 slots. With a start-up time of 9 s,
the load may drift to 10.6 before another replica could be ready. An allowed wait of 1 s calls for
1.5 spare slots. With 5 slots a replica, the steady need is 12.1 / 5 = 2.4, so the count is 3.

The constants were tuned in the simulator, so each comment says what its value trades off. After
changing one, compare cost and lateness with `bench/autoscaling.py --shapes`.
"""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.batches import BatchEstimator
from miniserve.policy.autoscaling.bottlenecks import FullCallees, FutileRises
from miniserve.policy.autoscaling.estimators import (
    CpuEstimator,
    LoadEstimator,
    StallDetector,
    spare_slots,
)
from miniserve.policy.autoscaling.hold import Hold
from miniserve.policy.autoscaling.reasons import Reasoning, SlotNeed
from miniserve.policy.autoscaling.signals import Count, Moment

# The start-up time that is assumed until a replica has started. A longer one would make the first
# holds longer, and give the first queue fewer replicas.
_ASSUMED_STARTUP_S = 1.0

# Load wanders like a random walk: by this share, times the square root of the seconds. The policy
# adds the drift of one start-up time. A larger share costs replicas when the load is steady.
_DRIFT = 0.02
# A rate estimate outlasts its traffic, so the slots are capped at this multiple of the peak in
# flight. A lower cap would follow a fall sooner, and leave fewer spare slots.
_MAX_SLOTS_PER_REQUEST = 1.3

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


class AdaptivePolicy:
    """Chooses a replica count from the load, the queue, the start-up time and the CPU in use."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._load = LoadEstimator(config.target_wait_s)
        self._cpu = CpuEstimator()
        self._stall = StallDetector(config.target_wait_s)
        self._batches = BatchEstimator(config.target_wait_s)
        self._callees = FullCallees()
        self._rises = FutileRises()
        self._hold = Hold(config)
        self._last: Reasoning | None = None
        self._last_rise_at = -math.inf
        # How long requests have been running while more replicas than CPUs were wanted.
        self._beyond_cpus_s = 0.0
        self.is_held_back = False
        """Whether a bottleneck or the CPUs lowered the last count."""

    def decide(self, moment: Moment) -> int:
        """Return the replica count. The steps are those in the module's docstring."""
        target = moment.capacity.target
        startup_s = moment.capacity.startup_s
        if startup_s is None:
            startup_s = _ASSUMED_STARTUP_S

        # 1. Update the estimates.
        self._load.observe(moment)
        self._cpu.observe(moment)
        self._stall.observe(moment)
        self._batches.observe(moment, self._load.rate)
        self._callees.observe(moment)
        self._rises.observe(moment, startup_s)
        ceiling = self._callees.ceiling or self._rises.ceiling

        # 2. Work out the steady need.
        reasoning = Reasoning(moment, self._steady_slots(moment, startup_s))
        if moment.idle_s is None:
            self._add_other_needs(reasoning, moment)

        # 3. Keep replicas that were needed earlier.
        if self._last is None or target != self._last.count:
            self._hold.keep(moment.now, target)
        need = reasoning.need
        if ceiling is not None:
            need = min(need, ceiling.replicas)
        held = self._hold.update(moment, need, startup_s, self._load.service_s)
        # A past need keeps replicas, but never starts one. If 8 are held, 5 exist and 2.4 are
        # needed now, the count stays at 5.
        if held.replicas > target:
            held = Count(target, f"{held.reason}, which keeps the present {target}")
        reasoning.raise_to(*held)

        # 4. Add replicas to clear the queue.
        urgent = Reasoning(moment, self._urgent_slots(moment, startup_s))
        if urgent.count > reasoning.count:
            reasoning = urgent

        # 5. Cancel a change that comes at a bad time.
        self._cancel_untimely_change(reasoning, moment, startup_s)

        # 6. Apply the limits.
        wanted = reasoning.count
        if ceiling is not None:
            reasoning.cap(ceiling.replicas, f"{ceiling.reason}, so it stops at {ceiling.replicas}")
        self._limit_to_cpus(reasoning, moment)
        self.is_held_back = reasoning.count < wanted
        self._limit_to_bounds(reasoning, target)

        if reasoning.count > target:
            self._last_rise_at = moment.now
        self._last = reasoning
        return reasoning.count

    def explain(self) -> str:
        """The numbers behind the last decision, in one line."""
        assert self._last is not None
        return self._last.describe()

    def _steady_slots(self, moment: Moment, startup_s: float) -> SlotNeed:
        """The slots that the traffic needs for as long as it lasts."""
        sample = moment.sample
        service_s = self._load.service_s
        load = self._load.busy_slots * (1 + _DRIFT * math.sqrt(startup_s))
        slots = load + spare_slots(load, service_s, self._config.target_wait_s)
        # The cap is rounded down, so that one request never gets a second slot: a peak of 1 allows
        # 1 slot, a peak of 3 allows 3, and a peak of 10 allows 13.
        slots = min(slots, int(_MAX_SLOTS_PER_REQUEST * sample.peak))
        if self._stall.is_stalled:
            extra_slots = max(1, self._slots_to_clear_queue(sample.queued, startup_s))
            if sample.running + extra_slots > slots:
                return SlotNeed(self._load.rate, service_s, sample.running + extra_slots, True)
        return SlotNeed(self._load.rate, service_s, slots, False)

    def _add_other_needs(self, reasoning: Reasoning, moment: Moment) -> None:
        """Raise the steady need for what a count of slots does not show."""
        sample = moment.sample
        capacity = moment.capacity

        # The load on crowded replicas can prevent a fall, but never causes a rise.
        need = min(self._load.busy_slots_if_crowded(moment) / capacity.slots, capacity.target)
        reasoning.raise_to(need, f"requests are slower on full replicas, so {math.ceil(need)}")

        reasoning.raise_to(*self._batches.need(moment))

        if self._cpu.is_cpu_bound:
            # A replica helps only if there is a request for it, and a CPU to run it.
            need = self._cpu.replicas_filled_by(self._load.busy_slots) / _FULL_CPU
            need = min(need, sample.peak)
            reasoning.raise_to(need, f"{sample.cpu:.1f} CPUs in use, so {math.ceil(need)}")
            cpus = math.ceil(min(capacity.cpus, reasoning.count))
            reasoning.cap(cpus, f"it is CPU-bound, and the CPUs have room for {cpus}")

        if self._config.min_active_replicas:
            floor = self._config.min_active_replicas
            reasoning.raise_to(floor, f"min_active_replicas is {floor}")
        reasoning.raise_to(1, "any traffic needs 1")

    def _urgent_slots(self, moment: Moment, startup_s: float) -> SlotNeed:
        """The slots that serve the load and also clear the queue."""
        sample = moment.sample
        capacity = moment.capacity
        rate = self._load.rate
        service_s = self._load.service_s
        slots_for_queue = self._slots_to_clear_queue(sample.queued, startup_s)

        slots_for_growth = 0.0
        if self._is_backed_up(sample.queued + sample.missing):
            # The queue shows that the latest rate is real, and not noise.
            rate = max(rate, self._load.short_term_rate)
            # The queue will keep growing until the new replicas are ready.
            missing_slots = max(0, rate * service_s - capacity.ready * capacity.slots)
            slots_for_growth = missing_slots * startup_s / (startup_s + _CLEARING_MARGIN_S)

        load = rate * service_s
        extra_slots = min(slots_for_queue + slots_for_growth, load * _MAX_CLEARING_SHARE)
        # Requests that arrived all at once leave a long queue and hardly any arrival rate.
        slots = max(load + extra_slots, slots_for_queue)
        # There is at most one slot for each request.
        return SlotNeed(rate, service_s, min(slots, sample.demand), sample.queued > 0)

    def _is_backed_up(self, queued: int) -> bool:
        """Whether the queue is long enough to use up much of the allowed wait (Little's law)."""
        queued_at_allowed_wait = self._load.rate * self._config.target_wait_s
        return queued > queued_at_allowed_wait * _BACKED_UP_WAIT_SHARE

    def _slots_to_clear_queue(self, queued: int, startup_s: float) -> float:
        """The slots that would serve the queued requests in about one start-up time."""
        if not queued:
            return 0.0
        # If no request has completed for a while, they take longer than the mean says.
        service_s = max(self._load.service_s, self._load.unanswered_s)
        slots_per_request = min(1, service_s / (startup_s + _CLEARING_MARGIN_S))
        return queued * slots_per_request

    def _cancel_untimely_change(
        self, reasoning: Reasoning, moment: Moment, startup_s: float
    ) -> None:
        sample = moment.sample
        target = moment.capacity.target
        if not sample.demand:
            reasoning.cap(target, f"no request could use another replica, so it stays at {target}")
        if moment.now - self._last_rise_at < startup_s + _SETTLING_S:
            reasoning.raise_to(target, f"kept at {target} while a rise takes effect")
        if sample.queued:
            reasoning.raise_to(target, f"kept at {target} while requests are queued")
        # Running requests keep their slots: 11 requests on 5 slots each keep 3 replicas.
        occupied = min(target, math.ceil(sample.running / moment.capacity.slots))
        reasoning.raise_to(occupied, f"{sample.running} running requests keep {occupied}")

    def _limit_to_cpus(self, reasoning: Reasoning, moment: Moment) -> None:
        """Lower the count if more replicas would only compete for the same CPUs."""
        sample = moment.sample
        capacity = moment.capacity
        wanted = reasoning.count
        max_replicas = self._config.max_replicas
        # One replica for each whole CPU, and at least one: 3.5 CPUs allow 3, and 0.5 allow 1.
        cpu_limit = max(1, int(min(capacity.cpus, max_replicas)))

        if wanted <= cpu_limit:
            self._beyond_cpus_s = 0.0
        elif sample.running:
            self._beyond_cpus_s += moment.span_s
        if wanted < cpu_limit or cpu_limit >= max_replicas:
            return

        # Replicas that already exist beyond the limit may stay, unless they compete for CPU.
        ceiling = max(cpu_limit, capacity.target)
        if self._cpu.is_cpu_bound:
            if sample.cpu >= cpu_limit * _CONTENDED_CPU_SHARE:
                ceiling = cpu_limit
            count = min(wanted, ceiling)
            reasoning.set(count, f"CPU-bound, and capped at {count} by the CPUs that it can have")
        elif sample.cpu >= _FULL_CPU * capacity.cpus:
            reasoning.cap(ceiling, f"its {capacity.cpus:g} CPUs are full, so it stops at {ceiling}")
        elif capacity.target <= cpu_limit and self._beyond_cpus_s <= _CPU_LAG_S:
            reasoning.cap(ceiling, f"it stops at {ceiling} until it proves not to be CPU-bound")

    def _limit_to_bounds(self, reasoning: Reasoning, target: int) -> None:
        """Apply `max_replicas`, `min_replicas` and `min_active_replicas`."""
        config = self._config
        reasoning.cap(config.max_replicas, f"max_replicas caps it at {config.max_replicas}")
        floor = config.min_active_replicas
        if floor and reasoning.count:
            # Here the floor only limits a fall. `Autoscaler` decides on a rise to the floor.
            if floor <= target:
                reasoning.raise_to(floor, f"min_active_replicas is {floor}")
            else:
                reasoning.raise_to(target, f"min_active_replicas keeps the present {target}")
        reasoning.raise_to(config.min_replicas, f"min_replicas is {config.min_replicas}")
