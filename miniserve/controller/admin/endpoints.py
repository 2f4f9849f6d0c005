"""From methods marked with `route` to the admin port's ASGI app, and to its OpenAPI document."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from miniserve import __version__
from miniserve.config.base import Options
from miniserve.controller.admin.guard import Guard
from miniserve.controller.core import UnknownNameError
from miniserve.controller.store import StoreError
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.instance.settings import NodeSettings

API = "/api/serve"
MAX_BODY_BYTES = 4 * 2**20
MAX_NESTING = 60

_STATUSES = {UnknownNameError: 404, ConfigError: 400, DeployFailedError: 400, StoreError: 507}

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


def route(method: str, path: str, *, is_open: bool = False) -> Callable[[F], F]:
    """Serve a method. It returns JSON values or a Response, and its docstring goes to OpenAPI.

    It is passed the path's parameters, `request` if it names that, and `given` as the Options
    that it is annotated with: the query of a GET, and otherwise the body. An open route needs no
    token, so it must tell nothing about the instance, and its path has no parameters.
    """

    def mark(function: F) -> F:
        vars(function)["operation"] = _Operation(method, path, is_open, function)
        return function

    return mark


def asgi(settings: NodeSettings, owners: Iterable[object]) -> ASGIApp:
    """The routes of these objects, matched in the order in which they are written."""
    operations: list[_Operation] = []
    for owner in (*owners, _Document(operations)):
        operations += [
            replace(member.operation, function=getattr(owner, name))
            for name, member in vars(type(owner)).items()
            if hasattr(member, "operation")
        ]
    # A name may hold a slash, which arrives decoded.
    routes = [
        Route(one.path.replace("}", ":path}"), one.answer, methods=[one.method])
        for one in operations
    ]
    return Guard(
        Starlette(routes=routes), settings, {one.path for one in operations if one.is_open}
    )


@dataclass(frozen=True)
class _Operation:
    method: str
    path: str
    is_open: bool
    function: Callable[..., Awaitable[Any]]

    @property
    def takes(self) -> type[Options] | None:
        model: type[Options] | None = self.function.__annotations__.get("given")
        return model

    async def answer(self, request: Request) -> Response:
        arguments = dict(request.path_params)
        if "request" in self.function.__annotations__:
            arguments["request"] = request
        try:
            if self.takes:
                given = dict(request.query_params) if self.method == "GET" else await _json(request)
                arguments["given"] = self.takes.parse(given)
            result = await self.function(**arguments)
        except MiniserveError as error:
            return _refusal(error)
        except ClientDisconnect:
            return Response(status_code=499)
        if isinstance(result, Response):
            return result
        return Response(json.dumps(result), media_type="application/json")

    def describe(self, schemas: dict[str, Any]) -> dict[str, Any]:
        """Its entry in the OpenAPI document. What that refers to is added to `schemas`."""
        summary, _, details = (inspect.getdoc(self.function) or "").partition("\n\n")
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", self.path)
        ]
        entry: dict[str, Any] = {
            "operationId": self.function.__name__,
            "summary": summary,
            "description": details,
            "security": [] if self.is_open else [{"token": []}],
            "parameters": parameters,
            "responses": {
                "200": {"description": "Done, or accepted and stored."},
                "default": {"description": "Refused, with the cause as text. Nothing has changed."},
            },
        }
        if self.takes:
            schema = self.takes.model_json_schema(ref_template="#/components/schemas/{model}")
            schemas |= schema.pop("$defs", {})
            if self.method == "GET":
                fields = schema["properties"].items()
                parameters += [{"name": key, "in": "query", "schema": kind} for key, kind in fields]
            else:
                entry["requestBody"] = {"content": {"application/json": {"schema": schema}}}
        return entry


@dataclass(frozen=True)
class _Document:
    operations: list[_Operation]

    @route("GET", "/openapi.json")
    async def openapi(self) -> Any:
        """This document."""
        paths: dict[str, dict[str, Any]] = {}
        schemas: dict[str, Any] = {}
        for one in self.operations:
            paths.setdefault(one.path, {})[one.method.lower()] = one.describe(schemas)
        bearer = {"token": {"type": "http", "scheme": "bearer"}}
        return {
            "openapi": "3.1.0",
            "info": {"title": "miniserve admin API", "version": __version__},
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": bearer},
        }


def _refusal(error: MiniserveError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 409)
    # For the command line, which finds the line in its file by the path.
    path = (
        {"miniserve-config-path": json.dumps(error.path)} if isinstance(error, ConfigError) else {}
    )
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), status, path)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is above the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _json(request: Request) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ValueError(f"the key {key!r} is given twice")
            values[key] = value
        return values

    body = await read_body(request, MAX_BODY_BYTES)
    try:
        value = json.loads(body or b"{}", object_pairs_hook=refuse_repeats)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair cannot be stored.
    except ValueError as error:
        raise ConfigError(f"the body is not valid JSON: {error}.") from None
    except RecursionError:
        value = None
    level = [value]
    for _ in range(MAX_NESTING):
        nested = (one for one in level if isinstance(one, dict | list))
        level = [
            item for one in nested for item in (one.values() if isinstance(one, dict) else one)
        ]
    if level or (value is None and body.strip() != b"null"):
        raise ConfigError(f"the body is nested more than {MAX_NESTING} levels deep.")
    return value
