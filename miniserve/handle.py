"""Calling a deployment from Python: from another deployment, a script or a notebook.

    score = await model.score.remote(text)  # In async code.
    score = model.score.remote(text).result()  # Anywhere else.

A `DeploymentHandle` holds only names and options, so it can be pickled and shared by threads. Each
`remote` makes a `MethodCall`, which this process's router sends, and returns a response to read.
"""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, overload

from typing_extensions import TypeVar

from miniserve import _context
from miniserve._unsupported import ADVICE, refusal, refuse_keywords
from miniserve.config.priority import PriorityName, parse_priority
from miniserve.routing import current, payloads
from miniserve.routing.method_call import MethodCall

__all__ = [
    "DeploymentBroadcastResponse",
    "DeploymentHandle",
    "DeploymentResponse",
    "DeploymentResponseGenerator",
]

_T = TypeVar("_T", covariant=True, default=Any)
"""What a handle calls, or what a response holds."""
_R = TypeVar("_R")
_M = TypeVar("_M", bound="DeploymentHandle[Any]")

_UNREAD: Any = object()
"""Marks a response whose value has not been unpickled yet. The value itself may be None."""


class _Response:
    """What a single response and a stream have in common."""

    _is_cancelled = False

    def __init__(self, call: MethodCall) -> None:
        self._call = call

    @property
    def request_id(self) -> str:
        """The id in the call's log lines. A nested call has the id of the outer request."""
        return self._call.request_id

    def cancel(self) -> None:
        """Drop the call if it is queued, or cancel it and its nested calls if it is running.

        Reading the response then raises RequestCancelledError, unless it was already complete.
        """
        self._is_cancelled = True
        self._call.abandon()

    def cancelled(self) -> bool:
        """True once `cancel` has been called, even if the call had completed by then."""
        return self._is_cancelled

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be sent inside another value: await it first. "
            "Only a plain response that is itself an argument is replaced by its value"
        )


class DeploymentResponse(_Response, Generic[_T]):
    """The future result of a call. Await it, call `result()`, or pass it to another call.

        words = tokenizer.remote(text)
        score = await model.remote(words)  # The model gets the value of `words`.

    If the method raised, reading the response raises an instance of the same class, with the remote
    traceback in its text and the original exception in `cause`. It can also raise
    BackPressureError, DeploymentUnavailableError, ReplicaDiedError or RequestCancelledError.

    Cancelling a task that awaits the response cancels the call.
    """

    _value = _UNREAD

    def result(self, *, timeout_s: float | None = None) -> _T:
        """Block this thread until the call ends, and return its value.

        Raises TimeoutError after `timeout_s` seconds, and the call then continues. Raises
        RuntimeError on a thread that runs an event loop: use `await response` there.
        """
        _refuse_to_block_loop("`.result()`", "`await response`")
        self._call.block(timeout_s)
        return self._read()

    def __await__(self) -> Generator[Any, None, _T]:
        yield from self._call.wait().__await__()
        return self._read()

    def _read(self) -> _T:
        if self._value is _UNREAD:
            self._call.raise_if_failed()
            self._value = payloads.unpack(self._call.result)
        return self._value  # type: ignore[no-any-return]


class DeploymentResponseGenerator(_Response, Generic[_T]):
    """The items that a generator method yields, from a call that was made with `stream=True`.

        async for token in model.options(stream=True).generate.remote(prompt):
            print(token)

    Use a plain `for` outside an event loop. Iterating raises the same errors as reading a
    `DeploymentResponse`. Dropping the last reference to this object cancels the call.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        _refuse_to_block_loop("`for`", "`async for`")
        self._call.block(None)
        return self._read(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        await self._call.wait()
        return self._read(StopAsyncIteration)

    def _read(self, stop: type[Exception]) -> _T:
        """Return the next item. After the last one, raise the call's error or else `stop`."""
        if self._call.items:
            return payloads.unpack(self._call.take_item())  # type: ignore[no-any-return]
        self._call.raise_if_failed()
        raise stop

    def result(self, *, timeout_s: float | None = None) -> NoReturn:
        """Always raises TypeError, because a stream must be iterated over."""
        raise TypeError("A stream has no single result: iterate over it.")

    def __await__(self) -> NoReturn:
        self.result()

    def __del__(self) -> None:
        self._call.abandon()


class _Family:
    """What a handle shares with those that `options` and its methods derive from it."""

    is_initialized = False

    @functools.cached_property
    def id(self) -> str:
        return os.urandom(4).hex()


