"""Turns a URL and curl's flags into the requests that a load test sends."""

import re
import reprlib
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple
from urllib.parse import quote

import orjson
from yarl import URL

from miniserve.exceptions import ConfigError

MAX_BODY_BYTES = 256 * 2**20
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Request(NamedTuple):
    method: str
    url: URL
    headers: list[tuple[str, str]]
    body: bytes | None

    def replaying(self, method: str | None, target: str | None) -> "Request":
        """This request with a logged method and path. No path can lead to another host."""
        url = self.url
        if target:
            path, _, query = quote(target, safe="%/?:@!$&'()*+,;=[]|").partition("?")
            path = path if path.startswith("/") else f"/{path}"
            url = URL.build(
                scheme=url.scheme,
                authority=url.raw_authority,
                path=path,
                query_string=query,
                encoded=True,
            )
        if method is None:
            return self._replace(url=url)
        method = _method(method)
        return Request(method, url, self.headers, None if method in ("GET", "HEAD") else self.body)


def build_request(
    url: str, method: str | None, headers: Sequence[str], data: str | None
) -> Request:
    pairs = [_header(header) for header in headers]
    body = None if data is None else _body(data)
    if body is not None and all(name.lower() != "content-type" for name, _ in pairs):
        kind = (
            "application/x-www-form-urlencoded"
            if data and data[0] != "@" and "=" in data
            else "application/octet-stream"
        )
        with suppress(orjson.JSONDecodeError):
            orjson.loads(text := body.removeprefix(b"\xef\xbb\xbf"))
            body, kind = text, "application/json"
        pairs.append(("Content-Type", kind))
    target = _url(url)
    if "@" in target.raw_authority and any(name.lower() == "authorization" for name, _ in pairs):
        raise ConfigError("Give a login in the URL or in an Authorization header, not in both.")
    return Request(_method(method or ("GET" if body is None else "POST")), target, pairs, body)


def _url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text if re.match(r"\w+://", text) else f"http://{text}")
        if (
            url.scheme in ("http", "https")
            and url.port
            and re.fullmatch(r"[\w.:%-]+", url.host or "")
        ):
            return url
    raise ConfigError(f"The URL should look like http://127.0.0.1:8000/path, got {text!r}.")


def _method(text: str) -> str:
    if not _TOKEN.fullmatch(text):
        raise ConfigError(f"A method should be a word such as POST, got {reprlib.repr(text)}.")
    return text.upper()


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and _TOKEN.fullmatch(name) and value.replace("\t", " ").isprintable()):
        raise ConfigError(f"--header should be 'Name: value' on one line, got {text!r}.")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ConfigError(f"--header {name} follows from the body. Leave it out.")
    return name, value.strip()


def _body(data: str) -> bytes:
    if not data.startswith("@"):
        return data.encode(errors="surrogateescape")
    try:
        with nullcontext(sys.stdin.buffer) if data == "@-" else open(data[1:], "rb") as file:
            body = file.read(MAX_BODY_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"--data: cannot read {data[1:]!r}: {error.strerror}.") from None
    if len(body) > MAX_BODY_BYTES:
        raise ConfigError(f"--data: {data[1:]!r} is over {MAX_BODY_BYTES >> 20} MiB.")
    return body
