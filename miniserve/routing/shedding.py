"""Refusing the calls of a queue that would wait too long. `policy/waiting_line.py` decides which.

This module gives that policy the time and the outcomes of calls, and words its refusals.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from miniserve.exceptions import BackPressureError
from miniserve.policy.waiting_line import Limit, WaitingLine
from miniserve.routing.call import CLIENT_LEFT, Call

# While calls wait under a limit, they are checked this often, and whenever a replica sends a frame.
_CHECK_INTERVAL_S = 0.025
_MAX_RETRY_AFTER_S = 60


class Shedder:
    """`on_overdue` fails a call that has been taken from the line."""

    def __init__(
        self,
        line: WaitingLine[Call],
        name: str,
        on_overdue: Callable[[Call, BackPressureError], None],
    ) -> None:
        self.name = name
        """The deployment's name, for errors."""
        self._line = line
        self._on_overdue = on_overdue
        self._is_check_scheduled = False

    def check_arrival(self, call: Call) -> BackPressureError | None:
        """Return the error for a new call that would wait too long, or None."""
        limit = self._line.refuse_on_arrival(call.priority, monotonic())
        if limit is not None:
            return self._overload_error(call, limit)
        self._schedule_check()
        return None

    def shed_overdue(self) -> None:
        """Fail the calls that have waited too long, now and for as long as calls are waiting."""
        while True:
            overdue = self._line.pop_overdue(monotonic())
            if overdue is None:
                break
            call, limit = overdue
            self._on_overdue(call, self._overload_error(call, limit))
        self._schedule_check()

    def record_end(self, call: Call, now: float) -> None:
        """Learn from a call that has ended at a replica."""
        if call.first_byte_at:
            self._line.record_answer(call.priority, call.first_byte_at - call.sent_at, now)
        elif not call.is_cancelled and not call.is_excused:
            self._line.record_answer(call.priority, now - call.sent_at, now)

    def record_give_up(self, call: Call, left_at: float) -> None:
        """Learn from a call whose client waits no longer."""
        if call.status == CLIENT_LEFT and call.first_byte_at:
            return  # The client has read all that it wanted of a stream.
        if call.status not in (0, CLIENT_LEFT) and not call.has_timed_out:
            return  # The call was answered, and its handler is no longer needed.
        self._line.record_give_up(call, call.origin_id or call.id, call.sent_at or None, left_at)
        self._schedule_check()

    def make_error(self, call: Call, text: str) -> BackPressureError:
        """Build a refusal. It advises a retry once the calls that wait have left the queue."""
        wait_s = self._line.longest_wait_s(call.priority, monotonic())
        error = BackPressureError(text)
        error.retry_after_s = min(max(1, math.ceil(wait_s)), _MAX_RETRY_AFTER_S)
        return error

    def _overload_error(self, call: Call, limit: Limit) -> BackPressureError:
        if limit.patience_s is None:
            reason = f"max_wait_s is {limit.wait_s:g}"
        else:
            reason = f"its clients give up after {limit.patience_s:.2g} s"
        text = f"{self.name} is overloaded, and this call would wait too long: {reason}."
        return self.make_error(call, text)

    def _schedule_check(self) -> None:
        if not self._is_check_scheduled and self._line.has_limit:
            self._is_check_scheduled = True
            asyncio.get_running_loop().call_later(_CHECK_INTERVAL_S, self._check)

    def _check(self) -> None:
        self._is_check_scheduled = False
        if self._line.count:
            self.shed_overdue()
