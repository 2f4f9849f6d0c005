"""The user's object: making it, calling it on the loop or in a thread, and its hooks."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from miniserve import _context
from miniserve.app.errors import user_traceback
from miniserve.exceptions import MiniserveError, RequestCancelledError

_ENDED = object()

log = logging.getLogger("miniserve")

# The slots bound how many run at once, so the pool itself need not.
_threads = ThreadPoolExecutor(100_000, thread_name_prefix="handler")


def runs_on_loop(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an `async def` on the loop, and a plain `def` in a thread."""
    if runs_on_loop(function):
        result = function(*args, **kwargs)
    else:
        result = await in_thread(lambda: function(*args, **kwargs))
    return await result if inspect.iscoroutine(result) else result


async def in_thread(function: Callable[[], Any]) -> Any:
    """A thread cannot be cancelled, so a cancellation waits for it: its slot is still in use."""

    def guarded() -> tuple[Any, BaseException | None]:
        try:
            return function(), None
        except BaseException as error:
            return None, error

    context = contextvars.copy_context()
    work = asyncio.get_running_loop().run_in_executor(_threads, context.run, guarded)
    try:
        value, error = await asyncio.shield(work)
    except asyncio.CancelledError:
        _, late = await work
        if late is not None and not isinstance(late, RequestCancelledError):
            log.error("A handler failed after its caller had gone:\n%s", user_traceback(late))
        raise
    if error is not None:
        raise error
    return value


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
    try:
        while (item := await in_thread(lambda: next(stream, _ENDED))) is not _ENDED:
            yield item
    finally:
        if hasattr(stream, "close"):
            await in_thread(stream.close)


class UserObject:
    """An instance of the deployment's class, or its function."""

    def __init__(self, target: Any) -> None:
        self._is_class = inspect.isclass(target)
        self.instance = target.__new__(target) if self._is_class else target
        _context.get_replica_context().servable_object = self.instance

    async def construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_class and inspect.isawaitable(made := self.instance.__init__(*args, **kwargs)):
            await made

    def method(self, name: str) -> Callable[..., Any]:
        if not self._is_class and name == "__call__":
            return self.instance  # type: ignore[no-any-return]
        if callable(found := getattr(self.instance, name, None)):
            return found  # type: ignore[no-any-return]
        members = inspect.getmembers_static(type(self.instance), inspect.isfunction)
        names = [key for key, _ in members if not key.startswith("_") or key == "__call__"]
        deployment = _context.get_replica_context().deployment
        raise MiniserveError(
            f"Deployment {deployment} has no method {name!r}. It has: {', '.join(names) or 'none'}."
        )

    async def hook(self, name: str, *args: Any) -> None:
        if self._is_class and (function := getattr(self.instance, name, None)):
            await call(function, *args)
