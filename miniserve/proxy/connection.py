"""One client's connection: HTTP/1.1 parsing, the order of pipelined requests, and deadlines."""

import asyncio
import socket
from collections import deque
from typing import cast

import httptools

from miniserve.proxy.edge import Edge
from miniserve.proxy.request import BUFFER_BYTES, Refusal, Request

# Closing with input unread resets the connection, and the client may then lose the response.
_LINGER_S = 2.0
_RESPONSE_BEGINS = b"HTTP/1.1 "


class Connection(asyncio.Protocol):
    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self.since = 0.0
        """When it last made progress, by the edge's clock."""
        self.is_write_paused = False
        self.transport: asyncio.Transport
        self.peer: tuple[str, tuple[str, int] | None, tuple[str, int] | None]
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once no further request will be read."""
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._unparsed = 0
        """Bytes since the last whole head or piece of body."""
        self._reading: Request | None = None
        self._requests: deque[Request] = deque()
        """Unanswered, in order. Only the first is ever at a replica."""
        self._replay = b""
        self._is_read_paused = self._is_advancing = self._has_eof = False
        self._sent_early = 0

    # The transport's calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        info = transport.get_extra_info
        client, server = (name and name[:2] for name in (info("peername"), info("sockname")))
        self.peer = "https" if info("sslcontext") else "http", client, server
        self.edge.add(self)
        if len(self.edge.connections) > (limit := self.edge.options.max_connections):
            self._refuse(Refusal(503, f"Too many connections: max_connections is {limit}."))

    def connection_lost(self, error: Exception | None) -> None:
        self.edge.connections.discard(self)
        requests, self._requests = self._requests, deque()
        self._parser = self._reading = None
        for request in requests:
            request.abandon()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            if self._reading:
                self._reading.add_body(data)  # A WebSocket's bytes.
            return
        if not self._unparsed and not self._requests:
            self.since = self.edge.now
        self._unparsed += len(data)
        try:
            self._parser.feed_data(data)
            if self._unparsed > self.edge.options.max_header_bytes:
                raise self._head_too_large()
        except httptools.HttpParserUpgrade as upgrade:
            self._after_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not isinstance(error.__context__, Refusal):
                raise
            self._refuse(error.__context__)
        except httptools.HttpParserError as error:
            self._refuse(Refusal(400, f"Malformed request: {error}."))
        except Refusal as refusal:
            self._refuse(refusal)
        self.advance()

    def eof_received(self) -> bool:
        """The client has either left or only finished sending. A probe finds out which."""
        self._has_eof = True
        if self._reading or not self._requests or self.peer[0] == "https":
            return False
        self._probe(0.005)
        return True

    def pause_writing(self) -> None:
        self.is_write_paused, self.since = True, self.edge.now

    def resume_writing(self) -> None:
        self.is_write_paused, self.since = False, self.edge.now
        if self._requests:
            self._requests[0].grant_credit()
        self.advance()

    # The parser's calls.

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = cast(httptools.HttpRequestParser, self._parser)
        target, headers = self._target, self._headers
        self._target, self._headers, self._unparsed = b"", [], 0
        method, version = parser.get_method(), parser.get_http_version()
        kind = Request
        if parser.should_upgrade():
            if method == b"CONNECT":
                raise Refusal(405, "CONNECT is not served.")
            if method != b"GET" or dict(headers).get(b"upgrade", b"").lower() != b"websocket":
                return self._decline_upgrade(method, target, version, headers)
            from miniserve.proxy.websocket import WebSocket

            kind = WebSocket
        size = len(target) + 4 * len(headers) + len(b"".join(map(b"".join, headers)))
        if size > self.edge.options.max_header_bytes:
            raise self._head_too_large()
        self._reading = kind(self, method, target, version, headers, parser.should_keep_alive())
        self._reading.inspect()
        self._requests.append(self._reading)
        return None

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        cast(Request, self._reading).add_body(piece)

    def on_message_complete(self) -> None:
        if self._headers:
            self._headers, self._unparsed = [], 0  # Trailers are dropped.
        if self._reading and not self._reading.is_websocket:
            request, self._reading, self._unparsed = self._reading, None, 0
            request.end_body()

    def _decline_upgrade(
        self, method: bytes, target: bytes, version: str, headers: list[tuple[bytes, bytes]]
    ) -> None:
        # The parser skips the body of any upgrade, so the head is parsed again without the offer.
        lines = [b"%b %b HTTP/%b" % (method, target, version.encode())]
        lines += [b"%b: %b" % header for header in headers if header[0] != b"upgrade"]
        self._replay = b"\r\n".join([*lines, b"", b""])

    def _after_upgrade(self, rest: bytes) -> None:
        replay, self._replay = self._replay, b""
        self._parser = httptools.HttpRequestParser(self) if replay else None
        # Each offer in one read recurses once.
        if replay and len(self._requests) > 100:
            self._refuse(Refusal(400, "Too many pipelined upgrade offers."))
        self.data_received(replay + rest)

    def _head_too_large(self) -> Refusal:
        limit = self.edge.options.max_header_bytes
        return Refusal(431, f"The headers are too large: max_header_bytes is {limit}.")

    def _refuse(self, refusal: Refusal) -> None:
        """Stop reading. The refusal is sent in its turn, and then the connection is closed."""
        request, self._reading, self._parser = self._reading, None, None
        if request is None:
            request = Request(self, b"GET", b"", "1.1", [], keep_alive=False)
        if request.is_answered:
            self.close()
            return
        if request not in self._requests:
            self._requests.append(request)
        request.refuse(refusal)
        self.advance()

    # A request's calls.

    def write(self, data: bytes) -> None:
        if self._sent_early:
            data, self._sent_early = data[self._sent_early :], 0
        if not self.transport.is_closing():
            self.transport.write(data)

    def answered(self, request: Request) -> None:
        self._requests.popleft()
        self.since = self.edge.now
        if not request.keep_alive or (self._has_eof and not self._requests):
            self.close()
        elif self._requests or self._is_read_paused:
            self.advance()

    def advance(self) -> None:
        """Start the first request if it can start, and read only as much as can be held."""
        if self._is_advancing:
            return
        requests, self._is_advancing = self._requests, True
        while requests and not self.is_write_paused and requests[0].try_start():
            pass
        self._is_advancing = False
        reading = self._reading
        is_full = len(requests) > 1 or (reading is not None and reading.held > BUFFER_BYTES)
        if is_full != self._is_read_paused and not self.transport.is_closing():
            self._is_read_paused, self.since = is_full, self.edge.now
            if is_full:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def close(self) -> None:
        """Close after what has been written, without a reset that could destroy it."""
        may_have_input = self._parser is None or self._reading or self._requests or self._unparsed
        self._parser = self._reading = None
        self._requests.clear()
        if self.transport.is_closing():
            return
        if may_have_input and not self._has_eof and self.transport.can_write_eof():
            self.transport.write_eof()
            self.advance()
            asyncio.get_running_loop().call_later(_LINGER_S, self.transport.close)
        else:
            self.transport.close()

    # The edge's calls.

    def close_when_idle(self) -> None:
        for request in self._requests:
            request.keep_alive = False
        if not self._requests:
            self.transport.close()

    def check_deadlines(self, quiet_s: float) -> None:
        options, reading = self.edge.options, self._reading
        if self.is_write_paused:
            if quiet_s > max(options.keep_alive_timeout_s, options.read_timeout_s):
                self.transport.abort()
        elif reading.awaits_client() if reading else (self._unparsed and not self._requests):
            if quiet_s > options.read_timeout_s and self._parser:
                limit = f"read_timeout_s is {options.read_timeout_s:g}"
                self._refuse(Refusal(408, f"The request arrived too slowly: {limit}."))
        elif not self._requests and quiet_s > options.keep_alive_timeout_s:
            self.transport.close()

    def _probe(self, delay_s: float) -> None:
        # A client that has left answers any byte with a reset. So send a byte that is due anyway:
        # the next one of "HTTP/1.1 ", or a zero ahead of the next chunk's size.
        if not self._requests or self.transport.is_closing():
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
            return
        request = self._requests[0]
        if delay_s in (0.005, 1.28, 5.12):
            if request.is_chunked:
                self.transport.write(b"0")
            elif not request.has_head and self._sent_early < len(_RESPONSE_BEGINS):
                self.transport.write(_RESPONSE_BEGINS[self._sent_early :][:1])
                self._sent_early += 1
        asyncio.get_running_loop().call_later(min(delay_s, 0.5), self._probe, min(2 * delay_s, 60))
