"""The request object that a plain handler receives.

This is the only module of the replica that uses Starlette's private parts. Those are the caches
`Request._body` and `Request._json`, which it fills so that Starlette's other readers keep working.
"""

import io
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

_MAX_RESERVED_BYTES = 2**25
"""The most that is allocated for a body before it has arrived."""


class HandlerRequest(Request):
    """Behaves as Starlette's request, but reads a body in less memory and parses JSON faster."""

    _was_streamed = False

    def stream(self) -> AsyncGenerator[bytes, None]:
        self._was_streamed = True
        return super().stream()

    async def body(self) -> bytes:
        if self._was_streamed or hasattr(self, "_body"):
            return await super().body()
        message = await self._next_piece()
        if message["more_body"]:
            self._body = await self._read_in_pieces(message)
        else:
            self._body = message["body"]
        return self._body

    async def _read_in_pieces(self, message: Message) -> bytes:
        """Starlette keeps every piece until the end, and then needs as much again to join them."""
        # A buffer that has to grow is copied several times.
        buffer = io.BytesIO(bytes(min(self._declared_size(), _MAX_RESERVED_BYTES)))
        buffer.write(message["body"])
        while message["more_body"]:
            message = await self._next_piece()
            buffer.write(message["body"])
        buffer.truncate()
        return buffer.getvalue()

    def _declared_size(self) -> int:
        # The proxy has checked it, but allows more leading zeros than `int` does.
        digits = self.headers.get("content-length", "").lstrip("0")
        return int(digits or 0)

    async def _next_piece(self) -> Message:
        message = await self.receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        return message

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                # Not orjson, which turns an integer above 64 bits into a float.
                self._json = pydantic_core.from_json(await self.body(), cache_strings="keys")
            except ValueError:
                # Starlette's parser reads more encodings, and raises the error that users expect.
                return await super().json()
        return self._json
