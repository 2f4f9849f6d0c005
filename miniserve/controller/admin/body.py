"""Reads the body of an admin request, within limits on its size and on the depth of its JSON."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from miniserve.exceptions import ConfigError

MAX_BODY_BYTES = 4 * 2**20
"""The limit for a JSON body. An upload of code has its own."""
MAX_NESTING = 60
"""Code that validates and stores a value recurses into it, so its depth is limited."""


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = HTTPException(413, f"The body is above the limit of {max_bytes} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


async def read_json(request: Request) -> Any:
    """Parse the body as JSON. An empty body counts as an empty object."""
    body = await read_body(request, MAX_BODY_BYTES)
    too_deep = ConfigError(f"the body is nested more than {MAX_NESTING} levels deep.")
    try:
        value = json.loads(body or b"{}", object_pairs_hook=_object_with_unique_keys)
        # JSON allows half a surrogate pair, which cannot be stored. Encoding it raises ValueError.
        json.dumps(value, ensure_ascii=False).encode()
    except ValueError as error:
        raise ConfigError(f"the body is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    return value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} is given twice")
        values[key] = value
    return values


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = children
    return bool(level)
