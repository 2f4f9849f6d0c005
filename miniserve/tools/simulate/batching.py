"""A simulated `@serve.batch` function, which runs one batch at a time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from miniserve.policy.autoscaling.signals import BatchTotals
from miniserve.tools.simulate.clock import Clock
from miniserve.tools.simulate.replicas import Request


@dataclass(frozen=True)
class Batching:
    """A batch takes `overhead_s`, plus the durations of its requests."""

    max_size: int
    overhead_s: float = 0.0
    wait_s: float = 0.01
    """`batch_wait_timeout_s`."""


@dataclass(eq=False)
class _Batch:
    requests: list[Request] = field(default_factory=list)
    due_at: float | None = None


class BatchQueue:
    """One replica's batches. `on_end` gets a batch's requests, and its figures."""

    def __init__(
        self,
        batching: Batching,
        clock: Clock,
        on_end: Callable[[list[Request], BatchTotals], None],
    ) -> None:
        self._batching = batching
        self._clock = clock
        self._on_end = on_end
        self._waiting: deque[_Batch] = deque()
        self._is_running = False

    def add(self, request: Request) -> None:
        max_size = self._batching.max_size
        if not self._waiting or len(self._waiting[-1].requests) == max_size:
            self._waiting.append(_Batch())
            on_timeout = partial(self._make_due, self._waiting[-1])
            self._clock.call_later(self._batching.wait_s, on_timeout)
        batch = self._waiting[-1]
        batch.requests.append(request)
        if len(batch.requests) == max_size:
            self._make_due(batch)

    def _make_due(self, batch: _Batch) -> None:
        if batch.due_at is None:
            batch.due_at = self._clock.now
            self._start_due_batch()

    def _start_due_batch(self) -> None:
        now = self._clock.now
        while self._waiting and not self._is_running:
            due_at = self._waiting[0].due_at
            if due_at is None:
                return
            requests = [each for each in self._waiting.popleft().requests if not each.has_ended]
            if not requests:
                continue
            for request in requests:
                request.started_at = now
            seconds = self._batching.overhead_s + sum(request.duration_s for request in requests)
            totals = BatchTotals.of_batch(len(requests), seconds, now - due_at, at_once=1)
            self._is_running = True
            self._clock.call_later(seconds, partial(self._end, requests, totals))

    def _end(self, requests: list[Request], totals: BatchTotals) -> None:
        # As in a replica, the next batch starts before the router can fill the freed slots.
        self._is_running = False
        self._start_due_batch()
        self._on_end(requests, totals)
