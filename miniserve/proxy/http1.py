"""One client's HTTP/1.1 connection: parsing, the order of pipelined requests, and deadlines.

The connection feeds its input to httptools, which calls the `on_` methods below. Each complete
head becomes a `Request`, with an `Http1Response` as its client side. There is no task for a
request: everything happens in callbacks.

A client may pipeline, which is to send a request before the previous one is answered. Only the
first unanswered request runs. Reading pauses while a second one waits, and while a request holds
as much of its body as it may.

A connection is in one of these states. Each deadline counts from `last_progress`.

    State          Recognised by                 Deadline                         At the deadline
    idle           none of the others            keep_alive_timeout_s [1]         close
    reading head   `_target`, no `_requests`     read_timeout_s for all of it     408 and close
    reading body   `_reading`                    read_timeout_s for a piece [2]   408 and close
    responding     `_requests`                   only the request's own timeout
    WebSocket      `_reading`, no `_parser`      none
    closing        no `_reading`, no `_parser`   see `LingeringClose`

    [1] If that is 0, keep-alive is off, and a new connection has read_timeout_s.
    [2] Not while the client waits for the proxy: reading is paused, or "100 Continue" is due.

The usual cycle is idle, reading head, reading body, responding, idle. A streamed body is still
being read while its response is sent. Bad input stops the parser in any state. The requests before
it are answered first, then the refusal is sent, and then the connection closes.

One more deadline holds in every state. If output is waiting and the client reads none of it for
the longer of the two timeouts, the connection is reset.

A connection beyond `max_connections` has a short time to send its first head. The path then decides
whether it takes the place of another connection or gets 503: see `connection_shares.py`.
"""

import asyncio
from collections import deque
from typing import cast

import httptools

from miniserve.proxy.client_side import RequestRefusedError
from miniserve.proxy.closing import EofProbe, LingeringClose, reset_connection
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.forwarded import Origin
from miniserve.proxy.http1_request_head import (
    admit_request,
    asks_for_websocket,
    head_size,
    head_without_upgrade,
)
from miniserve.proxy.http1_response import Http1Response
from miniserve.proxy.request import Request
from miniserve.proxy.state import ProxyState
from miniserve.proxy.writer import Writer

# A connection beyond the limit holds a file descriptor for this long if it sends nothing.
_OVER_LIMIT_HEAD_TIMEOUT_S = 1.0


