"""The simulated router, which follows each request from its arrival to its end.

The order of the queue and its shedding come from `policy/waiting_line.py`, and the slots that a
replica keeps for higher priorities from `policy/priority.py`, as they do in a real instance.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from miniserve.config import DeploymentConfig
from miniserve.policy.autoscaling.signals import BatchTotals, Sample
from miniserve.policy.patience import LONG_WAIT_SHARE
from miniserve.policy.waiting_line import WaitingLine
from miniserve.tools.simulate.batching import Batching, BatchQueue
from miniserve.tools.simulate.clock import Clock
from miniserve.tools.simulate.replicas import ReadyReplicas, Replica, Request
from miniserve.tools.simulate.result import Result

# How often a queue is looked at while time alone can shed a request, or free a slot that was kept.
_CHECK_INTERVAL_S = 0.025
_BATCHED_FUNCTION = "simulated"


@dataclass(slots=True)
class _Interval:
    """The traffic since the last tick, from which the next `Sample` is made."""

    began_at: float
    peak: int
    request_seconds: float = 0.0
    """The requests in flight, integrated over time."""
    arrivals: int = 0
    completed: int = 0
    unserved: int = 0
    service_s: float = 0.0
    batches: dict[str, BatchTotals] = field(default_factory=dict)


class Router:
    """Writes each request's fate to `result`. `on_drained` gets a replica that may now stop."""

    def __init__(
        self,
        config: DeploymentConfig,
        clock: Clock,
        ready: ReadyReplicas,
        result: Result,
        *,
        batching: Batching | None,
        timeout_s: float | None,
        on_drained: Callable[[Replica], None],
    ) -> None:
        self.in_flight = 0
        self._config = config
        self._clock = clock
        self._ready = ready
        self._result = result
        self._batching = batching
        self._timeout_s = timeout_s
        self._on_drained = on_drained
        self._line: WaitingLine[Request] = WaitingLine(self._list_running_priorities)
        self._batch_queues: dict[Replica, BatchQueue] = {}
        self._sent: deque[Request] = deque()  # Oldest first. Some have ended.
        self._busy_replicas: set[Replica] = set()
        self._interval = _Interval(began_at=0.0, peak=0)
        self._is_check_scheduled = False

    def on_replicas_changed(self) -> None:
        self._line.configure(len(self._ready) * self._ready.slots, self._config.max_wait_s)
        self._dispatch()

    # Arriving and waiting

    def arrive(self, duration_s: float, priority: int) -> None:
        request = Request(len(self._result.waits), self._clock.now, duration_s, priority)
        self._result.waits.append(None)
        self._result.latencies.append(None)
        self._interval.arrivals += 1
        self.in_flight += 1
        if self.in_flight > self._interval.peak:
            self._interval.peak = self.in_flight
        if self._timeout_s is not None:
            self._clock.call_later(self._timeout_s, partial(self._give_up, request))

        must_wait = self._line.count or not self._ready.has_free_slot
        if must_wait and not self._make_room(priority):
            self._refuse(request)
            return
        self._line.add(request)
        self._dispatch()

    def _make_room(self, priority: int) -> bool:
        """Return whether a request may wait. In a full queue, it may displace a lower priority."""
        line = self._line
        if line.has_limit and line.refuse_on_arrival(priority, self._clock.now):
            return False
        # An unlimited queue has a limit of -1, which no length equals.
        if line.count != self._config.max_queued_requests:
            return True
        displaced = line.displace(priority, self._clock.now)
        if displaced is None:
            return False
        self._refuse(displaced)
        return True

    def _refuse(self, request: Request) -> None:
        request.has_ended = True
        self.in_flight -= 1
        self._interval.unserved += 1

    def _dispatch(self) -> None:
        """Shed the overdue requests, and send others for as long as there is a slot for them."""
        line = self._line
        now = self._clock.now
        while line.has_limit:
            overdue = line.pop_overdue(now)
            if overdue is None:
                break
            self._refuse(overdue[0])

        while line.count and self._ready.has_free_slot:
            replica = self._ready.choose(line.highest_priority(), now)
            if replica is None:
                break
            self._send(line.pop(now), replica)

        depends_on_time = line.has_limit or self._ready.has_free_slot
        if line.count and depends_on_time and not self._is_check_scheduled:
            self._is_check_scheduled = True
            self._clock.call_later(_CHECK_INTERVAL_S, self._check)

    def _check(self) -> None:
        self._is_check_scheduled = False
        self._dispatch()

    def _list_running_priorities(self) -> list[int]:
        return [request.priority for replica in self._busy_replicas for request in replica.requests]

    # At a replica

    def _send(self, request: Request, replica: Replica) -> None:
        request.sent_at = self._clock.now
        request.replica = replica
        self._ready.start(request, replica)
        self._busy_replicas.add(replica)
        self._sent.append(request)
        if self._batching is None:
            request.started_at = request.sent_at
            self._clock.call_later(request.duration_s, partial(self._answer, request))
            return
        if replica not in self._batch_queues:
            self._batch_queues[replica] = BatchQueue(self._batching, self._clock, self._end_batch)
        self._batch_queues[replica].add(request)

    def _end_batch(self, requests: list[Request], totals: BatchTotals) -> None:
        batches = self._interval.batches
        batches[_BATCHED_FUNCTION] = totals.plus(batches.get(_BATCHED_FUNCTION, BatchTotals()))
        for request in requests:
            self._answer(request)

    def _answer(self, request: Request) -> None:
        if request.has_ended:
            return  # It was abandoned or cut off.
        self._result.latencies[request.id] = self._clock.now - request.arrived_at
        if self._line.count or self._line.has_limit:
            now = self._clock.now
            self._line.record_answer(request.priority, now - request.sent_at, now)
        self._free_slot(request)

    def _free_slot(self, request: Request) -> None:
        replica = request.replica
        assert replica is not None
        self._end(request)
        self._interval.completed += 1
        self._interval.service_s += self._clock.now - request.sent_at
        self._ready.finish(request, replica, self._clock.now)
        if not replica.requests:
            self._busy_replicas.remove(replica)
        if replica.draining_since is None:
            self._dispatch()
        elif not replica.requests:
            self._on_drained(replica)

    def _end(self, request: Request) -> None:
        """Record the wait of a request that was not refused. It may never have started."""
        request.has_ended = True
        self.in_flight -= 1
        waited_until = request.started_at
        if waited_until is None:
            waited_until = self._clock.now
        self._result.waits[request.id] = waited_until - request.arrived_at

    def _give_up(self, request: Request) -> None:
        """The request's client leaves. That cancels it, and frees its slot at once."""
        if request.has_ended:
            return
        now = self._clock.now
        self._result.abandoned += 1
        if request.replica is None:
            self._line.record_give_up(request, request.id, None, now)
            self._line.remove(request)
            self._interval.unserved += 1
            self._end(request)
            self._dispatch()
            return
        self._line.record_give_up(request, request.id, request.sent_at, now)
        if request.sent_at - request.arrived_at > LONG_WAIT_SHARE * (now - request.arrived_at):
            self._interval.unserved += 1
        self._free_slot(request)

    def on_replica_gone(self, replica: Replica) -> None:
        """Cut off any requests that the replica still runs."""
        for request in replica.requests:
            self._end(request)
            self._result.cut_off += 1
        self._busy_replicas.discard(replica)
        self._batch_queues.pop(replica, None)

    # Measuring

    def count_time(self, elapsed_s: float) -> None:
        self._interval.request_seconds += self.in_flight * elapsed_s

    def take_sample(self) -> Sample:
        """The traffic since the previous sample, as a real router would report it."""
        interval = self._interval
        self._interval = _Interval(began_at=self._clock.now, peak=self.in_flight)
        mean = 0.0
        if interval.request_seconds:
            mean = interval.request_seconds / (self._clock.now - interval.began_at)
        return Sample(
            mean=mean,
            peak=interval.peak,
            running=self.in_flight - self._line.count,
            queued=self._line.count,
            arrivals=interval.arrivals,
            completed=interval.completed,
            service_s=interval.service_s,
            oldest_s=self._oldest_running_s(),
            unserved=interval.unserved,
            batches=interval.batches,
        )

    def _oldest_running_s(self) -> float:
        """How long the oldest running request has run. Requests that have ended are forgotten."""
        while self._sent:
            if not self._sent[0].has_ended:
                return self._clock.now - self._sent[0].sent_at
            self._sent.popleft()
        return 0.0
