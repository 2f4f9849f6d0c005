"""From methods marked with `route` to the admin port's ASGI app, and to its OpenAPI document."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from miniserve.config.base import Options
from miniserve.controller.admin.body import _json
from miniserve.controller.core import UnknownNameError
from miniserve.controller.store import StoreError
from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError

API = "/api/serve"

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


def _refusal(error: MiniserveError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 409)
    # For the command line, which finds the line in its file by the path.
    path = (
        {"miniserve-config-path": json.dumps(error.path)} if isinstance(error, ConfigError) else {}
    )
    return PlainTextResponse(str(error).encode(errors="backslashreplace"), status, path)