# Pickles hold instances of this class, also those that released peers load: keep the names and the
# order of its fields. Any new attribute would hide a deployment's method of the same name.
@dataclass(frozen=True, repr=False)
class DeploymentHandle(Generic[_T]):
    """Calls a deployment, on one of its replicas that has a free slot.

        await handle.remote(text)  # Calls the function, or the class's `__call__`.
        await handle.score.remote(text)  # Calls the method `score`.

    A constructor gets a handle for each application among the arguments of `bind`. Handles also
    come from `serve.run`, `serve.get_app_handle` and `serve.get_deployment_handle`.
    """

    deployment_name: str
    app_name: str
    _method: str = "__call__"
    _model: str = ""
    """The multiplexed model id."""
    _streams: bool = False
    _priority: int | None = None
    """None means that of the request which makes the call."""
    _family: _Family = field(default_factory=_Family, compare=False)
    _session_id: str | None = None
    """None means that of the request which makes the call."""

    @property
    def deployment_id(self) -> _context.DeploymentID:
        return _context.DeploymentID(self.deployment_name, self.app_name)

    @property
    def handle_id(self) -> str:
        """A random id, which the handles that derive from this one share. It is not pickled."""
        return self._family.id

    @property
    def is_initialized(self) -> bool:
        """True once this handle has made a call, or another handle has been derived from it."""
        return self._family.is_initialized

    @property
    def broadcast(self) -> "_Broadcast":
        """`handle.broadcast("method", *args)` calls that method on every running replica."""
        return self._for_method("broadcast", _Broadcast)

    @property
    def shutdown(self) -> "_Shutdown":
        """`handle.shutdown()` does nothing, because a handle has nothing of its own to release."""
        return self._for_method("shutdown", _Shutdown)

    @property
    def shutdown_async(self) -> "_AsyncShutdown":
        """Like `shutdown`, to be awaited."""
        return self._for_method("shutdown_async", _AsyncShutdown)

    def __repr__(self) -> str:
        return f"DeploymentHandle({self.deployment_name!r}, {self.app_name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is unset or random: a bound handle is part of its caller's version."""
        state = dict(vars(self))
        del state["_family"]
        for name in ("_priority", "_session_id"):
            if state.get(name) is None:
                state.pop(name, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _family=_Family())

    def __getattr__(self, name: str) -> "DeploymentHandle[Any]":
        """Return a handle for the deployment's method of this name."""
        # Pickle, copy and others probe for special methods, and must not find a handle.
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        return self._for_method(name, _MethodHandle)

    def _for_method(self, name: str, handle_class: "type[_M]") -> "_M":
        self._family.is_initialized = True
        return handle_class(
            self.deployment_name,
            self.app_name,
            name,
            self._model,
            self._streams,
            self._priority,
            self._family,
            self._session_id,
        )

    @overload
    def options(
        self,
        *,
        stream: Literal[True],
        multiplexed_model_id: str = ...,
        priority: PriorityName = ...,
        session_id: str = ...,
    ) -> "_StreamingHandle[_T]": ...
    @overload
    def options(
        self,
        *,
        stream: Literal[True],
        method_name: str,
        multiplexed_model_id: str = ...,
        priority: PriorityName = ...,
        session_id: str = ...,
    ) -> "_StreamingHandle[Any]": ...
    @overload
    def options(
        self,
        *,
        multiplexed_model_id: str = ...,
        priority: PriorityName = ...,
        session_id: str = ...,
    ) -> Self: ...
    @overload
    def options(
        self,
        *,
        stream: bool = ...,
        method_name: str = ...,
        multiplexed_model_id: str = ...,
        priority: PriorityName = ...,
        session_id: str = ...,
    ) -> "DeploymentHandle[Any]": ...
    def options(
        self,
        *,
        stream: bool | None = None,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        priority: PriorityName | None = None,
        session_id: str | None = None,
        **others: Any,
    ) -> Any:
        """Return a copy of this handle with the given options changed and the others kept.

        With `stream=True`, `remote` calls a generator and returns a `DeploymentResponseGenerator`.
        `method_name` selects a method, even one that is named like an attribute of the handle.
        `multiplexed_model_id` prefers a replica that has loaded that model, and is what
        `serve.get_multiplexed_model_id()` returns there. `priority` is "high", "normal" or "low".
        Calls with one `session_id` go to one replica while it has room. Without these two, a call
        has the priority and the session of the request that makes it.
        """
        refuse_keywords("options", others)
        if stream is None:
            stream = self._streams
        if not method_name:
            method_name = self._method
        if multiplexed_model_id is None:
            multiplexed_model_id = self._model
        if not isinstance(method_name, str) or not isinstance(multiplexed_model_id, str):
            raise TypeError("method_name and multiplexed_model_id must be strings.")
        if session_id is None:
            session_id = self._session_id
        if not isinstance(session_id, str | None):
            raise TypeError(f"session_id must be a string, got {type(session_id).__name__}.")
        rank = self._priority
        if priority is not None:
            rank = parse_priority(priority)
        self._family.is_initialized = True
        return DeploymentHandle(
            self.deployment_name,
            self.app_name,
            method_name,
            multiplexed_model_id,
            bool(stream),
            rank,
            self._family,
            session_id,
        )

    # The types of the arguments are not checked, since a response may stand in for any of them.
    @overload
    def remote(
        self: "DeploymentHandle[Callable[..., Awaitable[_R]]]", /, *args: Any, **kwargs: Any
    ) -> DeploymentResponse[_R]: ...
    @overload
    def remote(
        self: "DeploymentHandle[Callable[..., _R]]", /, *args: Any, **kwargs: Any
    ) -> DeploymentResponse[_R]: ...
    @overload
    def remote(self, /, *args: Any, **kwargs: Any) -> DeploymentResponse[Any]: ...
    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start the call with these arguments, and return its response without waiting.

        An argument that is itself a `DeploymentResponse` is replaced by its value, once that is
        ready. Raises TypeError if an argument cannot be pickled.
        """
        # Every handle call passes through here, so this is one function. A positional argument is
        # keyed by its index, and a keyword argument by its name.
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        inputs = {}  # The calls whose results the replica puts in place of the None.
        for key, value in arguments.items():
            if isinstance(value, DeploymentResponse):
                inputs[key] = value._call
                arguments[key] = None
        try:
            payload = payloads.pack(arguments)
        except Exception as error:
            name = f"{self.deployment_name}.{self._method}"
            raise TypeError(f"An argument of {name} cannot be serialised: {error}") from None
        self._family.is_initialized = True
        context = _context.request.get()
        request_id = context.request_id or os.urandom(16).hex()
        call = MethodCall(
            current.router(),
            request_id,
            self._model,
            context.route_prefix,
            self._method,
            self._streams,
            payload,
            inputs,
        )
        call.pins = context.pins
        if self._priority is not None:
            call.set_priority(self._priority)
        elif context.priority:
            call.set_priority(context.priority)
        session_id = context.session_id if self._session_id is None else self._session_id
        if session_id:
            call.set_session(session_id)
        call.begin((self.app_name, self.deployment_name), context)
        if self._streams:
            return DeploymentResponseGenerator(call)
        return DeploymentResponse(call)


# Pickles hold instances of this class, also those that released peers load: keep its name.
class _MethodHandle(DeploymentHandle[Any]):
    """What `handle.method` returns. It explains the mistake of calling it without `.remote`."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self._method in ADVICE:
            raise TypeError(refusal(self._method))
        raise TypeError(f"A handle's method is called as handle.{self._method}.remote(...).")


