"""A request's way out: the replica's frames, or an error, become one HTTP response."""

import logging
from abc import abstractmethod
from asyncio import TimerHandle
from typing import TYPE_CHECKING, Any

from miniserve.exceptions import BackPressureError, MiniserveError, ReplicaDiedError
from miniserve.proxy import http1_response_head as heads
from miniserve.routing.call import Call
from miniserve.wire import frames
from miniserve.wire.frames import (
    CREDIT,
    DATA,
    DATA_OVERHEAD_BYTES,
    END,
    HEAD,
    KIND,
    WHOLE,
    WINDOW_BYTES,
    FrameError,
    Headers,
)
from miniserve.wire.link import Frame
from miniserve.wire.responses import CALLEE_UNAVAILABLE, TEXT

if TYPE_CHECKING:
    from miniserve.proxy.http1 import Connection
    from miniserve.proxy.state import Mount

_RETRY: Headers = (*TEXT, (b"retry-after", b"1"))
# How long a body that the client has no more use for, as after HEAD, may run on.
_SURPLUS_S = 1.0

log = logging.getLogger("miniserve")


class Responder(Call):
    """The half of a request that answers it."""

    method: bytes
    target: bytes
    request_id: str
    keep_alive: bool
    _connection: "Connection"
    _version: str
    mount: "Mount | None" = None
    has_head = is_chunked = is_answered = False

    _expects_continue = _drops_body = False
    _timer: TimerHandle | None = None
    _remaining: int | None = None
    """What is left of a streamed body's Content-Length."""
    _owed = 0
    """Bytes written for which the replica has had no credit yet."""

    def receive(self, frame: Frame) -> None:
        kind = frame[KIND]
        if self.is_answered:
            if kind == DATA and not frames.read_data(frame)[1] and self._timer:
                self._timer.cancel()  # The body has ended. What runs now is a background task.
            elif kind == HEAD:  # It has outlived its client.
                self._limit_surplus()
        elif kind == DATA:
            self._write_body(*frames.read_data(frame))
        elif kind == WHOLE:
            self._respond(*frames.read_whole(frame))
        elif kind == HEAD:
            if text := self._head(*frames.read_head(frame), None):
                self._connection.write_soon(text)
                if self._drops_body or self._remaining == 0:
                    self._end_before_the_handler()
        elif kind == CREDIT:
            self._take_credit(frames.read_credit(frame))

    def finish(self, kind: int, result: Any) -> None:
        if self.is_answered:
            return
        if kind == END and result is not None:
            self._respond(*result)
        elif result == 503:
            self._give_up(503, CALLEE_UNAVAILABLE)
        else:
            if kind == END:
                log.error("%s The handler ended before its response did.", self.request_id)
            self._give_up(500, "Internal Server Error")

    def fail(self, error: MiniserveError) -> None:
        if isinstance(error, ReplicaDiedError | FrameError):
            self._give_up(502, str(error))
        elif isinstance(error, BackPressureError):
            self._give_up(503, str(error))
        else:  # Its text may hold the constructor's exception, which is not for clients.
            self._give_up(503, "The deployment is unavailable. `miniserve status` says why.")

    def grant_credit(self) -> None:
        if self._owed >= WINDOW_BYTES // 4 and not self._connection.is_write_paused:
            self.send(frames.make_credit(self.id, self._owed))
            self._owed = 0

    @abstractmethod
    def _take_credit(self, size: int) -> None:
        """The replica will take this much more of the request's body."""

    def _give_up(self, status: int, text: str) -> None:
        if self.is_answered:
            return
        if self.has_head:
            # Too late for a status. A connection that ends early tells the client the same.
            self.status, self.keep_alive = status, False
            if not self.is_chunked and self._remaining is None:
                self._connection.reset()
            self._end()
        else:
            self._respond(status, _RETRY if status == 503 else TEXT, text.encode())
        self.cancel()

    def _cannot_send(self, error: Exception) -> None:
        log.error("%s The response cannot be sent: %s.", self.request_id, error)
        self._give_up(500, "Internal Server Error")

    def _respond(self, status: int, headers: Headers, body: bytes) -> None:
        # An app that leaves the body out for HEAD has not said that a GET's would be empty.
        length = len(body) if body or self.method != b"HEAD" else None
        if text := self._head(status, headers, length):
            self._connection.write(text if self._drops_body else text + body)
            self._end()

    def _head(self, status: int, headers: Headers, length: int | None) -> bytes | None:
        """`length` is None for a stream. If the head cannot be sent, it answers 500 instead."""
        try:
            text, declared, closes, has_request_id = heads.render(status, headers)
        except ValueError as error:
            self._cannot_send(error)
            return None
        self.status, self.has_head = status, True
        is_bodiless = status in (204, 304)
        if is_bodiless or self.method == b"HEAD":
            self._drops_body = True
        if length is None or (declared is not None and self._drops_body):
            self._remaining = length = declared
        if length is not None and not is_bodiless:
            framing = b"content-length: %d\r\n" % length
        elif self._drops_body:
            framing = b""
        elif self._version == "1.1":
            framing, self.is_chunked = b"transfer-encoding: chunked\r\n", True
        else:
            framing, self.keep_alive = b"", False
        # A client that still waits for "100 Continue" may or may not send its body next.
        if closes or self._expects_continue or not self.keep_alive:
            framing, self.keep_alive = framing + b"connection: close\r\n", False
        elif self._version == "1.0":
            framing += b"connection: keep-alive\r\n"
        if self.request_id and not has_request_id:
            framing += b"x-request-id: %b\r\n" % self.request_id.encode("latin-1")
        return b"".join((text, self._connection.edge.date, framing, b"\r\n"))

    def _write_body(self, data: bytes, more: bool) -> None:
        size, write = len(data), self._connection.write_soon
        if self.is_chunked:
            if size:
                write(b"%x\r\n%b\r\n" % (size, data))
            if not more:
                write(b"0\r\n\r\n")
        else:
            if self._remaining is not None:
                self._remaining -= size
                if self._remaining < 0 or (self._remaining and not more):
                    return self._cannot_send(ValueError("the body differs from its Content-Length"))
            write(data)
            if more and self._remaining == 0:
                return self._end_before_the_handler()
        self._owed += size + DATA_OVERHEAD_BYTES
        return self.grant_credit() if more else self._end()

    def _end_before_the_handler(self) -> None:
        """The client has all that it will get, and may now leave without cancelling anything."""
        self._end()
        self._limit_surplus()

    def _limit_surplus(self) -> None:
        """A stream that nobody reads must not keep its slot for ever."""
        self.send(frames.make_credit(self.id, self._owed))
        self._timer = self._connection.edge.router.loop.call_later(_SURPLUS_S, self.cancel)

    def _end(self) -> None:
        self._close_books()
        self._connection.answered(self.keep_alive)

    def _close_books(self) -> None:
        self.is_answered = True
        if self._timer:
            self._timer.cancel()
        if access_log := self._connection.edge.access_log:
            access_log.record(self)
