"""Turns a URL and curl's flags into the requests that a load test sends."""

import codecs
import re
import reprlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import orjson
from yarl import URL

from miniserve.exceptions import ConfigError

MAX_BODY_BYTES = 256 * 2**20

# What HTTP allows in a method and in a header's name.
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HOST = re.compile(r"[\w.:%-]+")
# A logged path is sent as it was received, so its escapes and delimiters are not escaped again.
_SAFE_IN_TARGET = "%/?:@!$&'()*+,;=[]|"


class Request(NamedTuple):
    """An HTTP request, checked and ready to be sent any number of times."""

    method: str
    url: URL
    headers: list[tuple[str, str]]
    body: bytes | None

    def replaying(self, method: str | None, target: str | None) -> "Request":
        """A copy with the method, and the path and query, from a trace. None keeps this one's."""
        request = self
        if target:
            request = request._replace(url=_with_target(self.url, target))
        if method is not None:
            request = request._replace(method=_parse_method(method))
            if request.method in ("GET", "HEAD"):
                request = request._replace(body=None)
        return request


def _with_target(url: URL, target: str) -> URL:
    """The URL with another path and query. It is built from parts, so the host cannot change."""
    path, _, query = quote(target, safe=_SAFE_IN_TARGET).partition("?")
    if not path.startswith("/"):
        path = f"/{path}"
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def build_request(
    url: str, method: str | None, headers: Sequence[str], data: str | None
) -> Request:
    """The request that a URL, `--method`, `--header` and `--data` describe."""
    header_pairs = [_parse_header(header) for header in headers]
    header_names = {name.lower() for name, _ in header_pairs}

    body = None
    if data is not None:
        body = _read_body(data)
        if "content-type" not in header_names:
            body, content_type = _infer_content_type(data, body)
            header_pairs.append(("Content-Type", content_type))

    parsed_url = _parse_url(url)
    if "@" in parsed_url.raw_authority and "authorization" in header_names:
        raise ConfigError("Give a login in the URL or in an Authorization header, not in both.")
    if not method:
        method = "GET" if body is None else "POST"
    return Request(_parse_method(method), parsed_url, header_pairs, body)


def _infer_content_type(data: str, body: bytes) -> tuple[bytes, str]:
    """The body to send, and its type. JSON loses its byte-order mark, which servers may refuse."""
    without_mark = body.removeprefix(codecs.BOM_UTF8)
    if _is_json(without_mark):
        return without_mark, "application/json"
    if "=" in data and not data.startswith("@"):
        return body, "application/x-www-form-urlencoded"
    return body, "application/octet-stream"


def _is_json(body: bytes) -> bool:
    try:
        orjson.loads(body)
    except orjson.JSONDecodeError:
        return False
    return True


def _parse_url(text: str) -> URL:
    """Read an HTTP or HTTPS URL. As for curl, the scheme may be left out."""
    has_scheme = re.match(r"\w+://", text)
    with suppress(ValueError):
        url = URL(text if has_scheme else f"http://{text}")
        if url.scheme in ("http", "https") and url.port and _HOST.fullmatch(url.host or ""):
            return url
    raise ConfigError(f"The URL should look like http://127.0.0.1:8000/path, got {text!r}.")


def _parse_method(text: str) -> str:
    if not _TOKEN.fullmatch(text):
        raise ConfigError(f"A method should be a word such as POST, got {reprlib.repr(text)}.")
    return text.upper()


def _parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    is_one_line = value.replace("\t", " ").isprintable()
    if not (colon and _TOKEN.fullmatch(name) and is_one_line):
        raise ConfigError(f"--header should be 'Name: value' on one line, got {text!r}.")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ConfigError(f"--header {name} follows from the body. Leave it out.")
    return name, value.strip()


def _read_body(data: str) -> bytes:
    """The bytes that `--data` gives: text, `@file`, or `@-` for standard input."""
    if not data.startswith("@"):
        return data.encode(errors="surrogateescape")
    filename = data.removeprefix("@")
    try:
        if filename == "-":
            body = sys.stdin.buffer.read(MAX_BODY_BYTES + 1)
        else:
            with open(filename, "rb") as file:
                body = file.read(MAX_BODY_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"--data: cannot read {filename!r}: {error.strerror}.") from None
    if len(body) > MAX_BODY_BYTES:
        raise ConfigError(f"--data: {filename!r} is over {MAX_BODY_BYTES // 2**20} MiB.")
    return body
