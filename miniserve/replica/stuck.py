"""Noticing that a replica is blocked by work that nobody waits for.

A call is abandoned when its caller has left. It is then cancelled, but a thread cannot be, and a
coroutine can ignore it. Abandoned work can use up any of three things:

- The replica's slots. Other calls then wait in the routers' queues.
- The concurrent batches of a batched function. Other calls then wait in the replica.
- The threads behind `asyncio.to_thread`. Other calls then wait in the replica too.

If the same abandoned work uses up one of these for `health_check_timeout_s`, the replica logs its
stacks and reports a blockage. The controller replaces the replica if other calls are waiting.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from miniserve.api.batch_queue import abandoned_batches
from miniserve.replica.configuring import ConfigInForce
from miniserve.replica.exchange import abandoned_calls
from miniserve.replica.slots import Slots
from miniserve.replica.stacks import describe_stacks
from miniserve.replica.threads import DefaultExecutor
from miniserve.wire.messages import Blockage

# A blockage is noticed at most two intervals late. A short timeout shortens the interval.
_MAX_INTERVAL_S = 1.0
_CHECKS_IN_A_TIMEOUT = 5

_EVERY_SLOT = "every slot"

log = logging.getLogger("miniserve")


class _Bottleneck(NamedTuple):
    """Something of which abandoned work holds all that there is."""

    name: str
    holders: frozenset[object]
    tasks: dict[asyncio.Task[Any], str]
    """The holders that are tasks, with their names for the log."""
    has_waiting_calls: bool = False


class StuckWatch:
    """Calls `report` with the replica's blockage when one begins, and with None when it ends."""

    def __init__(
        self,
        slots: Slots,
        executor: DefaultExecutor,
        config: ConfigInForce,
        report: Callable[[Blockage | None], None],
    ) -> None:
        self._slots = slots
        self._executor = executor
        self._config = config
        self._report = report
        self._first_seen_at: dict[frozenset[object], float] = {}
        """By the holders of each bottleneck, so the time begins again when one of them changes."""
        self._reported: _Bottleneck | None = None

    async def run(self) -> NoReturn:
        while True:
            timeout_s = self._config.options.health_check_timeout_s
            await asyncio.sleep(min(_MAX_INTERVAL_S, timeout_s / _CHECKS_IN_A_TIMEOUT))
            self._check(timeout_s)

    def _check(self, timeout_s: float) -> None:
        now = monotonic()
        bottlenecks = list(self._bottlenecks())
        self._first_seen_at = {
            each.holders: self._first_seen_at.get(each.holders, now) for each in bottlenecks
        }
        if self._reported and self._reported.holders not in self._first_seen_at:
            self._reported = None
            self._report(None)
        for bottleneck in bottlenecks:
            is_overdue = now - self._first_seen_at[bottleneck.holders] >= timeout_s
            if is_overdue and self._is_news(bottleneck):
                self._on_blocked(bottleneck, timeout_s)

    def _is_news(self, bottleneck: _Bottleneck) -> bool:
        """True if nothing is reported yet, or if calls have begun to wait in the replica."""
        if self._reported is None:
            return True
        return bottleneck.has_waiting_calls and not self._reported.has_waiting_calls

    def _on_blocked(self, bottleneck: _Bottleneck, timeout_s: float) -> None:
        reason = (
            f"It is stuck: {bottleneck.name} has been held for health_check_timeout_s "
            f"({timeout_s:g} s) by calls whose callers have left."
        )
        if self._reported is None or self._reported.holders != bottleneck.holders:
            log.error("%s\n%s", reason, describe_stacks(bottleneck.tasks))
        self._reported = bottleneck
        blockage = Blockage(
            reason=f"{reason} Its log has their stacks.",
            holds_every_slot=bottleneck.name == _EVERY_SLOT,
            has_waiting_calls=bottleneck.has_waiting_calls,
        )
        self._report(blockage)

    def _bottlenecks(self) -> Iterator[_Bottleneck]:
        running = self._slots.running
        if running >= self._config.options.max_ongoing_requests and len(abandoned_calls) == running:
            tasks = {task: f"the task of request {id_}" for task, id_ in abandoned_calls.items()}
            yield _Bottleneck(_EVERY_SLOT, frozenset(tasks), tasks)

        for function, batch_tasks, has_waiting_calls in abandoned_batches():
            tasks = dict.fromkeys(batch_tasks, f"a batch of {function}")
            name = f"every concurrent batch of {function}"
            yield _Bottleneck(name, frozenset(tasks), tasks, has_waiting_calls)

        work = self._executor.abandoned_work()
        if len(work) == self._executor.thread_count:
            name = "every thread of asyncio.to_thread"
            yield _Bottleneck(name, frozenset(work), {}, self._executor.has_waiting_work)
