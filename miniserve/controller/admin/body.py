"""Reads the body of an admin request."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from miniserve.exceptions import ConfigError

MAX_BODY_BYTES = 4 * 2**20

MAX_NESTING = 60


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
