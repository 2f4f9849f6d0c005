"""A discrete-event simulation of one deployment that serves a trace of requests.

The autoscaler and the stop order are the controller's own. The rest is a model:

- One router has one first-in-first-out queue. It sends a request to the ready replica with the
  fewest running requests, and to the oldest of those on a tie.
- A request takes the time that the trace gives, however busy its replica is. CPU is not modelled.
- A replica is unplaced, starting, ready, draining and gone, in that order. A rise in the target
  makes draining replicas ready again before it starts new ones.

The clock jumps from one event to the next. An event is an arrival, a timer (a request completes, a
replica becomes ready, a drain times out) or a tick, at which the policies decide. As in the
controller, ticks pause while the deployment is quiet, so idle time costs nothing to simulate.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import TICK_S, ReplicaCapacity, Sample
from miniserve.policy.rollout import replicas_for_backlog
from miniserve.tools.simulate.nodes import Nodes, NodeUsage
from miniserve.tools.simulate.replicas import ReadyReplicas, Replica

MAX_BUSY_DAYS = 14
"""Busy time is simulated tick by tick, so a trace that takes longer to serve is refused."""

_SECONDS_PER_DAY = 86400
# A fixed count has no `target_wait_s`. It is judged by that option's default.
_DEFAULT_LATE_S = 1.0


@dataclass
class Result:
    """The cost and the waits of a run. Times are seconds since the first arrival."""

    late_s: float
    """A request that waited longer than this was late."""
    waits: list[float | None] = field(default_factory=list)
    """Each request's time in the queue, or None if the request was refused."""
    timeline: list[tuple[float, int]] = field(default_factory=list)
    """The time and the new target of each change."""
    reasons: list[str] = field(default_factory=list)
    """The reason for each entry of the timeline."""
    duration_s: float = 0.0
    replica_seconds: float = 0.0
    """The total time for which replicas were starting, ready or draining."""
    starts: int = 0
    cut_off: int = 0
    """Requests that were still running when their replica reached `graceful_shutdown_timeout_s`."""
    nodes: NodeUsage | None = None

    @property
    def late_fraction(self) -> float:
        late = sum(1 for wait in self.waits if wait is not None and wait > self.late_s)
        return late / len(self.waits)


@dataclass(slots=True)
class _Request:
    index: int
    """The request's position in the trace."""
    arrived_at: float
    duration_s: float
    sent_at: float = 0.0
    has_completed: bool = False


@dataclass(slots=True)
class _Interval:
    """The traffic since the last tick, from which the next `Sample` is made."""

    began_at: float
    peak: int
    request_seconds: float = 0.0
    """The requests in flight, integrated over time."""
    arrivals: int = 0
    completed: int = 0
    service_s: float = 0.0


# The due time, a sequence number that breaks ties, and the action. A plain tuple, because one is
# built for each request.
_Timer = tuple[float, int, Callable[[], None]]


