"""One call inside a replica: its task, its cancellation, and its streams in both directions."""

import asyncio
import logging
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from miniserve import _context
from miniserve.app.errors import pack_error
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    RequestCancelledError,
)
from miniserve.replica import logs
from miniserve.wire.frames import (
    CANCEL,
    CLOSE,
    CREDIT,
    DATA,
    DATA_OVERHEAD_BYTES,
    END,
    FAILED,
    METHOD,
    WINDOW_BYTES,
)
from miniserve.wire.link import Frame

if TYPE_CHECKING:
    from miniserve.replica.slots import Caller, Handler

OVERLOADS = (BackPressureError, DeploymentUnavailableError)
"""When one of these escapes from a nested call, the client gets 503."""

# A stream that never awaits still lets its chunks out, and other calls in, this often.
_TURN_S = 0.0005
# A WebSocket handler that ignores the disconnect message is cancelled after this.
_CLOSE_GRACE_S = 5

log = logging.getLogger("miniserve")


class Exchange:
    # Defaults on the class cost a plain request nothing.
    is_cancelled = False
    _has_begun = False
    _credit = WINDOW_BYTES
    _inbox: deque[Frame] | None = None
    _owed = WINDOW_BYTES
    """Credit that the router has not been given yet. The first grant asks for the body."""
    _changed: asyncio.Event | None = None
    _turn_ends = 0.0

    def __init__(self, caller: "Caller", frame: Frame, handler: "Handler") -> None:
        self.frame = frame
        self._caller = caller
        self._calls: set[Any] = set()
        self._task = caller.loop.create_task(self._run(handler))

    def send(self, kind: int, *fields: Any) -> None:
        self._caller.link.send((kind, self.frame[1], *fields))

    async def emit(self, payload: Any, size: int, more: bool = True) -> None:
        """Send one piece of a stream, and wait while the reader is a whole window behind."""
        if self.is_cancelled:
            raise asyncio.CancelledError
        link = self._caller.link
        link.send((DATA, self.frame[1], payload, more))
        self._credit -= size + DATA_OVERHEAD_BYTES
        if more and monotonic() > self._turn_ends:
            link.flush()
            await asyncio.sleep(0)
            self._turn_ends = monotonic() + _TURN_S
        while more and self._credit <= 0:
            await self._wait()

    async def next_frame(self) -> Frame:
        """The router's next DATA or CLOSE."""
        if self._owed >= WINDOW_BYTES // 2:
            self.send(CREDIT, self._owed)
            self._owed = 0
        while not self._inbox:
            await self._wait()
        frame = self._inbox.popleft()
        if frame[0] == DATA:
            self._owed += len(frame[2]) + DATA_OVERHEAD_BYTES
        return frame

    def receive(self, frame: Frame) -> None:
        if frame[0] == CANCEL:
            self.cancel()
        elif frame[0] == CREDIT:
            self._credit += frame[2]
            self._wake()
        else:
            self.deliver(frame)
            if frame[0] == CLOSE:
                self._credit = 2**62  # Nobody reads any more, so nobody would grant it.
                asyncio.get_running_loop().call_later(_CLOSE_GRACE_S, self.cancel)

    def deliver(self, frame: Frame) -> None:
        self._inbox = self._inbox or deque()
        self._inbox.append(frame)
        self._wake()

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def cancel(self) -> None:
        if not self.is_cancelled and not self._task.done():
            self.is_cancelled = True
            # A task that is cancelled before its first step would never report its end.
            if self._has_begun:
                self._interrupt()
            for call in list(self._calls):
                call.abandon()

    def _interrupt(self) -> None:
        # FastAPI runs a plain `def` in anyio's threads, and would abandon one that still runs.
        if self._task in anyio.to_thread.current_default_thread_limiter().statistics().borrowers:
            asyncio.get_running_loop().call_later(0.02, self._interrupt)
        else:
            self._task.cancel()

    async def _wait(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    async def _run(self, handler: "Handler") -> None:
        self._has_begun = True
        frame, caller = self.frame, self._caller
        _context.request.set(_context.RequestContext(frame[2], frame[4], frame[3], self._calls))
        began = monotonic()
        try:
            last = END, frame[1], None if self.is_cancelled else await handler(self)
        except BaseException as error:  # Even sys.exit() in a handler ends only its request.
            last = FAILED, frame[1], self._failure(error)
        caller.end(last, began)
        if logs.logs_calls():
            what = (
                frame[5] if frame[0] == METHOD else (frame[6] + b" " + frame[7]).decode("latin-1")
            )
            outcome = "CANCELLED" if self.is_cancelled else "OK" if last[0] == END else "ERROR"
            log.info("%s %s %.1f ms", what, outcome, 1000 * (monotonic() - began))

    def _failure(self, error: BaseException) -> Any:
        is_overload = isinstance(error, OVERLOADS)
        is_cancellation = isinstance(error, asyncio.CancelledError | RequestCancelledError)
        if not is_overload and not (self.is_cancelled and is_cancellation):
            traceback = user_traceback(error)
            log.error("The handler raised:\n%s", traceback)
            self._caller.slots.on_error(self.frame[2], traceback)
        if self.frame[0] == METHOD:
            return pack_error(error, _context.get_replica_context().replica_tag)
        return 503 if is_overload else 500
