"""What the adaptive policy measures: offered load, CPU use, and a queue that does not move."""

import math

from miniserve.policy.autoscaling.signals import Moment

_CROWDED_MEMORY_S = 300.0
_CPU_MEMORY_S = 3.0


def _fade(rate: float, count: float, span_s: float, memory_s: float) -> float:
    """An exponentially weighted rate, after `count` more events spread over `span_s`."""
    if span_s <= 0:
        return rate + count / memory_s
    return rate - math.expm1(-span_s / memory_s) * (count / span_s - rate)


class _ServiceTime:
    """The mean of about the last hundred requests, or of five seconds if those are more."""

    def __init__(self) -> None:
        self.mean_s = self.requests = self.seen_at = 0.0

    def observe(self, moment: Moment) -> None:
        sample = moment.sample
        kept = self.requests * max(0.99**sample.completed, math.exp(-moment.span_s / 5))
        self.requests, self.seen_at = kept + sample.completed, moment.now
        self.mean_s = (self.mean_s * kept + sample.service_s) / self.requests


class Traffic:
    """Arrival rate and service time, whose product is the slots that would be busy with no queue.

    Requests in flight would count the backlog too. That grows for as long as replicas take to
    start, and so calls for many times the replicas that the traffic needs.
    """

    def __init__(self, wait_s: float) -> None:
        self._wait_s = wait_s
        self._service, self._crowded = _ServiceTime(), _ServiceTime()
        self._slow_rate = self._slow_weight = 0.0
        self.latest_rate = 0.0
        self.rate = 0.0
        """The usual rate, or the latest where chance cannot explain how much higher it is."""
        self.is_burst = False
        self.service_s = 0.0
        self.unanswered_s = 0.0
        """For how long requests have been running without one of them ending."""

    def observe(self, moment: Moment) -> None:
        sample, span_s = moment.sample, moment.span_s
        if sample.completed:
            self._service.observe(moment)
            if sample.queued:
                self._crowded.observe(moment)
        self.service_s = self._service.mean_s if self._service.requests else sample.oldest_s
        self.unanswered_s = min(sample.oldest_s, moment.now - self._service.seen_at)

        # The slots and the queue absorb whatever is shorter than a request or the allowed wait.
        fast_s = max(self.service_s, self._wait_s, 0.5)
        slow_s = 10 + 2 * fast_s
        self.latest_rate = _fade(self.latest_rate, sample.arrivals, span_s, fast_s)
        self._slow_rate = _fade(self._slow_rate, sample.arrivals, span_s, slow_s)
        self._slow_weight = _fade(self._slow_weight, span_s, span_s, slow_s)
        usual = self._slow_rate / max(self._slow_weight, fast_s / slow_s)
        poisson_deviation = math.sqrt(self.latest_rate / (2 * fast_s))
        at_least = self.latest_rate - 2 * poisson_deviation
        self.rate, self.is_burst = max(usual, at_least), at_least > 1.5 * usual

    def crowded_load(self, moment: Moment) -> float:
        """The load as it would be on full replicas, if requests were seen to slow each other.

        A handler that blocks its loop looks cheap while replicas are plenty. Going by that alone
        would remove a replica, find the rest overloaded, and add it back.
        """
        crowded, slots = self._crowded, moment.fleet.slots
        is_known = (
            crowded.requests >= 4 * slots and moment.now - crowded.seen_at < _CROWDED_MEMORY_S
        )
        # Sharing cannot slow a request by more than the slots: beyond that, the work has changed.
        if is_known and 2 * self.service_s < crowded.mean_s < 1.25 * slots * self.service_s:
            return self.rate * crowded.mean_s
        return 0.0


class CpuUse:
    """Whether a replica's CPU fills before its slots do."""

    def __init__(self) -> None:
        self._cores = self._running = 0.0
        self._cores_each = 1.0
        self.is_bound = False

    def observe(self, moment: Moment) -> None:
        sample, fleet, span_s = moment.sample, moment.fleet, moment.span_s
        running = min(sample.mean, fleet.ready * fleet.slots)
        self._cores = _fade(self._cores, sample.cpu * span_s, span_s, _CPU_MEMORY_S)
        self._running = _fade(self._running, running * span_s, span_s, _CPU_MEMORY_S)
        each = sample.cpu / max(fleet.ready, 1)
        # One core fills a replica, unless it shows that it can use more.
        self._cores_each = max(each, 1)
        when_full = fleet.slots * self._cores / max(self._running, 0.01)
        # Replicas that compete for cores get less each, and are no less bound for that.
        self.is_bound = max(each, when_full) >= (0.3 if self.is_bound else 0.6)

    def replicas_for(self, load: float) -> float:
        """The replicas whose CPU this load would fill."""
        return self._cores * max(1, load / max(self._running, 0.01)) / self._cores_each


class Stall:
    """Sees requests wait too long, in a queue that is not shrinking, with no replica on its way.

    This catches what rates miss, such as slots held by requests that never end.
    """

    def __init__(self, wait_s: float) -> None:
        self._wait_s = wait_s
        self._since = 0.0
        self._queued = self._left = 0

    def observe(self, moment: Moment) -> bool:
        sample, fleet = moment.sample, moment.fleet
        self._left += sample.completed
        if fleet.ready != fleet.target or not self._left < self._queued <= sample.queued:
            self._since, self._queued, self._left = moment.now, sample.queued, 0
        return moment.now - self._since >= self._wait_s
