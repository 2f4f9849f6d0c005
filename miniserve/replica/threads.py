"""Calling user code on the event loop or in a thread."""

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

_ENDED = object()

log = logging.getLogger("miniserve")

# The slots bound how many run at once, so the pool itself need not.
_threads = ThreadPoolExecutor(100_000, thread_name_prefix="handler")


class LoopThreads(ThreadPoolExecutor):
    """The loop's default executor, behind `asyncio.to_thread`. It tells a batch of its threads."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        work = super().submit(function, *args, **kwargs)
        track_batch_thread(work)
        return work


def runs_on_loop(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an `async def` on the loop, and a plain `def` in a thread."""
    if runs_on_loop(function):
        result = function(*args, **kwargs)
    else:
        result = await in_thread(partial(copy_context().run, function, *args, **kwargs))
    return await result if inspect.iscoroutine(result) else result


async def in_thread(function: Callable[[], Any], threads: ThreadPoolExecutor = _threads) -> Any:
    """A thread cannot be cancelled, so a cancellation waits for it: its slot is still in use."""

    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    # Not `run_in_executor`, whose chain of shielded futures makes each call slower.
    work = threads.submit(function)
    work.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    try:
        await ended.wait()
    except asyncio.CancelledError:
        await ended.wait()
        if not isinstance(late := work.exception(), RequestCancelledError | None):
            log.error("A handler failed after its caller had gone:\n%s", user_traceback(late))
        raise
    if (error := work.exception()) is not None:
        raise error
    return work.result()


def is_stream(value: Any) -> bool:
    return isinstance(value, Iterator | AsyncIterator)


async def items_of(stream: Any) -> AsyncGenerator[Any, None]:
    """Iterate over either kind of generator, and run its clean-up when this one is closed."""
    if isinstance(stream, AsyncIterator):
        try:
            async for item in stream:
                yield item
        finally:
            if isinstance(stream, AsyncGenerator):
                await stream.aclose()
        return
    # One thread and one context for all steps: a `with torch.no_grad()` may span the yields.
    thread, run = ThreadPoolExecutor(1, "stream"), copy_context().run
    try:
        while (item := await in_thread(partial(run, next, stream, _ENDED), thread)) is not _ENDED:
            yield item
    finally:
        try:
            if hasattr(stream, "close"):
                await in_thread(partial(run, stream.close), thread)
        finally:
            thread.shutdown(wait=False)
