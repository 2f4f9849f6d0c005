"""The request object that a plain handler receives.

This is the only module of the replica that uses Starlette's private parts. Those are the caches
`Request._body` and `Request._json`, which it fills so that Starlette's other readers keep working.
"""

import io
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request


class HandlerRequest(Request):
    """Behaves as Starlette's request, but reads a body in less memory and parses JSON faster."""

    _was_streamed = False

    def stream(self) -> AsyncGenerator[bytes, None]:
        self._was_streamed = True
        return super().stream()

    async def body(self) -> bytes:
        if self._was_streamed or hasattr(self, "_body"):
            return await super().body()
        # Starlette keeps every chunk until the end, and then needs as much again to join them.
        buffer = io.BytesIO()
        while True:
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            buffer.write(message["body"])
            if not message["more_body"]:
                self._body = buffer.getvalue()
                return self._body

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                # Not orjson, which turns an integer above 64 bits into a float.
                self._json = pydantic_core.from_json(await self.body(), cache_strings="keys")
            except ValueError:
                # Starlette's parser reads more encodings, and raises the error that users expect.
                return await super().json()
        return self._json
