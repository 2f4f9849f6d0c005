"""One call inside a replica: its task, its cancellation, and its streams in both directions."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Protocol

import anyio.to_thread
from starlette.requests import ClientDisconnect

from miniserve import _context
from miniserve.app.errors import pack_error
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    ReplicaDiedError,
    RequestCancelledError,
)
from miniserve.replica import logs
from miniserve.wire import frames, timings
from miniserve.wire.frames import (
    CANCEL,
    CLOSE,
    CREDIT,
    DATA,
    DATA_OVERHEAD_BYTES,
    END,
    KIND,
    METHOD,
    PINS,
    WINDOW_BYTES,
)
from miniserve.wire.link import Frame, Link

Handler = Callable[["Exchange"], Coroutine[Any, Any, Any]]
"""The framework's function for one kind of call, which in turn calls the user's handler.

What it returns is the result in the END frame.
"""

OVERLOADS = (BackPressureError, DeploymentUnavailableError)
"""When one of these escapes from a nested call, the client gets 503."""

# A stream that never awaits yields to the loop this often, so that its chunks are written and
# other calls run.
_YIELD_INTERVAL_S = 0.0005
# A WebSocket handler that ignores the disconnect message is cancelled after this long.
_CLOSE_GRACE_S = 5
# A cancelled handler that listens for the disconnect has this long to stop its own tasks and end.
_DISCONNECT_GRACE_S = 1
# How often a cancelled call checks whether its handler has returned from a thread.
_THREAD_POLL_S = 0.02
_UNLIMITED_CREDIT = 2**62

log = logging.getLogger("miniserve")

abandoned_calls: dict[asyncio.Task[Any], str] = {}
"""The task and the request id of each call that has been cancelled, and has not ended yet."""


class ClientGoneError(ConnectionResetError):
    """An ASGI app has sent a message on a connection that is closed."""


_DISCONNECT_ERRORS = (
    asyncio.CancelledError,
    RequestCancelledError,
    ClientDisconnect,
    ClientGoneError,
)


def is_caused_by_disconnect(error: BaseException) -> bool:
    """True for the errors with which a handler normally ends when its caller has left."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_caused_by_disconnect, error.exceptions))
    return isinstance(error, _DISCONNECT_ERRORS)


class ExchangeOwner(Protocol):
    """What an exchange needs of its ConnectionFromRouter, whose module imports this one."""

    link: Link
    loop: asyncio.AbstractEventLoop

    def end_call(self, last_frame: Frame, began_at: float) -> None: ...

    def report_error(self, request_id: str, error: BaseException, traceback: str) -> None: ...


