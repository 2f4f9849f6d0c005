"""A handle's call. The router's event loop sends it, and any thread or loop may read its result.

There is no lock. A reader adds its waiter first and checks the state afterwards, while the loop
changes the state first and calls the waiters afterwards. So a reader never misses a change.
"""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from miniserve import _context
from miniserve.app.errors import unpack_error
from miniserve.exceptions import MiniserveError, ReplicaDiedError, RequestCancelledError
from miniserve.routing import payloads
from miniserve.routing.call import CLIENT_LEFT, MAX_DESCRIPTION_LENGTH, Call, CallQueue
from miniserve.routing.payloads import Payload
from miniserve.routing.queue import DeploymentQueue
from miniserve.routing.router import Router
from miniserve.wire import frames
from miniserve.wire.frames import DATA, DATA_OVERHEAD_BYTES, END, KIND, WINDOW_BYTES, FrameError
from miniserve.wire.link import MAX_FRAME_BYTES, Frame
from miniserve.wire.messages import DeploymentKey
from miniserve.wire.timings import MAX_STEPS

_Failure = MiniserveError | tuple[str, bytes | None]
"""An error of the router's, or the handler's exception as `pack_error` packed it."""

# A reader whose wait has timed out has given up, unless it waits again within this time.
_POLLING_GRACE_S = 0.05


