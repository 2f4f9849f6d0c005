"""The part of an HTTP/1.1 response head that the handler decides: the status and its headers.

They are validated, so that no value which a handler sets can split the response in two.
`http1_response.py` adds the headers that differ from one request to the next.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus

from miniserve.wire.frames import Headers

# A name is a token, and a value has no control character but the tab (RFC 9110, 5.1 and 5.5).
_INVALID_NAME = re.compile(rb"[^!#$%&'*+\-.^_`|~0-9A-Za-z]|^$")
_INVALID_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
# The proxy frames the message and manages the connection, so it drops a handler's copy of these.
_PROXY_HEADERS = {b"content-length", b"transfer-encoding", b"connection", b"keep-alive", b"date"}
_REASON_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_MAX_QUOTED_BYTES = 80
"""How much of an invalid header an error message shows."""


@dataclass(frozen=True, slots=True)
class HandlerHead:
    """A handler's status and headers as bytes, with the facts that framing depends on."""

    lines: bytes
    """The status line and the header lines, without the empty line that ends a head."""
    content_length: int | None
    asks_to_close: bool
    has_request_id: bool


def validate_headers(headers: Headers) -> None:
    """Raise ValueError if a name or a value has a character that HTTP forbids."""
    for name, value in headers:
        if _INVALID_NAME.search(name) or _INVALID_VALUE.search(value):
            quoted = name[:_MAX_QUOTED_BYTES]
            raise ValueError(f"the header {quoted!r} has a character that HTTP forbids")


# Most responses of a handler have the same status and headers as an earlier one.
@lru_cache(maxsize=256)
def render_head(status: int, headers: Headers) -> HandlerHead:
    """Render a handler's status and headers. Raises ValueError if they cannot be sent."""
    if not 200 <= status <= 999:
        raise ValueError(f"{status} is not the status of a final response")
    validate_headers(headers)
    by_name = {name.lower(): value.strip() for name, value in headers}

    lines = [b"HTTP/1.1 %d %b\r\n" % (status, _REASON_PHRASES.get(status, b""))]
    for name, value in headers:
        if name.lower() not in _PROXY_HEADERS:
            lines.append(b"%b: %b\r\n" % (name, value))
    return HandlerHead(
        lines=b"".join(lines),
        content_length=_parse_content_length(by_name.get(b"content-length")),
        asks_to_close=b"close" in by_name.get(b"connection", b"").lower(),
        has_request_id=b"x-request-id" in by_name,
    )


def _parse_content_length(value: bytes | None) -> int | None:
    if value is None:
        return None
    if not value.isdigit():
        raise ValueError(f"{value[:_MAX_QUOTED_BYTES]!r} is not a Content-Length")
    return int(value)
