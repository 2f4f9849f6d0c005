"""A request that asks for a WebSocket: the handshake, and then messages in both directions.

Until the application accepts, it is an HTTP request like any other. It waits in the same queue, and
an error or a denial is an HTTP response. After that, each whole message from the client is a piece
of the request's body, and each DATA frame from the replica is a message to the client. Both use
the flow control of `Request`.

The `websockets` library parses and builds the WebSocket's bytes. It does no I/O itself.
"""

import contextlib
from typing import Any

from websockets.exceptions import InvalidHeaderValue, InvalidState, ProtocolError
from websockets.frames import DATA_OPCODES, CloseCode, Opcode
from websockets.frames import Frame as Fragment
from websockets.http11 import Request as HandshakeRequest
from websockets.http11 import Response as HandshakeResponse
from websockets.server import ServerProtocol

from miniserve.exceptions import MiniserveError
from miniserve.proxy.client_side import RequestRefusedError
from miniserve.proxy.http1_response import Http1Response
from miniserve.proxy.http1_response_head import validate_headers
from miniserve.proxy.request import Request
from miniserve.proxy.websocket_keepalive import Keepalive
from miniserve.wire import frames
from miniserve.wire.frames import DATA_OVERHEAD_BYTES, Headers
from miniserve.wire.link import Frame

MAX_MESSAGE_BYTES = 2**24
"""A message is held whole in memory, so it has this limit as well as `max_body_bytes`."""
_SWITCHING_PROTOCOLS = 101
_MAX_CLOSE_REASON_BYTES = 123  # A control frame holds 125 bytes, and the close code takes two.
_PONG_FIRST_BYTE = 0x80 | Opcode.PONG  # The high bit marks a frame as final.
_UNLIMITED_CREDIT = 2**62


