"""Counts shed and abandoned requests as demand.

Such a request leaves without its answer, so the requests in flight understate the need. With a
short queue, they never exceed the slots by much, however many are refused. So each unserved
request counts as in flight for as long as it would have run.
"""

import math
from collections import deque
from dataclasses import replace

from miniserve.policy.autoscaling.signals import Sample

# The mean service time covers about this many of the latest requests.
_SERVICE_REQUESTS = 100


class UnservedDemand:
    """Adds the unserved requests of the last service time to each sample."""

    def __init__(self) -> None:
        self._now = 0.0
        self._service_s = 0.0
        self._completed = 0
        self._unserved: deque[tuple[float, int]] = deque()  # (time, requests), oldest first
        self._total = 0

    def add_to(self, sample: Sample, span_s: float) -> Sample:
        self._now += span_s
        self._update_service_time(sample)
        if not sample.peak and not sample.unserved:
            # The traffic has ended, and no replica that starts now could serve those requests.
            self._unserved.clear()
            self._total = 0
        if sample.unserved:
            self._unserved.append((self._now, sample.unserved))
            self._total += sample.unserved
        if not self._total:
            return sample

        service_s = self._service_s or max(sample.oldest_s, span_s)
        while self._unserved and self._now - self._unserved[0][0] >= service_s > 0:
            _, requests = self._unserved.popleft()
            self._total -= requests
        # Requests that are shorter than the span would not all have run at the same time.
        mean: float = self._total
        if service_s < span_s:
            mean *= service_s / span_s
        missing = math.ceil(mean)
        return replace(sample, mean=sample.mean + mean, peak=sample.peak + missing, missing=missing)

    def _update_service_time(self, sample: Sample) -> None:
        if not sample.completed:
            return
        earlier = min(self._completed, _SERVICE_REQUESTS)
        self._completed = earlier + sample.completed
        self._service_s = (earlier * self._service_s + sample.service_s) / self._completed