class Exchange:
    """Runs a handler for one call, in a task of its own, and then sends the call's last frame.

    The handler reads the request from `start` and `take_frame`. It returns its result, or streams
    it with `send` and `send_data`.
    """

    # These defaults are class attributes, so that a call without streams does not have to set them.
    is_cancelled = False
    """The caller has left, or no longer wants the result."""
    is_over = False
    """The handler has ended, or the call is cancelled and any grace period has passed."""
    has_received_close = False
    is_listening = False
    """Set by an ASGI handler whose app would notice a disconnect. It gets a grace period."""
    stream_task: asyncio.Task[Any] | None = None
    """Set by an ASGI handler: the task that sends a streamed response."""
    _is_answered = False
    _has_begun = False
    _abort_reason: str | None = None
    _changed: asyncio.Event | None = None
    """Set when a frame arrives or the state changes. It exists only while a task waits."""

    # The stream to the router.
    _credit = WINDOW_BYTES
    _next_yield_at = 0.0

    # The stream from the router.
    _inbox: deque[Frame] | None = None
    _credit_owed = WINDOW_BYTES
    """Credit that the router has not been given yet. The first grant asks for the body."""

    def __init__(self, owner: ExchangeOwner, start: frames.Start, handler: Handler) -> None:
        self.start: Any = start
        """An HttpStart or a MethodStart. Each handler gets only the kind that it answers."""
        self.call_id = start.call_id
        self._owner = owner
        self._nested_calls: set[Any] = set()
        self._task = owner.loop.create_task(self._run(start, handler))

    # For the handler.

    @property
    def meta(self) -> frames.Meta:
        """The router's `Call.meta`. Do not change it."""
        meta: frames.Meta = self.start.meta
        return meta

    def send(self, frame: Frame) -> None:
        """Send a frame that flow control does not cover: HEAD, WHOLE or CLOSE."""
        self._owner.link.send(frame)

    async def send_data(self, payload: Any, size_bytes: int, has_more: bool = True) -> None:
        """Send one piece of a stream, and wait while the reader is a whole window behind."""
        if self.is_cancelled:
            raise asyncio.CancelledError
        link = self._owner.link
        link.send(frames.make_data(self.call_id, payload, has_more))
        self._credit -= size_bytes + DATA_OVERHEAD_BYTES
        if not has_more:
            return
        if monotonic() > self._next_yield_at:
            link.flush()
            await asyncio.sleep(0)
            self._next_yield_at = monotonic() + _YIELD_INTERVAL_S
        while self._credit <= 0 and not (self.is_cancelled or self.is_over):
            await self.wait_for_change()

    def take_frame(self) -> Frame | None:
        """Return the router's next DATA or CLOSE frame, or None if it has not arrived yet."""
        if self._credit_owed >= WINDOW_BYTES // 2:
            self.send(frames.make_credit(self.call_id, self._credit_owed))
            self._credit_owed = 0
        if not self._inbox:
            return None
        frame = self._inbox.popleft()
        if frame[KIND] == DATA:
            payload, _ = frames.read_data(frame)
            self._credit_owed += len(payload) + DATA_OVERHEAD_BYTES
        return frame

    async def wait_for_change(self) -> None:
        """Wait until a frame arrives, or until the call is answered, cancelled or over."""
        if self._changed is None:
            self._changed = asyncio.Event()
        await self._changed.wait()

    def mark_answered(self) -> None:
        """Note that the response is complete. What the handler does next is not cancelled."""
        self._is_answered = True
        self._wake()

    # For the owner.

    def receive(self, frame: Frame) -> None:
        """Handle a CANCEL, CREDIT, DATA or CLOSE frame from the router."""
        kind = frame[KIND]
        if kind == CANCEL:
            self.cancel()
        elif kind == CREDIT:
            self._credit += frames.read_credit(frame)
            self._wake()
        else:
            self._add_to_inbox(frame)
            if kind == CLOSE:
                # The client has stopped reading, so no more credit will come.
                self._credit = _UNLIMITED_CREDIT
                self.has_received_close = True
                self._owner.loop.call_later(_CLOSE_GRACE_S, self._cancel_without_grace)

    def cancel(self) -> None:
        """Cancel the handler and its nested calls. The slot is held until the handler has ended."""
        if self.is_cancelled or self._task.done():
            return
        self.is_cancelled = True
        abandoned_calls[self._task] = self.start.request_id
        self._task.add_done_callback(abandoned_calls.pop)
        self._wake()
        if self._is_answered:
            return
        if self.is_listening:
            earlier_calls = self._nested_calls.copy()
            self._owner.loop.call_later(_DISCONNECT_GRACE_S, self._end_grace, earlier_calls)
        else:
            self._interrupt()

    def abort(self, reason: str) -> None:
        """Cancel the call, and end it with FAILED even if the handler returns a result."""
        self._abort_reason = reason
        self.cancel()

    def _cancel_without_grace(self) -> None:
        self.is_listening = False
        self.cancel()

    def _end_grace(self, earlier_calls: set[Any]) -> None:
        """Interrupt the handler, unless it has ended its response and may run a background task."""
        has_stopped_stream = self.stream_task is not None and self.stream_task.done()
        if not (self._is_answered or has_stopped_stream):
            self._interrupt()
            return
        self.is_over = True
        for call in earlier_calls & self._nested_calls:
            call.abandon()

    def _interrupt(self) -> None:
        self.is_over = True
        # A task that is cancelled before its first step would never send the last frame.
        if self._has_begun:
            self._cancel_task()
        for call in list(self._nested_calls):
            call.abandon()

    def _cancel_task(self) -> None:
        if self._is_answered:
            return
        # FastAPI runs a plain `def` in one of anyio's threads. Cancelling the task would leave that
        # thread running after the slot is freed, so wait until it has returned.
        threads = anyio.to_thread.current_default_thread_limiter().statistics()
        if self._task in threads.borrowers:
            self._owner.loop.call_later(_THREAD_POLL_S, self._cancel_task)
        else:
            self._task.cancel()

    def _add_to_inbox(self, frame: Frame) -> None:
        if self._inbox is None:
            self._inbox = deque()
        self._inbox.append(frame)
        self._wake()

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    # The task.

    async def _run(self, start: frames.Start, handler: Handler) -> None:
        self._has_begun = True
        pins = start.meta.get(PINS, {})
        priority = frames.read_priority(start.meta)
        steps: list[Any] = []
        # Every field of RequestContext, in order. Unlike its constructor, this runs no Python code.
        fields = (
            start.request_id,
            start.route_prefix,
            start.model_id,
            self._nested_calls,
            pins,
            priority,
            start.meta.get(frames.SESSION, ""),
            steps,
            (),
        )
        _context.request.set(tuple.__new__(_context.RequestContext, fields))
        began_at = monotonic()
        result = None
        try:
            if not self.is_cancelled:
                result = await handler(self)
            last_frame = frames.make_end(self.call_id, result)
        except BaseException as error:  # Even sys.exit() in a handler ends only its own call.
            last_frame = self._handle_exception(error)
        if self._abort_reason is not None:
            last_frame = self._make_aborted_frame(self._abort_reason)
        if steps:
            last_frame = frames.add_timings(last_frame, timings.pack(began_at, steps))
        self.is_over = True
        if self._changed is not None:
            self._wake()  # A task that the handler has left behind is waiting.
        self._owner.end_call(last_frame, began_at)
        if logs.logs_calls():
            self._log_call(last_frame, monotonic() - began_at)

    def _handle_exception(self, error: BaseException) -> Frame:
        """Report the handler's exception unless it is expected, and return the FAILED frame."""
        is_overload = isinstance(error, OVERLOADS)
        has_lost_caller = self.is_cancelled or self.has_received_close
        if not is_overload and not (has_lost_caller and is_caused_by_disconnect(error)):
            traceback = user_traceback(error)
            log.error("The handler raised:\n%s", traceback)
            self._owner.report_error(self.start.request_id, error, traceback)
        is_excused = is_overload or isinstance(error, ReplicaDiedError)
        if self.start.kind == METHOD:
            packed = pack_error(error, _context.get_replica_context().replica_tag)
            return frames.make_failed(self.call_id, packed, is_excused=is_excused)
        return frames.make_failed(self.call_id, 503 if is_overload else 500, is_excused=is_excused)

    def _make_aborted_frame(self, reason: str) -> Frame:
        if self.start.kind == METHOD:
            return frames.make_failed(self.call_id, (reason, None))
        return frames.make_failed(self.call_id, 500)

    def _log_call(self, last_frame: Frame, duration_s: float) -> None:
        if self.start.kind == METHOD:
            name = self.start.method_name
        else:
            name = (self.start.method + b" " + self.start.path_and_query).decode("latin-1")
        if self.is_cancelled:
            outcome = "CANCELLED"
        elif last_frame[KIND] == END:
            outcome = "OK"
        else:
            outcome = "ERROR"
        log.info("%s %s %.1f ms", name, outcome, 1000 * duration_s)
