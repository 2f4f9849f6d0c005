"""Running user code: `async def` on the replica's event loop, and plain `def` in a thread."""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from miniserve.api.batch_queue import track_batch_thread
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import RequestCancelledError

_EXHAUSTED = object()
"""Stands in for StopIteration, which cannot be raised through a coroutine."""

# The replica's slots limit how many handlers run at once, so the pool is in effect unbounded.
_handler_pool = ThreadPoolExecutor(max_workers=100_000, thread_name_prefix="handler")

log = logging.getLogger("miniserve")


class DefaultExecutor(ThreadPoolExecutor):
    """The executor behind `asyncio.to_thread`. It knows which task waits for each piece of work."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self.thread_count = self._max_workers
        self._task_of_work: dict[Future[Any], asyncio.Task[Any] | None] = {}
        """Only unfinished work. Other threads remove entries, so iterate over a copy."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(function, *args, **kwargs)
        track_batch_thread(future)
        if asyncio._get_running_loop() is not None:
            self._task_of_work[future] = asyncio.current_task()
            future.add_done_callback(self._task_of_work.pop)
        return future

    @property
    def has_waiting_work(self) -> bool:
        return len(self._task_of_work) > self.thread_count

    def abandoned_work(self) -> list[Future[Any]]:
        """The work that still runs in a thread, although its task has been cancelled."""
        return [
            work
            for work, task in self._task_of_work.copy().items()
            if work.running() and task is not None and task.cancelling()
        ]


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an `async def` on the loop, and a plain `def` in a thread. Await a pending result."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        result = function(*args, **kwargs)
    else:
        result = await _run_in_thread(partial(copy_context().run, function, *args, **kwargs))
    if inspect.iscoroutine(result) or isinstance(result, asyncio.Future):
        return await result
    return result


async def _run_in_thread(
    function: Callable[[], Any], pool: ThreadPoolExecutor = _handler_pool
) -> Any:
    """Run a function in a thread of the pool.

    A thread cannot be cancelled. A cancellation therefore waits for the function to return, which
    keeps the call's slot in use for as long as the work really goes on.
    """
    loop = asyncio.get_running_loop()
    finished = asyncio.Event()
    # Not `run_in_executor`, whose chain of shielded futures makes each call slower.
    future = pool.submit(function)
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(finished.set))
    try:
        await finished.wait()
    except asyncio.CancelledError:
        await finished.wait()
        error = future.exception()
        if error is not None and not isinstance(error, RequestCancelledError):
            log.error("A handler failed after its caller had gone:\n%s", user_traceback(error))
        raise
    # `result()` would add its own frames to the traceback, and would miss a falsy exception.
    error = future.exception()
    if error is not None:
        raise error
    return future.result()


def is_stream(value: Any) -> bool:
    """Whether a handler's result is to be sent item by item."""
    return isinstance(value, Iterator | AsyncIterator)


def items_of(stream: Iterator[Any] | AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    """Iterate over either kind of stream. Closing the result runs the stream's own clean-up."""
    if isinstance(stream, AsyncIterator):
        return _iterate_on_loop(stream)
    return _iterate_in_thread(stream)


async def _iterate_on_loop(stream: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    try:
        async for item in stream:
            yield item
    finally:
        if isinstance(stream, AsyncGenerator):
            await stream.aclose()


async def _iterate_in_thread(stream: Iterator[Any]) -> AsyncGenerator[Any, None]:
    # All steps share one thread and one context, since `with torch.no_grad()` may span the yields.
    thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="stream")
    context = copy_context()
    next_item = partial(context.run, next, stream, _EXHAUSTED)
    try:
        while True:
            item = await _run_in_thread(next_item, thread)
            if item is _EXHAUSTED:
                return
            yield item
    finally:
        try:
            if hasattr(stream, "close"):
                await _run_in_thread(partial(context.run, stream.close), thread)
        finally:
            thread.shutdown(wait=False)
