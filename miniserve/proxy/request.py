"""A request's way in: the headers that concern the proxy, its route, and its body."""

from collections import deque
from itertools import product
from time import monotonic
from typing import TYPE_CHECKING, Any

import httptools
import orjson

from miniserve.proxy import forwarded
from miniserve.proxy.response import Responder
from miniserve.wire import frames
from miniserve.wire.frames import DATA_OVERHEAD_BYTES, HTTP
from miniserve.wire.link import Frame, inline_or_blob
from miniserve.wire.responses import JSON, TEXT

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


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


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
            self._peer = forwarded.follow(self._peer, headers, edge.trusted)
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


def _origin_form(target: bytes) -> bytes:
    """`http://host/path?query#fragment`, or any tail of it, becomes `/path?query`."""
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise Refusal(400, "Malformed request target.") from None
    return (url.path or b"/") + (b"?" + url.query if url.query else b"")
