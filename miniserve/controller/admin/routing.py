"""Turns methods marked with `@route` into HTTP handlers.

A marked method receives the path's parameters by name, and any of these that it declares:

| Parameter | Value |
|---|---|
| `query` | The query string, parsed as the Options class that annotates the parameter |
| `body` | The JSON body, parsed in the same way |
| `request` | Starlette's Request |

The method returns a Response or a JSON value. A MiniserveError becomes a plain-text refusal.
The method's docstring is its description in the OpenAPI document.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from miniserve.config.base import Options
from miniserve.controller.admin.body import read_json
from miniserve.controller.core import UnknownNameError
from miniserve.controller.store import StoreError
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.instance.client import CONFIG_PATH_HEADER, CONFIG_PROBLEMS_HEADER

API = "/api/serve"

_STATUS_BY_ERROR = {
    UnknownNameError: 404,
    ConfigError: 400,
    DeployFailedError: 400,
    StoreError: 507,
}
_STATUS_OF_OTHER_ERRORS = 409
_STATUS_CLIENT_DISCONNECTED = 499

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class Operation:
    """An HTTP method and a path, with the function that handles them."""

    method: str
    path: str
    is_open: bool
    """True if the operation needs no token."""
    handler: Handler

    @property
    def query_model(self) -> type[Options] | None:
        return self.handler.__annotations__.get("query")

    @property
    def body_model(self) -> type[Options] | None:
        return self.handler.__annotations__.get("body")

    def starlette_route(self) -> Route:
        # A name may contain a slash, which arrives decoded. Only a `path` parameter matches that.
        pattern = self.path.replace("}", ":path}")
        return Route(pattern, self._respond, methods=[self.method])

    async def _respond(self, request: Request) -> Response:
        try:
            arguments = await self._arguments(request)
            result = await self.handler(**arguments)
        except MiniserveError as error:
            return _refusal(error)
        except ClientDisconnect:
            return Response(status_code=_STATUS_CLIENT_DISCONNECTED)
        if isinstance(result, Response):
            return result
        return Response(json.dumps(result), media_type="application/json")

    async def _arguments(self, request: Request) -> dict[str, Any]:
        arguments = dict(request.path_params)
        if "request" in self.handler.__annotations__:
            arguments["request"] = request
        if self.query_model:
            arguments["query"] = self.query_model.parse(dict(request.query_params))
        if self.body_model:
            arguments["body"] = self.body_model.parse(await read_json(request))
        return arguments


def route(method: str, path: str, *, is_open: bool = False) -> Callable[[H], H]:
    """Mark a method as the handler of a route.

    An open route needs no token, so it must reveal nothing about the instance.
    """

    def mark(handler: H) -> H:
        vars(handler)["operation"] = Operation(method, path, is_open, handler)
        return handler

    return mark


def operations_of(owner: object) -> list[Operation]:
    """Return an object's marked methods, bound to it, in the order in which they are written."""
    return [
        replace(member.operation, handler=getattr(owner, name))
        for name, member in vars(type(owner)).items()
        if hasattr(member, "operation")
    ]


def _refusal(error: MiniserveError) -> Response:
    headers = {}
    if isinstance(error, ConfigError):
        headers[CONFIG_PATH_HEADER] = json.dumps(error.path)
        if len(error.problems) > 1:
            outline = [(one.path, str(one).count("\n") + 1) for one in error.problems]
            headers[CONFIG_PROBLEMS_HEADER] = json.dumps(outline)
    text = str(error).encode(errors="backslashreplace")
    return PlainTextResponse(text, _status_of(error), headers)


def _status_of(error: MiniserveError) -> int:
    for error_type, status in _STATUS_BY_ERROR.items():
        if isinstance(error, error_type):
            return status
    return _STATUS_OF_OTHER_ERRORS