class Simulation:
    """One run of a deployment, whose first replicas are ready when the first request arrives."""

    def __init__(
        self,
        config: DeploymentConfig,
        startup_s: float,
        nodes: Nodes | None = None,
        autoscaler: Autoscaler | None = None,
    ) -> None:
        """`autoscaler` replaces the one that `config` describes, to compare another policy."""
        self._config = config
        self._slots = config.max_ongoing_requests
        self._startup_s = startup_s
        self._nodes = nodes
        self._autoscaler = autoscaler
        if config.scaling:
            self._autoscaler = autoscaler or Autoscaler(config.scaling)
            self._max_replicas = config.scaling.max_replicas
            self._result = Result(late_s=config.scaling.target_wait_s)
        else:
            self._max_replicas = config.initial_count
            self._result = Result(late_s=_DEFAULT_LATE_S)

        # The clock.
        self._now = 0.0
        self._next_tick = math.inf
        self._timers: list[_Timer] = []  # A heap.
        self._sequence = itertools.count()

        # The replicas.
        self._target = 0
        self._unplaced = 0
        self._starting: dict[Replica, None] = {}  # An ordered set, oldest first.
        self._ready = ReadyReplicas(self._slots)
        self._draining: list[Replica] = []
        self._live_replicas = 0  # Starting, ready or draining.
        self._measured_startup_s: float | None = None

        # The requests.
        self._queue: deque[_Request] = deque()
        self._sent: deque[tuple[_Request, Replica]] = deque()  # Oldest first. Some have ended.
        self._in_flight = 0
        self._interval = _Interval(began_at=0.0, peak=0)

    def run(
        self, arrivals: Sequence[float], durations: Sequence[float], tail_s: float = 0
    ) -> Result:
        """Replay the requests, and go on until `tail_s` after the last one has ended."""
        self._check_length(durations)
        self._start_first_replicas()
        self._next_tick = TICK_S

        for arrival, duration_s in zip(arrivals, durations, strict=True):
            self._run_until(arrival)
            self._arrive(duration_s)
        while self._in_flight:
            self._run_until(self._next_event_at())
        self._run_until(self._now + tail_s)

        self._result.duration_s = self._now
        if self._nodes:
            self._result.nodes = self._nodes.usage(self._now)
        return self._result

    def _check_length(self, durations: Sequence[float]) -> None:
        busy_s = max(max(durations), sum(durations) / (self._max_replicas * self._slots))
        busy_days = busy_s / _SECONDS_PER_DAY
        if busy_days > MAX_BUSY_DAYS:
            raise ConfigError(
                f"Serving this trace takes {busy_days:,.0f} days, and at most {MAX_BUSY_DAYS} can "
                "be simulated. Check that its durations are seconds, or allow more replicas."
            )

    def _start_first_replicas(self) -> None:
        if self._nodes:
            self._nodes.prepare(self._config.initial_count)
        self._scale(self._config.initial_count, "the first count")
        for replica in list(self._starting):
            self._become_ready(replica)

    # The clock

    def _run_until(self, end: float) -> None:
        """Run the timers and ticks that are due by `end`. At the same instant, timers go first."""
        timers = self._timers
        while True:
            timer_at = timers[0][0] if timers else math.inf
            if timer_at <= end and timer_at <= self._next_tick:
                _, _, action = heapq.heappop(timers)
                self._advance_to(timer_at)
                action()
            elif self._next_tick <= end:
                self._advance_to(self._next_tick)
                self._next_tick += TICK_S
                self._tick()
            else:
                break
        self._advance_to(end)

    def _next_event_at(self) -> float:
        if not self._timers:
            return self._next_tick
        timer_at, _, _ = self._timers[0]
        return min(timer_at, self._next_tick)

    def _advance_to(self, now: float) -> None:
        elapsed_s = now - self._now
        self._result.replica_seconds += self._live_replicas * elapsed_s
        self._interval.request_seconds += self._in_flight * elapsed_s
        self._now = now

    def _call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self._now + delay_s, next(self._sequence), action))

    # Requests

    def _arrive(self, duration_s: float) -> None:
        request = _Request(len(self._result.waits), self._now, duration_s)
        self._result.waits.append(None)
        self._interval.arrivals += 1
        # An unlimited queue has a limit of -1, which no length equals.
        is_queue_full = len(self._queue) == self._config.max_queued_requests
        if not is_queue_full:
            self._queue.append(request)
            self._in_flight += 1
            if self._in_flight > self._interval.peak:
                self._interval.peak = self._in_flight
            self._dispatch()

        if self._autoscaler:
            if self._next_tick == math.inf:
                self._next_tick = self._now + TICK_S
            if self._target == 0:
                self._tick()  # A request that finds no replica starts one at once.

    def _dispatch(self) -> None:
        """Send queued requests to replicas for as long as there is a free slot."""
        while self._queue:
            replica = self._ready.take_slot()
            if replica is None:
                return
            request = self._queue.popleft()
            request.sent_at = self._now
            self._result.waits[request.index] = self._now - request.arrived_at
            self._sent.append((request, replica))
            self._call_later(request.duration_s, partial(self._complete, request, replica))

    def _complete(self, request: _Request, replica: Replica) -> None:
        if replica.is_gone:
            return  # The request was cut off.
        request.has_completed = True
        self._in_flight -= 1
        self._interval.completed += 1
        self._interval.service_s += self._now - request.sent_at

        if replica.draining_since is None:
            self._ready.free_slot(replica)
            self._dispatch()
        else:
            replica.running -= 1
            if not replica.running:
                self._stop(replica)

    # Decisions

    def _tick(self) -> None:
        """Let the autoscaler and the node scaler decide. Pause the ticks if both are quiet."""
        sample = self._take_sample()
        is_quiet = True

        if self._autoscaler:
            capacity = ReplicaCapacity(
                self._target, len(self._ready), self._slots, self._measured_startup_s
            )
            decision = self._autoscaler.decide(self._now, sample, capacity)
            if decision:
                self._scale(decision.target, decision.reason)
            is_quiet = self._autoscaler.quiet

        if self._nodes:
            self._nodes.join_booted(self._now)
            self._start_unplaced()
            self._nodes.decide(self._now, self._replicas_that_need_nodes(sample))
            # A draining replica can leave its node empty.
            if is_quiet and (self._draining or not self._nodes.quiet):
                is_quiet = False

        if is_quiet:
            self._next_tick = math.inf

    def _replicas_that_need_nodes(self, sample: Sample) -> int:
        """The unplaced replicas, plus those beyond the target that the queue calls for."""
        if not sample.queued:
            return self._unplaced
        return self._unplaced + replicas_for_backlog(
            sample.in_flight, self._slots, self._target, self._max_replicas
        )

    def _take_sample(self) -> Sample:
        """The traffic since the previous sample, as a router would report it."""
        mean = 0.0
        if self._interval.request_seconds:
            mean = self._interval.request_seconds / (self._now - self._interval.began_at)
        queued = len(self._queue)
        sample = Sample(
            mean=mean,
            peak=self._interval.peak,
            running=self._in_flight - queued,
            queued=queued,
            arrivals=self._interval.arrivals,
            completed=self._interval.completed,
            service_s=self._interval.service_s,
            oldest_s=self._oldest_running_s(),
        )
        self._interval = _Interval(began_at=self._now, peak=self._in_flight)
        return sample

    def _oldest_running_s(self) -> float:
        """How long the oldest running request has run. Requests that have ended are forgotten."""
        while self._sent:
            request, replica = self._sent[0]
            if not request.has_completed and not replica.is_gone:
                return self._now - request.sent_at
            self._sent.popleft()
        return 0.0

    # Replicas

    def _scale(self, target: int, reason: str) -> None:
        self._record_target(target, reason)
        if target > self._target:
            self._add_replicas(target - self._target)
        else:
            self._remove_replicas(self._target - target)
        self._target = target
        self._start_unplaced()
        self._dispatch()

    def _record_target(self, target: int, reason: str) -> None:
        """Add a change to the timeline. It replaces an earlier change of the same instant."""
        result = self._result
        if result.timeline:
            last_changed_at, _ = result.timeline[-1]
            if last_changed_at == self._now:
                result.timeline.pop()
                result.reasons.pop()
        result.timeline.append((self._now, target))
        result.reasons.append(reason)

    def _add_replicas(self, count: int) -> None:
        for _ in range(count):
            if self._draining:
                replica = self._draining.pop()
                replica.draining_since = None
                self._ready.add(replica)
            else:
                self._unplaced += 1

    def _remove_replicas(self, count: int) -> None:
        """Remove unplaced replicas first, then starting ones (newest first), then ready ones."""
        cancelled = min(count, self._unplaced)
        self._unplaced -= cancelled
        started = list(reversed(self._starting)) + self._ready.in_stop_order()
        for replica in started[: count - cancelled]:
            self._drain(replica)

    def _start_unplaced(self) -> None:
        """Start unplaced replicas for as long as a node has room for one."""
        while self._unplaced:
            placement = None
            if self._nodes:
                placement = self._nodes.reserve()
                if placement is None:
                    return
            replica = Replica(placement)
            self._unplaced -= 1
            self._starting[replica] = None
            self._live_replicas += 1
            self._result.starts += 1
            self._call_later(self._startup_s, partial(self._become_ready, replica))

    def _become_ready(self, replica: Replica) -> None:
        if replica not in self._starting:
            return  # The replica was stopped, or was one of the first and is ready already.
        del self._starting[replica]
        replica.sequence = next(self._sequence)
        self._measured_startup_s = self._startup_s
        self._ready.add(replica)
        self._dispatch()

    def _drain(self, replica: Replica) -> None:
        if replica in self._starting:
            del self._starting[replica]
        else:
            self._ready.remove(replica)
        replica.draining_since = self._now
        self._draining.append(replica)

        if replica.running:
            on_timeout = partial(self._time_out_drain, replica, self._now)
            self._call_later(self._config.graceful_shutdown_timeout_s, on_timeout)
        else:
            self._stop(replica)

    def _time_out_drain(self, replica: Replica, draining_since: float) -> None:
        # Since this timer was set, the replica may have stopped, or have become ready again.
        if replica.draining_since == draining_since and not replica.is_gone:
            self._stop(replica)

    def _stop(self, replica: Replica) -> None:
        """End a draining replica. Any requests that it still runs are cut off."""
        replica.is_gone = True
        self._draining.remove(replica)
        self._live_replicas -= 1
        self._in_flight -= replica.running
        self._result.cut_off += replica.running
        if self._nodes and replica.placement:
            self._nodes.release(replica.placement)
