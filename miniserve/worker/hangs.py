"""Noticing that a process has stopped answering, although it has not exited."""

from collections.abc import Callable

import anyio

_PINGS_PER_TIMEOUT = 5
_EXTRA_PINGS_AT_START = 10
"""A new process may have to import the framework and read the store before it can answer."""


class HangWatch:
    """Pings one process.

    It counts unanswered pings, and not seconds. So if this process or the whole machine is paused,
    the pause counts as one ping, and the other process is not blamed for it.
    """

    def __init__(self, timeout_s: float) -> None:
        self.has_found_hang = False
        self._interval_s = timeout_s / _PINGS_PER_TIMEOUT
        self._unanswered = -_EXTRA_PINGS_AT_START

    def on_answer(self) -> None:
        self._unanswered = 0

    async def wait_until_hung(self, send_ping: Callable[[], None]) -> None:
        while self._unanswered < _PINGS_PER_TIMEOUT:
            self._unanswered += 1
            send_ping()
            await anyio.sleep(self._interval_s)
        self.has_found_hang = True
