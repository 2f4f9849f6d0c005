"""Printing the lines of a node's processes on the worker's stderr, which is the launcher's."""

import contextlib
import os
import queue
import sys
import threading
import time
from typing import NoReturn

_MAX_QUEUED_WRITES = 1000
_FLUSH_TIMEOUT_S = 0.5
_FLUSH_POLL_S = 0.005


class Echo:
    """Prints from a thread, so that a terminal which is not being read cannot block the worker.

    Lines are dropped while the queue is full. The log files still have them.
    """

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._queue: queue.Queue[str] = queue.Queue(_MAX_QUEUED_WRITES)
        if is_enabled:
            threading.Thread(target=self._print_forever, daemon=True).start()

    def write(self, process: str, lines: list[str]) -> None:
        if self._is_enabled:
            with contextlib.suppress(queue.Full):
                self._queue.put_nowait("".join(f"[{process}] {line}\n" for line in lines))

    def flush(self) -> None:
        """Wait a short time for the queued lines to be printed."""
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while self._queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(_FLUSH_POLL_S)

    def _print_forever(self) -> NoReturn:
        while True:
            data = self._queue.get().encode()
            with contextlib.suppress(OSError):
                while data:
                    written = os.write(sys.stderr.fileno(), data)
                    data = data[written:]
            self._queue.task_done()
