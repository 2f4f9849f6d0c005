"""One deployment's traffic, summed over all routers.

Routers report at their own pace. `Traffic` adds their reports up, and gives the autoscaler one
sample at each tick of the controller. It also keeps the timeline that the dashboard draws.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from miniserve.controller.call_stats import CallStats
from miniserve.controller.callee_traffic import CalleeTraffic
from miniserve.controller.routers import SILENCE_S, ConnectedRouter
from miniserve.controller.slow_requests import SlowRequests
from miniserve.policy.autoscaling.signals import BatchTotals, Sample
from miniserve.wire.messages import BatchReport, DeploymentLoad, ReplicaLoad

TIMELINE_S = 900

# Ticks do not fall on whole seconds, so a point of the timeline may cover a little less than one.
_MIN_POINT_SPAN_S = 0.95
# A router reports at once when it acks a route. Such a report spans too little time to have a mean.
_MIN_MEAN_SPAN_S = 0.001


class Point(NamedTuple):
    """One second of the timeline."""

    time: float
    load: float
    """The mean number of calls in flight."""
    queued: int
    ready: int
    target: int
    rps: float
    error_rps: float
    p50_s: float | None
    p99_s: float | None


@dataclass
class _RouterLoad:
    """What one router has reported about the deployment."""

    latest: DeploymentLoad
    reported_at: float
    mean: float = 0.0
    """The mean in flight at the last sample. It stands until the router reports again."""

    # These three cover the reports since the last sample.
    area: float = 0.0
    span_s: float = 0.0
    peak: int = 0

    def take_sample(self) -> tuple[float, int]:
        """The mean and the peak of the calls in flight since the last sample."""
        in_flight = self.latest.running + self.latest.queued
        if self.span_s > _MIN_MEAN_SPAN_S:
            self.mean = self.area / self.span_s
        elif not self.mean:
            self.mean = in_flight
        peak = max(self.peak, in_flight)
        self.area = 0.0
        self.span_s = 0.0
        self.peak = 0
        return self.mean, peak


class Traffic:
    """The sum of all routers' reports about one deployment."""

    def __init__(self, now: float) -> None:
        self.calls = CallStats()
        """Every call that has ended. Its duration includes the wait in a router's queue."""
        self.timeline: deque[Point] = deque(maxlen=TIMELINE_S)
        self.callees = CalleeTraffic()
        self.slowest = SlowRequests()
        self.active_at = now
        """When a router last reported calls."""
        self._loads: dict[ConnectedRouter, _RouterLoad] = {}
        """Only for routers that are busy with the deployment."""

        # These count since the last sample.
        self._batches: dict[str, BatchTotals] = {}
        self._unserved = 0
        self._arrivals = 0
        self._completed = 0
        self._service_s = 0.0

        self._point_began_at = now
        self._means_in_point: list[float] = []

    @property
    def is_quiet(self) -> bool:
        return not self._loads

    @property
    def running(self) -> int:
        return sum(load.latest.running for load in self._loads.values())

    @property
    def queued(self) -> int:
        return sum(load.latest.queued for load in self._loads.values())

    @property
    def oldest_s(self) -> float:
        """How long the oldest running call had been at its replica, as of the latest reports."""
        return max((load.latest.oldest_s for load in self._loads.values()), default=0)

    def awaited_s(self) -> dict[str, float]:
        """By replica id, the age of its oldest call that a caller waits for, if it has one."""
        ages: dict[str, float] = {}
        for load in self._loads.values():
            for replica_id, age_s in load.latest.awaited_s.items():
                ages[replica_id] = max(age_s, ages.get(replica_id, 0))
        return ages

    def by_replica(self) -> dict[str, ReplicaLoad]:
        """The calls of all routers, by the id of each replica that has any."""
        totals: dict[str, ReplicaLoad] = {}
        for load in self._loads.values():
            for replica_id, part in load.latest.by_replica.items():
                total = totals.setdefault(replica_id, ReplicaLoad())
                total.running += part.running
                total.oldest_s = max(total.oldest_s, part.oldest_s)
                if part.unanswered_s > total.unanswered_s:
                    total.unanswered_s = part.unanswered_s
                    total.unanswered_id = part.unanswered_id
        return totals

    def has_call_from_before(self, moment: float, replica_id: str) -> bool:
        """True if a caller waits for a call that the replica had before `moment`."""
        for load in self._loads.values():
            age_s = load.latest.awaited_s.get(replica_id)
            if age_s is not None and load.reported_at - age_s <= moment:
                return True
        return False

    def has_outside_call_from_before(self, closed_at: float) -> bool:
        """True if a proxy or a script has a call that is older than the instance's shutdown."""
        for router, load in self._loads.items():
            latest = load.latest
            if router.hello.is_proxy and (latest.running or latest.queued):
                return True  # A proxy accepts no later ones.
            is_earlier = latest.running and load.reported_at - latest.oldest_s <= closed_at
            if is_earlier and not router.is_in_replica:
                return True
        return False

    def running_on(self, version: str) -> int:
        """How many of the running calls are on replicas of this version."""
        running = 0
        for load in self._loads.values():
            for revision_load in load.latest.revisions:
                if revision_load.version == version:
                    running += revision_load.running
        return running

    def add(
        self, router: ConnectedRouter, report: DeploymentLoad, span_s: float, now: float
    ) -> None:
        """Count a router's report, which covers the last `span_s` seconds."""
        load = self._loads.setdefault(router, _RouterLoad(report, now))
        load.latest = report
        load.reported_at = now
        load.area += report.area
        load.span_s += span_s
        load.peak = max(load.peak, report.peak)
        self._arrivals += report.arrivals
        self._completed += report.completed
        self._service_s += report.service_s
        self._unserved += report.shed + report.abandoned
        self.calls.add(report.statuses, report.latencies, report.latency_s)
        if report.peak:
            self.active_at = now
        if report.slowest:
            self.slowest.add(report.slowest, now)

    def add_batches(self, report: BatchReport) -> None:
        for function, load in report.functions.items():
            if load.batches and load.calls:
                earlier = self._batches.get(function, BatchTotals())
                self._batches[function] = BatchTotals(**load.model_dump()).plus(earlier)

    def forget(self, router: ConnectedRouter) -> None:
        """Stop counting a router's calls as in flight."""
        self._loads.pop(router, None)

    def sample(self, now: float, cpu: float) -> Sample:
        """The traffic since the last sample."""
        mean = 0.0
        peak = 0
        oldest_s = 0.0
        for router, load in list(self._loads.items()):
            silent_s = now - load.reported_at
            if silent_s > SILENCE_S:
                self.forget(router)
                continue
            router_mean, router_peak = load.take_sample()
            mean += router_mean
            peak += router_peak
            if load.latest.running:
                oldest_s = max(oldest_s, load.latest.oldest_s + silent_s)
            if not load.latest.peak:
                self.forget(router)
        sample = Sample(
            mean=mean,
            # Rounded first, so that a float error cannot make 2 into 3.
            peak=max(peak, math.ceil(round(mean, 6))),
            running=self.running,
            queued=self.queued,
            arrivals=self._arrivals,
            completed=self._completed,
            service_s=self._service_s,
            oldest_s=oldest_s,
            cpu=cpu,
            unserved=self._unserved,
            batches=self._batches,
            callees=self.callees.sample(now),
        )
        self._batches = {}
        self._unserved = 0
        self._arrivals = 0
        self._completed = 0
        self._service_s = 0.0
        self._means_in_point.append(mean)
        return sample

    def extend_timeline(self, now: float, ready: int, target: int) -> float | None:
        """Add a point if a second has passed, and return its span. Call this after `sample`."""
        span_s = now - self._point_began_at
        if span_s < _MIN_POINT_SPAN_S:
            return None
        figures = self.calls.end_second(span_s)
        point = Point(
            time=round(now, 3),
            load=round(sum(self._means_in_point) / len(self._means_in_point), 3),
            queued=self.queued,
            ready=ready,
            target=target,
            rps=figures.rps,
            error_rps=figures.error_rps,
            p50_s=figures.p50_s,
            p99_s=figures.p99_s,
        )
        self.timeline.append(point)
        self._point_began_at = now
        self._means_in_point = []
        return span_s
