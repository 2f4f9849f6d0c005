"""Stopping a replica that is still starting, as Ctrl-C stops a program.

The worker sends both SIGINT and `StopReplica`. The signal reaches an import or a constructor that
blocks, as KeyboardInterrupt. The message reaches one that awaits, as a cancellation.
"""

import asyncio
import contextlib
import signal
from collections.abc import Iterator


class Interruption:
    """Ends the blocks that run under `allowed`, once a stop has been requested."""

    def __init__(self) -> None:
        self.is_requested = False
        self._is_allowed = False
        self._task: asyncio.Task[object] | None = None
        signal.signal(signal.SIGINT, self._on_signal)

    @contextlib.contextmanager
    def allowed(self, task: asyncio.Task[object] | None = None) -> Iterator[None]:
        """`task` is the one that runs the block, if there is an event loop."""
        if self.is_requested:
            raise KeyboardInterrupt
        self._task = task
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
            if task is not None and task.cancelling():
                task.uncancel()

    def on_stop_message(self) -> None:
        self.is_requested = True
        if self._is_allowed and self._task is not None:
            self._is_allowed = False
            self._task.cancel()

    def close(self) -> None:
        """Give SIGINT its default action again, unless the user's code has taken it over."""
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _on_signal(self, number: int, frame: object) -> None:
        self.is_requested = True
        task = self._task
        is_block_running = task is None or asyncio.current_task(task.get_loop()) is task
        if self._is_allowed and is_block_running:
            self._is_allowed = False
            raise KeyboardInterrupt
