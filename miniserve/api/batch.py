"""`@serve.batch`, which runs calls that arrive close together as one call on lists.

This module has the decorator, its types and the validation of its options. `batch_queue.py` forms
and runs the batches.
"""

import asyncio
import contextlib
import functools
import inspect
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, Protocol, Self, TypeVar, overload

from miniserve.api.batch_queue import END, Batching
from miniserve.app.markers import BATCHING
from miniserve.exceptions import ConfigError

__all__ = ["batch"]


class _Default(float):
    """A default that can be told by its identity from an equal number that the user gives."""


_DEFAULT_WAIT_S = _Default(0.01)

T = TypeVar("T")
R = TypeVar("R")
T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class Batched(Protocol[T_contra, R_co]):
    """A batched function as its callers see it: one item in, and one result out."""

    max_batch_size: int

    def __call__(self, item: T_contra = ..., /, *args: Any, **kwargs: Any) -> R_co: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...

    def set_max_batch_size(self, size: int, /) -> None:
        """Change `max_batch_size` in this process, for example from `reconfigure`."""

    def set_batch_wait_timeout_s(self, seconds: float, /) -> None:
        """Change `batch_wait_timeout_s` in this process, for batches that are opened later."""


# What the undecorated code returns: a list of results, or a stream of lists of chunks.
_Results = Awaitable[Iterable[R | BaseException]]
_Chunks = AsyncIterator[
    Iterable[R | BaseException | type[StopIteration] | type[StopAsyncIteration]]
]
# The undecorated code: its first parameter, after any `self`, is a list of items.
_Function = Callable[Concatenate[list[T], ...], R]
_Method = Callable[Concatenate[Any, list[T], ...], R]
# The decorated code.
_Call = Batched[T, Coroutine[Any, Any, R]]
_Stream = Batched[T, AsyncGenerator[R, None]]


class _Decorator(Protocol):
    """What `batch(...)` returns when it is given only options."""

    @overload
    def __call__(self, function: _Function[T, _Results[R]], /) -> _Call[T, R]: ...
    @overload
    def __call__(self, function: _Function[T, _Chunks[R]], /) -> _Stream[T, R]: ...
    @overload
    def __call__(self, function: _Method[T, _Results[R]], /) -> _Call[T, R]: ...
    @overload
    def __call__(self, function: _Method[T, _Chunks[R]], /) -> _Stream[T, R]: ...


@overload
def batch(function: _Function[T, _Results[R]], /) -> _Call[T, R]: ...
@overload
def batch(function: _Function[T, _Chunks[R]], /) -> _Stream[T, R]: ...
@overload
def batch(function: _Method[T, _Results[R]], /) -> _Call[T, R]: ...
@overload
def batch(function: _Method[T, _Chunks[R]], /) -> _Stream[T, R]: ...
@overload
def batch(
    *,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = _DEFAULT_WAIT_S,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> _Decorator: ...
def batch(
    function: Any = None,
    /,
    *,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = _DEFAULT_WAIT_S,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Any:
    """Combine single calls of an async function, method or generator into calls on lists.

        @serve.batch(max_batch_size=32)
        async def lengths(self, texts: list[str]) -> list[int]:
            return [len(text) for text in texts]

        length = await self.lengths("one text")

    Each parameter arrives as a list, and the function returns a list with one entry for each
    caller. A generator yields such a list at each step, with `StopIteration` for a caller whose
    stream has ended. An exception that the function raises goes to every caller, and an exception
    that it gives as an entry goes to that caller alone.

    A batch starts when it holds `max_batch_size` calls, or when its oldest call has waited for
    `batch_wait_timeout_s`. If that is not set, the wait is 10 ms, and it is skipped while calls
    arrive one at a time. At most `max_concurrent_batches` run at once. A batch is cancelled when
    all of its callers are. `batch_size_fn` replaces `len` as the size of a batch: it is given the
    list of first arguments, and can count tokens, for example.

    Raises ConfigError if an option is out of range, and TypeError if the function is not async.
    """
    max_size = _validate_count("max_batch_size", max_batch_size)
    at_once = _validate_count("max_concurrent_batches", max_concurrent_batches)
    wait_s = float(_validate_wait(batch_wait_timeout_s))
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn should be a function of a list, got {batch_size_fn!r}.")

    def decorate(function: Any) -> Any:
        if not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)):
            raise TypeError(
                f"@serve.batch takes keywords, and goes on an `async def`, got {function!r}."
            )
        batching = Batching(function, max_size, wait_s, at_once, batch_size_fn)
        batching.is_wait_adaptive = batch_wait_timeout_s is _DEFAULT_WAIT_S
        return _make_wrapper(batching)

    if function is None:
        return decorate
    return decorate(function)


def _make_wrapper(batching: Batching) -> Any:
    """Return the function that replaces the user's, and that submits each call to `batching`.

    The wrapper is a true function and not a callable object, so that `inspect` and FastAPI
    recognise a coroutine function. That of a generator is a plain function, as in Ray Serve.

    For a class in `__main__`, `serve.run` stores the bytecode of the four functions below. That
    bytecode also runs under later releases, so all that it uses must keep working.
    """

    async def call(*args: Any, **kwargs: Any) -> Any:
        with batching.submit(args, kwargs) as pending:
            return await pending.take()

    def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return _open_stream(batching, args, kwargs)

    def set_max_batch_size(size: int) -> None:
        batching.max_size = _validate_count("max_batch_size", size)
        wrapper.max_batch_size = batching.max_size

    def set_batch_wait_timeout_s(seconds: float) -> None:
        batching.wait_s = _validate_wait(seconds)
        batching.is_wait_adaptive = False

    wrapper: Any = stream if inspect.isasyncgenfunction(batching.function) else call
    functools.update_wrapper(wrapper, batching.function)
    setattr(wrapper, BATCHING, batching)
    wrapper.max_batch_size = batching.max_size
    wrapper.set_max_batch_size = set_max_batch_size
    wrapper.set_batch_wait_timeout_s = set_batch_wait_timeout_s
    return wrapper


# Stored pickles call this function: keep its parameters.
def _open_stream(
    batching: Batching, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncIterator[Any]:
    """Return the chunks for one call of a batched generator.

    The call joins a batch at once, so that streams which are read one after another share a batch.
    A thread without an event loop cannot join one, so its call joins when it is first read.
    """
    joins_at_once = asyncio._get_running_loop() is not None

    async def read_chunks() -> AsyncGenerator[Any, None]:
        with batching.submit(args, kwargs) as pending:
            if joins_at_once:
                yield None
            while True:
                chunk = await pending.take()
                if chunk is END:
                    return
                yield chunk

    chunks = read_chunks()
    if joins_at_once:
        # Run the generator up to its first `yield`, before which it awaits nothing. It is then
        # inside the `with`, so closing or dropping it unread withdraws the call.
        with contextlib.suppress(StopIteration):
            chunks.asend(None).send(None)
    return chunks


# Stored pickles call this function: keep its parameters.
def _validate_count(name: str, value: Any) -> int:
    if not _is_number(value) or value < 1 or value % 1 != 0:
        raise ConfigError(f"{name} should be a whole number of at least 1, got {value!r}.")
    return int(value)


# Stored pickles call this function: keep its parameters.
def _validate_wait(value: float) -> float:
    if not _is_number(value) or not 0 <= value < math.inf:
        raise ConfigError(f"batch_wait_timeout_s should be 0 or more seconds, got {value!r}.")
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
