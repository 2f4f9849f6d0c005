"""One request at the proxy: its application, timeout, body limit, flow control and outcome.

A request sits between the client's protocol and the router. It answers the client through a
`ClientSide`, and knows nothing of the bytes on the client's socket. The protocol calls:

    admit                 once the headers are known; it may refuse the request
    add_body, end_body    as the body arrives, pausing while `is_buffer_full`
    start_if_ready        after each of those, and from `ProxyState.on_first_prefixes`
    grant_credit          when a congested client reads again
    refuse                if the client's input turns out to be bad
    on_disconnect         if the client leaves

A started request is answered here (a built-in path, or an error) or submitted to the queue of its
application's ingress. The router then calls the methods of `Call`. Every outcome passes once
through `_mark_answered`. The handler may run on after that, and holds its slot until it ends.

Streamed bodies have flow control in both directions. The receiver grants credit, in bytes, and the
sender pauses when it has used that up. So a slow reader slows only its own sender.
"""

import logging
from asyncio import TimerHandle
from time import monotonic
from typing import Any, Generic, TypeVar

from miniserve import _context
from miniserve.config.priority import NORMAL
from miniserve.exceptions import BackPressureError, MiniserveError, ReplicaDiedError
from miniserve.proxy import api_keys, health
from miniserve.proxy.client_side import ClientSide, RequestRefusedError
from miniserve.proxy.forwarded import Origin, apply_forwarded_headers, is_from_trusted_proxy
from miniserve.proxy.health import BUILTIN_PATHS
from miniserve.proxy.prefixes import PrefixEntry
from miniserve.proxy.request_options import OPTION_HEADERS, parse_options
from miniserve.proxy.state import ProxyState
from miniserve.routing.call import CLIENT_LEFT, MAX_DESCRIPTION_LENGTH, Call
from miniserve.spec import ApiKey
from miniserve.wire import frames
from miniserve.wire.frames import DATA_OVERHEAD_BYTES, WINDOW_BYTES, FrameError, Headers
from miniserve.wire.link import Frame, inline_or_attach
from miniserve.wire.responses import CALLEE_UNAVAILABLE, TEXT

BUFFER_BYTES = 2**16
"""A body that declares at most this size is read whole before the request takes a slot.

It still streams if `admit` is given `must_stream`, or if many tiny pieces fill the buffer.
"""
_MIN_GRANT_BYTES = WINDOW_BYTES // 4
"""Credit is returned in batches, so that a stream of small pieces needs few CREDIT frames."""
_UNREAD_STREAM_TIMEOUT_S = 1.0
"""How long a handler may stream when the client expects no more, as for an HTTP HEAD request."""

_CALLEE_UNAVAILABLE_BODY = CALLEE_UNAVAILABLE.encode()

log = logging.getLogger("miniserve")

ClientSideT = TypeVar("ClientSideT", bound=ClientSide)


