"""Answering HTTP: with the deployment's ASGI app, or with its `__call__`."""

import inspect
from contextlib import aclosing
from typing import Any, get_args

import orjson
import pydantic
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from miniserve.app.annotations import is_pydantic_model, parameter_type
from miniserve.app.markers import is_batched
from miniserve.replica import encoding, threads, user
from miniserve.replica.asgi import Conversation, as_bytes
from miniserve.replica.exchange import OVERLOADS, Exchange
from miniserve.replica.request import QuickRequest
from miniserve.wire.frames import CHUNK_BYTES
from miniserve.wire.link import inline_or_blob
from miniserve.wire.responses import CALLEE_UNAVAILABLE, JSON, TEXT


def answer_overloads(app: ASGIApp) -> None:
    """Starlette would turn these into a 500 before they reached the replica."""

    async def unavailable(request: Request, error: Exception) -> Response:
        return Response(CALLEE_UNAVAILABLE, 503, {"retry-after": "1"}, "text/plain")

    for kind in OVERLOADS:
        getattr(app, "exception_handlers", {}).setdefault(kind, unavailable)


async def answer_with_app(app: ASGIApp, state: dict[str, Any], exchange: Exchange) -> None:
    conversation = Conversation(exchange)
    await app(conversation.scope(state), conversation.receive, conversation.send)


async def refuse_websocket(exchange: Exchange) -> Any:
    return 403, TEXT, b"A WebSocket needs an ASGI app under @serve.ingress."


class PlainHandler:
    """It is given the request, a validated body, both or nothing, as its parameters ask."""

    def __init__(self, target: user.UserObject) -> None:
        self._target = target
        self._function = function = target.method("__call__") if callable(target.instance) else None
        self._is_async = inspect.iscoroutinefunction(function)
        self._wants: list[type[pydantic.BaseModel] | None] = []
        """For each argument, the model of the body, or None for the request."""
        for parameter in inspect.signature(function).parameters.values() if function else ():
            kind = parameter_type(function, parameter.name)
            if is_batched(function):  # Each request gives one entry of the list.
                kind = next(iter(get_args(kind)), None)
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
                break
            if self._wants and kind is not Request and not is_pydantic_model(kind):
                break
            self._wants.append(kind if is_pydantic_model(kind) else None)

    async def answer(self, exchange: Exchange) -> Any:
        function = self._function or self._target.method("__call__")
        conversation = Conversation(exchange)
        args: list[Any] = []
        try:
            if self._wants:
                scope = conversation.scope({})
                request = QuickRequest(scope, conversation.receive, conversation.send)
                args = [request] if self._wants == [None] else await self._arguments(request)
            value = await (function(*args) if self._is_async else threads.call(function, *args))
        except HTTPException as error:
            body = encoding.encode({"detail": error.detail})[1]
            value = Response(body, error.status_code, error.headers, "application/json")

        if type(value) is not dict:
            if _is_plain(value):
                return (
                    int(value.status_code),
                    as_bytes(value.raw_headers),
                    inline_or_blob(value.body),
                )
            if inspect.isawaitable(value):  # Such as the response of a handle.
                value = await value
            if isinstance(value, Response):
                return await value(conversation.scope({}), conversation.receive, conversation.send)
            if threads.is_stream(value):
                return await _stream(value, conversation)
        headers, body = encoding.encode(value)
        if len(body) <= CHUNK_BYTES:
            return 200, headers, inline_or_blob(body)
        conversation.start(200, [*headers, (b"content-length", b"%d" % len(body))])
        return await conversation.body(body, more=False)

    async def _arguments(self, request: Request) -> list[Any]:
        return [
            _validated(model, await request.body()) if model else request for model in self._wants
        ]


def _is_plain(value: Any) -> bool:
    """Whether it is a Response that would only send its head and a small body."""
    return (
        isinstance(value, Response)
        and type(value).__call__ is Response.__call__
        and value.background is None
        and type(value.body) is bytes
        and len(value.body) <= CHUNK_BYTES
    )


def _validated(model: type[pydantic.BaseModel], body: bytes) -> pydantic.BaseModel:
    try:
        return model.model_validate_json(body)
    except pydantic.ValidationError as invalid:
        faults = orjson.loads(invalid.json(include_url=False, include_input=False))
        detail: Any = [fault | {"loc": ["body", *fault["loc"]]} for fault in faults]
        raise HTTPException(422, detail) from None


async def _stream(stream: Any, conversation: Conversation) -> None:
    """The first item decides the content type. Items that are neither text nor bytes are lines."""
    has_started = False
    async with aclosing(threads.items_of(stream)) as items:
        async for item in items:
            headers, data = encoding.encode(item)
            if headers is JSON:
                headers, data = encoding.JSON_LINES, data + b"\n"
            if not has_started:
                conversation.start(200, headers)
                has_started = True
            await conversation.body(data, more=True)
    if not has_started:
        conversation.start(200, TEXT)
    await conversation.body(b"", more=False)
