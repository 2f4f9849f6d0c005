"""ASGI's scope, `receive` and `send` on top of an exchange, and an app's lifespan."""

import asyncio
from typing import Any
from urllib.parse import unquote

from starlette.types import Message, Scope

from miniserve.replica.exchange import Exchange
from miniserve.wire import frames
from miniserve.wire.frames import CHUNK_BYTES, CLOSE, DATA, HTTP, KIND
from miniserve.wire.link import inline_or_blob

# From 2.4 on, Starlette relies on the server to notice a client that has left.
_ASGI = {"version": "3.0", "spec_version": "2.4"}


class Conversation:
    """One HTTP request or WebSocket, as ASGI sees it."""

    _head: tuple[int, Any] | None = None
    _has_begun = _is_complete = _has_read = False
    _completed: asyncio.Event | None = None

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._start: frames.HttpStart = exchange.start
        self._has_more = self._start.has_more_body

    def scope(self, state: dict[str, Any]) -> Scope:
        start = self._start
        prefix = start.route_prefix
        root = start.root_path
        scheme, client, server = start.origin
        raw_path, _, query = start.target.partition(b"?")
        path = raw_path.decode("utf-8", "replace")
        scope = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": start.http_version,
            "scheme": scheme,
            "client": client,
            "server": server,
            "method": start.method.decode(),
            "root_path": root if prefix == "/" else root + prefix,
            "path": root + (unquote(path) if "%" in path else path),
            "raw_path": root.encode() + raw_path,
            "query_string": query,
            "headers": list(start.headers),
            "state": state.copy(),
        }
        if start.kind != HTTP:
            offers = b",".join(
                value for name, value in start.headers if name == b"sec-websocket-protocol"
            )
            del scope["method"]
            scope |= {
                "type": "websocket",
                "scheme": scheme.replace("http", "ws"),
                "subprotocols": offers.decode("latin-1").replace(",", " ").split(),
                "extensions": {"websocket.http.response": {}},
            }
        return scope

    async def receive(self) -> Message:
        exchange = self._exchange
        is_first, self._has_read = not self._has_read, True
        if self._start.kind != HTTP:
            return {"type": "websocket.connect"} if is_first else await self._next_message()
        if is_first and (self._start.body or not self._has_more):
            body = self._start.body
        elif self._has_more and not self._is_complete:
            frame = await exchange.next_frame()
            if frame[KIND] == CLOSE:
                return {"type": "http.disconnect"}
            body, self._has_more = frames.read_data(frame)
        else:
            # A client that leaves cancels the task, so only the response's end is waited for.
            if not self._is_complete and not exchange.is_cancelled:
                self._completed = self._completed or asyncio.Event()
                await self._completed.wait()
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": bytes(body), "more_body": self._has_more}

    async def _next_message(self) -> Message:
        if self._is_complete:
            return {"type": "websocket.disconnect", "code": 1006}
        frame = await self._exchange.next_frame()
        if frame[KIND] == DATA:
            payload, _ = frames.read_data(frame)
            if isinstance(payload, str):
                return {"type": "websocket.receive", "text": payload}
            return {"type": "websocket.receive", "bytes": bytes(payload)}
        self._is_complete = True
        code, reason = frames.read_close(frame)
        return {"type": "websocket.disconnect", "code": code, "reason": reason}

    async def send(self, message: Message) -> None:
        kind = message["type"].removeprefix("websocket.")
        if kind == "http.response.body":
            await self.body(message.get("body", b""), message.get("more_body", False))
        elif kind == "http.response.start":
            self.start(message["status"], message.get("headers", ()))
        elif kind == "accept":
            headers = list(message.get("headers") or ())
            if chosen := message.get("subprotocol"):
                headers.append((b"sec-websocket-protocol", chosen.encode()))
            self.start(101, headers)
            self._send_head()
        elif kind == "send":
            if self._is_complete:
                raise ConnectionResetError("The WebSocket is closed.")
            text = message.get("text")
            data = text if isinstance(text, str) else bytes(message["bytes"])
            await self._exchange.send_data(data, len(data))
        elif kind == "close":
            code, reason = int(message.get("code", 1000)), str(message.get("reason") or "")
            self._exchange.send(frames.make_close(self._start.call_id, code, reason))
        else:
            raise RuntimeError(f"{message['type']!r} is not an ASGI message that can be sent.")

    def start(self, status: int, headers: Any) -> None:
        if self._head or self._has_begun:
            raise RuntimeError("The response has already started.")
        self._head = int(status), as_bytes(headers)
        if not any(name.lower() == b"content-length" for name, _ in self._head[1]):
            # A stream's first chunk may be a long way off, and its client waits for the headers.
            asyncio.get_running_loop().call_soon(self._send_head)

    async def body(self, data: bytes, more: bool) -> None:
        if self._is_complete or not (self._head or self._has_begun):
            raise RuntimeError("A response's body comes after its start and before its end.")
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        if self._head:
            if not more and len(data) <= CHUNK_BYTES:
                status, headers = self._head
                whole = frames.make_whole(
                    self._start.call_id, status, headers, inline_or_blob(data)
                )
                self._exchange.send(whole)
                self._head = None
                return self._complete()
            self._send_head()
        if len(data) > CHUNK_BYTES:
            view = memoryview(data)
            while len(view) > CHUNK_BYTES:
                await self._exchange.send_data(inline_or_blob(view[:CHUNK_BYTES]), CHUNK_BYTES)
                view = view[CHUNK_BYTES:]
            data = bytes(view)
        await self._exchange.send_data(inline_or_blob(data), len(data), bool(more))
        return None if more else self._complete()

    def _send_head(self) -> None:
        if self._head:
            self._exchange.send(frames.make_head(self._start.call_id, *self._head))
            self._head, self._has_begun = None, True

    def _complete(self) -> None:
        self._has_begun = self._is_complete = True
        if self._completed:
            self._completed.set()
        if self._has_more:
            self._exchange.close_input()  # The proxy drops the rest of the body.


def as_bytes(headers: Any) -> list[tuple[bytes, bytes]]:
    return [(_bytes(name), _bytes(value)) for name, value in headers]


def _bytes(value: bytes | str) -> bytes:
    return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))
