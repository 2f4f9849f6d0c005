"""The client side of one HTTP/1.1 request: it turns a response into bytes.

The client must be able to tell where a response ends. A response uses the first of these that
applies:

1. It has no body: the status is 204 or 304, or the method is HEAD.
2. Content-Length: the whole body is at hand, or the handler has declared the length of its stream.
3. Chunked transfer coding: the client speaks HTTP/1.1.
4. The connection closes: the client speaks HTTP/1.0.
"""

from typing import Protocol

from miniserve.proxy.closing import reset_connection
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.http1_response_head import render_head
from miniserve.proxy.writer import Writer
from miniserve.wire.frames import Headers

_STATUSES_WITHOUT_BODY = (204, 304)
_LAST_CHUNK = b"0\r\n\r\n"


class Pipeline(Protocol):
    """What a response uses of `http1.Connection`, which imports this module."""

    connections: ConnectionSet
    writer: Writer
    last_progress: float

    def advance(self) -> None: ...

    def on_response_end(self, response: "Http1Response") -> None: ...


class Http1Response:
    """Implements `ClientSide` for one request on an HTTP/1.1 or HTTP/1.0 connection."""

    def __init__(
        self,
        connection: Pipeline,
        method: bytes,
        version: str,
        keep_alive: bool,
        is_websocket: bool,
    ) -> None:
        self.connection = connection
        self.keep_alive = keep_alive
        """Whether the connection stays open after this response."""
        self.expects_continue = False
        """The client waits for "100 Continue" before it sends the request's body."""
        self.is_websocket = is_websocket
        self.has_sent_head = False
        self._version = version
        self._omits_body = method == b"HEAD"
        """The client gets no body, whatever the handler sends. The status may also set this."""
        self._is_chunked = False
        self._bytes_left: int | None = None
        """What a stream has still to send of the Content-Length that its handler declared."""

    def send_response(self, status: int, headers: Headers, body: bytes, request_id: bytes) -> None:
        body_size: int | None = len(body)
        if self._omits_body and not body:
            # A handler that leaves the body out for HEAD has not said that a GET's would be empty.
            body_size = None
        data = self._begin(status, headers, body_size, request_id)
        if not self._omits_body:
            data += body
        self.connection.writer.write(data)

    def send_head(self, status: int, headers: Headers, request_id: bytes) -> bool:
        self.connection.writer.write_soon(self._begin(status, headers, None, request_id))
        return not self._omits_body and self._bytes_left != 0

    def _begin(
        self, status: int, headers: Headers, body_size: int | None, request_id: bytes
    ) -> bytes:
        """Choose the framing, and return the head. `body_size` is None if it is not known."""
        head = render_head(status, headers)
        self.has_sent_head = True
        lines = [head.lines, self.connection.connections.date_header]

        if body_size is None:
            body_size = head.content_length
            self._bytes_left = head.content_length
        elif self._omits_body and head.content_length is not None:
            body_size = head.content_length

        if status in _STATUSES_WITHOUT_BODY:
            self._omits_body = True
        elif body_size is not None:
            lines.append(b"content-length: %d\r\n" % body_size)
        elif self._omits_body:
            pass  # The answer to HEAD, with no known length.
        elif self._version == "1.1":
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        else:
            self.keep_alive = False

        # A client that still waits for "100 Continue" may or may not send its body next, so the
        # start of its next request could not be found.
        if head.asks_to_close or self.expects_continue:
            self.keep_alive = False
        if not self.keep_alive:
            lines.append(b"connection: close\r\n")
        elif self._version == "1.0":
            lines.append(b"connection: keep-alive\r\n")

        if request_id and not head.has_request_id:
            lines += (b"x-request-id: ", request_id, b"\r\n")
        lines.append(b"\r\n")
        return b"".join(lines)

    def send_body(self, data: bytes, has_more: bool) -> bool:
        writer = self.connection.writer
        if self._is_chunked:
            if data:  # An empty chunk would end the body.
                writer.write_soon(b"%x\r\n%b\r\n" % (len(data), data))
            if not has_more:
                writer.write_soon(_LAST_CHUNK)
            return has_more

        if self._bytes_left is not None:
            self._bytes_left -= len(data)
            if self._bytes_left < 0 or (self._bytes_left > 0 and not has_more):
                raise ValueError("the body differs from its Content-Length")
        writer.write_soon(data)
        return has_more and self._bytes_left != 0

    def abort(self) -> None:
        # Closing is enough if the client waits for a last chunk or for more bytes. If closing is
        # the normal end of the body, only a reset shows the failure.
        self.keep_alive = False
        if not self._is_chunked and self._bytes_left is None:
            reset_connection(self.connection.writer.transport)

    def end(self) -> None:
        self.connection.on_response_end(self)

    def want_body(self) -> None:
        connection = self.connection
        if self.expects_continue and not self.has_sent_head:
            connection.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            connection.last_progress = connection.connections.now
        self.expects_continue = False
        connection.advance()

    def is_congested(self) -> bool:
        return self.connection.writer.is_paused

    def send_probe_byte(self) -> None:
        """Send a byte that leaves the response valid whatever follows, if there is such a byte."""
        writer = self.connection.writer
        if self._is_chunked:
            writer.write(b"0")  # A leading zero of the next chunk's size.
        elif not self.has_sent_head:
            writer.write_early(b"HTTP/1.1 ")
