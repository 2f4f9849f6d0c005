"""One deployment's traffic over all routers: samples for the policy, and figures for people."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from miniserve.controller.histogram import Histogram
from miniserve.controller.routers import SILENCE_S
from miniserve.policy.autoscaling.signals import Sample
from miniserve.wire.messages import DeploymentLoad

TIMELINE_S = 900
_RECENT_S = 10


class Point(NamedTuple):
    """One second of the timeline."""

    time: float
    load: float
    queued: int
    ready: int
    target: int
    rps: float
    error_rps: float
    p50_s: float | None
    p99_s: float | None


@dataclass
class _Share:
    """One router's part. Its mean stands until its next report, whenever the ticks fall."""

    last: DeploymentLoad
    heard_at: float
    mean: float = 0.0
    area: float = 0.0
    span_s: float = 0.0
    peak: int = 0


class Traffic:
    def __init__(self, now: float) -> None:
        self.statuses: Counter[str] = Counter()
        self.latency = Histogram()
        self.wait = Histogram()
        self.timeline: deque[Point] = deque(maxlen=TIMELINE_S)
        self._shares: dict[object, _Share] = {}
        self._arrivals = self._completed = 0
        self._service_s = 0.0
        self._second_began = now
        self._second_means: list[float] = []
        self._second_errors = 0
        self._seconds = deque([Histogram()], maxlen=_RECENT_S + 1)

    @property
    def is_quiet(self) -> bool:
        return not self._shares

    @property
    def running(self) -> int:
        return sum(share.last.running for share in self._shares.values())

    @property
    def queued(self) -> int:
        return sum(share.last.queued for share in self._shares.values())

    def add(self, router: object, load: DeploymentLoad, span_s: float, now: float) -> None:
        share = self._shares.setdefault(router, _Share(load, now))
        share.last, share.heard_at = load, now
        share.area += load.area
        share.span_s += span_s
        share.peak = max(share.peak, load.peak)
        self._arrivals += load.arrivals
        self._completed += load.completed
        self._service_s += load.service_s
        self.statuses.update(load.statuses)
        self.latency.add(load.latencies, load.latency_s)
        self.wait.add(load.waits, load.wait_s)
        self._seconds[-1].add(load.latencies, load.latency_s)
        self._second_errors += sum(n for status, n in load.statuses.items() if is_error(status))

    def forget(self, router: object) -> None:
        self._shares.pop(router, None)

    def sample(self, now: float, cpu: float) -> Sample:
        """The traffic since the last sample."""
        mean, peak, oldest_s = 0.0, 0, 0.0
        for router, share in list(self._shares.items()):
            if now - share.heard_at > SILENCE_S:
                self.forget(router)
                continue
            in_flight = share.last.running + share.last.queued
            # A report that was sent at once spans too little time to have a mean.
            level = share.area / share.span_s if share.span_s > 0.001 else share.mean or in_flight
            mean += level
            peak += max(share.peak, in_flight)
            if share.last.running:
                oldest_s = max(oldest_s, share.last.oldest_s + now - share.heard_at)
            share.mean, share.area, share.span_s, share.peak = level, 0.0, 0.0, 0
            if not share.last.peak:
                self.forget(router)
        sample = Sample(
            mean=mean,
            peak=max(peak, math.ceil(round(mean, 6))),
            running=self.running,
            queued=self.queued,
            arrivals=self._arrivals,
            completed=self._completed,
            service_s=self._service_s,
            oldest_s=oldest_s,
            cpu=cpu,
        )
        self._arrivals, self._completed, self._service_s = 0, 0, 0.0
        self._second_means.append(mean)
        return sample

    def extend_timeline(self, now: float, ready: int, target: int) -> None:
        if (span_s := now - self._second_began) < 0.95:
            return
        latency, means = self._seconds[-1], self._second_means
        point = Point(
            time=round(now, 3),
            load=round(sum(means) / len(means), 3) if means else 0,
            queued=self.queued,
            ready=ready,
            target=target,
            rps=round(sum(latency.counts) / span_s, 2),
            error_rps=round(self._second_errors / span_s, 2),
            p50_s=latency.quantile(0.5),
            p99_s=latency.quantile(0.99),
        )
        self.timeline.append(point)
        self._second_began, self._second_means, self._second_errors = now, [], 0
        self._seconds.append(Histogram())

    def recent(self) -> dict[str, float | None]:
        """The rate and the latency over about the last ten seconds."""
        latency, points = Histogram(), list(self.timeline)[-_RECENT_S:]
        for second in self._seconds:
            latency.add(second.counts, second.sum_s)
        return {
            "rps": round(sum(point.rps for point in points) / max(1, len(points)), 2),
            "error_rps": round(sum(point.error_rps for point in points) / max(1, len(points)), 2),
            "p50_s": latency.quantile(0.5),
            "p99_s": latency.quantile(0.99),
        }


def is_error(status: str) -> bool:
    """A failure of the service, and not of the client."""
    return status >= "500" or status == "408"
