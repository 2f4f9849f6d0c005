"""The OpenAPI document of the admin API."""

from dataclasses import dataclass
from typing import Any

from miniserve import __version__
from miniserve.controller.admin.routing import _Operation, route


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
