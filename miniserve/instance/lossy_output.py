"""Printing from a process that must go on whatever happens to its output.

The output may be a full disk, a closed pipe, or a terminal that nobody reads. So a thread does the
writing, and text is dropped when a write fails or too much is waiting.
"""

import contextlib
import os
import queue
import threading
import time
from typing import NoReturn

_MAX_QUEUED_WRITES = 1000
_FLUSH_TIMEOUT_S = 0.5
_FLUSH_POLL_S = 0.005


class LossyOutput:
    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[int, bytes]] = queue.Queue(_MAX_QUEUED_WRITES)
        threading.Thread(target=self._write_forever, daemon=True).start()

    def write(self, descriptor: int, data: bytes) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait((descriptor, data))

    def flush(self) -> None:
        """Wait a short time for the queued text to be written."""
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        while self._queue.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(_FLUSH_POLL_S)

    def _write_forever(self) -> NoReturn:
        while True:
            descriptor, data = self._queue.get()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(descriptor, data) :]
            self._queue.task_done()
