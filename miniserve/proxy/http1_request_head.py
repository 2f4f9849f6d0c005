"""The HTTP/1.1 rules for a request's head (its request line and headers).

The parser checks the syntax. This module checks the rest, and tells the `Request` how its body
will arrive.
"""

import httptools

from miniserve.proxy.client_side import RequestRefusedError
from miniserve.proxy.http1_response import Http1Response
from miniserve.proxy.request import Request

_FRAGMENT_MARK = ord("#")
# The parser has checked that a Content-Length fits in 64 bits, which is 20 digits. But it allows
# any number of leading zeros, and `int` refuses a very long string.
_MAX_LENGTH_DIGITS = 20


def admit_request(request: Request[Http1Response]) -> None:
    """Apply the rules of HTTP/1.1, and then the request's own. Raises RequestRefusedError."""
    by_name = request.headers_by_name
    if request.http_version not in ("1.1", "1.0"):
        raise RequestRefusedError(505, "Only HTTP/1.1 and HTTP/1.0 are served.")
    has_repeated_header = len(by_name) < len(request.headers)
    if has_repeated_header and len(_header_values(request, b"host")) > 1:
        raise RequestRefusedError(400, "A request may have only one Host header.")
    if request.path_and_query[:1] != b"/" or _FRAGMENT_MARK in request.path_and_query:
        request.path_and_query = _path_and_query(request.path_and_query)

    declared_size = 0
    must_stream = False
    content_length = by_name.get(b"content-length")
    if content_length:
        declared_size = int(content_length[-_MAX_LENGTH_DIGITS:])
    if b"transfer-encoding" in by_name:
        _require_chunked(request)
        must_stream = True
    if b"expect" in by_name and _expects_continue(request):
        # The client sends no body until the handler reads, so the request cannot wait for it.
        request.client_side.expects_continue = True
        must_stream = True
    request.admit(declared_size, must_stream)


def head_size(method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]) -> int:
    """The size in bytes of a request's head, written in the usual way."""
    size = len(method) + len(target) + len(b"  HTTP/1.1\r\n\r\n")
    for name, value in headers:
        size += len(name) + len(value) + len(b": \r\n")
    return size


def asks_for_websocket(method: bytes, version: str, headers: list[tuple[bytes, bytes]]) -> bool:
    protocol = dict(headers).get(b"upgrade", b"").lower()
    return method == b"GET" and version == "1.1" and protocol == b"websocket"


def head_without_upgrade(
    method: bytes, target: bytes, version: str, headers: list[tuple[bytes, bytes]]
) -> bytes:
    """A request's head as bytes, with its Upgrade header left out."""
    lines = [b"%b %b HTTP/%b\r\n" % (method, target, version.encode())]
    for name, value in headers:
        if name != b"upgrade":
            lines.append(b"%b: %b\r\n" % (name, value))
    lines.append(b"\r\n")
    return b"".join(lines)


def _header_values(request: Request[Http1Response], header_name: bytes) -> list[bytes]:
    return [value for name, value in request.headers if name == header_name]


def _require_chunked(request: Request[Http1Response]) -> None:
    codings = b",".join(_header_values(request, b"transfer-encoding"))
    if request.http_version == "1.0" or codings.lower() != b"chunked":
        raise RequestRefusedError(400, "The only Transfer-Encoding served is chunked, in HTTP/1.1.")


def _expects_continue(request: Request[Http1Response]) -> bool:
    expectation = request.headers_by_name[b"expect"].lower()
    return expectation == b"100-continue" and request.http_version == "1.1"


def _path_and_query(target: bytes) -> bytes:
    """Reduce `http://host/path?query#fragment`, or any tail of it, to `/path?query`."""
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise RequestRefusedError(400, "Malformed request target.") from None
    path = url.path or b"/"
    if url.query:
        return path + b"?" + url.query
    return path
