"""Learning how long calls may wait in a queue, from the clients that give up.

In an overloaded first-in-first-out queue, every call waits until its client is about to leave. The
replicas then begin calls that they cannot finish in time, and answer nobody. A limit on the wait
prevents that, but it refuses calls, so it is set only on evidence.

The evidence is a *miss*: a call whose client gave up when its turn had come, after a long wait. A
client that leaves from the middle of the queue has cost nothing, and those ahead of it have shown
that they wait longer. A limit is set when all of these hold:

- Misses are more than a small share of the recent calls.
- They happened at three different moments, in different requests. So closing one program with many
  connections, or cancelling one request with many nested calls, sets no limit.
- Two of them were in flight together. So one client that sends a request at a time sets no limit.

The *patience* is the age at which those calls were given up. The limit is the patience, less the
time that a slow call takes and a margin. If misses go on, the limit is lowered further.

Under a limit no call grows old, so nothing would show that the clients have become patient. So
a call is sometimes held as a *probe* when it would be refused. If its client leaves, the limit is
confirmed, and no slot was used. If several probes in a row outlast the patience, the limit ends.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import NamedTuple

LONG_WAIT_SHARE = 0.25
"""A call that was given up at a replica is the queue's fault if it was queued for this share."""

# How many answers and misses are remembered. Enough for a 95th percentile.
_HISTORY = 200
# Misses are compared with the answers of this many times the patience.
_WINDOW_PATIENCES = 2
# The shares of misses that set a limit, and that lower one. Both keep 90% of the calls in time.
_SETTING_SHARE = 0.08
_LOWERING_SHARE = 0.04
_MIN_MOMENTS = 3
# Events closer together than this are one moment. It covers the delays of a busy machine.
_MOMENT_S = 0.05

# Among clients of mixed patience, the limit suits the less patient ones.
_PATIENCE_QUANTILE = 0.2
_SLOW_CALL_QUANTILE = 0.95
# The share of the patience that is left for the network, and for errors in the estimates.
_MARGIN_SHARE = 0.15
# Slow calls may leave no time to wait, but an empty queue would leave slots idle. So a call may
# always wait for this share of the time that a median call can spare.
_MIN_SPARE_SHARE = 1 / 3
# The limit is at most this share of the wait that made calls miss.
_MISSED_WAIT_SHARE = 0.75

# A probe is held until it is this many times as old as the oldest miss.
_PROBE_AGE_RATIO = 1.5
# A probe's client gets a timeout in place of a refusal, so probes must be rare.
_REFUSALS_PER_PROBE = 10
# Among clients of mixed patience, one patient probe proves little.
_PATIENT_PROBES = 3


class Miss(NamedTuple):
    """A call that was given up at the front of the queue, or at a replica."""

    request: Hashable
    """Equal for the calls that one request made."""
    arrived_at: float
    wait_s: float
    left_at: float

    @property
    def age_s(self) -> float:
        return self.left_at - self.arrived_at


