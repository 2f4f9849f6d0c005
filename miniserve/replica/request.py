"""Starlette's request, made quicker to read for a plain handler.

`_body` and `_json` are where Starlette caches. Without them it would only read the body again.
"""

import io
from typing import Any

import pydantic_core
from starlette import requests


class Request(requests.Request):
    def preload(self, body: bytes) -> None:
        """The whole body came with the head, so it need not be read as a stream."""
        self._body = body

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # Starlette keeps every piece until the end, and then needs as much again to join them.
            whole = io.BytesIO()
            async for piece in self.stream():
                whole.write(piece)
            self._body = whole.getvalue()
        return self._body

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            try:
                # Not orjson, which turns an integer above 64 bits into a float.
                self._json = pydantic_core.from_json(await self.body(), cache_strings="keys")
            except ValueError:  # The standard parser reads more encodings, and has its own error.
                return await super().json()
        return self._json
