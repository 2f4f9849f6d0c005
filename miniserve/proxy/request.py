"""A request's way in: the headers that concern the proxy, its route, and its body."""

import logging
from abc import abstractmethod
from asyncio import TimerHandle
from collections import deque
from itertools import product
from time import monotonic
from typing import TYPE_CHECKING, Any

import orjson

from miniserve.exceptions import BackPressureError, MiniserveError, ReplicaDiedError
from miniserve.proxy import forwarded
from miniserve.proxy import http1_response_head as heads
from miniserve.proxy.client_side import Refusal
from miniserve.proxy.http1_request_head import _origin_form
from miniserve.proxy.prefixes import Mount
from miniserve.routing.call import Call
from miniserve.wire import frames
from miniserve.wire.frames import (
    CREDIT,
    DATA,
    DATA_OVERHEAD_BYTES,
    END,
    HEAD,
    HTTP,
    KIND,
    WHOLE,
    WINDOW_BYTES,
    FrameError,
    Headers,
)
from miniserve.wire.link import Frame, inline_or_blob
from miniserve.wire.responses import CALLEE_UNAVAILABLE, JSON, TEXT

if TYPE_CHECKING:
    from miniserve.proxy.http1 import Connection

BUFFER_BYTES = 2**16
"""A body up to this size is read whole before it takes a slot. A larger one streams."""

_MODEL_HEADERS = [b"serve%cmultiplexed%cmodel%cid" % joints for joints in product(b"_-", repeat=3)]
_UNUSUAL = {
    *_MODEL_HEADERS,
    b"transfer-encoding",
    b"expect",
    b"x-request-timeout-seconds",
    b"x-request-disconnect-disabled",
}
_FRAGMENT_MARK = ord("#")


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


