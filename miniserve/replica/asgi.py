"""One HTTP request as ASGI: a scope, `receive` and `send`, on top of an exchange.

When the client leaves, the exchange cancels the handler. An app that listens for the disconnect is
told first, and `Exchange.cancel` gives it a grace period in which to end by itself.

    Stage                  `receive` gives          `send`
    connected              the body, then waits     sends
    in the grace period    `http.disconnect`        drops the message, as uvicorn does
    after it               `http.disconnect`        raises OSError if more of the body is to follow

This is on the path of every request. It uses no private part of Starlette.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from starlette.types import ASGIApp, Message, Scope

from miniserve.replica.exchange import ClientGoneError, Exchange
from miniserve.wire import frames
from miniserve.wire.frames import CHUNK_BYTES
from miniserve.wire.link import inline_or_attach

# Below 2.4, Starlette calls `receive` during each streamed response. That costs a task, and takes
# the request's body away from a stream that reads it.
_ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.4"}
# Starlette's `is_disconnected` misses a message that `receive` does not return at once. But an app
# that ignores the disconnect and asks again in a loop must not block the event loop.
_MAX_DISCONNECTS_WITHOUT_YIELDING = 1000

current_exchange: ContextVar[Exchange | None] = ContextVar("current_exchange", default=None)
"""The exchange that the running ASGI app answers."""

HeaderList = list[tuple[bytes, bytes]]


class ASGIAdapter:
    """Turns the frames of one exchange into ASGI messages, and ASGI messages into frames.

    A response's status and headers are held back briefly, so that a small response can leave as a
    single frame together with its body.
    """

    # Defaults on the class cost a request nothing.
    _has_received = False
    _pending_head: tuple[int, HeaderList] | None = None
    """The status and the headers, from the response's start until they are sent."""
    _has_sent_head = False
    _is_complete = False
    """The response has ended, so the app may send no more of it."""
    _disconnects_given = 0

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._start: frames.HttpStart = exchange.start
        self._has_more_body = self._start.has_more_body

    def call(self, app: ASGIApp, state: dict[str, Any]) -> Awaitable[None]:
        """Have an ASGI app, or a Starlette response, answer the exchange."""
        current_exchange.set(self._exchange)
        return app(self.scope(state), self.receive, self.send)

    def scope(self, state: dict[str, Any]) -> Scope:
        start = self._start
        proxy_root = start.root_path
        scheme, client, server = start.origin
        raw_path, _, query = start.path_and_query.partition(b"?")
        path = raw_path.decode("utf-8", "replace")
        if "%" in path:
            path = unquote(path)
        root_path = proxy_root
        if start.route_prefix != "/":
            root_path += start.route_prefix
        return {
            "type": "http",
            "asgi": _ASGI_VERSIONS,
            "http_version": start.http_version,
            "scheme": scheme,
            "client": client,
            "server": server,
            "method": start.method.decode(),
            "root_path": root_path,
            "path": proxy_root + path,
            "raw_path": proxy_root.encode() + raw_path,
            "query_string": query,
            "headers": list(start.headers),
            "state": state.copy(),
        }

    # From the client to the app.

    async def receive(self) -> Message:
        exchange = self._exchange
        if not self._has_received:
            self._has_received = True
            body = self._start.body
            # A body that has already arrived can still be read after the response.
            is_readable = body or not (self._has_more_body or self._is_complete)
            if is_readable and not exchange.is_cancelled:
                return _request_message(body, self._has_more_body)

        while not (self._is_complete or exchange.is_cancelled or exchange.is_over):
            frame = exchange.take_frame() if self._has_more_body else None
            if frame is not None:
                body, self._has_more_body = frames.read_data(frame)
                exchange.is_listening = self._has_more_body
                return _request_message(body, self._has_more_body)
            exchange.is_listening = True
            await exchange.wait_for_change()
        await self._count_disconnect()
        return {"type": "http.disconnect"}

    async def _count_disconnect(self) -> None:
        self._disconnects_given += 1
        if self._disconnects_given % _MAX_DISCONNECTS_WITHOUT_YIELDING == 0:
            await asyncio.sleep(0)

    # From the app to the client.

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.body":
            await self.send_body(message.get("body", b""), message.get("more_body", False))
        elif kind == "http.response.start":
            self.start_response(message["status"], message.get("headers", ()))
        else:
            raise RuntimeError(f"{kind!r} is not an ASGI message that can be sent in a response.")

    def start_response(self, status: int, headers: Iterable[Any]) -> None:
        if self._pending_head or self._has_sent_head:
            raise RuntimeError("The response has already started.")
        header_list = encode_headers(headers)
        self._pending_head = int(status), header_list
        for name, _ in header_list:
            if name.lower() == b"content-length":
                return
        self._exchange.stream_task = asyncio.current_task()
        # A stream's first chunk may be a long way off, and its client waits for the headers.
        asyncio.get_running_loop().call_soon(self._send_pending_head)

    async def send_body(self, data: bytes, has_more: bool) -> None:
        """Send a part of the response's body, in frames of at most CHUNK_BYTES."""
        if self._is_complete or not (self._pending_head or self._has_sent_head):
            raise RuntimeError("A response's body comes after its start and before its end.")
        if type(data) is not bytes:
            data = bytes(memoryview(data))  # `bytes` alone would also accept an integer.

        exchange = self._exchange
        if not has_more:
            self._is_complete = True
            exchange.mark_answered()
        if self._pending_head:
            if not has_more and len(data) <= CHUNK_BYTES:
                status, headers = self._pending_head
                body = inline_or_attach(data)
                exchange.send(frames.make_whole(self._start.call_id, status, headers, body))
                self._pending_head = None
                self._has_sent_head = True
                return
            self._send_pending_head()

        if len(data) > CHUNK_BYTES:
            rest = memoryview(data)
            while len(rest) > CHUNK_BYTES and not (exchange.is_cancelled or exchange.is_over):
                await exchange.send_data(inline_or_attach(rest[:CHUNK_BYTES]), CHUNK_BYTES)
                rest = rest[CHUNK_BYTES:]
            data = bytes(rest[:CHUNK_BYTES])
        if not (exchange.is_cancelled or exchange.is_over):
            await exchange.send_data(inline_or_attach(data), len(data), bool(has_more))
        elif has_more:
            if exchange.is_over:
                raise ClientGoneError("The client has disconnected.")
            await asyncio.sleep(0)  # A stream that never awaits must not block the event loop.

    def _send_pending_head(self) -> None:
        if self._pending_head:
            status, headers = self._pending_head
            self._exchange.send(frames.make_head(self._start.call_id, status, headers))
            self._pending_head = None
            self._has_sent_head = True


def _request_message(body: bytes, has_more: bool) -> Message:
    return {"type": "http.request", "body": bytes(body), "more_body": has_more}


def encode_headers(headers: Iterable[Any]) -> HeaderList:
    """Copy an app's headers as pairs of bytes. Raises here if they could not be sent in a frame."""
    return [(_to_bytes(name), _to_bytes(value)) for name, value in headers]


def _to_bytes(value: bytes | str) -> bytes:
    if type(value) is bytes:
        return value
    if isinstance(value, str):
        return value.encode("latin-1")
    return bytes(memoryview(value))
