"""Starlette's request, made quicker to read for a plain handler."""

import io
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request


class QuickRequest(Request):
    """It fills Starlette's own caches, `_body` and `_json`, so that every other reader works."""

    _was_streamed = False

    def stream(self) -> AsyncGenerator[bytes, None]:
        self._was_streamed = True
        return super().stream()

    async def body(self) -> bytes:
        if self._was_streamed or hasattr(self, "_body"):
            return await super().body()
        # Starlette keeps every piece until the end, and then needs as much again to join them.
        whole = io.BytesIO()
        while (message := await self.receive())["type"] == "http.request":
            whole.write(message["body"])
            if not message["more_body"]:
                self._body = whole.getvalue()
                return self._body
        raise ClientDisconnect

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                # Not orjson, which turns an integer above 64 bits into a float.
                self._json = pydantic_core.from_json(await self.body(), cache_strings="keys")
            except ValueError:  # The standard parser reads more encodings, and has its own error.
                return await super().json()
        return self._json