class Request(Responder):
    kind = HTTP
    is_websocket = False

    _has_started = _has_ended = _streams = _outlives_client = False
    _refusal: Refusal | None = None
    _timeout_s: float | None = None
    _received = _credit = 0
    _first: tuple[str, Any, bool]
    """The route prefix, the body so far, and whether more follows."""

    def __init__(
        self,
        connection: "Connection",
        method: bytes,
        target: bytes,
        version: str,
        headers: list[tuple[bytes, bytes]],
        keep_alive: bool,
    ) -> None:
        self.method, self.target, self.keep_alive = method, target, keep_alive
        self.request_id = ""
        self._connection = connection
        self._version = version
        self._headers = headers
        self._peer = connection.peer
        self._body: deque[Any] = deque()
        self._held = 0
        """Bytes of the body that wait here."""

    def inspect(self) -> None:
        """Read the headers that concern the proxy. Raises Refusal."""
        edge, headers = self._connection.edge, self._headers
        named = dict(headers)
        has_repeats = len(named) < len(headers)
        if given := named.get(b"x-request-id"):
            self.request_id = given.decode("latin-1")
        else:
            self.request_id = edge.new_request_id()
            headers.append((b"x-request-id", self.request_id.encode()))
        if self._version not in ("1.1", "1.0"):
            raise Refusal(505, "Only HTTP/1.1 and HTTP/1.0 are served.")
        if has_repeats and sum(name == b"host" for name, _ in headers) > 1:
            raise Refusal(400, "A request may have only one Host header.")
        if self.target[:1] != b"/" or _FRAGMENT_MARK in self.target:
            self.target = _origin_form(self.target)
        if length := named.get(b"content-length"):
            # The parser has checked that it fits 64 bits, but allows any number of zeros first.
            self._check_size(size := int(length[-20:]))
            self._streams = size > BUFFER_BYTES
        if edge.trusted:
            self._peer = forwarded.apply_forwarded_headers(self._peer, headers, edge.trusted)
        if not _UNUSUAL.isdisjoint(named):
            self._inspect_unusual(named)

    def _inspect_unusual(self, named: dict[bytes, bytes]) -> None:
        if b"transfer-encoding" in named:
            codings = [value for name, value in self._headers if name == b"transfer-encoding"]
            if self._version == "1.0" or b",".join(codings).lower() != b"chunked":
                raise Refusal(400, "The only Transfer-Encoding served is chunked, in HTTP/1.1.")
            self._streams = True
        if named.get(b"expect", b"").lower() == b"100-continue" and self._version == "1.1":
            self._streams = self._expects_continue = True
        for name in _MODEL_HEADERS:
            self.model_id = self.model_id or named.get(name, b"").decode("utf-8", "replace")
        self._outlives_client = named.get(b"x-request-disconnect-disabled") == b"?1"
        try:
            seconds = float(named.get(b"x-request-timeout-seconds", 0))
        except ValueError:
            raise Refusal(400, "x-request-timeout-seconds must be a number.") from None
        self._timeout_s = min(seconds, 1e9) if seconds > 0 else None

    # Its body.

    def _check_size(self, size: int) -> None:
        if size > (limit := self._connection.edge.options.max_body_bytes):
            raise Refusal(413, f"The body is too large: max_body_bytes is {limit}.")

    def add_body(self, piece: bytes) -> None:
        if self._streams:
            self._expects_continue = False
            self._received += len(piece)
            self._check_size(self._received)
        if not self.is_answered:
            self._body.append(piece)
            self._held += len(piece) + DATA_OVERHEAD_BYTES
            if self._credit > 0:
                self._forward_body()

    def end_body(self) -> None:
        self._has_ended, self._expects_continue = True, False
        if self._has_started:
            self.add_body(b"")

    def is_full(self) -> bool:
        """Whether the client must wait before it sends more."""
        return self._held > BUFFER_BYTES and not self.is_answered

    def awaits_client(self) -> bool:
        return not self._expects_continue

    def _take_credit(self, size: int) -> None:
        if self._expects_continue and not self.has_head:
            self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._connection.since = self._connection.edge.now
        self._expects_continue = False
        self._credit += size
        self._forward_body()
        self._connection.advance()

    def _forward_body(self) -> None:
        while self._body and self._credit > 0:
            piece = self._body.popleft()
            self._held -= len(piece) + DATA_OVERHEAD_BYTES
            self._credit -= len(piece) + DATA_OVERHEAD_BYTES
            self._send_piece(piece)

    def _send_piece(self, piece: Any) -> None:
        has_more = bool(self._body) or not self._has_ended
        self.send(frames.make_data(self.id, inline_or_blob(piece), has_more))

    # Its start, and its ends other than a response.

    def try_start(self) -> bool:
        """Called while it is first in line. True if that has answered it."""
        if self._has_started:
            return False
        if self._refusal:
            self._has_started = True
            self._give_up(self._refusal.status, self._refusal.text)
            return True
        if not (self._has_ended or self._streams or self.is_full()):
            return False
        edge, path = self._connection.edge, self.target.partition(b"?")[0]
        is_builtin = path in (b"/-/healthz", b"/-/routes")
        limit_s = edge.options.request_timeout_s
        if (limit_s or self._timeout_s) and not self._timer:
            self._timeout_s = min(filter(None, (limit_s, self._timeout_s)))
            self._timer = edge.router.loop.call_later(self._timeout_s, self._time_out)
        if edge.mounts is None and not is_builtin:
            return False
        self._has_started = True
        if is_builtin or edge.is_closing or not (mount := edge.find(path)):
            self._answer_here(path, is_builtin)
            return True

        body = b"".join(self._body)
        self._body.clear()
        self.mount, self._held, self.size_bytes = mount, 0, len(body) + len(self.target)
        self._first = mount.prefix, inline_or_blob(body), not self._has_ended
        mount.queue.submit(self)
        return self.is_answered

    def _answer_here(self, path: bytes, is_builtin: bool) -> None:
        edge = self._connection.edge
        if edge.is_closing or (is_builtin and (edge.is_draining or edge.mounts is None)):
            state = "starting" if edge.mounts is None else "shutting down"
            self._give_up(503, f"The server is {state}.")
        elif path == b"/-/healthz":
            self._respond(200, TEXT, b"success")
        elif is_builtin:
            routes = {mount.prefix: mount.queue.key[0] for mount in edge.mounts or ()}
            self._respond(200, JSON, orjson.dumps(routes))
        else:
            self._give_up(404, "No application serves this path. /-/routes lists them.")

    def first_frame(self) -> Frame:
        prefix, body, has_more = self._first
        return frames.make_http_start(
            self.kind,
            self.id,
            self.request_id,
            self.model_id,
            prefix,
            self._connection.edge.options.root_path,
            self.method,
            self.target,
            self._version,
            self._headers,
            self._peer,
            body,
            has_more,
            self.meta,
        )

    def refuse(self, refusal: Refusal) -> None:
        self.keep_alive, self._refusal = False, refusal
        if self._has_started:
            self._give_up(refusal.status, refusal.text)

    def abandon(self) -> None:
        """The client has left."""
        if self._has_started and not self.is_answered:
            self.status = 499
            self._close_books()
            if not (self._outlives_client and self._has_ended and not self.has_head):
                self.cancel()
            elif self._timeout_s:
                left_s = self.arrived_at + self._timeout_s - monotonic()
                self._timer = self._connection.edge.router.loop.call_later(left_s, self.cancel)
        elif not self._has_started and self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        self._give_up(408, f"The request timed out after {self._timeout_s:g} s.")