class Connection(asyncio.Protocol):
    """Reads requests from one client, and runs them one at a time in order."""

    # Set by `connection_made`.
    writer: Writer
    _transport: asyncio.Transport
    _origin: Origin
    _is_tls: bool

    def __init__(self, proxy: ProxyState, connections: ConnectionSet) -> None:
        self.connections = connections
        self.last_progress = 0.0
        """When the connection last made progress, by the coarse clock of `connections`."""
        self.latest_path = b""
        self._proxy = proxy
        self._over_limit_timer: asyncio.TimerHandle | None = None
        """Set while a connection beyond the limit waits for its first head."""
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once no further request will be read."""

        # The head that is being read. The parser does not report its size, so it has two bounds.
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_min_bytes = 0
        """The size of the reads since the last one that ended a head or held part of a body."""
        self._head_max_bytes = 0
        """The size of all reads that hold part of this head."""
        self._head_to_replay = b""
        """The head of a request whose upgrade is declined. See `_continue_after_upgrade`."""

        self._requests: deque[Request[Http1Response]] = deque()
        """The unanswered requests, in order."""
        self._reading: Request[Http1Response] | None = None
        """The request whose body is being read. It may already be answered."""
        self._is_read_paused = False
        self._is_advancing = False
        self._has_eof = False
        self._unsent_bytes = 0
        """The size of the transport's write buffer at the last check of the deadlines."""
        self._lingering_close: LingeringClose | None = None

    # Called by the transport.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.writer = Writer(self._transport)
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        scheme = "https" if self._is_tls else "http"
        client = _host_and_port(transport, "peername")
        server = _host_and_port(transport, "sockname")
        self._origin = (scheme, client, server)
        if not self.connections.add(self):
            self._over_limit_timer = self._proxy.router.loop.call_later(
                _OVER_LIMIT_HEAD_TIMEOUT_S, self._on_silence_over_limit
            )

    def connection_lost(self, error: Exception | None) -> None:
        self.connections.discard(self)
        self._parser = None
        self._reading = None
        unanswered = self._requests
        self._requests = deque()
        for request in unanswered:
            request.on_disconnect()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            if self._reading:
                self._reading.add_body(data)  # A WebSocket's bytes.
            elif self._lingering_close:
                self._lingering_close.had_input = True
            return

        self._head_min_bytes += len(data)
        if self._target:
            # More of a head is not progress, or a client could send one byte at a time for ever.
            self._head_max_bytes += len(data)
        else:
            self._head_max_bytes = len(data)
            if not self.writer.is_paused:
                self.last_progress = self.connections.now
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._continue_after_upgrade(memoryview(data)[upgrade.args[0] :])
            if self._head_min_bytes and self._head_min_bytes > self._proxy.options.max_header_bytes:
                raise self._head_too_large()
        except httptools.HttpParserCallbackError as error:
            # The parser wraps what the `on_` methods raise.
            if not isinstance(error.__context__, RequestRefusedError):
                raise
            self._refuse(error.__context__)
        except httptools.HttpParserError as error:
            self._refuse(RequestRefusedError(400, f"Malformed request: {error}."))
        except RequestRefusedError as refusal:
            self._refuse(refusal)
        self.advance()

    def eof_received(self) -> bool:
        """Return True, which keeps the transport open, if the client may still await an answer."""
        self._has_eof = True
        if self._reading or not self._requests or self._is_tls:
            self.writer.flush()
            return False
        probe = EofProbe(self._transport, self._send_probe_byte)
        if self._requests[0].link is None:
            probe.run_step()  # At once, so that no replica begins a request whose client has left.
        else:
            probe.schedule_step()
        return True

    def _send_probe_byte(self) -> None:
        if self._requests:
            self._requests[0].client_side.send_probe_byte()

    def pause_writing(self) -> None:
        self.writer.is_paused = True
        self.last_progress = self.connections.now

    def resume_writing(self) -> None:
        self.writer.is_paused = False
        self.last_progress = self.connections.now
        if self._requests:
            self._requests[0].grant_credit()
        self.advance()

    # Called by the parser.

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        method = parser.get_method()
        version = parser.get_http_version()
        target = self._target
        headers = self._headers
        self._target = b""
        self._headers = []
        self._head_min_bytes = 0

        options = self._proxy.options
        limit = options.max_header_bytes
        if self._head_max_bytes > limit and head_size(method, target, headers) > limit:
            raise self._head_too_large()

        request_class: type[Request[Http1Response]] = Request
        is_websocket = False
        if parser.should_upgrade():
            if method == b"CONNECT":
                raise RequestRefusedError(405, "CONNECT is not served.")
            if not asks_for_websocket(method, version, headers):
                self._head_to_replay = head_without_upgrade(method, target, version, headers)
                return
            # Imported here, so that a proxy with no WebSocket clients never loads the library.
            from miniserve.proxy.websocket import WebSocketRequest

            request_class = WebSocketRequest
            is_websocket = True

        keep_alive = parser.should_keep_alive() and self._proxy.keeps_alive
        response = Http1Response(self, method, version, keep_alive, is_websocket)
        request = request_class(
            self._proxy, response, method, target, version, headers, self._origin
        )
        self._reading = request
        admit_request(request)
        self.latest_path = request.path_and_query
        if self._over_limit_timer:
            self._over_limit_timer.cancel()
            self._over_limit_timer = None
            if not self.connections.make_room_for(self):
                raise self._too_many_connections()
        self._requests.append(request)

    def on_body(self, piece: bytes) -> None:
        request = self._reading
        assert request is not None
        self._head_min_bytes = 0
        request.client_side.expects_continue = False
        request.add_body(piece)

    def on_message_complete(self) -> None:
        if self._headers:
            self._headers = []  # Trailers are dropped.
        request = self._reading
        if request and not request.client_side.is_websocket:
            self._reading = None
            self._head_min_bytes = 0
            request.client_side.expects_continue = False
            request.end_body()

    def _continue_after_upgrade(self, unparsed: memoryview) -> None:
        """Handle the input after a head that asks for an upgrade, where the parser stops.

        The parser skips the body of such a request. So if the upgrade is declined, a new parser
        reads the head again without its Upgrade header, and then the input that follows.
        """
        while self._head_to_replay:
            head = self._head_to_replay
            self._head_to_replay = b""
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(head)
            try:
                self._parser.feed_data(unparsed)
                return
            except httptools.HttpParserUpgrade as upgrade:
                unparsed = unparsed[upgrade.args[0] :]
        # The upgrade is to a WebSocket, which gets all further input.
        assert self._reading is not None
        self._parser = None
        self._reading.add_body(bytes(unparsed))

    def _head_too_large(self) -> RequestRefusedError:
        limit = f"max_header_bytes is {self._proxy.options.max_header_bytes}"
        return RequestRefusedError(431, f"The headers are too large: {limit}.")

    # The pipeline.

    def advance(self) -> None:
        """Start the first request if it is ready, and pause or resume reading."""
        if self._is_advancing:
            return  # Re-entered by a request that was answered at once. The outer call goes on.
        requests = self._requests
        self._is_advancing = True
        while requests and not self.writer.is_paused:
            request = requests[0]
            request.start_if_ready()
            if not request.is_answered:
                break
        self._is_advancing = False

        reading = self._reading
        should_pause = len(requests) > 1 or (reading is not None and reading.is_buffer_full())
        if should_pause != self._is_read_paused and not self._transport.is_closing():
            self._is_read_paused = should_pause
            self.last_progress = self.connections.now
            if should_pause:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def on_response_end(self, response: Http1Response) -> None:
        """The first request is answered. Go on to the next one, or close."""
        self._requests.popleft()
        self.last_progress = self.connections.now
        if not response.keep_alive or (self._has_eof and not self._requests):
            self._close(response.is_websocket)
        elif self._requests or self._is_read_paused:
            self.advance()

    def _refuse(self, refusal: RequestRefusedError) -> None:
        """Stop parsing. Send the refusal after the earlier responses, and then close."""
        request = self._reading or self._placeholder_request()
        self._reading = None
        self._parser = None
        if request.is_answered:
            self._close()
            return
        if request not in self._requests:
            self._requests.append(request)
        request.client_side.keep_alive = False
        request.refuse(refusal)
        self.advance()

    def _placeholder_request(self) -> Request[Http1Response]:
        """A request to carry a refusal when no complete head has been read. It has no id."""
        response = Http1Response(self, b"GET", "1.1", keep_alive=False, is_websocket=False)
        request = Request(self._proxy, response, b"GET", b"", "1.1", [], self._origin)
        request.request_id = b""
        return request

    # The limit on connections.

    def closing_cost(self) -> tuple[int, float]:
        """Idle connections come first, then queued requests, and the newest of each kind first."""
        if not self._requests:
            return 0, -self.last_progress
        request = self._requests[0]
        if request.link is None:
            return 1, -request.arrived_at
        return 2, -request.arrived_at

    def give_up_place(self) -> None:
        """Close, for the sake of another application. A request that has begun is finished."""
        self.close_when_idle()
        if self._requests and self._requests[0].link is None:
            self._requests[0].refuse(self._too_many_connections())
            self.advance()  # Sends the refusal if the request has not started.

    def _on_silence_over_limit(self) -> None:
        if self._parser is not None:
            self._refuse(self._too_many_connections())

    def _too_many_connections(self) -> RequestRefusedError:
        limit = f"max_connections is {self._proxy.options.max_connections}"
        return RequestRefusedError(503, f"Too many connections: {limit}.")

    # Closing and deadlines.

    def _close(self, is_websocket: bool = False) -> None:
        """Close after what has been written, without a reset that could destroy it."""
        is_busy = bool(self._reading or self._requests or self._target)
        may_have_input = is_busy or self._parser is None
        self._parser = None
        self._reading = None
        self._requests.clear()
        self.writer.flush()
        if self._transport.is_closing():
            return

        # TLS cannot close one direction only, and a WebSocket's client waits for the server's EOF.
        can_half_close = self._transport.can_write_eof()
        if self._has_eof or not may_have_input or (is_websocket and not can_half_close):
            self._transport.close()
            return
        if can_half_close:
            self._transport.write_eof()
        self.advance()  # Resumes reading.
        self._lingering_close = LingeringClose(self._transport, self._proxy.options.read_timeout_s)

    def close_after_response(self) -> None:
        """Close after the current response, if there is one."""
        for request in self._requests:
            request.client_side.keep_alive = False

    def close_when_idle(self) -> None:
        """Close now if no request is unanswered, and otherwise after the current response."""
        self.close_after_response()
        if not self._requests:
            self.writer.flush()
            self._transport.close()

    def check_deadlines(self, stalled_s: float) -> None:
        """Apply the deadlines in the module's docstring, after `stalled_s` without progress."""
        options = self._proxy.options
        unsent_bytes = self._transport.get_write_buffer_size()
        if unsent_bytes:
            if unsent_bytes != self._unsent_bytes:  # The client is reading, however slowly.
                self._unsent_bytes = unsent_bytes
                self.last_progress = self.connections.now
            elif stalled_s > max(options.keep_alive_timeout_s, options.read_timeout_s):
                reset_connection(self._transport)
        elif self._is_read_paused or self._parser is None:
            return
        elif self._is_input_due():
            if stalled_s > options.read_timeout_s:
                limit = f"read_timeout_s is {options.read_timeout_s:g}"
                self._refuse(RequestRefusedError(408, f"The request arrived too slowly: {limit}."))
        elif not self._requests:
            idle_timeout_s = options.keep_alive_timeout_s or options.read_timeout_s
            if stalled_s > idle_timeout_s:
                self._transport.close()

    def _is_input_due(self) -> bool:
        """Whether the client has begun a request, and has no reason to wait with the rest."""
        if self._reading:
            return not self._reading.client_side.expects_continue
        return bool(self._target) and not self._requests


def _host_and_port(transport: asyncio.BaseTransport, name: str) -> tuple[str, int] | None:
    address = transport.get_extra_info(name)
    if not address:
        return None  # The client has already left.
    host, port = address[:2]  # An IPv6 address has two more fields.
    if "." in host:
        host = host.removeprefix("::ffff:")  # That is how a socket for both families shows IPv4.
    return host, port
