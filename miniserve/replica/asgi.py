"""One HTTP request or WebSocket as ASGI: a scope, `receive` and `send`, on top of an exchange.

This is on the path of every request. It uses no private part of Starlette.
"""

import asyncio
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from starlette.types import Message, Scope

from miniserve.replica.exchange import Exchange
from miniserve.wire import frames
from miniserve.wire.frames import CHUNK_BYTES, CLOSE, DATA, HTTP, KIND
from miniserve.wire.link import inline_or_attach

# From 2.4 on, Starlette relies on the server to notice a client that has left.
_ASGI_VERSIONS = {"version": "3.0", "spec_version": "2.4"}
_SWITCHING_PROTOCOLS = 101
_NORMAL_CLOSURE = 1000
_ABNORMAL_CLOSURE = 1006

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
    """The response has ended, or the WebSocket's client has closed it."""
    _completed: asyncio.Event | None = None

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._start: frames.HttpStart = exchange.start
        self._has_more_body = self._start.has_more_body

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
        scope = {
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
        if start.kind != HTTP:
            _convert_to_websocket_scope(scope)
        return scope

    # From the client to the app.

    async def receive(self) -> Message:
        start = self._start
        is_first = not self._has_received
        self._has_received = True
        if start.kind != HTTP:
            if is_first:
                return {"type": "websocket.connect"}
            return await self._receive_websocket_message()

        if is_first and (start.body or not self._has_more_body):
            body = start.body
        elif self._has_more_body and not self._is_complete:
            frame = await self._exchange.next_frame()
            if frame[KIND] == CLOSE:
                return {"type": "http.disconnect"}
            body, self._has_more_body = frames.read_data(frame)
        else:
            await self._wait_until_complete()
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": bytes(body), "more_body": self._has_more_body}

    async def _wait_until_complete(self) -> None:
        """Wait for the response's end. A client that leaves sooner cancels the task instead."""
        if self._is_complete or self._exchange.is_cancelled:
            return
        if self._completed is None:
            self._completed = asyncio.Event()
        await self._completed.wait()

    async def _receive_websocket_message(self) -> Message:
        if self._is_complete:
            return {"type": "websocket.disconnect", "code": _ABNORMAL_CLOSURE}
        frame = await self._exchange.next_frame()
        if frame[KIND] == DATA:
            payload, _ = frames.read_data(frame)
            if isinstance(payload, str):
                return {"type": "websocket.receive", "text": payload}
            return {"type": "websocket.receive", "bytes": bytes(payload)}
        self._is_complete = True
        code, reason = frames.read_close(frame)
        return {"type": "websocket.disconnect", "code": code, "reason": reason}

    # From the app to the client.

    async def send(self, message: Message) -> None:
        # An app can refuse a WebSocket with an HTTP response, whose types have this prefix too.
        kind = message["type"].removeprefix("websocket.")
        if kind == "http.response.body":
            await self.send_body(message.get("body", b""), message.get("more_body", False))
        elif kind == "http.response.start":
            self.start_response(message["status"], message.get("headers", ()))
        elif kind == "accept":
            self._accept_websocket(message)
        elif kind == "send":
            if self._is_complete:
                raise ConnectionResetError("The WebSocket is closed.")
            payload = message.get("text")
            if not isinstance(payload, str):
                payload = bytes(message["bytes"])
            await self._exchange.send_data(payload, len(payload))
        elif kind == "close":
            self._close_websocket(message)
        else:
            raise RuntimeError(f"{message['type']!r} is not an ASGI message that can be sent.")

    def start_response(self, status: int, headers: Iterable[Any]) -> None:
        if self._pending_head or self._has_sent_head:
            raise RuntimeError("The response has already started.")
        header_list = encode_headers(headers)
        self._pending_head = int(status), header_list
        for name, _ in header_list:
            if name.lower() == b"content-length":
                return
        # A stream's first chunk may be a long way off, and its client waits for the headers.
        asyncio.get_running_loop().call_soon(self._send_pending_head)

    async def send_body(self, data: bytes, has_more: bool) -> None:
        """Send a part of the response's body, in frames of at most CHUNK_BYTES."""
        if self._is_complete or not (self._pending_head or self._has_sent_head):
            raise RuntimeError("A response's body comes after its start and before its end.")
        if type(data) is not bytes:
            data = bytes(memoryview(data))  # `bytes` alone would also accept an integer.

        if self._pending_head:
            if not has_more and len(data) <= CHUNK_BYTES:
                status, headers = self._pending_head
                body = inline_or_attach(data)
                self._exchange.send(frames.make_whole(self._start.call_id, status, headers, body))
                self._pending_head = None
                self._mark_complete()
                return
            self._send_pending_head()

        if len(data) > CHUNK_BYTES:
            rest = memoryview(data)
            while len(rest) > CHUNK_BYTES:
                await self._exchange.send_data(inline_or_attach(rest[:CHUNK_BYTES]), CHUNK_BYTES)
                rest = rest[CHUNK_BYTES:]
            data = bytes(rest)
        await self._exchange.send_data(inline_or_attach(data), len(data), bool(has_more))
        if not has_more:
            self._mark_complete()

    def _send_pending_head(self) -> None:
        if self._pending_head:
            status, headers = self._pending_head
            self._exchange.send(frames.make_head(self._start.call_id, status, headers))
            self._pending_head = None
            self._has_sent_head = True

    def _mark_complete(self) -> None:
        self._has_sent_head = True
        self._is_complete = True
        if self._completed:
            self._completed.set()
        if self._has_more_body:
            self._exchange.close_input()  # The proxy drops the rest of the request's body.

    def _accept_websocket(self, message: Message) -> None:
        headers = list(message.get("headers") or ())
        subprotocol = message.get("subprotocol")
        if subprotocol:
            headers.append((b"sec-websocket-protocol", subprotocol.encode()))
        self.start_response(_SWITCHING_PROTOCOLS, headers)
        self._send_pending_head()

    def _close_websocket(self, message: Message) -> None:
        code = int(message.get("code", _NORMAL_CLOSURE))
        reason = str(message.get("reason") or "")
        self._exchange.send(frames.make_close(self._start.call_id, code, reason))


def _convert_to_websocket_scope(scope: Scope) -> None:
    offers = [value for name, value in scope["headers"] if name == b"sec-websocket-protocol"]
    del scope["method"]
    scope["type"] = "websocket"
    scope["scheme"] = scope["scheme"].replace("http", "ws")
    scope["subprotocols"] = b",".join(offers).decode("latin-1").replace(",", " ").split()
    scope["extensions"] = {"websocket.http.response": {}}


def encode_headers(headers: Iterable[Any]) -> HeaderList:
    """Copy an app's headers as pairs of bytes. Raises here if they could not be sent in a frame."""
    return [(_to_bytes(name), _to_bytes(value)) for name, value in headers]


def _to_bytes(value: bytes | str) -> bytes:
    if isinstance(value, str):
        return value.encode("latin-1")
    return bytes(memoryview(value))