class WebSocketRequest(Request[Http1Response]):
    """A WebSocket on an HTTP/1.1 connection. It is answered when the WebSocket closes."""

    frame_kind = frames.WEBSOCKET

    _is_accepted = False
    _early_input = b""
    """What the client sent after its handshake, before the application accepted."""
    _is_text_message = False
    _delayed_pong = b""
    _keepalive: Keepalive
    """Set when the application accepts."""

    # The handshake.

    def admit(self, declared_size: int, must_stream: bool) -> None:
        super().admit(declared_size, must_stream)
        self.client_side.keep_alive = False
        self._has_body_ended = True  # The handshake has no body to wait for.
        max_size = min(MAX_MESSAGE_BYTES, self._proxy.options.max_body_bytes)
        self._protocol = ServerProtocol(max_size=max_size)
        self._handshake_response = self._check_handshake()
        self._partial_message = bytearray()

    def _check_handshake(self) -> HandshakeResponse:
        """Return the response that would accept the handshake. Raises RequestRefusedError."""
        # The library is shown only the handshake's own headers. The application gets them all.
        lines = [b"GET / HTTP/1.1\r\n", b"connection: upgrade\r\n"]
        for name, value in self.headers:
            if name.startswith((b"sec-websocket-", b"upgrade")):
                lines.append(b"%b: %b\r\n" % (name, value))
        lines.append(b"\r\n")
        self._protocol.receive_data(b"".join(lines))

        events = self._protocol.events_received()
        if not events or not isinstance(events[0], HandshakeRequest):
            raise RequestRefusedError(400, "Malformed WebSocket handshake.")
        response = self._protocol.accept(events[0])
        if response.status_code != _SWITCHING_PROTOCOLS:
            reason = self._protocol.handshake_exc
            raise RequestRefusedError(400, f"Malformed WebSocket handshake: {reason}.")
        return response

    def _accept(self, headers: Headers) -> None:
        """Complete the handshake, with the headers that the application adds."""
        try:
            validate_headers(headers)
            for name, value in (*headers, (b"x-request-id", self.request_id)):
                self._handshake_response.headers[name.decode()] = value.decode("latin-1")
        except (ValueError, InvalidHeaderValue) as error:
            self._answer_unsendable(error)
            return
        if self._timer:
            self._timer.cancel()  # The request's timeout covers only the handshake.
        self.status = _SWITCHING_PROTOCOLS
        self.client_side.has_sent_head = True
        self._is_accepted = True
        self._buffered_bytes = 0
        self._keepalive = Keepalive(self._proxy, self._send_ping, self._is_held_up, self._drop)
        self._protocol.send_response(self._handshake_response)
        self.add_body(self._early_input)

    # From the client to the replica.

    def add_body(self, piece: bytes) -> None:
        """Take the next bytes from the client's socket."""
        if self.is_answered:
            return
        if self._is_accepted:
            self._keepalive.on_input()
            self._parse_messages(piece)
            self._forward_buffer()
            self._flush()
        else:
            self._early_input += piece
            self._buffered_bytes = len(self._early_input)
        self.client_side.connection.advance()

    def _parse_messages(self, data: bytes) -> None:
        self._protocol.receive_data(data)
        try:
            for event in self._protocol.events_received():
                if not isinstance(event, Fragment):
                    continue
                if event.opcode in DATA_OPCODES:
                    self._add_fragment(event)
                elif event.opcode is Opcode.PONG:
                    self._keepalive.on_pong(bytes(event.data))
        except UnicodeDecodeError:
            self._protocol.fail(CloseCode.INVALID_DATA, "A text message was not UTF-8.")

    def _add_fragment(self, fragment: Fragment) -> None:
        """Join the fragments of a message, and buffer the message once it is whole."""
        if fragment.opcode is not Opcode.CONT:
            self._is_text_message = fragment.opcode is Opcode.TEXT
        self._partial_message += fragment.data
        if not fragment.fin:
            return
        data = self._partial_message
        self._partial_message = bytearray()
        message = data.decode() if self._is_text_message else data
        self._buffer.append(message)
        self._buffered_bytes += len(message) + DATA_OVERHEAD_BYTES

    def _data_frame(self, piece: Any, has_more: bool) -> Frame:
        return frames.make_data(self.id, piece, True)  # Only a CLOSE frame ends the messages.

    # From the replica to the client.

    def receive(self, frame: Frame) -> None:
        if self.is_answered:
            return
        kind = frame[frames.KIND]
        has_sent_head = self.client_side.has_sent_head
        if kind == frames.HEAD and not has_sent_head:
            status, headers = frames.read_head(frame)
            if status == _SWITCHING_PROTOCOLS:
                self._accept(headers)
            else:
                self._send_head(status, headers)  # The application denies, with its own response.
        elif kind == frames.CLOSE and self._is_accepted:
            self._close(*frames.read_close(frame))
        elif kind == frames.CLOSE:
            self._answer(403, (), b"")  # ASGI's rule for a close that comes before the accept.
            self._send_close_to_replica()
        elif kind == frames.DATA and self._is_accepted:
            message, _ = frames.read_data(frame)
            self._send_message(message)
        elif kind == frames.DATA and not has_sent_head:
            self._answer_error(500, "Internal Server Error")
        else:
            super().receive(frame)  # Credit, or the rest of a denial.

    def _send_message(self, message: str | bytes) -> None:
        with contextlib.suppress(InvalidState):  # The client has begun to close.
            if isinstance(message, str):
                self._protocol.send_text(message.encode())
            else:
                self._protocol.send_binary(message)
        self._credit_owed += len(message) + DATA_OVERHEAD_BYTES
        self._keepalive.sent_bytes += len(message)
        self._flush()
        self.grant_credit()

    def grant_credit(self) -> None:
        if self._delayed_pong and not self.client_side.is_congested():
            self.client_side.connection.writer.write_soon(self._delayed_pong)
            self._delayed_pong = b""
        super().grant_credit()

    def _flush(self) -> None:
        """Write what the library has produced, and end the request if that includes a close."""
        writer = self.client_side.connection.writer
        for data in self._protocol.data_to_send():
            if not data:
                continue  # The library's request for an EOF, which ending the response fulfils.
            if data[0] == _PONG_FIRST_BYTE and writer.is_paused:
                # A client that pings and does not read gets only the last pong (RFC 6455, 5.5.3).
                self._delayed_pong = data
            else:
                writer.write_soon(data)
        if self._protocol.close_sent and not self.is_answered:
            self._send_close_to_replica()
            self._end_response()

    # Called by the keepalive.

    def _send_ping(self, payload: bytes) -> None:
        if not self.client_side.is_congested():  # Pings would pile up behind the unread output.
            self._protocol.send_ping(payload)
            self._flush()

    def _is_held_up(self) -> bool:
        """Whether backpressure keeps a ping from reaching the client, or a pong from being read."""
        return self.client_side.is_congested() or self.is_buffer_full()

    def _drop(self) -> None:
        self._protocol.fail(CloseCode.INTERNAL_ERROR, "keepalive ping timeout")
        self._flush()

    # Closing.

    def finish(self, kind: int, result: Any) -> None:
        if not self._is_accepted:
            super().finish(kind, result)
        elif kind == frames.END:
            self._close(CloseCode.NORMAL_CLOSURE)
        else:
            self.has_hidden_error = not self.is_answered
            self._close(CloseCode.INTERNAL_ERROR)

    def fail(self, error: MiniserveError) -> None:
        if not self._is_accepted:
            super().fail(error)
        elif isinstance(error, frames.FrameError):
            self._close(CloseCode.INTERNAL_ERROR)
        else:
            self._close(CloseCode.SERVICE_RESTART, "The replica has stopped.")

    def on_disconnect(self) -> None:
        if not self._is_accepted:
            super().on_disconnect()
        elif not self.is_answered:
            self._send_close_to_replica()
            self._mark_answered()

    def _close(self, code: int, reason: str = "") -> None:
        """Close an accepted WebSocket from the server's side."""
        if self.is_answered:
            return
        short_reason = reason.encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
        try:
            self._protocol.send_close(code, short_reason)
        except (InvalidState, ProtocolError):
            self._protocol.fail(CloseCode.INTERNAL_ERROR)
        self._flush()

    def _send_close_to_replica(self) -> None:
        """Deliver the client's remaining messages to the application, and then the close code."""
        self._credit = _UNLIMITED_CREDIT
        self._forward_buffer()
        close = self._protocol.close_rcvd or self._protocol.close_sent
        if close:
            self.send(frames.make_close(self.id, int(close.code), close.reason))
        else:
            self.send(frames.make_close(self.id, int(CloseCode.ABNORMAL_CLOSURE), ""))

    def _mark_answered(self) -> None:
        if self._is_accepted:
            self._keepalive.stop()
        super()._mark_answered()
