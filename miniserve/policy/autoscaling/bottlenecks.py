"""Finds out when more replicas would not help, because they would all wait for the same thing.

Behind such a bottleneck, each extra running request makes all of them slower. The load is the rate
times the service time, so it grows with every rise, and calls for the next one.

`FullCallees` sees a bottleneck at once, if it is a deployment. `FutileRises` finds any other, such
as a database, from the result of a rise. Each gives a *ceiling*, which the count may not exceed.
"""

import math
from collections import deque
from dataclasses import dataclass

from miniserve.policy.autoscaling.estimators import smooth_rate
from miniserve.policy.autoscaling.signals import CalleeLoad, Count, Moment

# A callee holds the deployment up if it has a call for this share of the running requests. At least
# this share of the requests must also use it. Otherwise new replicas would serve the others.
_CALLEE_SHARE = 0.5
# It still counts between two reports that show this, if it did for this share of the recent time.
_FULL_TIME_SHARE = 0.8
_CALLEE_MEMORY_S = 5.0
# The callers may have this many slots for each of the callee's, so that it never runs out of work.
_SLOTS_PER_CALLEE_SLOT = 2

# Throughput is measured in periods with at least this length, and this many completed requests.
_PERIOD_S = 1.0
_PERIOD_REQUESTS = 15
_KEPT_PERIODS = 60
# Demand is unmet if requests are always queued, or arrive this many times faster than they end.
_UNMET_RATIO = 1.5
# A rise was futile if the running requests grew by the first ratio, their service time by the
# second, and the throughput by less than the third.
_RUNNING_RATIO = 1.8
_SERVICE_RATIO = 1.5
_THROUGHPUT_RATIO = 1.2
# The work may have changed since, so another rise is tried after this time plus some start-ups.
# The pause doubles each time that the try is futile too.
_RETRY_BASE_S = 30
_RETRY_STARTUPS = 5
_MAX_RETRY_PAUSE_S = 600
_RETRY_RATIO = 2


@dataclass
class _Callee:
    end_rate: float = 0.0
    full_share: float = 0.0
    slots: int = 0


class FullCallees:
    """Notices when most requests wait for a callee that is full and cannot get more replicas."""

    def __init__(self) -> None:
        self._callees: dict[str, _Callee] = {}
        self._completion_rate = 0.0
        self.ceiling: Count | None = None

    def observe(self, moment: Moment) -> None:
        sample = moment.sample
        span_s = moment.span_s
        self._completion_rate = smooth_rate(
            self._completion_rate, sample.completed, span_s, _CALLEE_MEMORY_S
        )
        for name in sample.callees:
            self._callees.setdefault(name, _Callee())

        self.ceiling = None
        for name, callee in self._callees.items():
            load = sample.callees.get(name, CalleeLoad())
            is_full = load.is_full and load.in_flight >= _CALLEE_SHARE * sample.running
            callee.slots = load.slots or callee.slots
            callee.full_share = smooth_rate(
                callee.full_share, is_full * span_s, span_s, _CALLEE_MEMORY_S
            )
            callee.end_rate = smooth_rate(callee.end_rate, load.ended, span_s, _CALLEE_MEMORY_S)
            is_used_by_most = callee.end_rate >= _CALLEE_SHARE * self._completion_rate
            if is_used_by_most and (is_full or callee.full_share >= _FULL_TIME_SHARE):
                useful = math.ceil(_SLOTS_PER_CALLEE_SLOT * callee.slots / moment.capacity.slots)
                self.ceiling = Count(
                    max(useful, moment.capacity.target),
                    f"its requests wait for {name}, whose {callee.slots} slots are full",
                )


@dataclass
class _Period:
    """The traffic of a stretch of time."""

    seconds: float = 0.0
    arrivals: int = 0
    completed: int = 0
    service_s: float = 0.0
    running_seconds: float = 0.0
    was_always_queued: bool = True

    @property
    def running(self) -> float:
        return self.running_seconds / self.seconds

    @property
    def throughput(self) -> float:
        return self.completed / self.seconds

    @property
    def mean_service_s(self) -> float:
        return self.service_s / self.completed

    @property
    def has_unmet_demand(self) -> bool:
        return self.was_always_queued or self.arrivals >= _UNMET_RATIO * self.completed


class FutileRises:
    """Notices when more running requests have made each one slower, and served no more of them.

    It compares only periods of unmet demand. In any other, the arrivals decide the throughput.
    """

    def __init__(self) -> None:
        self._period = _Period()
        self._earlier: deque[_Period] = deque(maxlen=_KEPT_PERIODS)
        self._limit: Count | None = None
        self._throughput_at_limit = 0.0
        self._retry_pause_s = 0.0
        self._retry_at = 0.0
        self.ceiling: Count | None = None

    def observe(self, moment: Moment, startup_s: float) -> None:
        sample = moment.sample
        period = self._period
        period.seconds += moment.span_s
        period.arrivals += sample.arrivals
        period.completed += sample.completed
        period.service_s += sample.service_s
        period.running_seconds += sample.running * moment.span_s
        if not sample.queued and not sample.unserved:
            period.was_always_queued = False

        if moment.idle_s is not None:
            self._period = _Period()
            self._forget()
        elif period.seconds >= _PERIOD_S and period.completed >= _PERIOD_REQUESTS:
            self._period = _Period()
            self._judge(period, moment, startup_s)

        self.ceiling = self._limit
        if self._limit is not None and moment.now >= self._retry_at:
            self.ceiling = self._limit._replace(replicas=_RETRY_RATIO * self._limit.replicas)

    def _judge(self, period: _Period, moment: Moment, startup_s: float) -> None:
        if not period.has_unmet_demand:
            self._forget()
            return
        if self._limit is not None and self._has_gained(period):
            self._forget()
        may_set_limit = self._limit is None or moment.now >= self._retry_at
        before = self._last_period_with_fewer_running(period)
        self._earlier.append(period)
        if before is None or not may_set_limit:
            return
        if self._limit is not None and moment.capacity.ready <= self._limit.replicas:
            return  # The second try has not begun.

        is_slower = period.mean_service_s >= _SERVICE_RATIO * before.mean_service_s
        if not is_slower or period.throughput >= _THROUGHPUT_RATIO * before.throughput:
            return
        if self._limit is None:
            replicas = moment.capacity.target
            self._retry_pause_s = _RETRY_BASE_S + _RETRY_STARTUPS * startup_s
        else:
            replicas = self._limit.replicas
            self._retry_pause_s = min(2 * self._retry_pause_s, _MAX_RETRY_PAUSE_S)
        self._limit = Count(
            replicas,
            f"{period.running:.0f} running requests got {period.throughput:.1f} answers/s, "
            f"and {before.running:.0f} got {before.throughput:.1f}",
        )
        self._throughput_at_limit = max(period.throughput, before.throughput)
        self._retry_at = moment.now + self._retry_pause_s

    def _has_gained(self, period: _Period) -> bool:
        """Whether the throughput has grown since the limit was set, by more than chance would."""
        noise = 2 / math.sqrt(period.completed)
        return period.throughput >= (_THROUGHPUT_RATIO + noise) * self._throughput_at_limit

    def _last_period_with_fewer_running(self, period: _Period) -> _Period | None:
        for earlier in reversed(self._earlier):
            if _RUNNING_RATIO * earlier.running <= period.running:
                return earlier
        return None

    def _forget(self) -> None:
        self._earlier.clear()
        self._limit = None
