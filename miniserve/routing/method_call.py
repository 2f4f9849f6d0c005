"""A handle's call. It lives on the router's loop, and is read from any thread or loop."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from miniserve.app.errors import unpack_error
from miniserve.exceptions import MiniserveError, ReplicaDiedError, RequestCancelledError
from miniserve.routing.call import Call
from miniserve.routing.payloads import Payload, size_of
from miniserve.routing.router import Router
from miniserve.wire import frames
from miniserve.wire.frames import (
    DATA,
    DATA_OVERHEAD_BYTES,
    END,
    KIND,
    WINDOW_BYTES,
    FrameError,
)
from miniserve.wire.link import MAX_FRAME_BYTES, Buffer, Frame, inline_or_blob
from miniserve.wire.messages import DeploymentKey


class MethodCall(Call):
    def __init__(
        self,
        router: Router,
        request_id: str,
        model_id: str,
        route_prefix: str,
        method: str,
        streams: bool,
        arguments: Payload,
        inputs: "dict[int | str, MethodCall]",
    ) -> None:
        self.request_id = request_id
        self.model_id = model_id
        self.size_bytes = size_of(arguments)
        if self.size_bytes > MAX_FRAME_BYTES:
            raise MiniserveError(f"The arguments are above the limit of {MAX_FRAME_BYTES} bytes.")
        self.result: Payload = ()
        self.items: deque[Payload] = deque()
        self._router = router
        self._route_prefix = route_prefix
        self._method = method
        self._streams = streams
        self._arguments = arguments
        self._inputs = inputs
        self._is_done = False
        self._error: MiniserveError | tuple[str, bytes | None] | None = None
        self._waiters: list[Callable[[], object]] = []
        self._siblings: set[Any] | None = None
        self._taken_bytes = 0

    # From any thread.

    def begin(self, key: DeploymentKey, siblings: set[Any] | None) -> None:
        """`siblings` are the calls that are cancelled together with the calling request."""
        self._siblings = siblings
        if siblings is not None:
            siblings.add(self)
        self._on_loop(self._submit_when_ready, key)

    def abandon(self) -> None:
        if not self._is_done or self.items:
            self._error = RequestCancelledError(f"Request {self.request_id} was cancelled.")
            self.items.clear()
            self._settle(self._error, 499)
            with contextlib.suppress(RuntimeError):  # The router's loop has closed.
                # Never inline: the garbage collector may call this in the middle of routing.
                self._router.loop.call_soon_threadsafe(self.cancel)

    def block(self, timeout_s: float | None) -> None:
        """Until there is an item, or the call has ended."""
        while not (self._is_done or self.items):
            ready = threading.Event()
            self._waiters.append(ready.set)
            try:
                if not (self._is_done or self.items or ready.wait(timeout_s)):
                    raise TimeoutError(f"Request {self.request_id} has no result in {timeout_s} s.")
            finally:
                self._waiters.remove(ready.set)

    async def wait(self) -> None:
        """As `block`. Cancelling the task that waits cancels the call."""
        while not (self._is_done or self.items):
            ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            wake = _waker(ready)
            self._waiters.append(wake)
            try:
                if not (self._is_done or self.items):
                    await ready
            except asyncio.CancelledError:
                self.abandon()
                raise
            finally:
                self._waiters.remove(wake)

    def take_item(self) -> Payload:
        item = self.items.popleft()
        self._taken_bytes += size_of(item) + DATA_OVERHEAD_BYTES
        if self._taken_bytes >= WINDOW_BYTES // 2 and not self._is_done:
            self._on_loop(self.send, frames.make_credit(self.id, self._taken_bytes))
            self._taken_bytes = 0
        return item

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error if isinstance(self._error, Exception) else unpack_error(*self._error)

    def _on_loop(self, function: Callable[..., object], *args: Any) -> None:
        if asyncio._get_running_loop() is self._router.loop:
            function(*args)
        else:
            self._router.loop.call_soon_threadsafe(function, *args)

    def _settle(self, error: MiniserveError | tuple[str, bytes | None] | None, status: int) -> None:
        if not self._is_done:
            self._error, self.status, self._is_done = error, status, True
            if self._siblings is not None:
                self._siblings.discard(self)
            self._wake()

    def _wake(self) -> None:
        for waiter in self._waiters.copy():
            waiter()

    # On the router's loop.

    def _submit_when_ready(self, key: DeploymentKey) -> None:
        if self._is_done or self.id:
            return
        for source in self._inputs.values():
            if not source._is_done:
                source._waiters.append(lambda: self._on_loop(self._submit_when_ready, key))
            if not source._is_done:  # Asked again, since another thread may just have ended it.
                return
            if source._error is not None:
                self._settle(source._error, source.status)
                return
        self._router.queue(key).submit(self)

    def first_frame(self) -> Frame:
        inputs = [
            (place, [inline_or_blob(source.result[0]), *map(Buffer, source.result[1:])])
            for place, source in self._inputs.items()
        ]
        return frames.make_method_start(
            self.id,
            self.request_id,
            self.model_id,
            self._route_prefix,
            self._method,
            self._streams,
            self._arguments,
            inputs,
            self.meta,
        )

    def receive(self, frame: Frame) -> None:
        if frame[KIND] == DATA and not self._is_done:
            item, _ = frames.read_data(frame)
            self.items.append(item)
            self._wake()

    def finish(self, kind: int, result: Any) -> None:
        self._arguments, self._inputs = (), {}
        if kind == END:
            self.result = result
        self._settle(*((None, 200) if kind == END else (result, 500)))

    def fail(self, error: MiniserveError) -> None:
        self._settle(error, 502 if isinstance(error, ReplicaDiedError | FrameError) else 503)


def _waker(ready: asyncio.Future[None]) -> Callable[[], object]:
    def resolve() -> None:
        if not ready.done():
            ready.set_result(None)

    def wake() -> None:
        if asyncio._get_running_loop() is ready.get_loop():
            resolve()
        elif not ready.get_loop().is_closed():
            ready.get_loop().call_soon_threadsafe(resolve)

    return wake
