"""A request that asks for a WebSocket. Until the app accepts, it is an HTTP request like any."""

import contextlib
from typing import Any

from websockets.exceptions import InvalidHeaderValue, InvalidState, ProtocolError
from websockets.frames import DATA_OPCODES, CloseCode, Opcode
from websockets.frames import Frame as SocketFrame
from websockets.http11 import Request as Handshake
from websockets.server import ServerProtocol

from miniserve.exceptions import MiniserveError
from miniserve.proxy import http1_response_head as heads
from miniserve.proxy.client_side import Refusal
from miniserve.proxy.request import Request
from miniserve.wire import frames
from miniserve.wire.frames import CLOSE, DATA, DATA_OVERHEAD_BYTES, END
from miniserve.wire.link import Frame

MAX_MESSAGE_BYTES = 2**24
_PONG_BEGINS = 0x80 | Opcode.PONG


class WebSocket(Request):
    kind = frames.WEBSOCKET
    is_websocket = True
    _is_open = False
    _early = _pong = b""

    def inspect(self) -> None:
        super().inspect()
        self.keep_alive, self._has_ended = False, True
        limit = min(MAX_MESSAGE_BYTES, self._connection.edge.options.max_body_bytes)
        self._protocol = ServerProtocol(max_size=limit)
        self._message = bytearray()
        self._is_text = False
        # The library checks only the headers of the handshake. The app gets them all.
        own = [
            pair for pair in self._headers if pair[0].startswith((b"sec-websocket-", b"upgrade"))
        ]
        lines = [b"GET / HTTP/1.1", b"connection: upgrade", *(b"%b: %b" % pair for pair in own)]
        self._protocol.receive_data(b"\r\n".join([*lines, b"", b""]))
        events = self._protocol.events_received()
        if not events or not isinstance(events[0], Handshake):
            raise Refusal(400, "Malformed WebSocket handshake.")
        self._acceptance = self._protocol.accept(events[0])
        if self._acceptance.status_code != 101:
            raise Refusal(400, f"Malformed WebSocket handshake: {self._protocol.handshake_exc}.")

    def awaits_client(self) -> bool:
        return False

    def add_body(self, piece: bytes) -> None:
        if self.is_answered:
            return
        if not self._is_open:
            self._early += piece
            self._held = len(self._early)
        else:
            self._protocol.receive_data(piece)
            for event in self._protocol.events_received():
                try:
                    if isinstance(event, SocketFrame) and event.opcode in DATA_OPCODES:
                        self._collect(event)
                except UnicodeDecodeError:
                    self._protocol.fail(CloseCode.INVALID_DATA, "A text message was not UTF-8.")
                    break
            self._forward_body()
            self._flush()
        self._connection.advance()

    def _collect(self, fragment: SocketFrame) -> None:
        if fragment.opcode is not Opcode.CONT:
            self._is_text = fragment.opcode is Opcode.TEXT
        self._message += fragment.data
        if fragment.fin:
            data, self._message = self._message, bytearray()
            self._body.append(message := data.decode() if self._is_text else data)
            self._held += len(message) + DATA_OVERHEAD_BYTES

    def _send_piece(self, piece: Any) -> None:
        self.send(frames.make_data(self.id, piece, True))

    def receive(self, frame: Frame) -> None:
        kind = frame[frames.KIND]
        if self.is_answered:
            return
        if kind == frames.HEAD and frames.read_head(frame)[0] == 101 and not self.has_head:
            self._accept(frames.read_head(frame)[1])
        elif kind == CLOSE:
            self._close(*frames.read_close(frame), 403)
        elif kind == DATA and self._is_open:
            message, _ = frames.read_data(frame)
            with contextlib.suppress(InvalidState):  # The client has begun to close.
                if isinstance(message, str):
                    self._protocol.send_text(message.encode())
                else:
                    self._protocol.send_binary(message)
            self._owed += len(message) + DATA_OVERHEAD_BYTES
            self._flush()
            self.grant_credit()
        elif kind == DATA and not self.has_head:
            self._give_up(500, "Internal Server Error")
        else:
            super().receive(frame)

    def _accept(self, headers: frames.Headers) -> None:
        try:
            heads.check(headers)
            for name, value in [*headers, (b"x-request-id", self.request_id.encode("latin-1"))]:
                self._acceptance.headers[name.decode()] = value.decode("latin-1")
        except (ValueError, InvalidHeaderValue) as error:
            self._cannot_send(error)
            return
        if self._timer:
            self._timer.cancel()  # The request timeout covers only the handshake.
        self.status, self.has_head, self._is_open, self._held = 101, True, True, 0
        self._protocol.send_response(self._acceptance)
        self.add_body(self._early)

    def finish(self, kind: int, result: Any) -> None:
        if self._is_open:
            self._close(CloseCode.NORMAL_CLOSURE if kind == END else CloseCode.INTERNAL_ERROR)
        else:
            super().finish(kind, result)

    def fail(self, error: MiniserveError) -> None:
        if self._is_open and isinstance(error, frames.FrameError):
            self._close(CloseCode.INTERNAL_ERROR)
        elif self._is_open:
            self._close(CloseCode.SERVICE_RESTART, "The replica has stopped.")
        else:
            super().fail(error)

    def abandon(self) -> None:
        if not self._is_open:
            super().abandon()
        elif not self.is_answered:
            self._tell_app()
            self._close_books()

    def _close(self, code: int, reason: str = "", status: int = 500) -> None:
        if not self._is_open:
            self._respond(status, (), b"")
            self._tell_app()
        elif not self.is_answered:
            try:
                self._protocol.send_close(code, reason.encode()[:123].decode(errors="ignore"))
            except (InvalidState, ProtocolError):
                self._protocol.fail(CloseCode.INTERNAL_ERROR)
            self._flush()

    def grant_credit(self) -> None:
        if self._pong and not self._connection.is_write_paused:
            self._connection.write_soon(self._pong)
            self._pong = b""
        super().grant_credit()

    def _flush(self) -> None:
        for data in filter(None, self._protocol.data_to_send()):
            # A client that pings and does not read is owed only the last pong (RFC 6455, 5.5.3).
            if data[0] == _PONG_BEGINS and self._connection.is_write_paused:
                self._pong = data
            else:
                self._connection.write_soon(data)
        if self._protocol.close_sent and not self.is_answered:
            self._tell_app()
            self._end()

    def _tell_app(self) -> None:
        self._credit = 2**62  # What the client sent before it closed still arrives.
        self._forward_body()
        close = self._protocol.close_rcvd or self._protocol.close_sent
        code, reason = (int(close.code), close.reason) if close else (1006, "")
        self.send(frames.make_close(self.id, code, reason))
