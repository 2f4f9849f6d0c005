"""Serves the OpenAPI document, which is generated from the handlers' signatures and docstrings."""

import inspect
import re
from typing import Any

from miniserve import __version__
from miniserve.config.base import Options
from miniserve.controller.admin.routing import Operation, operations_of, route

Json = dict[str, Any]

_RESPONSES = {
    "200": {"description": "Done, or accepted and stored."},
    "default": {"description": "Refused, with the cause as text. Nothing has changed."},
}


class OpenApiRoutes:
    """Serves the document that describes `operations` and this route itself."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = [*operations, *operations_of(self)]

    @route("GET", "/openapi.json")
    async def openapi(self) -> Json:
        """This document."""
        paths: dict[str, Json] = {}
        shared_schemas: Json = {}
        for operation in self._operations:
            methods = paths.setdefault(operation.path, {})
            methods[operation.method.lower()] = _describe(operation, shared_schemas)
        return {
            "openapi": "3.1.0",
            "info": {"title": "miniserve admin API", "version": __version__},
            "paths": paths,
            "components": {
                "schemas": shared_schemas,
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
        }


def _describe(operation: Operation, shared_schemas: Json) -> Json:
    """Return an operation's entry in the document."""
    docstring = inspect.getdoc(operation.handler) or ""
    summary, _, description = docstring.partition("\n\n")
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    if operation.query_model:
        fields = _schema(operation.query_model, shared_schemas)["properties"]
        for name, schema in fields.items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    entry: Json = {
        "operationId": operation.handler.__name__,
        "summary": summary,
        "description": description,
        "security": [] if operation.is_open else [{"token": []}],
        "parameters": parameters,
        "responses": _RESPONSES,
    }
    if operation.body_model:
        schema = _schema(operation.body_model, shared_schemas)
        entry["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    return entry


def _schema(model: type[Options], shared_schemas: Json) -> Json:
    """Return a model's JSON Schema, and add the schemas that it refers to to `shared_schemas`."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    shared_schemas.update(schema.pop("$defs", {}))
    return schema
