"""Calling a deployment from Python: from another deployment, a script or a notebook."""

import asyncio
import os
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar, overload

from miniserve import _context
from miniserve._absent import refuse_keywords
from miniserve.app import pickling
from miniserve.routing import current
from miniserve.routing.method_call import MethodCall

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

_T = TypeVar("_T", covariant=True)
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
            self._value = pickling.unpack(self._call.result)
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
            return pickling.unpack(self._call.take_item())  # type: ignore[no-any-return]
        self._call.raise_if_failed()
        raise end

    def result(self, *, timeout_s: float | None = None) -> NoReturn:
        raise TypeError("A stream has no single result: iterate over it.")

    def __await__(self) -> NoReturn:
        self.result()

    def __del__(self) -> None:
        self._call.abandon()


@dataclass(frozen=True)
class _Handle:
    deployment_name: str
    app_name: str
    _method: str = field(default="__call__", repr=False)
    _model: str = field(default="", repr=False)

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        return replace(self, _method=name)

    @overload
    def options(
        self, *, stream: Literal[True], method_name: str = ..., multiplexed_model_id: str = ...
    ) -> "_StreamingHandle": ...
    @overload
    def options(
        self, *, stream: Literal[False], method_name: str = ..., multiplexed_model_id: str = ...
    ) -> "DeploymentHandle[Any]": ...
    @overload
    def options(self, *, method_name: str = ..., multiplexed_model_id: str = ...) -> Self: ...
    def options(
        self,
        *,
        stream: bool | None = None,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        **others: Any,
    ) -> "_Handle":
        """A handle with these options changed and the others kept."""
        refuse_keywords("options", others)
        model = self._model if multiplexed_model_id is None else multiplexed_model_id
        method = method_name or self._method
        if not isinstance(model, str) or not isinstance(method, str):
            raise TypeError("method_name and multiplexed_model_id must be strings.")
        kind = type(self) if stream is None else _StreamingHandle if stream else DeploymentHandle
        return kind(self.deployment_name, self.app_name, method, model)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], streams: bool) -> MethodCall:
        arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        inputs = {
            place: value._call
            for place, value in arguments.items()
            if isinstance(value, DeploymentResponse)
        }
        try:
            payload = pickling.pack(arguments | dict.fromkeys(inputs))
        except Exception as error:
            name = f"{self.deployment_name}.{self._method}"
            raise TypeError(f"An argument of {name} cannot be serialised: {error}") from None
        context = _context.request.get()
        header = context.request_id or os.urandom(16).hex(), self._model, context.route
        call = MethodCall(current.router(), header, self._method, streams, payload, inputs)
        call.begin((self.app_name, self.deployment_name), context.calls)
        return call


class DeploymentHandle(_Handle, Generic[_T]):
    """Calls a deployment. `handle.name` is a handle for the method of that name."""

    def remote(self, *args: Any, **kwargs: Any) -> DeploymentResponse[Any]:
        """Send the call now, and return at once."""
        return DeploymentResponse(self._begin(args, kwargs, streams=False))


class _StreamingHandle(DeploymentHandle[Any]):
    def remote(self, *args: Any, **kwargs: Any) -> DeploymentResponseGenerator[Any]:  # type: ignore[override]
        return DeploymentResponseGenerator(self._begin(args, kwargs, streams=True))


def _refuse_on_a_loop(what: str, instead: str) -> None:
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(f"{what} would block the running event loop. Use {instead}.")
