"""`@serve.batch`: calls that arrive close together run as one call, on lists."""

import functools
import inspect
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, Protocol, Self, TypeVar, overload

from miniserve.api.batch_queue import END, Batching
from miniserve.exceptions import ConfigError

__all__ = ["batch"]

T = TypeVar("T")
R = TypeVar("R")
T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class Batched(Protocol[T_contra, R_co]):
    """A batched function as its callers see it: one item in, and one result out."""

    max_batch_size: int

    def __call__(self, item: T_contra = ..., /, *args: Any, **kwargs: Any) -> R_co: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...
    def set_max_batch_size(self, size: int, /) -> None: ...
    def set_batch_wait_timeout_s(self, seconds: float, /) -> None: ...


_Results = Awaitable[Iterable[R | BaseException]]
_Chunks = AsyncIterator[
    Iterable[R | BaseException | type[StopIteration] | type[StopAsyncIteration]]
]
_Function = Callable[Concatenate[list[T], ...], R]
_Method = Callable[Concatenate[Any, list[T], ...], R]
_Call = Batched[T, Coroutine[Any, Any, R]]
_Stream = Batched[T, AsyncGenerator[R, None]]


class _Decorator(Protocol):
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
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> _Decorator: ...
def batch(
    function: Any = None,
    /,
    *,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Any:
    """Gather single calls of an async function, method or generator into calls on lists.

    Each parameter arrives as a list, and the function returns, or yields, a list with one entry
    for each caller. An exception as an entry is raised in that caller alone, and `StopIteration`
    ends that caller's stream. A batch is cancelled when all of its callers have been.

    A batch starts when it holds `max_batch_size` calls, or its oldest has waited
    `batch_wait_timeout_s`. `batch_size_fn` weighs a list of first arguments in place of `len`.
    """
    size = _count("max_batch_size", max_batch_size)
    at_once = _count("max_concurrent_batches", max_concurrent_batches)
    wait_s = _wait(batch_wait_timeout_s)
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn should be a function of a list, got {batch_size_fn!r}.")

    def decorate(function: Any) -> Any:
        if not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)):
            raise TypeError(
                f"@serve.batch takes keywords, and goes on an `async def`, got {function!r}."
            )
        return _wrap(Batching(function, size, wait_s, at_once, batch_size_fn))

    return decorate if function is None else decorate(function)


def _wrap(batching: Batching) -> Any:
    # True functions and not a callable object, so that `inspect` and FastAPI see what they are.
    async def call(*args: Any, **kwargs: Any) -> Any:
        with batching.submit(args, kwargs) as pending:
            return await pending.take()

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with batching.submit(args, kwargs) as pending:
            while (chunk := await pending.take()) is not END:
                yield chunk

    def set_max_batch_size(size: int) -> None:
        wrapper.max_batch_size = batching.max_size = _count("max_batch_size", size)

    def set_batch_wait_timeout_s(seconds: float) -> None:
        batching.wait_s = _wait(seconds)

    wrapper: Any = stream if inspect.isasyncgenfunction(batching.function) else call
    functools.update_wrapper(wrapper, batching.function)
    wrapper._batching = batching
    wrapper.max_batch_size = batching.max_size
    wrapper.set_max_batch_size = set_max_batch_size
    wrapper.set_batch_wait_timeout_s = set_batch_wait_timeout_s
    return wrapper


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1:
        raise ConfigError(f"{name} should be a whole number of at least 1, got {value!r}.")
    return int(value)


def _wait(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"batch_wait_timeout_s should be 0 or more seconds, got {value!r}.")
    return value
