"""A discrete-event simulation of one deployment that serves a trace of requests.

The autoscaler, the stop order, the priorities and the shedding are the real ones, from `policy/`.
The rest is a model:

- There is one router (`router.py`). It sends a request to the ready replica with the fewest running
  requests, and to the oldest of those on a tie.
- A request takes the time that the trace gives, however busy its replica is, unless it is part of a
  batch (`batching.py`). CPU is not modelled.
- A replica is unplaced, starting, ready, draining and gone, in that order. A rise in the target
  makes draining replicas ready again before it starts new ones.

The clock jumps from one event to the next. An event is an arrival, a timer (a request completes, a
replica becomes ready, a drain times out) or a tick, at which the policies decide. As in the
controller, ticks pause while the deployment is quiet, so idle time costs nothing to simulate.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial

from miniserve.config import DeploymentConfig
from miniserve.config.priority import NORMAL
from miniserve.exceptions import ConfigError
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import TICK_S, ReplicaCapacity, Sample
from miniserve.policy.rollout import replicas_for_backlog
from miniserve.policy.stop_order import MAX_WAIT_FOR_CALLS_S, scale_down_waits_for_calls
from miniserve.spec import DeploymentSpec
from miniserve.tools.simulate.batching import Batching
from miniserve.tools.simulate.clock import Clock
from miniserve.tools.simulate.nodes import Nodes
from miniserve.tools.simulate.replicas import ReadyReplicas, Replica
from miniserve.tools.simulate.result import Result
from miniserve.tools.simulate.router import Router
from miniserve.tools.simulate.startup import Startup
from miniserve.tools.simulate.user_policy import UserPolicy

MAX_BUSY_DAYS = 14
"""Busy time is simulated tick by tick, so a trace that takes longer to serve is refused."""

_SECONDS_PER_DAY = 86400
# A fixed count has no `target_wait_s`. It is judged by that option's default.
_DEFAULT_LATE_S = 1.0


class Simulation:
    """One run of a deployment, whose first replicas are ready when the first request arrives."""

    def __init__(
        self,
        config: DeploymentConfig,
        startup_s: float,
        nodes: Nodes | None = None,
        autoscaler: Autoscaler | None = None,
        *,
        batching: Batching | None = None,
        timeout_s: float | None = None,
        warm_startup_s: float | None = None,
        stats: Mapping[str, str] | None = None,
    ) -> None:
        """`autoscaler` replaces the one that `config` describes, to compare another policy.

        Every client gives up after `timeout_s`, if that is given. With `warm_startup_s`, a replica
        starts in that time while there is a template.
        """
        spec = DeploymentSpec(name="simulated", config=config)
        self._overhead_s = 0.0
        """The least that a request adds to its duration."""
        self._parallel = config.max_ongoing_requests
        """The requests that a replica works on at once."""
        if batching is not None:
            spec.largest_batch = batching.max_size
            self._overhead_s = batching.overhead_s / batching.max_size
            self._parallel = 1
        self._config = config
        self._slots = spec.max_ongoing_requests
        self._startup = Startup(config, startup_s, warm_startup_s)
        self._nodes = nodes
        self._autoscaler = autoscaler
        self._user_policy: UserPolicy | None = None
        if config.scaling:
            self._autoscaler = autoscaler or Autoscaler(config.scaling)
            if config.scaling.policy and self._autoscaler.custom:
                custom = self._autoscaler.custom
                self._user_policy = UserPolicy(config.scaling.policy, custom, stats or {})
            self._max_replicas = config.scaling.max_replicas
            self._result = Result(late_s=config.scaling.target_wait_s)
        else:
            self._max_replicas = config.initial_count
            self._result = Result(late_s=_DEFAULT_LATE_S)

        self._clock = Clock()
        self._next_tick = math.inf

        # The replicas.
        self._target = 0
        self._unplaced = 0
        self._starting: dict[Replica, None] = {}  # An ordered set, oldest first.
        self._ready = ReadyReplicas(self._slots)
        self._draining: list[Replica] = []
        self._live_replicas = 0  # Starting, ready or draining.
        self._sequence = itertools.count()

        self._router = Router(
            config,
            self._clock,
            self._ready,
            self._result,
            batching=batching,
            timeout_s=timeout_s,
            on_drained=self._stop,
        )

    def run(
        self,
        arrivals: Sequence[float],
        durations: Sequence[float],
        tail_s: float = 0,
        priorities: Sequence[int] | None = None,
    ) -> Result:
        """Replay the requests, and go on until `tail_s` after the last one has ended."""
        self._check_length(durations)
        priorities = priorities or [NORMAL] * len(arrivals)
        self._ready.keeps_headroom = len(set(priorities)) > 1
        self._start_first_replicas()
        self._next_tick = TICK_S

        for arrival, duration_s, priority in zip(arrivals, durations, priorities, strict=True):
            self._run_until(arrival)
            self._arrive(duration_s, priority)
        while self._router.in_flight:
            self._run_until(min(self._clock.next_timer_at(), self._next_tick))
        self._run_until(self._clock.now + tail_s)

        self._result.duration_s = self._clock.now
        if self._nodes:
            self._result.nodes = self._nodes.usage(self._clock.now)
        return self._result

    def _check_length(self, durations: Sequence[float]) -> None:
        work_s = sum(durations) + self._overhead_s * len(durations)
        busy_s = max(max(durations), work_s / (self._max_replicas * self._parallel))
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
        while True:
            timer_at = self._clock.next_timer_at()
            if timer_at <= end and timer_at <= self._next_tick:
                self._advance_to(timer_at)
                self._clock.run_next_timer()
            elif self._next_tick <= end:
                self._advance_to(self._next_tick)
                self._next_tick += TICK_S
                self._tick()
            else:
                break
        self._advance_to(end)

    def _advance_to(self, now: float) -> None:
        elapsed_s = now - self._clock.now
        self._result.replica_seconds += self._live_replicas * elapsed_s
        self._router.count_time(elapsed_s)
        self._clock.now = now

    def _arrive(self, duration_s: float, priority: int) -> None:
        self._router.arrive(duration_s, priority)
        if self._autoscaler:
            if self._next_tick == math.inf:
                self._next_tick = self._clock.now + TICK_S
            if self._target == 0:
                self._tick()  # A request that finds no replica starts one at once.

    # Decisions

    def _tick(self) -> None:
        """Let the autoscaler and the node scaler decide. Pause the ticks if both are quiet."""
        sample = self._router.take_sample()
        is_quiet = True

        if self._user_policy:
            ready = self._ready.in_stop_order(self._clock.now)
            self._user_policy.tick(self._clock.now, self._target, ready, sample.queued)
        if self._autoscaler:
            capacity = ReplicaCapacity(
                self._target, len(self._ready), self._slots, self._startup.known_s(self._clock.now)
            )
            decision = self._autoscaler.decide(self._clock.now, sample, capacity)
            if decision:
                self._scale(decision.target, decision.reason)
            is_quiet = self._autoscaler.quiet

        if self._nodes:
            self._nodes.join_booted(self._clock.now)
            self._start_unplaced()
            self._nodes.decide(self._clock.now, self._replicas_that_need_nodes(sample))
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

    # Replicas

    def _scale(self, target: int, reason: str) -> None:
        self._record_target(target, reason)
        if target > self._target:
            self._add_replicas(target - self._target)
        else:
            self._remove_replicas(self._target - target)
        self._target = target
        self._start_unplaced()
        self._router.on_replicas_changed()

    def _record_target(self, target: int, reason: str) -> None:
        """Add a change to the timeline. It replaces an earlier change of the same instant."""
        result = self._result
        if result.timeline:
            last_changed_at, _ = result.timeline[-1]
            if last_changed_at == self._clock.now:
                result.timeline.pop()
                result.reasons.pop()
        result.timeline.append((self._clock.now, target))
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
        started = list(reversed(self._starting)) + self._ready.in_stop_order(self._clock.now)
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
            startup_s = self._startup.begin(self._clock.now)
            self._clock.call_later(startup_s, partial(self._become_ready, replica))

    def _become_ready(self, replica: Replica) -> None:
        if replica not in self._starting:
            return  # The replica was stopped, or was one of the first and is ready already.
        del self._starting[replica]
        replica.sequence = next(self._sequence)
        self._startup.on_ready()
        self._ready.add(replica)
        self._router.on_replicas_changed()

    def _drain(self, replica: Replica) -> None:
        if replica in self._starting:
            del self._starting[replica]
        else:
            self._ready.remove(replica)
        replica.draining_since = self._clock.now
        self._draining.append(replica)

        if replica.requests:
            on_timeout = partial(self._time_out_drain, replica, self._clock.now)
            timeout_s = self._config.graceful_shutdown_timeout_s
            if scale_down_waits_for_calls(self._config):
                timeout_s += MAX_WAIT_FOR_CALLS_S
            self._clock.call_later(timeout_s, on_timeout)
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
        if not self._live_replicas:
            self._startup.on_last_replica_gone(self._clock.now)
        self._router.on_replica_gone(replica)
        if self._nodes and replica.placement:
            self._nodes.release(replica.placement)
