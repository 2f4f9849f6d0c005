"""One HTTP request: where it goes, its body on the way in, and its response on the way out."""

import asyncio
import logging
from collections import deque
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import orjson

from miniserve.actor import frames
from miniserve.actor.frames import DATA, DATA_OVERHEAD_BYTES, END, HTTP, WINDOW_BYTES
from miniserve.actor.link import Frame, carry
from miniserve.exceptions import BackPressureError, MiniserveError, ReplicaDiedError
from miniserve.proxy import heads
from miniserve.proxy.edge import Mount
from miniserve.proxy.heads import Headers
from miniserve.routing.call import Call

if TYPE_CHECKING:
    from miniserve.proxy.connection import Connection

BUFFER_BYTES = 2**16
"""A body up to this size is read whole before it takes a slot. A larger one streams."""

_TEXT: Headers = ((b"content-type", b"text/plain; charset=utf-8"),)
_RETRY: Headers = (*_TEXT, (b"retry-after", b"1"))
_MODEL_HEADERS = [
    b"serve%bmultiplexed%bmodel%bid" % (a, b, c)
    for a in (b"_", b"-")
    for b in (b"_", b"-")
    for c in (b"_", b"-")
]
_UNUSUAL = {
    *_MODEL_HEADERS,
    b"transfer-encoding",
    b"expect",
    b"x-request-timeout-seconds",
    b"x-request-disconnect-disabled",
    b"x-forwarded-for",
    b"x-forwarded-proto",
}

log = logging.getLogger("miniserve")


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


