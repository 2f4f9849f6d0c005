"""How many replicas keep the wait for a batch short.

A call that waits for a batch is already in a replica, so the routers count it as running. One
replica can have most of its slots free, and still make every call wait for a long batch to end.

A batch takes an *overhead*, plus a time for each call. The calls that arrive during one batch form
the next. So if the time for each call fills a share u of a replica, batches grow until they take

    overhead / (1 - u)

and that is the longest that a call waits. More replicas lower u. For example, with an overhead of
0.1 s, 40 ms a call and 22 calls a second, u is 0.88 on one replica and a batch takes 0.83 s. On
three replicas, it takes 0.14 s.
"""

import math

from miniserve.policy.autoscaling.estimators import smooth_rate, spare_slots
from miniserve.policy.autoscaling.signals import BatchTotals, Count, Moment

# The rate of calls is averaged over this time, or over this many batches if they take longer.
_RATE_MEMORY_S = 5.0
_RATE_MEMORY_BATCHES = 4
# The overhead and the time for each call are fitted to about this many of the latest batches.
_FIT_BATCHES = 200
# Batches whose sizes have a smaller variance cannot tell those two times apart.
_MIN_SIZE_VARIANCE = 0.1
# Arrivals are random, so the allowed wait must have room for this many more calls in a batch.
_EXTRA_CALLS = 2
# No count makes a batch shorter than its overhead. If that exceeds the allowed wait, the replicas
# stop rising when u is this low, at which a batch takes 1.5 times its overhead.
_MIN_UTILIZATION = 1 / 3
# The wait is then short only if calls find idle replicas, which gives up the gain of batching. That
# is done if it takes at most this many times the replicas.
_MAX_UNBATCHED_RATIO = 4


class _Function:
    """The estimates for one batched function."""

    def __init__(self, target_wait_s: float) -> None:
        self._target_wait_s = target_wait_s
        self._recent = BatchTotals()
        self._overhead_share = 0.0
        self._call_rate = 0.0
        self._completion_rate = 0.0
        self._late_at = -math.inf
        self.rate = 0.0
        self.overhead_s = 0.0
        self.call_s = 0.0
        self.is_late = False
        """Whether a call has lately waited for longer than is allowed."""

    def observe(self, moment: Moment, totals: BatchTotals, arrival_rate: float) -> None:
        if totals.batches:
            fading = math.exp(-totals.batches / _FIT_BATCHES)
            self._recent = totals.plus(self._recent, weight=fading)
            self._fit()
        mean_batch_s = self._recent.seconds / self._recent.batches
        memory_s = max(_RATE_MEMORY_S, _RATE_MEMORY_BATCHES * mean_batch_s)
        self._update_rate(moment, totals.calls, arrival_rate, memory_s)
        if totals.longest_wait_s > self._target_wait_s:
            self._late_at = moment.now
        self.is_late = moment.now - self._late_at < memory_s

    def _update_rate(
        self, moment: Moment, calls: float, arrival_rate: float, memory_s: float
    ) -> None:
        """Finished calls lag behind the traffic, so arrivals that will make a call count too."""
        completed = moment.sample.completed
        self._call_rate = smooth_rate(self._call_rate, calls, moment.span_s, memory_s)
        self._completion_rate = smooth_rate(
            self._completion_rate, completed, moment.span_s, memory_s
        )
        self.rate = self._call_rate
        if self._completion_rate:
            calling_share = min(1, self._call_rate / self._completion_rate)
            self.rate = max(self.rate, calling_share * arrival_rate)

    def _fit(self) -> None:
        """Fit a line to the batches' sizes and times, by least squares."""
        recent = self._recent
        mean_size = recent.calls / recent.batches
        mean_s = recent.seconds / recent.batches
        variance = recent.squared_calls / recent.batches - mean_size**2
        if variance >= _MIN_SIZE_VARIANCE and mean_s > 0:
            slope = (recent.call_seconds / recent.batches - mean_size * mean_s) / variance
            self._overhead_share = min(max(1 - slope * mean_size / mean_s, 0), 1)
        self.overhead_s = self._overhead_share * mean_s
        self.call_s = (mean_s - self.overhead_s) / mean_size

    def need(self) -> float:
        """The replicas with which calls seldom wait too long, not yet rounded."""
        shortest_s = self.overhead_s + _EXTRA_CALLS * self.call_s
        utilization = 1 - shortest_s / self._target_wait_s
        need = self.rate * self.call_s / max(utilization, _MIN_UTILIZATION)

        # It is also enough if nearly every call finds an idle replica, and runs alone.
        alone_s = self.overhead_s + self.call_s
        load = self.rate * alone_s
        need_if_alone = load + spare_slots(load, alone_s, self._target_wait_s)
        is_affordable = need_if_alone <= _MAX_UNBATCHED_RATIO * max(need, 1)
        if need_if_alone < need or (utilization <= 0 and is_affordable):
            need = need_if_alone
        return need / self._recent.at_once


class BatchEstimator:
    """Follows each batched function of a deployment."""

    def __init__(self, target_wait_s: float) -> None:
        self._target_wait_s = target_wait_s
        self._functions: dict[str, _Function] = {}

    def observe(self, moment: Moment, arrival_rate: float) -> None:
        batches = moment.sample.batches
        for name in batches:
            if name not in self._functions:
                self._functions[name] = _Function(self._target_wait_s)
        for name, function in self._functions.items():
            function.observe(moment, batches.get(name, BatchTotals()), arrival_rate)

    def need(self, moment: Moment) -> Count:
        """The replicas for the function that needs the most."""
        most = Count(0, "")
        for function in self._functions.values():
            replicas = min(math.ceil(function.need()), moment.sample.peak)
            if not function.is_late:
                # The estimate can prevent a fall, but only a measured wait causes a rise.
                replicas = min(replicas, moment.capacity.target)
            if replicas > most.replicas:
                times = f"{function.overhead_s:.3g} s + {function.call_s:.3g} s a call"
                most = Count(replicas, f"the wait for batches of {times} needs {replicas}")
        return most
