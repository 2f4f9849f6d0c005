"""One deployment's load at one router, integrated over time so that no request is missed."""

from bisect import bisect_right
from collections import Counter
from itertools import pairwise

from miniserve.routing.call import Call
from miniserve.wire.messages import LATENCY_BUCKETS, DeploymentKey, DeploymentLoad


class Meter:
    def __init__(self) -> None:
        self.in_flight = 0
        self._changed = 0.0
        self._begin_span()

    def _begin_span(self) -> None:
        self._area = 0.0
        self._peak = self.in_flight
        self._arrivals = self._completed = 0
        self._service_s = 0.0
        self._statuses: list[int] = []
        self._latencies: list[float] = []
        self._waits: list[float] = []

    def arrive(self, now: float) -> None:
        self._area += self.in_flight * (now - self._changed)
        self._changed = now
        self._arrivals += 1
        self.in_flight += 1
        if self.in_flight > self._peak:
            self._peak = self.in_flight

    def leave(self, call: Call, now: float) -> None:
        self._area += self.in_flight * (now - self._changed)
        self._changed = now
        self.in_flight -= 1
        self._statuses.append(call.status)
        self._latencies.append(now - call.arrived)
        self._waits.append((call.sent or now) - call.arrived)
        if call.sent:
            self._completed += 1
            self._service_s += now - call.sent

    def read(
        self, key: DeploymentKey, now: float, queued: int, oldest_s: float
    ) -> DeploymentLoad | None:
        """End the span. None if nothing was in flight at any time in it."""
        if not self._peak:
            return None
        load = DeploymentLoad(
            key=key,
            area=self._area + self.in_flight * (now - self._changed),
            peak=self._peak,
            running=self.in_flight - queued,
            queued=queued,
            arrivals=self._arrivals,
            completed=self._completed,
            service_s=self._service_s,
            oldest_s=oldest_s,
            statuses={str(status): count for status, count in Counter(self._statuses).items()},
            latencies=_bucketed(self._latencies),
            latency_s=sum(self._latencies),
            waits=_bucketed(self._waits),
            wait_s=sum(self._waits),
        )
        self._changed = now
        self._begin_span()
        return load


def _bucketed(seconds: list[float]) -> list[int]:
    # Sorting in C, four times a second, is cheaper than finding a bucket for each request.
    seconds.sort()
    edges = [0, *(bisect_right(seconds, bound) for bound in LATENCY_BUCKETS), len(seconds)]
    return [high - low for low, high in pairwise(edges)]