class Patience:
    """What one queue knows of the clients of one priority."""

    def __init__(self) -> None:
        self.limit_s: float | None = None
        """How long a call may wait. None while the clients are not known to give up."""
        self.patience_s = math.inf
        self.probe_age_s = 0.0
        """The age at which a probe has shown that its client is patient."""
        self.median_service_s = 0.0
        self.answers: deque[tuple[float, float]] = deque(maxlen=_HISTORY)
        """For each recent answer: when its call ended, and its time from sending to first byte."""
        self._misses: deque[Miss] = deque(maxlen=_HISTORY)
        self._moments: deque[Miss] = deque(maxlen=_HISTORY)
        """The first miss of each moment."""
        self._max_limit_s = math.inf
        self._updated_at = -math.inf
        self._refusals_since_probe = 0
        self._next_probe_at = 0.0
        self._patient_probes = 0

    def record_miss(self, miss: Miss) -> None:
        """Set or lower the limit, if this miss completes the evidence."""
        if miss.wait_s < LONG_WAIT_SHARE * miss.age_s:
            return
        self.update(miss.left_at)
        if miss.age_s < self.median_service_s:
            return  # An empty queue would not have helped this client.
        self._misses.append(miss)
        if self._moments and miss.left_at - self._moments[-1].left_at < _MOMENT_S:
            return
        self._moments.append(miss)
        since = miss.left_at - _WINDOW_PATIENCES * miss.age_s
        if self._has_several_clients(since) and self._has_many_misses(since):
            self._learn([each for each in self._misses if each.left_at >= since])

    def update(self, now: float) -> None:
        """Take the latest service times into account. Does that at most once in a moment."""
        if now - self._updated_at >= _MOMENT_S:
            self._updated_at = now
            self._compute_limit()

    def forget(self) -> None:
        """End the limit. Another one needs new evidence."""
        self.limit_s = None
        self.patience_s = math.inf
        self.probe_age_s = 0.0
        self._max_limit_s = math.inf
        self._patient_probes = 0
        self._misses.clear()
        self._moments.clear()

    def _has_several_clients(self, since: float) -> bool:
        moments = [miss for miss in self._moments if miss.left_at >= since]
        if len({miss.request for miss in moments}) < _MIN_MOMENTS:
            return False
        return any(
            later.arrived_at < earlier.left_at - _MOMENT_S for earlier, later in pairwise(moments)
        )

    def _has_many_misses(self, since: float) -> bool:
        if len(self.answers) == _HISTORY:  # Earlier answers are forgotten, so skip their misses.
            oldest_answer_at, _ = self.answers[0]
            since = max(since, oldest_answer_at)
        answers = sum(ended_at >= since for ended_at, _ in self.answers)
        misses = sum(miss.left_at >= since for miss in self._misses)
        share = misses / (misses + answers)
        if self.limit_s is None:
            return share >= _SETTING_SHARE
        return share >= _LOWERING_SHARE

    def _learn(self, misses: list[Miss]) -> None:
        ages = [miss.age_s for miss in misses]
        missed_wait_s = _quantile((miss.wait_s for miss in misses), 0.5)
        self.patience_s = min(self.patience_s, _quantile(ages, _PATIENCE_QUANTILE))
        self.probe_age_s = max(self.probe_age_s, _PROBE_AGE_RATIO * max(ages))
        self._max_limit_s = min(self._max_limit_s, _MISSED_WAIT_SHARE * missed_wait_s)
        self._patient_probes = 0
        self._misses.clear()
        self._moments.clear()
        self._compute_limit()

    def _compute_limit(self) -> None:
        service_times = sorted(service_s for _, service_s in self.answers) or [0.0]
        self.median_service_s = _quantile(service_times, 0.5)
        if self.patience_s == math.inf:
            return
        if self.median_service_s >= self.patience_s:
            self.forget()  # No limit can help these clients, and it would harm any others.
            return
        slow_service_s = _quantile(service_times, _SLOW_CALL_QUANTILE)
        safe_s = (1 - _MARGIN_SHARE) * self.patience_s - slow_service_s
        shortest_s = _MIN_SPARE_SHARE * (self.patience_s - self.median_service_s)
        self.limit_s = min(self._max_limit_s, max(safe_s, shortest_s))

    # Probes.

    def record_refusal(self) -> None:
        self._refusals_since_probe += 1

    def wants_probe(self, now: float) -> bool:
        if self._patient_probes:
            return True
        return self._refusals_since_probe >= _REFUSALS_PER_PROBE and now >= self._next_probe_at

    def record_probe(self, is_patient: bool, now: float) -> None:
        """Record that a probe has reached `probe_age_s`, or that it has ended before that."""
        self._refusals_since_probe = 0
        if not is_patient:
            self._patient_probes = 0
            self._next_probe_at = now + self.probe_age_s
            return
        self._patient_probes += 1
        if self._patient_probes == _PATIENT_PROBES:
            self.forget()


def _quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[int(share * len(ordered))]