class MethodCall(Call):
    """One call of a deployment's method, with its result or the items of its stream.

    `inputs` holds the calls whose results are arguments of this one, by position or keyword. This
    call is submitted once they have all succeeded, and fails if one of them does.
    """

    own_queue: DeploymentQueue | None = None
    """Set for a broadcast."""
    _block_count = 0
    """How often a thread has begun to wait for the call."""
    _steps_of_caller: list[Any] | None = None

    def __init__(
        self,
        router: Router,
        request_id: str,
        model_id: str,
        route_prefix: str,
        method_name: str,
        is_stream: bool,
        arguments: Payload,
        inputs: "dict[int | str, MethodCall]",
    ) -> None:
        self.size_bytes = payloads.size_of(arguments)
        if self.size_bytes > MAX_FRAME_BYTES:
            raise MiniserveError(f"The arguments are above the limit of {MAX_FRAME_BYTES} bytes.")
        self.request_id = request_id
        self.origin_id = request_id
        self.model_id = model_id
        self.result: Payload = ()
        self.items: deque[Payload] = deque()
        """The items of a stream that have arrived and have not been taken."""
        self._router = router
        self._route_prefix = route_prefix
        self._method_name = method_name
        self._is_stream = is_stream
        self._arguments = arguments
        self._inputs = inputs
        self._is_done = False
        self._failure: _Failure | None = None
        self._waiters: list[Callable[[], object]] = []
        """Called when an item arrives, and when the call is done."""
        self._siblings: set[Any] | None = None
        self._credit_owed = 0

    # From any thread.

    def begin(self, key: DeploymentKey, caller: _context.RequestContext) -> None:
        """Start the call. Until it is done it is among the caller's `calls`."""
        self._key = key
        self._siblings = caller.calls
        if caller.calls is not None:
            caller.calls.add(self)
        if caller.steps is not None:
            self._steps_of_caller = caller.steps
            self.is_outermost = False
        if _context.tracer is not None:
            self.span = _context.tracer.begin_handle_call(self, *key, self._method_name)
        self._call_on_router_loop(self._submit_when_ready, key)

    def describe(self) -> tuple[str, str]:
        return self.request_id[:MAX_DESCRIPTION_LENGTH], self._method_name

    def abandon(self) -> None:
        """Cancel the call and drop its unread items. Readers then get RequestCancelledError."""
        if self._is_done and not self.items:
            return
        # Set here too, because `_set_done` ignores a stream that has ended but has unread items.
        self._failure = RequestCancelledError(f"Request {self.request_id} was cancelled.")
        self.items.clear()
        self._set_done(self._failure, CLIENT_LEFT)
        with contextlib.suppress(RuntimeError):  # The router's loop has closed.
            # Always scheduled, since the garbage collector may call this in the middle of routing.
            self._router.loop.call_soon_threadsafe(self.cancel)

    def block(self, timeout_s: float | None) -> None:
        """Block this thread until there is an item or the call is done. Raises TimeoutError."""
        self._block_count += 1
        while not (self._is_done or self.items):
            changed = threading.Event()
            self._waiters.append(changed.set)
            try:
                if self._is_done or self.items:
                    return
                if not changed.wait(timeout_s):
                    self._on_block_timeout()
                    raise TimeoutError(f"Request {self.request_id} has no result in {timeout_s} s.")
            finally:
                self._waiters.remove(changed.set)

    async def wait(self) -> None:
        """Wait until there is an item or the call is done. Cancelling the wait cancels the call."""
        while not (self._is_done or self.items):
            changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            waiter = _threadsafe_resolver(changed)
            self._waiters.append(waiter)
            try:
                if self._is_done or self.items:
                    return
                await changed
            except asyncio.CancelledError:
                self.abandon()
                raise
            finally:
                self._waiters.remove(waiter)

    def take_item(self) -> Payload:
        """Remove and return the stream's next item, and let the replica send more."""
        item = self.items.popleft()
        self._credit_owed += payloads.size_of(item) + DATA_OVERHEAD_BYTES
        if self._credit_owed >= WINDOW_BYTES // 2 and not self._is_done:
            self._call_on_router_loop(self.send, frames.make_credit(self.id, self._credit_owed))
            self._credit_owed = 0
        return item

    def raise_if_failed(self) -> None:
        if isinstance(self._failure, Exception):
            raise self._failure
        if self._failure is not None:
            raise unpack_error(*self._failure)

    def _on_block_timeout(self) -> None:
        """The call goes on, but its queue should know if nobody waits for it any more."""
        loop = self._router.loop
        if self._block_count == 1 and self.queue is not None:
            with contextlib.suppress(RuntimeError):  # The router's loop has closed.
                arguments = (self._report_give_up, self.queue, monotonic())
                loop.call_soon_threadsafe(loop.call_later, _POLLING_GRACE_S, *arguments)

    def _call_on_router_loop(self, function: Callable[..., object], *args: Any) -> None:
        if asyncio._get_running_loop() is self._router.loop:
            function(*args)
        else:
            self._router.loop.call_soon_threadsafe(function, *args)

    def _set_done(self, failure: _Failure | None, status: int) -> None:
        """Record the outcome and wake the readers. Only the first outcome counts."""
        if self._is_done:
            return
        self._failure = failure
        self.status = status
        steps = self._steps_of_caller
        if steps is not None and self.arrived_at and len(steps) < MAX_STEPS:
            steps.append(self._as_step())
        if self.span is not None:
            self.span.end(self)
        self._is_done = True  # Last, since a reader in another thread may then read the outcome.
        if self._siblings is not None:
            self._siblings.discard(self)
        self._wake_waiters()

    def _as_step(self) -> tuple[Any, ...]:
        """The fields of `Step` in `wire/timings.py`."""
        now = monotonic()
        sent_at = self.sent_at or now
        app, deployment = self._key
        return (
            app,
            deployment,
            self.replica_id,
            self._method_name,
            self.arrived_at,
            sent_at - self.arrived_at,
            now - sent_at,
            self.status,
            0,
            self.replica.slots if self.replica else 0,
            self.timings,
        )

    def _wake_waiters(self) -> None:
        for waiter in self._waiters.copy():
            waiter()

    # On the router's loop.

    def _report_give_up(self, queue: CallQueue, left_at: float) -> None:
        if self._block_count == 1 and not self._waiters and not self.is_cancelled:
            queue.record_give_up(self, left_at)

    def _submit_when_ready(self, key: DeploymentKey) -> None:
        """Submit the call if its inputs are done. If one is not, run again when it is."""
        is_submitted = self.id != 0
        if self._is_done or is_submitted:
            return
        for input_call in self._inputs.values():
            if not input_call._is_done:
                input_call._waiters.append(
                    lambda: self._call_on_router_loop(self._submit_when_ready, key)
                )
            # Checked again, since another thread may have ended it before the waiter was added.
            if not input_call._is_done:
                return
            if input_call._failure is not None:
                self._set_done(input_call._failure, input_call.status)
                return
            if input_call.pins and input_call.pins is not self.pins:
                # A result that was made in one version is passed to the same version.
                self.pins = input_call.pins | (self.pins or {})
        (self.own_queue or self._router.queue(key)).submit(self)

    def first_frame(self) -> Frame:
        if self.pins:  # They may be inherited, or have been added by another call of the request.
            self._put_pins_in_meta()
        inputs = []
        for position, input_call in self._inputs.items():
            inputs.append((position, payloads.forward(input_call.result)))
        return frames.make_method_start(
            self.id,
            self.request_id,
            self.model_id,
            self._route_prefix,
            self._method_name,
            self._is_stream,
            self._arguments,
            inputs,
            self.meta,
        )

    def receive(self, frame: Frame) -> None:
        if frame[KIND] == DATA and not self._is_done:
            item, _ = frames.read_data(frame)
            self.items.append(item)
            self._wake_waiters()

    def finish(self, kind: int, result: Any) -> None:
        # The caller may keep the response for long, and the arguments may be large.
        self._arguments = ()
        self._inputs = {}
        if kind == END:
            self.result = result
            self._set_done(None, 200)
        else:
            self._set_done(result, 500)

    def fail(self, error: MiniserveError) -> None:
        if isinstance(error, ReplicaDiedError | FrameError):
            self._set_done(error, 502)
        else:
            self._set_done(error, 503)


def _threadsafe_resolver(future: asyncio.Future[None]) -> Callable[[], object]:
    """Return a function that resolves the future, and that any thread may call."""

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def resolve_on_its_loop() -> None:
        loop = future.get_loop()
        if asyncio._get_running_loop() is loop:
            resolve()
        elif not loop.is_closed():
            loop.call_soon_threadsafe(resolve)

    return resolve_on_its_loop
