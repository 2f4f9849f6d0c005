"""The start of a response, checked so that nothing a handler sets can split it."""

import re
from functools import lru_cache
from http import HTTPStatus

from miniserve.wire.frames import Headers

_BAD_NAME = re.compile(rb"[^!#$%&'*+\-.^_`|~0-9A-Za-z]|^$").search
_BAD_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search
# The proxy frames the message, so these are its own to write.
_FRAMING = {b"content-length", b"transfer-encoding", b"connection", b"keep-alive", b"date"}
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


def check(headers: Headers) -> None:
    for name, value in headers:
        if _BAD_NAME(name) or _BAD_VALUE(value):
            raise ValueError(f"the header {name[:80]!r} has a character that HTTP forbids")


@lru_cache(maxsize=256)
def render(status: int, headers: Headers) -> tuple[bytes, int | None, bool, bool]:
    """The status line with the handler's headers, the length that they declare, whether they ask
    to close, and whether they hold a request id. Raises ValueError for what cannot be sent.
    """
    if not 200 <= status <= 999:
        raise ValueError(f"{status} is not the status of a final response")
    check(headers)
    named = {name.lower(): value.strip() for name, value in headers}
    length = named.get(b"content-length")
    if length is not None and not length.isdigit():
        raise ValueError(f"{length[:80]!r} is not a Content-Length")
    lines = [b"HTTP/1.1 %d %b\r\n" % (status, _PHRASES.get(status, b""))]
    lines += [b"%b: %b\r\n" % header for header in headers if header[0].lower() not in _FRAMING]
    closes = b"close" in named.get(b"connection", b"").lower()
    return b"".join(lines), int(length) if length else None, closes, b"x-request-id" in named