class DeploymentBroadcastResponse:
    """The results of `handle.broadcast`. The calls are sent whether or not these are read."""

    def __init__(self, calls: "Future[list[MethodCall]]") -> None:
        self._calls = calls

    def results(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """One result for each replica. Raises the first exception, or TimeoutError."""
        _refuse_to_block_loop("results()", "await results_async()")
        _check_timeout(timeout_s)
        return _unpack_all(self._calls.result(timeout_s), return_exceptions)

    async def results_async(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        _check_timeout(timeout_s)
        calls = await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self._calls)), timeout_s)
        return _unpack_all(calls, return_exceptions)


def _check_timeout(timeout_s: float | None) -> None:
    if timeout_s is not None and timeout_s < 0:
        raise ValueError(f"timeout_s should be 0 or more, got {timeout_s}.")


def _unpack_all(calls: list[MethodCall], return_exceptions: bool) -> list[Any]:
    results = []
    for call in calls:
        try:
            call.raise_if_failed()
            results.append(payloads.unpack(call.result))
        except Exception as error:
            if not return_exceptions:
                raise
            results.append(error)
    return results


class _Broadcast(DeploymentHandle[Any]):
    def __call__(
        self, method_name: str, /, *args: Any, **kwargs: Any
    ) -> DeploymentBroadcastResponse:
        from miniserve.routing.broadcast import broadcast

        router = current.router()
        request_id = _context.request.get().request_id or os.urandom(16).hex()
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        payload = payloads.pack(arguments)

        def make_call() -> MethodCall:
            return MethodCall(router, request_id, self._model, "", method_name, False, payload, {})

        calls = broadcast(router, (self.app_name, self.deployment_name), make_call)
        return DeploymentBroadcastResponse(asyncio.run_coroutine_threadsafe(calls, router.loop))


# These two are handles, so that `handle.shutdown.remote()` calls a deployment's own `shutdown`.
class _Shutdown(DeploymentHandle[Any]):
    def __call__(self) -> None:
        pass


class _AsyncShutdown(DeploymentHandle[Any]):
    async def __call__(self) -> None:
        pass


if TYPE_CHECKING:
    _Items = AsyncIterator[_R] | Iterator[_R]

    class _StreamingHandle(DeploymentHandle[_T]):
        """The type of a handle with `stream=True`. At run time it is a `DeploymentHandle`."""

        def __getattr__(self, name: str) -> "_StreamingHandle[Any]": ...

        @overload  # type: ignore[override]
        def remote(
            self: "_StreamingHandle[Callable[..., _Items[_R]]]", /, *args: Any, **kwargs: Any
        ) -> DeploymentResponseGenerator[_R]: ...
        @overload
        def remote(self, /, *args: Any, **kwargs: Any) -> DeploymentResponseGenerator[Any]: ...
        def remote(self, /, *args: Any, **kwargs: Any) -> Any: ...


def _refuse_to_block_loop(what: str, instead: str) -> None:
    # Unlike `get_running_loop`, this does not raise in the usual case, in which there is no loop.
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(f"{what} would block the running event loop. Use {instead}.")
