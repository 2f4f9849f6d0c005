"""The interface between a `Request` and the protocol that its client speaks.

A request answers through these calls, in one of these orders:

    send_response, end                     a whole response, or an error
    send_head, send_body ..., end          a streamed response
    send_head, send_body ..., abort, end   a stream that failed after its head was sent

`want_body` may come at any time before `end`. If the client leaves first, the protocol tells the
request, and `end` is not called. `request.py` describes the calls in the other direction.
"""

from typing import Protocol

from miniserve.wire.frames import Headers


class RequestRefusedError(Exception):
    """A request is malformed or exceeds a limit. The client gets this status and text."""

    def __init__(self, status: int, text: str) -> None:
        self.status = status
        self.text = text


class ClientSide(Protocol):
    """Sends one request's response to its client. `Http1Response` does this for HTTP/1.1.

    A `send_` method raises ValueError, and sends nothing, if its arguments cannot be sent.
    `request_id` is for the client to see. It is empty if the request has none.
    """

    has_sent_head: bool
    """True once the client has been sent a status, which then cannot be changed."""

    def send_response(self, status: int, headers: Headers, body: bytes, request_id: bytes) -> None:
        """Send a whole response."""

    def send_head(self, status: int, headers: Headers, request_id: bytes) -> bool:
        """Begin a streamed response. Return False if the client expects no body."""

    def send_body(self, data: bytes, has_more: bool) -> bool:
        """Send a piece of the body. Return False if the client expects no further piece."""

    def abort(self) -> None:
        """Make sure that the client does not take the unfinished response for a complete one."""

    def end(self) -> None:
        """The request is answered, and will send nothing more."""

    def want_body(self) -> None:
        """The replica is ready for more of the request's body, so reading may resume."""

    def is_congested(self) -> bool:
        """Whether the client reads too slowly. Call `Request.grant_credit` when that ends."""
