"""Passing an HTTP request to an engine, and its response back. No body is read ahead or changed."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette.responses import PlainTextResponse
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

HeaderList = list[tuple[bytes, bytes]]

# These describe one connection, and end with it (RFC 9110, section 7.6.1).
_HOP_BY_HOP = {
    b"connection",
    b"expect",
    b"keep-alive",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_FORWARDED = (b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-prefix")
_PRINTABLE_ASCII = bytes(range(0x21, 0x7F)).decode()
_MAX_HEADER_BYTES = 2**16


class Upstream:
    """The HTTP client of one engine."""

    def __init__(self, host: str, port: int) -> None:
        self._authority = f"{host}:{port}"
        # Each request has its own connection. An engine may close an idle one just as it is reused,
        # and a request that may have begun cannot be sent again.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        self.session._retry_connection = False  # It has no public switch for its one retry.

    def url(self, target: bytes) -> URL:
        """It is built from parts, so no path can change the host."""
        path, _, query = quote(target, safe=_PRINTABLE_ASCII).partition("?")
        return URL.build(
            scheme="http",
            authority=self._authority,
            path=path if path.startswith("/") else f"/{path}",
            query_string=query,
            encoded=True,
        )

    def request(
        self, method: str, target: bytes, headers: HeaderList, body: Any = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block closes the connection, which tells the engine to stop."""
        return self.session.request(
            method, self.url(target), headers=as_text(headers), data=body, allow_redirects=False
        )

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await receive()
        body = first.get("body") or None
        if first.get("more_body"):
            body = _read_body(first, receive)
        request = self.request(scope["method"], target_of(scope), headers_of(scope), body)
        has_started = False
        try:
            async with request as response:
                headers = end_to_end(response.raw_headers)
                await send(
                    {"type": "http.response.start", "status": response.status, "headers": headers}
                )
                has_started = True
                async for piece in response.content.iter_any():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                await send({"type": "http.response.body"})
        except aiohttp.ClientError:
            if has_started:
                raise  # The client must see that the response was cut short.
            await PlainTextResponse("The engine did not answer.", 502)(scope, receive, send)


async def _read_body(message: Message, receive: Receive) -> AsyncIterator[bytes]:
    while True:
        if message["type"] == "http.disconnect":
            raise ConnectionResetError("The client left before the end of its body.")
        yield message["body"]
        if not message["more_body"]:
            return
        message = await receive()


def target_of(scope: Scope) -> bytes:
    """The path below the application's prefix, and the query, both as the client wrote them."""
    depth = scope["root_path"].count("/")
    segments: list[bytes] = scope["raw_path"].split(b"/")
    path = b"/" + b"/".join(segments[depth + 1 :])
    query: bytes = scope["query_string"]
    return path + b"?" + query if query else path


def headers_of(scope: Scope) -> HeaderList:
    """The client's headers, and three that tell the engine what the request was before."""
    headers = [pair for pair in end_to_end(scope["headers"]) if pair[0] not in _FORWARDED]
    client_host, _ = scope["client"] or ("", 0)
    values = (client_host, scope["scheme"], scope["root_path"])
    return headers + [
        (name, value.encode()) for name, value in zip(_FORWARDED, values, strict=True) if value
    ]


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> HeaderList:
    lowered = [(name.lower(), value) for name, value in headers]
    dropped = set(_HOP_BY_HOP)
    for name, value in lowered:
        if name == b"connection":
            dropped.update(word.strip() for word in value.lower().split(b","))
    return [(name, value) for name, value in lowered if name not in dropped]


def as_text(headers: HeaderList) -> list[tuple[str, str]]:
    """aiohttp writes headers as UTF-8."""
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers]
