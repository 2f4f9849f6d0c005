"""A discrete-event run of a trace through one router's queue and the real autoscaler."""

import bisect
import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import TICK_S, ReplicaCapacity, Sample
from miniserve.policy.rollout import replicas_for_backlog
from miniserve.policy.stop_order import Candidate, stop_order
from miniserve.spec import HEAD_NODE
from miniserve.tools.simulate.nodes import Nodes, NodeUsage, Place

MAX_BUSY_DAYS = 14
"""Busy time is simulated tick by tick, so a trace that takes longer to serve is refused."""


@dataclass
class Result:
    """What a run cost. Times are seconds since the first arrival."""

    late_s: float
    waits: list[float | None]
    """Each request's time in the queue; None if it was refused."""
    timeline: list[tuple[float, int]] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why, for each entry of the timeline."""
    duration_s: float = 0.0
    replica_seconds: float = 0.0
    starts: int = 0
    cut_off: int = 0
    """Requests lost with a replica that reached graceful_shutdown_timeout_s."""
    nodes: NodeUsage | None = None

    @property
    def late_fraction(self) -> float:
        return sum(wait > self.late_s for wait in self.waits if wait) / len(self.waits)


@dataclass(eq=False, slots=True)
class _Replica:
    sequence: int
    place: Place | None = None
    running: int = 0
    drained_at: float | None = None
    is_gone: bool = False


_Handler = Callable[[_Replica, float], None]
"""What happens to a replica at an event. It is also given the time at which that was set."""


class Simulation:
    """One deployment, whose first replicas are ready when the first request comes."""

    def __init__(
        self,
        config: DeploymentConfig,
        startup_s: float,
        nodes: Nodes | None = None,
        autoscaler: Autoscaler | None = None,
    ) -> None:
        self._config = config
        self._slots = config.max_ongoing_requests
        self._startup_s = startup_s
        self._nodes = nodes
        self._most = config.scaling.max_replicas if config.scaling else config.initial_count
        self._autoscaler = autoscaler or (Autoscaler(config.scaling) if config.scaling else None)
        self._result = Result(config.scaling.target_wait_s if config.scaling else 1.0, [])
        self._now = self._sampled_at = 0.0
        self._events: list[tuple[float, int, _Handler, _Replica, float]] = []
        self._order = itertools.count()
        self._next_tick = math.inf

        self._target = 0
        self._unplaced: deque[_Replica] = deque()
        self._starting: dict[_Replica, None] = {}
        self._draining: list[_Replica] = []
        # Sorted, so the first has the fewest in flight, and is the oldest of those that tie.
        self._ready: list[tuple[int, int, _Replica]] = []
        self._has_started = False

        self._queue: deque[tuple[int, float, float]] = deque()
        self._sent: deque[tuple[float, float, _Replica]] = deque()
        self._in_flight = self._peak = self._arrivals = self._completed = 0
        self._area = self._service_s = 0.0

    def run(
        self, arrivals: Sequence[float], durations: Sequence[float], tail_s: float = 0
    ) -> Result:
        """Run until `tail_s` after the last answer."""
        busy_days = max(max(durations), sum(durations) / (self._most * self._slots)) / 86400
        if busy_days > MAX_BUSY_DAYS:
            raise ConfigError(
                f"Serving this trace takes {busy_days:,.0f} days, and at most {MAX_BUSY_DAYS} can "
                "be simulated. Check that its durations are seconds, or allow more replicas."
            )
        if self._nodes:
            self._nodes.prepare(self._config.initial_count)
        self._scale(self._config.initial_count, "the first count")
        for replica in list(self._starting):
            self._become_ready(replica, 0.0)
        self._next_tick = TICK_S
        for arrival, duration_s in zip(arrivals, durations, strict=True):
            self._run_until(arrival)
            self._arrive(duration_s)
        while self._in_flight:
            self._run_until(min(self._next_tick, self._events[0][0] if self._events else math.inf))
        self._run_until(self._now + tail_s)
        self._result.duration_s = self._now
        if self._nodes:
            self._result.nodes = self._nodes.usage(self._now)
        return self._result

    def _run_until(self, end: float) -> None:
        events = self._events
        while True:
            if events and events[0][0] <= min(end, self._next_tick):
                when, _, handle, replica, set_at = heapq.heappop(events)
                self._advance(when)
                handle(replica, set_at)
            elif self._next_tick <= end:
                self._advance(self._next_tick)
                self._next_tick += TICK_S
                self._decide()
            else:
                return self._advance(end)

    def _advance(self, now: float) -> None:
        alive = len(self._starting) + len(self._ready) + len(self._draining)
        self._result.replica_seconds += alive * (now - self._now)
        self._area += self._in_flight * (now - self._now)
        self._now = now

    def _after(self, delay_s: float, handle: _Handler, replica: _Replica) -> None:
        event = (self._now + delay_s, next(self._order), handle, replica, self._now)
        heapq.heappush(self._events, event)

    def _arrive(self, duration_s: float) -> None:
        waits = self._result.waits
        waits.append(None)
        self._arrivals += 1
        if len(self._queue) != self._config.max_queued_requests:
            self._queue.append((len(waits) - 1, self._now, duration_s))
            self._in_flight += 1
            self._peak = max(self._peak, self._in_flight)
            self._dispatch()
        if self._autoscaler:
            self._next_tick = min(self._next_tick, self._now + TICK_S)
            if not self._target:
                self._decide()

    def _dispatch(self) -> None:
        while self._queue and self._ready and self._ready[0][0] < self._slots:
            index, arrival, duration_s = self._queue.popleft()
            self._result.waits[index] = self._now - arrival
            replica = self._ready.pop(0)[2]
            replica.running += 1
            self._offer(replica)
            self._after(duration_s, self._complete, replica)
            self._sent.append((self._now, self._now + duration_s, replica))

    def _offer(self, replica: _Replica) -> None:
        bisect.insort(self._ready, (replica.running, replica.sequence, replica))

    def _withdraw(self, replica: _Replica) -> None:
        del self._ready[bisect.bisect_left(self._ready, (replica.running, replica.sequence))]

    def _complete(self, replica: _Replica, sent_at: float) -> None:
        if replica.is_gone:
            return
        self._in_flight -= 1
        self._completed += 1
        self._service_s += self._now - sent_at
        if replica.drained_at is None:
            self._withdraw(replica)
            replica.running -= 1
            self._offer(replica)
            self._dispatch()
        else:
            replica.running -= 1
            if not replica.running:
                self._end_drain(replica, replica.drained_at)

    def _decide(self) -> None:
        autoscaler, nodes, sample = self._autoscaler, self._nodes, self._take_sample()
        startup_s = self._startup_s if self._has_started else None
        fleet = ReplicaCapacity(self._target, len(self._ready), self._slots, startup_s)
        if autoscaler and (decision := autoscaler.decide(self._now, sample, fleet)):
            self._scale(decision.target, decision.reason)
        if nodes:
            nodes.join(self._now)
            self._start_unplaced()
            nodes.decide(self._now, len(self._unplaced) + self._called_for(sample))
        nodes_may_change = nodes and (self._draining or not nodes.quiet)
        if (not autoscaler or autoscaler.quiet) and not nodes_may_change:
            self._next_tick = math.inf

    def _called_for(self, sample: Sample) -> int:
        """Replicas that the queue calls for, beyond those already asked for."""
        if not sample.queued:
            return 0
        return replicas_for_backlog(sample.in_flight, self._slots, self._target, self._most)

    def _take_sample(self) -> Sample:
        now, sent, queued = self._now, self._sent, len(self._queue)
        while sent and (sent[0][1] <= now or sent[0][2].is_gone):
            sent.popleft()
        sample = Sample(
            mean=self._area / (now - self._sampled_at) if self._area else 0.0,
            peak=self._peak,
            running=self._in_flight - queued,
            queued=queued,
            arrivals=self._arrivals,
            completed=self._completed,
            service_s=self._service_s,
            oldest_s=now - sent[0][0] if sent else 0.0,
        )
        self._sampled_at, self._peak = now, self._in_flight
        self._area = self._service_s = self._arrivals = self._completed = 0
        return sample

    def _scale(self, target: int, reason: str) -> None:
        result = self._result
        if result.timeline and result.timeline[-1][0] == self._now:
            del result.timeline[-1], result.reasons[-1]
        result.timeline.append((self._now, target))
        result.reasons.append(reason)
        for _ in range(target - self._target):
            self._add_replica()
        excess = self._target - target
        while excess > 0 and self._unplaced:
            self._unplaced.pop()
            excess -= 1
        if excess > 0:
            for replica in self._stop_order()[:excess]:
                self._drain(replica)
        self._target = target
        self._start_unplaced()
        self._dispatch()

    def _add_replica(self) -> None:
        if self._draining:
            replica = self._draining.pop()
            replica.drained_at = None
            self._offer(replica)
        else:
            self._unplaced.append(_Replica(next(self._order)))

    def _start_unplaced(self) -> None:
        while self._unplaced:
            place = self._nodes.take() if self._nodes else None
            if self._nodes and not place:
                return
            replica = self._unplaced.popleft()
            replica.place, self._starting[replica] = place, None
            self._result.starts += 1
            self._after(self._startup_s, self._become_ready, replica)

    def _become_ready(self, replica: _Replica, started_at: float) -> None:
        if replica in self._starting:
            del self._starting[replica]
            replica.sequence, self._has_started = next(self._order), True
            self._offer(replica)
            self._dispatch()

    def _stop_order(self) -> list[_Replica]:
        ready = [replica for _, _, replica in self._ready]
        nodes = [replica.place.room.node_id if replica.place else "" for replica in ready]
        sizes = Counter(nodes)
        candidates = [
            Candidate(True, True, replica.sequence, False, node, node == HEAD_NODE, sizes[node])
            for replica, node in zip(ready, nodes, strict=True)
        ]
        return [*reversed(self._starting), *(ready[index] for index in stop_order(candidates))]

    def _drain(self, replica: _Replica) -> None:
        if replica in self._starting:
            del self._starting[replica]
        else:
            self._withdraw(replica)
        replica.drained_at = self._now
        self._draining.append(replica)
        if replica.running:
            self._after(self._config.graceful_shutdown_timeout_s, self._end_drain, replica)
        else:
            self._end_drain(replica, self._now)

    def _end_drain(self, replica: _Replica, drained_at: float) -> None:
        # The replica may have been taken back since this deadline was set.
        if replica.drained_at == drained_at and not replica.is_gone:
            replica.is_gone = True
            self._draining.remove(replica)
            self._in_flight -= replica.running
            self._result.cut_off += replica.running
            if replica.place:
                replica.place.release()
