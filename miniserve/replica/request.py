"""The request object that a plain handler receives.

This is the only module of the replica that uses Starlette's private parts. Those are the caches
`Request._body` and `Request._json`, which it fills so that Starlette's other readers keep working.
"""

import io
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

_MAX_PIECES = 128
"""These are at most 32 MB."""


class HandlerRequest(Request):
    """Behaves as Starlette's request, but reads a body in less memory and parses JSON faster."""

    _was_streamed = False

    def stream(self) -> AsyncGenerator[bytes, None]:
        self._was_streamed = True
        return super().stream()

    async def body(self) -> bytes:
        if self._was_streamed or hasattr(self, "_body"):
            return await super().body()
        pieces = []
        while True:
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            pieces.append(message["body"])
            if not message["more_body"]:
                self._body = b"".join(pieces)
                return self._body
            if len(pieces) == _MAX_PIECES:
                self._body = await self._read_long_body(pieces)
                return self._body

    async def _read_long_body(self, first_pieces: list[bytes]) -> bytes:
        """Slower than joining all pieces at the end, but that would hold the body twice."""
        buffer = io.BytesIO()
        buffer.writelines(first_pieces)
        first_pieces.clear()
        async for piece in super().stream():
            buffer.write(piece)
        return buffer.getvalue()

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                # Not orjson, which turns an integer above 64 bits into a float.
                self._json = pydantic_core.from_json(await self.body(), cache_strings="keys")
            except ValueError:
                # Starlette's parser reads more encodings, and raises the error that users expect.
                return await super().json()
        return self._json
