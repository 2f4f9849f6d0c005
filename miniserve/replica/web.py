"""Answering HTTP and WebSockets, with the deployment's ASGI app or with its `__call__`.

Each handler here takes an exchange. It returns a small response whole, as the status, the headers
and the body. It returns None if it has sent the response through the exchange instead.

This is on the path of every request. It uses no private part of Starlette.
"""

import inspect
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, get_args

import orjson
import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from miniserve.app.annotations import is_pydantic_model, parameter_type, signature
from miniserve.app.markers import is_batched
from miniserve.replica import encoding, threads
from miniserve.replica.asgi import ASGIAdapter, HeaderList, encode_headers
from miniserve.replica.exchange import Exchange
from miniserve.replica.request import HandlerRequest
from miniserve.replica.user import UserObject
from miniserve.replica.websocket import WebSocketAdapter
from miniserve.wire.frames import CHUNK_BYTES, Headers
from miniserve.wire.link import inline_or_attach
from miniserve.wire.responses import JSON, TEXT

WholeResponse = tuple[int, Headers | HeaderList, Any]
"""The status, the headers and the body. A plain tuple, since it goes into a frame as it is."""

ArgumentType = type[Request] | type[pydantic.BaseModel]
"""What a parameter of `__call__` is given: the request, or the body validated as a model."""


async def answer_with_app(app: ASGIApp, state: dict[str, Any], exchange: Exchange) -> None:
    await ASGIAdapter(exchange).call(app, state)


async def answer_websocket(app: ASGIApp, state: dict[str, Any], exchange: Exchange) -> None:
    await WebSocketAdapter(exchange).call(app, state)


async def refuse_websocket(exchange: Exchange) -> WholeResponse:
    return 403, TEXT, b"A WebSocket needs an ASGI app under @serve.ingress."


class PlainHandler:
    """Answers HTTP for a deployment that has no ASGI app, by calling its `__call__`.

    `__call__` is given the request, a validated body, both or nothing, as its parameters ask.
    """

    def __init__(self, user: UserObject) -> None:
        self._user = user
        self._function: Callable[..., Any] | None = None
        """None if the deployment has no `__call__`. It can still be called through handles."""
        self._argument_types: list[ArgumentType] = []
        if callable(user.instance):
            self._function = user.method("__call__")
            self._argument_types = _argument_types(self._function)
        self._takes_only_request = self._argument_types == [Request]
        self._is_async = inspect.iscoroutinefunction(self._function)

    async def answer(self, exchange: Exchange) -> WholeResponse | None:
        # The commonest case, an async handler that returns a small dict, stays in this function.
        function = self._function
        if function is None:
            function = self._user.method("__call__")  # Raises an error that lists the methods.
        adapter = ASGIAdapter(exchange)
        try:
            args: list[Any] = []
            if self._takes_only_request:
                args = [HandlerRequest(adapter.scope({}), adapter.receive, adapter.send)]
            elif self._argument_types:
                args = await self._read_arguments(adapter)
            if self._is_async:
                result = await function(*args)
            else:
                result = await threads.call(function, *args)
        except HTTPException as error:
            result = _error_response(error)

        if type(result) is not dict:
            if _fits_one_frame(result):
                status = int(result.status_code)
                return status, encode_headers(result.raw_headers), inline_or_attach(result.body)
            if inspect.isawaitable(result):  # Such as the response of a handle.
                result = await result
            if isinstance(result, Response):
                await adapter.call(result, {})
                return None
            if threads.is_stream(result):
                await _send_stream(result, adapter)
                return None

        headers, body = encoding.encode(result)
        if len(body) <= CHUNK_BYTES:
            return 200, headers, inline_or_attach(body)
        adapter.start_response(200, [*headers, (b"content-length", b"%d" % len(body))])
        await adapter.send_body(body, has_more=False)
        return None

    async def _read_arguments(self, adapter: ASGIAdapter) -> list[Any]:
        request = HandlerRequest(adapter.scope({}), adapter.receive, adapter.send)
        args: list[Any] = []
        for argument_type in self._argument_types:
            if argument_type is Request:
                args.append(request)
            else:
                args.append(_validate_body(argument_type, await request.body()))
        return args


def _argument_types(function: Callable[..., Any]) -> list[ArgumentType]:
    """Decide what to pass for each of a handler's leading positional parameters.

    A parameter that is annotated with a pydantic model gets the body. Otherwise the first gets the
    request whatever its annotation, and a later one only if it is annotated as `Request`.
    """
    types: list[ArgumentType] = []
    for parameter in signature(function).parameters.values():
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            break
        annotation = parameter_type(function, parameter.name)
        if is_batched(function):  # The parameter is a list, and each request gives one item.
            annotation = next(iter(get_args(annotation)), None)
        if is_pydantic_model(annotation):
            types.append(annotation)
        elif annotation is Request or not types:
            types.append(Request)
        else:
            break
    return types


def _validate_body(model: Any, body: bytes) -> Any:
    """Parse a body as a pydantic model, or raise a 422 in the format that FastAPI uses."""
    try:
        return model.model_validate_json(body)
    except pydantic.ValidationError as error:
        problems = orjson.loads(error.json(include_url=False, include_input=False))
        for problem in problems:
            problem["loc"].insert(0, "body")
        raise HTTPException(422, problems) from None


def _error_response(error: HTTPException) -> Response:
    _, body = encoding.encode({"detail": error.detail})
    return Response(body, error.status_code, error.headers, "application/json")


def _fits_one_frame(result: Any) -> bool:
    """Whether a result is a Response that would only send its headers and a small body."""
    return (
        isinstance(result, Response)
        and type(result).__call__ is Response.__call__
        and result.background is None
        and type(result.body) is bytes
        and len(result.body) <= CHUNK_BYTES
    )


async def _send_stream(stream: Any, adapter: ASGIAdapter) -> None:
    """Send each item as it comes. An item that is neither text nor bytes is a line of JSON.

    The first item decides the content type.
    """
    has_started = False
    async with aclosing(threads.items_of(stream)) as items:
        async for item in items:
            headers, data = encoding.encode(item)
            if headers is JSON:
                headers = encoding.JSON_LINES
                data += b"\n"
            if not has_started:
                adapter.start_response(200, headers)
                has_started = True
            await adapter.send_body(data, has_more=True)
    if not has_started:
        adapter.start_response(200, TEXT)
    await adapter.send_body(b"", has_more=False)
