"""When a router reports to the controller: at each tick while it has calls, and never when idle."""

import asyncio
from collections.abc import Callable
from time import monotonic

from miniserve.policy.autoscaling.signals import TICK_S


class ReportTimer:
    """Calls `send_report(now, span_s)`, which returns whether the report held any load."""

    def __init__(self, send_report: Callable[[float, float], bool]) -> None:
        self.is_ticking = False
        self._send_report = send_report
        self._loop = asyncio.get_running_loop()
        self._span_began_at = monotonic()
        self._is_report_scheduled = False

    def start_ticking(self) -> None:
        """Report at each tick, until a report holds no load."""
        self.is_ticking = True
        self._span_began_at = monotonic()
        self._loop.call_later(TICK_S, self._tick)

    def report_soon(self) -> None:
        """Send one extra report in the next loop iteration."""
        if not self._is_report_scheduled:
            self._is_report_scheduled = True
            self._loop.call_soon(self._report)

    def _tick(self) -> None:
        # The last report of a busy period is empty, which tells the controller that it has ended.
        self.is_ticking = self._report()
        if self.is_ticking:
            self._loop.call_later(TICK_S, self._tick)

    def _report(self) -> bool:
        self._is_report_scheduled = False
        now = monotonic()
        span_s = now - self._span_began_at
        self._span_began_at = now
        return self._send_report(now, span_s)
