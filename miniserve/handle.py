"""Calling a deployment from Python: from another deployment, a script or a notebook."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Self, overload

from typing_extensions import TypeVar

from miniserve import _context
from miniserve._unsupported import ADVICE, refusal, refuse_keywords
from miniserve.routing import current, payloads
from miniserve.routing.method_call import MethodCall

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

_T = TypeVar("_T", covariant=True, default=Any)
_R = TypeVar("_R")
_UNREAD: Any = object()


class _Response:
    def __init__(self, call: MethodCall) -> None:
        self._call = call

    @property
    def request_id(self) -> str:
        return self._call.request_id

    def cancel(self) -> None:
        """Drop the call if it waits, or cancel it and its own calls if it runs."""
        self._call.abandon()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be sent inside another value: await it first. "
            "Only a plain response that is itself an argument is replaced by its value"
        )


class DeploymentResponse(_Response, Generic[_T]):
    """The result of a call. Await it, call `result()`, or pass it to another call."""

    _value = _UNREAD

    def result(self, *, timeout_s: float | None = None) -> _T:
        """Block for the value. After a TimeoutError the call carries on."""
        _refuse_on_a_loop("`.result()`", "`await response`")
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
    """The items of a call made with `stream=True`. Dropping it cancels the call."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        _refuse_on_a_loop("`for`", "`async for`")
        self._call.block(None)
        return self._read(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        await self._call.wait()
        return self._read(StopAsyncIteration)

    def _read(self, end: type[Exception]) -> _T:
        if self._call.items:
            return payloads.unpack(self._call.take_item())  # type: ignore[no-any-return]
        self._call.raise_if_failed()
        raise end

    def result(self, *, timeout_s: float | None = None) -> NoReturn:
        raise TypeError("A stream has no single result: iterate over it.")

    def __await__(self) -> NoReturn:
        self.result()

    def __del__(self) -> None:
        self._call.abandon()


@dataclass(frozen=True, repr=False)
class DeploymentHandle(Generic[_T]):
    """Calls a deployment. `handle.name` is a handle for the method of that name."""

    deployment_name: str
    app_name: str
    _method: str = "__call__"
    _model: str = ""
    _streams: bool = False

    def __repr__(self) -> str:
        return f"DeploymentHandle({self.deployment_name!r}, {self.app_name!r})"

    def __getattr__(self, name: str) -> "DeploymentHandle[Any]":
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        return _MethodHandle(self.deployment_name, self.app_name, name, self._model, self._streams)

    @overload
    def options(
        self, *, stream: Literal[True], multiplexed_model_id: str = ...
    ) -> "_StreamingHandle[_T]": ...
    @overload
    def options(
        self, *, stream: Literal[True], method_name: str, multiplexed_model_id: str = ...
    ) -> "_StreamingHandle[Any]": ...
    @overload
    def options(self, *, multiplexed_model_id: str = ...) -> Self: ...
    @overload
    def options(
        self, *, stream: bool = ..., method_name: str = ..., multiplexed_model_id: str = ...
    ) -> "DeploymentHandle[Any]": ...
    def options(
        self,
        *,
        stream: bool | None = None,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        **others: Any,
    ) -> Any:
        """A handle with these options changed and the others kept."""
        refuse_keywords("options", others)
        model = self._model if multiplexed_model_id is None else multiplexed_model_id
        method = method_name or self._method
        if not isinstance(model, str) or not isinstance(method, str):
            raise TypeError("method_name and multiplexed_model_id must be strings.")
        streams = self._streams if stream is None else bool(stream)
        return DeploymentHandle(self.deployment_name, self.app_name, method, model, streams)

    # Arguments are not checked, since a response may stand in for any of them.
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
        """Send the call now, and return at once."""
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        inputs = {
            place: value._call
            for place, value in arguments.items()
            if isinstance(value, DeploymentResponse)
        }
        try:
            payload = payloads.pack(arguments | dict.fromkeys(inputs))
        except Exception as error:
            name = f"{self.deployment_name}.{self._method}"
            raise TypeError(f"An argument of {name} cannot be serialised: {error}") from None
        context = _context.request.get()
        header = context.request_id or os.urandom(16).hex(), self._model, context.route
        call = MethodCall(current.router(), header, self._method, self._streams, payload, inputs)
        call.begin((self.app_name, self.deployment_name), context.calls)
        return DeploymentResponseGenerator(call) if self._streams else DeploymentResponse(call)


class _MethodHandle(DeploymentHandle[Any]):
    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        usage = f"A handle's method is called as handle.{self._method}.remote(...)."
        raise TypeError(refusal(self._method) if self._method in ADVICE else usage)


if TYPE_CHECKING:
    _Items = AsyncIterator[_R] | Iterator[_R]

    class _StreamingHandle(DeploymentHandle[_T]):
        def __getattr__(self, name: str) -> "_StreamingHandle[Any]": ...

        @overload  # type: ignore[override]
        def remote(
            self: "_StreamingHandle[Callable[..., _Items[_R]]]", /, *args: Any, **kwargs: Any
        ) -> DeploymentResponseGenerator[_R]: ...
        @overload
        def remote(self, /, *args: Any, **kwargs: Any) -> DeploymentResponseGenerator[Any]: ...
        def remote(self, /, *args: Any, **kwargs: Any) -> Any: ...


def _refuse_on_a_loop(what: str, instead: str) -> None:
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(f"{what} would block the running event loop. Use {instead}.")
