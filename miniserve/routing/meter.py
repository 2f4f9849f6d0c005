"""Measuring one deployment's load at one router, for the reports to the controller.

A span is the time between two reports. The number of calls in flight is integrated over it, so
that even a call that begins and ends between two reports counts toward the load.

The controller judges a new version by its errors: 5xx answers, exceptions and timeouts at a
replica. A call counts neither for nor against a version if it was refused, if its client left, if
its replica was lost, or if it timed out after it had spent most of its time in the queue.

A refusal takes no time, so it is left out of every histogram. Otherwise an overload would look
like a gain in speed.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise

from miniserve.policy.patience import LONG_WAIT_SHARE
from miniserve.routing.call import CLIENT_LEFT, Call
from miniserve.routing.slowest import SlowestCalls
from miniserve.wire.messages import LATENCY_BUCKETS, DeploymentKey, DeploymentLoad, RevisionLoad

_REFUSED = 503


class _ServedCalls:
    """The calls that ended at replicas of one version in the current span."""

    def __init__(self) -> None:
        self.statuses: list[int] = []
        self.unqueued_times: list[float] = []
        """The service times of calls that never waited. These are also their latencies."""
        self.queued_times: list[float] = []
        """The service times of the other calls."""
        self.other_times: list[float] = []
        """The service times of calls whose status was not 2xx or 3xx, again."""
        self.requests: set[str | int] = set()
        """The ids of the requests that count for or against the version."""
        self.failed_requests: set[str | int] = set()

    def record_other_status(self, call: Call, now: float) -> None:
        """Record a call whose status is not 2xx or 3xx."""
        service_s = now - call.sent_at
        self.other_times.append(service_s)
        wait_s = call.sent_at - call.arrived_at
        is_late_from_queue = call.has_timed_out and wait_s > service_s
        if call.is_excused or call.status == CLIENT_LEFT or is_late_from_queue:
            return
        request_id = call.origin_id or call.id
        self.requests.add(request_id)
        if call.status >= 500 or call.has_timed_out or call.has_hidden_error:
            self.failed_requests.add(request_id)


class Meter:
    """Records each call as it arrives and ends, and sums them up once for each report.

    Every request passes through here, so recording only adds to lists and sets.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self._changed_at = 0.0
        """When `in_flight` last changed. `_area` is complete up to this time."""
        self._begin_span()

    def _begin_span(self) -> None:
        self._area = 0.0
        self._peak = self.in_flight
        self._arrivals = 0
        self._shed = 0
        self._abandoned = 0
        self._unanswered = 0
        self._cut_off: Counter[str] = Counter()
        # Only for calls that waited or were never sent. `end_span` adds the others.
        self._latencies: list[float] = []
        self._waits: list[float] = []
        self._served: defaultdict[str, _ServedCalls] = defaultdict(_ServedCalls)
        """By version."""
        self._unserved_statuses: list[int] = []
        self._slowest = SlowestCalls()
        self._passed_on_refusal_s = 0.0
        """The time at replicas of the calls that a nested call's refusal ended."""

    def record_arrival(self, now: float) -> None:
        self._area += self.in_flight * (now - self._changed_at)
        self._changed_at = now
        self._arrivals += 1
        self.in_flight += 1
        if self.in_flight > self._peak:
            self._peak = self.in_flight

    def record_move(self, change: int, now: float) -> None:
        """Record calls that came from another queue (positive) or went to one (negative)."""
        self._area += self.in_flight * (now - self._changed_at)
        self._changed_at = now
        self.in_flight += change
        self._peak = max(self._peak, self.in_flight)

    def record_shed(self) -> None:
        """Count a call that the queue has refused. It must also pass through `record_end`."""
        self._shed += 1

    def record_cut_off(self, replica_id: str) -> None:
        """Count a call that is lost with its replica. It must also pass through `record_end`."""
        self._cut_off[replica_id] += 1

    def record_end(self, call: Call, version: str | None, now: float) -> None:
        """Record a call that ended at a replica of `version`, or in the queue if that is None."""
        self._area += self.in_flight * (now - self._changed_at)
        self._changed_at = now
        self.in_flight -= 1
        latency_s = now - call.arrived_at
        status = call.status
        if latency_s > self._slowest.threshold_s and call.is_outermost:
            self._slowest.add(call, now)
        if version is None:
            self._unserved_statuses.append(status)
            if call.has_timed_out or status == CLIENT_LEFT:
                self._abandoned += 1
            if status != _REFUSED:
                self._latencies.append(latency_s)
                self._waits.append(latency_s)
            return
        served = self._served[version]
        served.statuses.append(status)
        if 200 <= status < 400:
            served.requests.add(call.origin_id or call.id)
        elif status == _REFUSED and call.is_excused:
            self._passed_on_refusal_s += now - call.sent_at
            return
        else:
            served.record_other_status(call, now)
            has_waited_long = call.sent_at - call.arrived_at > LONG_WAIT_SHARE * latency_s
            has_left_early = status == CLIENT_LEFT and not call.first_byte_at
            if has_waited_long and (call.has_timed_out or has_left_early):
                self._abandoned += 1
            elif has_left_early:
                self._unanswered += 1
        if call.sent_at == call.arrived_at:
            served.unqueued_times.append(latency_s)
        else:
            served.queued_times.append(now - call.sent_at)
            self._latencies.append(latency_s)
            self._waits.append(call.sent_at - call.arrived_at)

    def end_span(
        self,
        key: DeploymentKey,
        now: float,
        queued: int,
        running_by_version: Mapping[str, int],
        oldest_s: float,
        awaited_s: dict[str, float],
    ) -> DeploymentLoad | None:
        """Sum up the span and begin the next. Returns None if no call was in flight during it."""
        if not self._peak:
            return None
        for served in self._served.values():
            served.unqueued_times.sort()  # Two histograms need them, and sorting again is cheap.
            self._latencies += served.unqueued_times
            self._waits += [0.0] * len(served.unqueued_times)
        revisions = [
            self._revision_load(version, running_by_version.get(version, 0))
            for version in sorted({*self._served, *running_by_version})
        ]
        statuses = _count_statuses(self._unserved_statuses)
        for revision in revisions:
            statuses.update(revision.statuses)
        load = DeploymentLoad(
            key=key,
            area=self._area + self.in_flight * (now - self._changed_at),
            peak=self._peak,
            running=self.in_flight - queued,
            queued=queued,
            arrivals=self._arrivals,
            completed=statuses.total() - len(self._unserved_statuses),
            shed=self._shed,
            abandoned=self._abandoned,
            unanswered=self._unanswered,
            service_s=self._passed_on_refusal_s + sum(revision.service_s for revision in revisions),
            oldest_s=oldest_s,
            awaited_s=awaited_s,
            cut_off=self._cut_off,
            statuses=statuses,
            latencies=_histogram(self._latencies),
            latency_s=sum(self._latencies),
            waits=_histogram(self._waits),
            wait_s=sum(self._waits),
            revisions=revisions,
            slowest=self._slowest.as_records(key),
        )
        self._changed_at = now
        self._begin_span()
        return load

    def _revision_load(self, version: str, running: int) -> RevisionLoad:
        served = self._served[version]
        service_times = served.unqueued_times + served.queued_times
        return RevisionLoad(
            version=version,
            running=running,
            statuses=_count_statuses(served.statuses),
            service_times=_histogram(service_times),
            service_s=sum(service_times),
            requests=len(served.requests),
            errors=len(served.failed_requests),
            other_times=_histogram(served.other_times) if served.other_times else [],
        )


def _count_statuses(statuses: list[int]) -> Counter[str]:
    """Count each status. The keys are text, as JSON requires."""
    return Counter({str(status): count for status, count in Counter(statuses).items()})


def _histogram(durations: list[float]) -> list[int]:
    """Count the durations into LATENCY_BUCKETS. Sorts the list in place."""
    # Sorting in C, four times a second, is cheaper than finding a bucket for each request.
    durations.sort()
    bucket_ends = [bisect_right(durations, bound) for bound in LATENCY_BUCKETS]
    return [end - start for start, end in pairwise([0, *bucket_ends, len(durations)])]