class Request(Call, Generic[ClientSideT]):
    """A client's request, from its headers until it is answered and its handler has ended."""

    frame_kind = frames.HTTP

    # Most requests never change these, and a default on the class costs them nothing.
    _refusal: RequestRefusedError | None = None
    _timeout_s: float | None = None
    _outlives_client = False
    _wanted_priority: int | None = None
    _is_from_trusted_proxy = False
    _api_key: ApiKey | None = None
    _preview_path = ""
    """Part of the application's root path, so that its redirects stay in the preview."""
    _received_bytes = 0
    """The size so far of a streamed request body."""
    _credit_owed = 0
    """Response bytes that went to the client, for which credit has not been returned yet."""

    def __init__(
        self,
        proxy: ProxyState,
        client_side: ClientSideT,
        method: bytes,
        path_and_query: bytes,
        http_version: str,
        headers: list[tuple[bytes, bytes]],
        origin: Origin,
    ) -> None:
        """The names in `headers` are in lower case."""
        self.client_side = client_side
        self.method = method
        self.path_and_query = path_and_query
        self.http_version = http_version
        """Only passed on to the application."""
        self.headers = headers
        self.headers_by_name = dict(headers)
        self.is_answered = False
        self._proxy = proxy
        self._origin = origin
        self._prefix: PrefixEntry | None = None
        self._timer: TimerHandle | None = None
        """Until the answer, the request's timeout. After it, the deadline for cancelling a handler
        whose stream nobody reads, or whose client has left."""
        self._has_started = False

        self._is_body_streamed = False
        self._has_body_ended = False
        self._buffer: list[Any] = []
        """Unsent pieces of the request body. A list, because a deque is slower to create."""
        self._buffered_bytes = 0
        self._credit = 0
        """How many more bytes of the request body the replica will take."""
        self._first_body: Any = b""
        """The part of the body in the first frame, which is built again if a replica refuses."""
        self._has_more_after_first = False

        # Every routed request sets these attributes of `Call` later. Setting them here too saves a
        # tenth of the proxy's own time: CPython stores up to 29 attributes without a dict, but only
        # those that the class's first instances had, and those instances may be health checks.
        self.id = 0
        self.queue = None
        self.link = None
        self.arrived_at = 0.0
        self.sent_at = 0.0
        self.replica = None
        self.size_bytes = 0
        self.status = 0

        request_id = self.headers_by_name.get(b"x-request-id")
        if not request_id:
            request_id = next(proxy.request_ids)
            headers.append((b"x-request-id", request_id))
            self.headers_by_name[b"x-request-id"] = request_id
        self.request_id = request_id

    def admit(self, declared_size: int, must_stream: bool) -> None:
        """Check the body's declared size (0 if none), and apply the headers meant for the proxy.

        With `must_stream`, the request starts without waiting for its body, and counts the body
        as it arrives. A body of unknown size needs that. Raises RequestRefusedError.
        """
        proxy = self._proxy
        if declared_size > proxy.options.max_body_bytes:
            raise self._body_too_large()
        self._is_body_streamed = must_stream or declared_size > BUFFER_BYTES
        if proxy.trusted_networks and is_from_trusted_proxy(self._origin, proxy.trusted_networks):
            self._is_from_trusted_proxy = True
            self._origin = apply_forwarded_headers(
                self._origin, self.headers, proxy.trusted_networks
            )
        if not OPTION_HEADERS.isdisjoint(self.headers_by_name):
            options = parse_options(self.headers_by_name)
            self._wanted_priority = options.priority
            if options.session_id:
                self.set_session(options.session_id)
            self.model_id = options.model_id
            self._timeout_s = options.timeout_s
            self._outlives_client = options.outlives_client

    # The request body, from the client to the replica.

    def add_body(self, piece: bytes) -> None:
        """Take the next piece. Raises RequestRefusedError if the body becomes too large."""
        if self._is_body_streamed:
            self._received_bytes += len(piece)
            if self._received_bytes > self._proxy.options.max_body_bytes:
                raise self._body_too_large()
        if not self.is_answered:
            self._buffer.append(piece)
            self._buffered_bytes += len(piece) + DATA_OVERHEAD_BYTES
            if self._credit > 0:
                self._forward_buffer()

    def end_body(self) -> None:
        self._has_body_ended = True
        if self._has_started:
            self.add_body(b"")  # An empty last piece tells the replica.

    def is_buffer_full(self) -> bool:
        """Whether the protocol should stop reading the body until `ClientSide.want_body`."""
        return self._buffered_bytes > BUFFER_BYTES and not self.is_answered

    def _body_too_large(self) -> RequestRefusedError:
        limit = f"max_body_bytes is {self._proxy.options.max_body_bytes}"
        return RequestRefusedError(413, f"The body is too large: {limit}.")

    def _forward_buffer(self) -> None:
        """Send buffered pieces to the replica for as long as there is credit."""
        buffer = self._buffer
        sent = 0
        while sent < len(buffer) and self._credit > 0:
            piece = buffer[sent]
            sent += 1
            cost = len(piece) + DATA_OVERHEAD_BYTES
            self._buffered_bytes -= cost
            self._credit -= cost
            has_more = sent < len(buffer) or not self._has_body_ended
            self.send(self._data_frame(piece, has_more))
        del buffer[:sent]

    def _data_frame(self, piece: Any, has_more: bool) -> Frame:
        return frames.make_data(self.id, inline_or_attach(piece), has_more)

    # Starting.

    def start_if_ready(self) -> None:
        """Answer or submit the request, unless it must wait for its body or for the prefixes."""
        if self._has_started:
            return
        if self._refusal:
            self._has_started = True
            self._answer_error(self._refusal.status, self._refusal.text)
            return
        if not (self._has_body_ended or self._is_body_streamed or self.is_buffer_full()):
            return

        proxy = self._proxy
        if proxy.options.request_timeout_s or self._timeout_s:
            self._start_timeout()
        path = self.path_and_query.partition(b"?")[0]
        if path in BUILTIN_PATHS:
            self._has_started = True
            self._answer_builtin()
        elif proxy.prefixes is not None:
            self._has_started = True
            prefix = proxy.prefixes.match(path)
            if proxy.is_closing:
                self._answer_error(503, "The server is shutting down.")
            elif prefix is not None:
                self._submit(prefix)
            elif proxy.awaited_apps:
                self._answer_error(503, "The server is starting.")
            else:
                self._answer_error(404, "No application serves this path. /-/routes lists them.")

    def _submit(self, prefix: PrefixEntry) -> None:
        if prefix.api_keys is not None:
            self._api_key = api_keys.find_key(prefix.api_keys, self.headers_by_name)
            if self._api_key is None:
                self._answer(*api_keys.answer_stranger(self.method, self.headers_by_name))
                return
        if self._api_key is not None or self._wanted_priority is not None:
            self.set_priority(self._choose_priority())
        body = b"".join(self._buffer)
        self._buffer.clear()
        self._buffered_bytes = 0
        self._first_body = inline_or_attach(body)
        self._has_more_after_first = not self._has_body_ended
        self._prefix = prefix
        self.size_bytes = len(body) + len(self.path_and_query)
        if _context.tracer is not None:
            self.span = _context.tracer.begin_request(self, *prefix.queue.key, prefix.route_prefix)
        if prefix.preview is None:
            prefix.queue.submit(self)
        else:
            self.path_and_query = prefix.preview.ordinary_path(self.path_and_query)
            self._preview_path = prefix.preview.path
            prefix.queue.submit_preview(self, prefix.preview.canary_id)

    def _choose_priority(self) -> int:
        """A request may ask for less than its key gives. Without keys, a trusted proxy decides."""
        granted = self._api_key.priority if self._api_key else NORMAL
        if self._wanted_priority is None:
            return granted
        if self._is_from_trusted_proxy and self._api_key is None:
            return self._wanted_priority
        return min(self._wanted_priority, granted)

    def _answer_builtin(self) -> None:
        answer = health.answer(self._proxy, self.path_and_query)
        if isinstance(answer, str):
            self._answer_error(503, answer)
        else:
            self._answer(200, answer.headers, answer.body)

    def _start_timeout(self) -> None:
        """Start the shorter of the proxy's timeout and the request's own, unless it is running."""
        if self._timer:
            return
        timeouts_s = (self._proxy.options.request_timeout_s, self._timeout_s)
        self._timeout_s = min(timeout_s for timeout_s in timeouts_s if timeout_s)
        self._timer = self._proxy.router.loop.call_later(self._timeout_s, self._on_timeout)

    def _on_timeout(self) -> None:
        self.is_timed_out = True
        status = self._proxy.options.request_timeout_status
        self._answer_error(status, f"The request timed out after {self._timeout_s:g} s.")

    # Called by the router.

    def describe(self) -> tuple[str, str]:
        path = self.path_and_query.partition(b"?")[0]  # A query may hold secrets.
        request_id = self.request_id[:MAX_DESCRIPTION_LENGTH]
        name = (self.method + b" " + path)[:MAX_DESCRIPTION_LENGTH]
        return request_id.decode("latin-1"), name.decode("latin-1")

    def first_frame(self) -> Frame:
        assert self._prefix is not None
        return frames.make_http_start(
            self.frame_kind,
            self.id,
            self.request_id.decode("latin-1"),
            self.model_id,
            self._prefix.route_prefix,
            self._proxy.options.root_path + self._preview_path,
            self.method,
            self.path_and_query,
            self.http_version,
            self.headers,
            self._origin,
            self._first_body,
            self._has_more_after_first,
            self.meta,
        )

    def receive(self, frame: Frame) -> None:
        kind = frame[frames.KIND]
        if kind == frames.DATA:
            data, has_more = frames.read_data(frame)
            if not self.is_answered:
                self._send_body(data, has_more)
            elif self._timer and not has_more:
                self._timer.cancel()  # The unread stream has ended. A background task may run on.
        elif self.is_answered:
            if kind == frames.HEAD:  # The request has outlived its client.
                self._limit_unread_stream()
        elif kind == frames.WHOLE:
            self._answer(*frames.read_whole(frame))
        elif kind == frames.HEAD:
            self._send_head(*frames.read_head(frame))
        elif kind == frames.CREDIT:
            self._credit += frames.read_credit(frame)
            self._forward_buffer()
            self.client_side.want_body()

    def finish(self, kind: int, result: Any) -> None:
        if self.timings is not None and self._proxy.access_log:
            self._proxy.access_log.record_inner(self, self.request_id)
        if self.is_answered:
            return
        if kind == frames.END and result is not None:
            status, headers, body = result
            self._answer(status, headers, body)
        elif result == 503:  # A FAILED frame carries a status.
            self._answer_error(503, CALLEE_UNAVAILABLE)
        else:
            if kind == frames.END:
                self._log_error("The handler ended before its response did.")
            self._answer_error(500, "Internal Server Error")

    def fail(self, error: MiniserveError) -> None:
        if isinstance(error, ReplicaDiedError | FrameError):
            self._answer_error(502, str(error))
        elif isinstance(error, BackPressureError):
            self._answer_error(error.status_code, str(error), error.retry_after_s)
        else:  # The error may quote the deployment's own exception, which is not for clients.
            self._answer_error(503, "The deployment is unavailable. `miniserve status` says why.")

    # A streamed response, from the replica to the client.

    def _send_head(self, status: int, headers: Headers) -> None:
        try:
            expects_body = self.client_side.send_head(status, headers, self.request_id)
        except ValueError as error:
            self._answer_unsendable(error)
            return
        self.status = status
        if not expects_body:
            self._end_response()
            self._limit_unread_stream()

    def _send_body(self, data: bytes, has_more: bool) -> None:
        try:
            expects_more = self.client_side.send_body(data, has_more)
        except ValueError as error:
            self._answer_unsendable(error)
            return
        if expects_more:
            self._credit_owed += len(data) + DATA_OVERHEAD_BYTES
            if self._credit_owed >= _MIN_GRANT_BYTES:  # Saves a call for most pieces.
                self.grant_credit()
        else:
            self._end_response()
            if has_more:
                self._limit_unread_stream()

    def grant_credit(self) -> None:
        """Let the replica send more of its stream, unless the client is behind with reading."""
        if self._credit_owed >= _MIN_GRANT_BYTES and not self.client_side.is_congested():
            self.send(frames.make_credit(self.id, self._credit_owed))
            self._credit_owed = 0

    def _limit_unread_stream(self) -> None:
        """Give a stream that nobody reads a short time to end, so that it frees its slot."""
        self.send(frames.make_credit(self.id, self._credit_owed))
        self._timer = self._proxy.router.loop.call_later(_UNREAD_STREAM_TIMEOUT_S, self.cancel)

    # Outcomes.

    def refuse(self, refusal: RequestRefusedError) -> None:
        """Answer with `refusal`: now if the request has started, and otherwise when it starts."""
        self._refusal = refusal
        if self._has_started:
            self._answer_error(refusal.status, refusal.text)

    def on_disconnect(self) -> None:
        """The client has left. Cancel the handler, unless the request asked to outlive it."""
        if not self._has_started:
            if self._timer:
                self._timer.cancel()
            return
        if self.is_answered:
            return
        self.status = CLIENT_LEFT
        self._mark_answered()
        needs_client = not self._has_body_ended or self.client_side.has_sent_head
        if needs_client or not self._outlives_client:
            self.cancel()
            return
        self.is_patient = True
        if self._timeout_s:
            remaining_s = self.arrived_at + self._timeout_s - monotonic()
            self._timer = self._proxy.router.loop.call_later(remaining_s, self.cancel)

    def _answer(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole response."""
        try:
            self.client_side.send_response(status, headers, body, self.request_id)
        except ValueError as error:
            self._answer_unsendable(error)
            return
        self.status = status
        if status == 503 and body == _CALLEE_UNAVAILABLE_BODY:  # An ASGI app answers this itself.
            self.is_excused = True
        self._end_response()

    def _answer_error(self, status: int, text: str, retry_after_s: int = 1) -> None:
        """Answer with an error, or break off a response that has begun. Cancel the handler."""
        if self.is_answered:
            return
        if self.client_side.has_sent_head:
            self.status = status
            self.client_side.abort()
            self._end_response()
        elif status in (429, 503):
            headers = (*TEXT, (b"retry-after", b"%d" % retry_after_s))
            self._answer(status, headers, text.encode())
        else:
            self._answer(status, TEXT, text.encode())
        self.cancel()

    def _answer_unsendable(self, error: Exception) -> None:
        self._log_error(f"The response cannot be sent: {error}.")
        self._answer_error(500, "Internal Server Error")

    def _log_error(self, text: str) -> None:
        log.error("%s %s", self.request_id.decode("latin-1"), text)

    def _end_response(self) -> None:
        self._mark_answered()
        self.client_side.end()

    def _mark_answered(self) -> None:
        """Stop the timeout and log the request. A disconnect then cancels nothing."""
        self.is_answered = True
        if self._timer:
            self._timer.cancel()
        if self.span is not None:
            self.span.end(self)
        access_log = self._proxy.access_log
        if access_log:
            key = self._prefix.queue.key if self._prefix else None
            access_log.record(
                self, self.method, self.path_and_query, self.request_id, key, self._api_key
            )