class Request(Call):
    kind = HTTP
    is_websocket = False
    mount: Mount | None = None
    request_id = ""
    held = 0
    """Bytes of the body that wait here."""
    has_head = is_chunked = is_answered = False

    _has_started = _has_ended = _streams = _expects_continue = _outlives_client = False
    _refusal: Refusal | None = None
    _timeout_s: float | None = None
    _timer: asyncio.TimerHandle | None = None
    _received = _credit = _owed = 0
    _remaining: int | None = None
    _drops_body = False
    _first: tuple[Any, bool] = (b"", False)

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
        self._connection = connection
        self._version = version
        self._headers = headers
        self._peer = connection.peer
        self._body: deque[Any] = deque()

    # The way in.

    def inspect(self) -> None:
        """Read the headers that concern the proxy. Raises Refusal."""
        edge, named = self._connection.edge, dict(self._headers)
        if given := named.get(b"x-request-id"):
            self.request_id = given.decode("latin-1")
        else:
            self.request_id = edge.new_request_id()
            self._headers.append((b"x-request-id", self.request_id.encode()))
        if self._version not in ("1.1", "1.0"):
            raise Refusal(505, "Only HTTP/1.1 and HTTP/1.0 are served.")
        has_repeats = len(named) < len(self._headers) - (not given)
        if has_repeats and sum(name == b"host" for name, _ in self._headers) > 1:
            raise Refusal(400, "A request may have only one Host header.")
        if length := named.get(b"content-length"):
            # The parser has checked that it fits 64 bits, but allows any number of zeros first.
            self._check_size(size := int(length.strip()[-20:]))
            self._streams = size > BUFFER_BYTES
        if not _UNUSUAL.isdisjoint(named):
            self._inspect_unusual({name: value.strip() for name, value in named.items()})

    def _inspect_unusual(self, named: dict[bytes, bytes]) -> None:
        if b"transfer-encoding" in named:
            codings = [value for name, value in self._headers if name == b"transfer-encoding"]
            if self._version == "1.0" or b",".join(codings).strip().lower() != b"chunked":
                raise Refusal(400, "The only Transfer-Encoding served is chunked, in HTTP/1.1.")
            self._streams = True
        if named.get(b"expect", b"").lower() == b"100-continue" and self._version == "1.1":
            self._streams = self._expects_continue = True
        for name in _MODEL_HEADERS:
            self.model = self.model or named.get(name, b"").decode("utf-8", "replace")
        self._outlives_client = named.get(b"x-request-disconnect-disabled") == b"?1"
        try:
            seconds = float(named.get(b"x-request-timeout-seconds", 0))
        except ValueError:
            raise Refusal(400, "x-request-timeout-seconds must be a number.") from None
        self._timeout_s = min(seconds, 1e9) if seconds > 0 else None
        self._follow_proxies(named)

    def _follow_proxies(self, named: dict[bytes, bytes]) -> None:
        scheme, client, server = self._peer
        trusts = self._connection.edge.trusts
        if not client or not trusts(client[0]):
            return
        if named.get(b"x-forwarded-proto") in (b"http", b"https"):
            scheme = named[b"x-forwarded-proto"].decode()
        # Each proxy appends whom it heard from, so only the end of the list can be believed.
        hops = b",".join(value for name, value in self._headers if name == b"x-forwarded-for")
        for hop in reversed(hops.decode("latin-1").replace(",", " ").split()):
            client = hop, 0
            if not trusts(hop):
                break
        self._peer = scheme, client, server

    def _check_size(self, size: int) -> None:
        if size > (limit := self._connection.edge.options.max_body_bytes):
            raise Refusal(413, f"The body is too large: max_body_bytes is {limit}.")

    def add_body(self, piece: bytes) -> None:
        self._received += len(piece)
        self._expects_continue = False
        if self._streams:
            self._check_size(self._received)
            self._connection.since = self._connection.edge.now
        if not self.is_answered:
            self._body.append(piece)
            self.held += len(piece) + DATA_OVERHEAD_BYTES
            if self._credit > 0:
                self._forward_body()

    def end_body(self) -> None:
        self._has_ended, self._expects_continue = True, False
        if self._has_started and not self.is_answered:
            self._body.append(b"")
            self.held += DATA_OVERHEAD_BYTES
            self._forward_body()

    def _forward_body(self) -> None:
        while self._body and self._credit > 0:
            piece = self._body.popleft()
            self.held -= len(piece) + DATA_OVERHEAD_BYTES
            self._credit -= len(piece) + DATA_OVERHEAD_BYTES
            self._send_piece(piece)

    def _send_piece(self, piece: Any) -> None:
        self.send(DATA, self.id, carry(piece), bool(self._body) or not self._has_ended)

    def awaits_client(self) -> bool:
        return not self._expects_continue and self.held <= BUFFER_BYTES

    def try_start(self) -> bool:
        """Called while it is first in line. False if there is nothing to do yet, or any more."""
        edge = self._connection.edge
        if self._has_started:
            return False
        if self._refusal:
            self._has_started = True
            self._give_up(self._refusal.status, self._refusal.text)
            return True
        if not (self._has_ended or self._streams or self.held > BUFFER_BYTES):
            return False
        if not self.target.startswith(b"/"):
            self.target = _origin_form(self.target)
        path = self.target.partition(b"?")[0]
        is_builtin = path in (b"/-/healthz", b"/-/routes")
        if edge.mounts is None and not is_builtin:
            return False
        self._has_started = True
        if is_builtin or edge.is_closing or not (mount := edge.find(path)):
            self._answer_here(path, is_builtin)
            return True

        body = b"".join(self._body)
        self._body.clear()
        self.mount, self.held, self.size = mount, 0, len(body) + len(self.target)
        self._first = carry(body), not self._has_ended
        limit_s = edge.options.request_timeout_s
        if limit_s or self._timeout_s:
            self._timeout_s = min(filter(None, (limit_s, self._timeout_s)))
            self._timer = edge.router.loop.call_later(self._timeout_s, self._time_out)
        mount.queue.submit(self)
        return self.is_answered

    def _answer_here(self, path: bytes, is_builtin: bool) -> None:
        edge = self._connection.edge
        if edge.is_closing or (is_builtin and (edge.is_draining or edge.mounts is None)):
            state = "starting" if edge.mounts is None else "shutting down"
            self._respond(503, _RETRY, f"The server is {state}.".encode())
        elif path == b"/-/healthz":
            self._respond(200, _TEXT, b"success")
        elif is_builtin:
            routes = {mount.prefix: mount.queue.key[0] for mount in edge.mounts or ()}
            self._respond(200, ((b"content-type", b"application/json"),), orjson.dumps(routes))
        else:
            self._respond(404, _TEXT, b"No application serves this path. /-/routes lists them.")

    def first_frame(self) -> Frame:
        prefix = self.mount.prefix if self.mount else ""
        root = self._connection.edge.options.root_path
        return (
            *(self.kind, self.id, self.request_id, self.model, prefix, root),
            *(self.method, self.target, self._version, self._headers, self._peer, *self._first),
        )

    # The way out.

    def receive(self, frame: Frame) -> None:
        kind = frame[0]
        if self.is_answered:
            return
        if kind == DATA:
            self._write_body(frame[2], frame[3])
        elif kind == frames.WHOLE:
            self._respond(*frame[2:5])
        elif kind == frames.HEAD:
            if text := self._head(frame[2], frame[3], None):
                self._connection.write(text)
                if self._drops_body:
                    self._give_up_work()
        elif kind == frames.CREDIT:
            if self._expects_continue and not self.has_head:
                self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self._connection.since = self._connection.edge.now
            self._expects_continue = False
            self._credit += frame[2]
            self._forward_body()
            self._connection.advance()

    def finish(self, kind: int, result: Any) -> None:
        if self.is_answered:
            return
        if kind == END and result is not None:
            self._respond(*result)
        elif result == 503:
            self._give_up(503, "A deployment that this one calls is overloaded or unavailable.")
        else:
            if kind == END:
                log.error("%s The handler ended before its response did.", self.request_id)
            self._give_up(500, "Internal Server Error")

    def fail(self, error: MiniserveError) -> None:
        if isinstance(error, ReplicaDiedError | BackPressureError):
            self._give_up(502 if isinstance(error, ReplicaDiedError) else 503, str(error))
        else:  # Its text may hold the constructor's exception, which is not for clients.
            self._give_up(503, "The deployment is unavailable. `miniserve status` says why.")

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
            else:
                self.send(frames.CREDIT, self.id, 2**62)

    def _time_out(self) -> None:
        self._give_up(408, f"The request timed out after {self._timeout_s:g} s.")

    def _give_up(self, status: int, text: str) -> None:
        if self.is_answered:
            return
        if self.has_head:
            # Too late for a status. A connection that ends early tells the client the same.
            self.status, self.keep_alive = status, False
            if not self.is_chunked and self._remaining is None:
                self._connection.transport.abort()
            self._end()
        else:
            self._respond(status, _RETRY if status == 503 else _TEXT, text.encode())
        self.cancel()

    def _give_up_work(self) -> None:
        """The response can have no body, so an endless stream is not waited for."""
        self._end()
        self.cancel()

    def _respond(self, status: int, headers: Headers, body: bytes) -> None:
        if text := self._head(status, headers, len(body)):
            self._connection.write(text if self._drops_body else text + body)
            self._end()

    def _head(self, status: int, headers: Headers, length: int | None) -> bytes | None:
        try:
            head = heads.render(status, headers)
        except ValueError as error:
            log.error("%s The response cannot be sent: %s.", self.request_id, error)
            self._give_up(500, "Internal Server Error")
            return None
        self.status, self.has_head = status, True
        self._drops_body = head.is_bodiless or self.method == b"HEAD"
        if length is None or (self._drops_body and head.length is not None):
            self._remaining = length = head.length
        if head.is_bodiless:
            framing = b""
        elif length is not None:
            framing = b"content-length: %d\r\n" % length
        elif self._version == "1.1":
            framing, self.is_chunked = b"transfer-encoding: chunked\r\n", True
        else:
            framing, self.keep_alive = b"", False
        # A client that still waits for "100 Continue" may or may not send its body next.
        if head.closes or self._expects_continue or not self.keep_alive:
            framing, self.keep_alive = framing + b"connection: close\r\n", False
        elif self._version == "1.0":
            framing += b"connection: keep-alive\r\n"
        if self.request_id and not head.has_request_id:
            framing += b"x-request-id: %b\r\n" % self.request_id.encode("latin-1")
        return b"%b%b%b\r\n" % (head.text, self._connection.edge.date, framing)

    def _write_body(self, data: bytes, more: bool) -> None:
        write = self._connection.write
        if self.is_chunked:
            if data:
                write(b"%x\r\n%b\r\n" % (len(data), data))
            if not more:
                write(b"0\r\n\r\n")
        else:
            if self._remaining is not None:
                self._remaining -= len(data)
                if self._remaining < 0 or (self._remaining and not more):
                    log.error("%s The body differs from its Content-Length.", self.request_id)
                    return self._give_up(500, "")
            write(data)
        self._owed += len(data) + DATA_OVERHEAD_BYTES
        return self.grant_credit() if more else self._end()

    def grant_credit(self) -> None:
        if self._owed >= WINDOW_BYTES // 4 and not self._connection.is_write_paused:
            self.send(frames.CREDIT, self.id, self._owed)
            self._owed = 0

    def _end(self) -> None:
        self._close_books()
        self._connection.answered(self)

    def _close_books(self) -> None:
        self.is_answered, self.held = True, 0
        if self._timer:
            self._timer.cancel()
        if access_log := self._connection.edge.access_log:
            access_log.record(self)


def _origin_form(target: bytes) -> bytes:
    """`http://host/path?query`, as a client sends it to a proxy, becomes `/path?query`."""
    try:
        parts = urlsplit(target)
    except ValueError:
        return target
    return (parts.path or b"/") + (b"?" + parts.query if parts.query else b"")
