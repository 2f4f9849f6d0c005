"""One client's connection: HTTP/1.1 parsing, the order of pipelined requests, and deadlines."""

import asyncio
import socket
import struct
from collections import deque
from typing import cast

import httptools

from miniserve.proxy.client_side import Refusal
from miniserve.proxy.forwarded import Origin
from miniserve.proxy.request import Request
from miniserve.proxy.state import Edge

# Closing with input unread resets the connection, and the client may then lose the response.
# So input is read and dropped until there has been none for this long.
_LINGER_S = 1.0
_RESPONSE_BEGINS = b"HTTP/1.1 "
# After the end of its input, a client is looked at after each of these waits, and then after the
# last again and again. With True it is also sent a byte. Clients allow few zeros in a chunk's size.
_PROBES = (
    (0.005, True),
    *((wait_s, False) for wait_s in (0.002, 0.02, 0.1, 0.4)),
    (1.0, True),
    *((0.5, False),) * 8,
    (0.5, True),
    (0.5, False),
)


class Connection(asyncio.Protocol):
    def __init__(self, edge: Edge) -> None:
        self.edge = edge
        self.since = 0.0
        """When it last made progress, by the edge's clock."""
        self.is_write_paused = False
        self.transport: asyncio.Transport
        self.peer: Origin
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once no further request will be read."""
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._unparsed = 0
        """Bytes since the last whole head or piece of body: the next head has at least these."""
        self._fed = 0
        """Bytes of the reads that the present head lies in: it has at most these."""
        self._reading: Request | None = None
        self._requests: deque[Request] = deque()
        """Unanswered, in order. Only the first is ever at a replica."""
        self._replay = b""
        self._output: list[bytes] = []
        self._is_read_paused = self._is_advancing = self._has_eof = False
        self._sent_early = self._unsent = 0

    # The transport's calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        edge, info = self.edge, transport.get_extra_info
        client, server = (name and name[:2] for name in (info("peername"), info("sockname")))
        self.peer = "https" if info("sslcontext") else "http", client, server
        edge.add(self)
        if len(edge.connections) - len(edge.surplus) > (limit := edge.options.max_connections):
            edge.surplus.add(self)
            self._refuse(Refusal(503, f"Too many connections: max_connections is {limit}."))

    def connection_lost(self, error: Exception | None) -> None:
        self.edge.connections.discard(self)
        self.edge.surplus.discard(self)
        requests, self._requests = self._requests, deque()
        self._parser = self._reading = None
        for request in requests:
            request.abandon()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            self._unparsed += len(data)
            if self._reading:
                self._reading.add_body(data)  # A WebSocket's bytes.
            return
        # A head has one deadline, however it is dripped. A body has one between its pieces.
        if self._target:
            self._fed += len(data)
        else:
            self._fed = len(data)
            if not self.is_write_paused:
                self.since = self.edge.now
        self._unparsed += len(data)
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._after_upgrade(memoryview(data)[upgrade.args[0] :])
            if self._unparsed and self._unparsed > self.edge.options.max_header_bytes:
                raise self._head_too_large()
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
        """The client has either left or only finished sending. Probes find out which."""
        self._has_eof = True
        if self._reading or not self._requests or self.peer[0] == "https":
            self._flush()
            return False
        if self._requests[0].link is None:
            self._probe(0)  # At once, so that a request whose client has left is never begun.
        else:
            self.edge.router.loop.call_later(_PROBES[0][0], self._probe, 0)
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
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser, target, headers = self._parser, self._target, self._headers
        assert parser is not None
        self._target, self._headers, self._unparsed = b"", [], 0
        method, version, options = parser.get_method(), parser.get_http_version(), self.edge.options
        if self._fed > (limit := options.max_header_bytes):
            size = sum(len(name) + len(value) + len(b": \r\n") for name, value in headers)
            if size + len(method) + len(target) + len(b"  HTTP/1.1\r\n\r\n") > limit:
                raise self._head_too_large()
        kind = Request
        if parser.should_upgrade():
            if method == b"CONNECT":
                raise Refusal(405, "CONNECT is not served.")
            offer = dict(headers).get(b"upgrade", b"").lower()
            if (method, version, offer) != (b"GET", "1.1", b"websocket"):
                # The parser skips the body of any upgrade, so the head is parsed again without it.
                lines = [b"%b %b HTTP/%b" % (method, target, version.encode())]
                lines += [b"%b: %b" % header for header in headers if header[0] != b"upgrade"]
                self._replay = b"\r\n".join([*lines, b"", b""])
                return
            from miniserve.proxy.websocket import WebSocket

            kind = WebSocket
        keep_alive = parser.should_keep_alive() and options.keep_alive_timeout_s > 0
        self._reading = request = kind(self, method, target, version, headers, keep_alive)
        request.inspect()
        self._requests.append(request)

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        assert self._reading is not None
        self._reading.add_body(piece)

    def on_message_complete(self) -> None:
        if self._headers:
            self._headers = []  # Trailers are dropped.
        if (request := self._reading) and not request.is_websocket:
            self._reading, self._unparsed = None, 0
            request.end_body()

    def _after_upgrade(self, rest: memoryview) -> None:
        while self._replay:
            replay, self._replay = self._replay, b""
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(replay)
            try:
                self._parser.feed_data(rest)
                return
            except httptools.HttpParserUpgrade as upgrade:
                rest = rest[upgrade.args[0] :]
        self._parser = None
        cast(Request, self._reading).add_body(bytes(rest))

    def _head_too_large(self) -> Refusal:
        limit = self.edge.options.max_header_bytes
        return Refusal(431, f"The headers are too large: max_header_bytes is {limit}.")

    def _refuse(self, refusal: Refusal) -> None:
        """Stop reading. The refusal is sent in its turn, and then the connection is closed."""
        request, self._reading, self._parser = self._reading, None, None
        if request is None:
            request = Request(self, b"GET", b"", "1.1", [], keep_alive=False)
        if request.is_answered:
            self._close()
            return
        if request not in self._requests:
            self._requests.append(request)
        request.refuse(refusal)
        self.advance()

    # A request's calls.

    def write(self, data: bytes) -> None:
        if self._output:
            data = b"".join([*self._output, data])
            self._output.clear()
        if self._sent_early:
            data, self._sent_early = data[self._sent_early :], 0
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_soon(self, data: bytes) -> None:
        """For streams: all the pieces of one loop turn leave in one system call."""
        if not self._output:
            self.edge.router.loop.call_soon(self._flush)
        self._output.append(data)

    def _flush(self) -> None:
        if self._output:
            self.write(self._output.pop())

    def answered(self, keep_alive: bool) -> None:
        request = self._requests.popleft()
        self.since = self.edge.now
        if not keep_alive or (self._has_eof and not self._requests):
            self._close(request.is_websocket)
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
        is_full = len(requests) > 1 or (self._reading is not None and self._reading.is_full())
        if is_full != self._is_read_paused and not self.transport.is_closing():
            self._is_read_paused, self.since = is_full, self.edge.now
            if is_full:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def reset(self) -> None:
        """End it so that the client sees an error, and what it has not read is not kept for it."""
        if not self.transport.is_closing():
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def _close(self, is_websocket: bool = False) -> None:
        """Close after what has been written, without a reset that could destroy it."""
        may_have_input = self._parser is None or self._reading or self._requests or self._target
        self._parser = self._reading = None
        self._requests.clear()
        self._flush()
        if self.transport.is_closing():
            return
        # TLS cannot close one direction, and a WebSocket's client waits for the end.
        can_half_close = self.transport.can_write_eof()
        if self._has_eof or not may_have_input or (is_websocket and not can_half_close):
            self.transport.close()
            return
        if can_half_close:
            self.transport.write_eof()
        self.advance()
        self._unparsed = 1
        self._linger(self.edge.now + self.edge.options.read_timeout_s)

    def _linger(self, deadline: float) -> None:
        had_input, self._unparsed = self._unparsed, 0
        if had_input and self.edge.now < deadline and not self.transport.is_closing():
            self.edge.router.loop.call_later(_LINGER_S, self._linger, deadline)
        else:
            self.transport.close()

    def _probe(self, step: int) -> None:
        """A client that has left answers any byte with a reset, so send one that is due anyway."""
        if not self._requests or self.transport.is_closing():
            return
        self._flush()
        request = self._requests[0]
        if _PROBES[step][1] and request.is_chunked:
            self.transport.write(b"0")  # Ahead of the next chunk's size.
        elif _PROBES[step][1] and not request.has_head:
            self.transport.write(_RESPONSE_BEGINS[self._sent_early :][:1])
            self._sent_early += 1
        if self.transport.is_closing() or self._socket_error():
            self.transport.abort()
        else:
            step = min(step + 1, len(_PROBES) - 1)
            self.edge.router.loop.call_later(_PROBES[step][0], self._probe, step)

    def _socket_error(self) -> int:
        sock: socket.socket = self.transport.get_extra_info("socket")
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    # The edge's calls.

    def close_when_idle(self) -> None:
        for request in self._requests:
            request.keep_alive = False
        if not self._requests:
            self._flush()
            self.transport.close()

    def check_deadlines(self, quiet_s: float) -> None:
        options, reading = self.edge.options, self._reading
        if unsent := self.transport.get_write_buffer_size():
            if unsent != self._unsent:  # It reads, however slowly.
                self._unsent, self.since = unsent, self.edge.now
            elif quiet_s > max(options.keep_alive_timeout_s, options.read_timeout_s):
                self.reset()
        elif self._is_read_paused or self._parser is None:
            return
        elif reading.awaits_client() if reading else (self._target and not self._requests):
            if quiet_s > options.read_timeout_s:
                limit = f"read_timeout_s is {options.read_timeout_s:g}"
                self._refuse(Refusal(408, f"The request arrived too slowly: {limit}."))
        elif not self._requests and quiet_s > (
            options.keep_alive_timeout_s or options.read_timeout_s
        ):
            self.transport.close()
