"""The adaptive policy: the fewest replicas that keep queue waits below `target_wait_s`."""

import math

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.estimators import CpuUse, Stall, Traffic
from miniserve.policy.autoscaling.hold import _Hold
from miniserve.policy.autoscaling.signals import Moment

# The chance of a long wait at the estimated load. Holding the highest estimate does the rest.
_RISK = 0.03
# Load wanders like a random walk: by this share, times the square root of the seconds.
_DRIFT = 0.02
_FULL_CPU = 0.85
_CPU_LAG_S = 0.75
_LONGEST_HOLD_S = 600.0


def spare_slots(load: float, service_s: float, wait_s: float) -> float:
    """The slots beyond the load with which random arrivals seldom wait longer than `wait_s`.

    In Erlang's queue with x spare slots, a request waits at all with a chance close to
    exp(-1.2 b - 0.3 b²), where b = x / √load, and then outwaits w with exp(-x w / service).
    """
    if load < 1e-9:
        return 0.0
    square, linear = 0.3 / load, 1.2 / math.sqrt(load) + wait_s / service_s
    goal = -math.log(_RISK)
    return 2 * goal / (linear + math.sqrt(linear * linear + 4 * square * goal))


class AdaptivePolicy:
    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._traffic, self._stall = Traffic(config.target_wait_s), Stall(config.target_wait_s)
        self._cpu, self._hold = CpuUse(), _Hold()
        self._count: int | None = None
        self._rose_at = -math.inf
        self._beyond_cpus_s = 0.0
        self._moment: Moment | None = None
        self._remark = ""

    def decide(self, moment: Moment) -> int:
        config, traffic, now = self._config, self._traffic, moment.now
        sample, fleet, self._moment = moment.sample, moment.fleet, moment
        traffic.observe(moment)
        self._cpu.observe(moment)
        if self._count != fleet.target:
            self._hold.keep(now, fleet.target)

        startup_s = 1.0 if fleet.startup_s is None else fleet.startup_s
        hold_s = 10 + 5 * startup_s + traffic.service_s
        # A start that is over within the allowed wait makes nobody late.
        long_s = max(hold_s, min(75 * (startup_s - config.target_wait_s), _LONGEST_HOLD_S))
        need = self._lasting_need(moment, startup_s)
        is_sudden = traffic.is_burst or self._is_backed_up(moment)
        count, held_s = self._hold.add(now, need, is_sudden, hold_s, long_s)
        # A past need keeps replicas, and never starts one.
        count = min(count, max(fleet.target, math.ceil(need)))
        self._remark = f"{count} needed within the last {held_s:.0f} s" if count > need + 1 else ""
        if (urgent := self._urgent_need(moment, startup_s)) > count:
            count, self._remark = urgent, ""

        if count < fleet.target:
            if sample.queued or now - self._rose_at < startup_s + 10:
                count, self._remark = fleet.target, "kept while a rise takes effect"
            count = min(fleet.target, max(count, math.ceil(sample.running / fleet.slots)))
        elif not sample.in_flight:
            count = fleet.target
        self._count = self._limit(count, moment)
        if self._count > fleet.target:
            self._rose_at = now
        return self._count

    def _lasting_need(self, moment: Moment, startup_s: float) -> float:
        """Replicas for the traffic itself, as a fraction."""
        traffic, sample, fleet = self._traffic, moment.sample, moment.fleet
        is_stalled = self._stall.observe(moment)
        if moment.idle_s is not None:
            return 0.0
        load = traffic.rate * traffic.service_s * (1 + _DRIFT * math.sqrt(startup_s))
        slots = load + spare_slots(load, traffic.service_s, self._config.target_wait_s)
        # Estimates outlive their traffic, and one request never needs a second slot.
        slots = min(slots, int(1.3 * sample.peak))
        if is_stalled:
            slots = max(slots, sample.running + max(1, self._backlog(moment, startup_s)))
        need = max(
            slots / fleet.slots, min(traffic.crowded_load(moment) / fleet.slots, fleet.target)
        )
        if self._cpu.is_bound:
            for_cpu = min(self._cpu.replicas_for(load) / _FULL_CPU, sample.peak)
            need = min(max(need, for_cpu), fleet.cpus)
        return max(need, self._config.min_active_replicas or 1e-6)

    def _urgent_need(self, moment: Moment, startup_s: float) -> int:
        """Replicas for the traffic and for clearing the queue. These are not held."""
        traffic, sample, fleet = self._traffic, moment.sample, moment.fleet
        load, backlog = traffic.rate * traffic.service_s, self._backlog(moment, startup_s)
        coming = 0.0
        if self._is_backed_up(moment):
            # The queue is proof that the latest rate is no fluke. It grows until replicas start.
            load = max(load, traffic.latest_rate * traffic.service_s)
            coming = max(0, load - fleet.ready * fleet.slots) * startup_s / (startup_s + 2)
        # Those in a long queue are late already, so it gets only half as much again as the load.
        slots = max(load + min(backlog + coming, load / 2), backlog)
        return math.ceil(min(slots, sample.in_flight) / fleet.slots)

    def _is_backed_up(self, moment: Moment) -> bool:
        """Whether half the allowed wait is used up, by Little's law."""
        return moment.sample.queued > self._traffic.rate * self._config.target_wait_s / 2

    def _backlog(self, moment: Moment, startup_s: float) -> float:
        """The slots that would clear the queue in about one start-up time."""
        service_s = max(self._traffic.service_s, self._traffic.unanswered_s)
        return moment.sample.queued * min(1, service_s / (startup_s + 2))

    def _limit(self, wanted: int, moment: Moment) -> int:
        config, fleet, used = self._config, moment.fleet, moment.sample.cpu
        count, cpus = wanted, max(1, int(min(fleet.cpus, config.max_replicas)))
        if wanted <= cpus:
            self._beyond_cpus_s = 0.0
        elif moment.sample.running:
            self._beyond_cpus_s += moment.span_s
        if self._cpu.is_bound and wanted >= cpus and cpus < config.max_replicas:
            count = cpus if used >= cpus / 2 else min(wanted, max(cpus, fleet.target))
            self._remark = f"CPU-bound, and capped at {cpus} by the CPUs that it can have"
        elif wanted > max(cpus, fleet.target) and cpus < config.max_replicas:
            if used >= _FULL_CPU * fleet.cpus:
                count = max(cpus, fleet.target)
                self._remark = f"{wanted} wanted, but its {fleet.cpus:g} CPUs are full"
            elif fleet.target <= cpus and self._beyond_cpus_s <= _CPU_LAG_S:
                count = max(cpus, fleet.target)
                self._remark = f"{wanted} wanted, once it proves not to be CPU-bound"
        floor = max(config.min_replicas, (config.min_active_replicas or 0) if wanted else 0)
        if count > config.max_replicas:
            self._remark = f"{count} wanted, but max_replicas caps it at {config.max_replicas}"
        elif count < config.min_replicas:
            self._remark = f"min_replicas is {config.min_replicas}"
        elif count <= floor == config.min_active_replicas:
            self._remark = f"min_active_replicas is {floor}"
        return min(max(count, min(floor, fleet.target)), config.max_replicas)

    def explain(self) -> str:
        assert self._moment
        traffic, sample, fleet = self._traffic, self._moment.sample, self._moment.fleet
        rate = max(traffic.rate, traffic.latest_rate) if sample.queued else traffic.rate
        if (idle_s := self._moment.idle_s) and idle_s >= 1:
            text = f"0 in flight for {idle_s:.0f} s"
        elif not traffic.service_s:
            text = f"{sample.in_flight} in flight, of a length not yet known"
        else:
            text = f"{rate:.1f} requests/s × {traffic.service_s:.3g} s"
            text += f" = {rate * traffic.service_s:.1f} busy slots, {fleet.slots} a replica"
            text += f", {sample.queued} queued" if sample.queued else ""
            text += f", {sample.cpu:.1f} CPUs in use" if self._cpu.is_bound else ""
        return f"{text}; {self._remark}" if self._remark else text
