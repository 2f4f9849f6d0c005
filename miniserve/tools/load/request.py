"""Turns a URL and curl's flags into the requests that a load test sends."""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from yarl import URL

from miniserve.exceptions import ConfigError
from miniserve.tools.load.bodies import Body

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

    def with_body(self, body: Body) -> "Request":
        """A copy of a request that has no body yet."""
        if any(name.lower() == "content-type" for name, _ in self.headers):
            return self._replace(body=body.content)
        headers = [*self.headers, ("Content-Type", body.type)]
        return self._replace(headers=headers, body=body.without_byte_order_mark())

    def replaying(self, method: str | None, target: str | None) -> "Request":
        """A copy with the method, and the path and query, from a trace. None keeps this one's."""
        request = self
        if target:
            request = request._replace(url=_with_target(self.url, target))
        if method is not None:
            request = request._replace(method=_parse_method(method))
        return request


def _with_target(url: URL, target: str) -> URL:
    """The URL with another path and query. It is built from parts, so the host cannot change."""
    path, _, query = quote(target, safe=_SAFE_IN_TARGET).partition("?")
    if not path.startswith("/"):
        path = f"/{path}"
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def build_request(url: str, method: str, headers: Sequence[str]) -> Request:
    """The request that a URL, `--method` and `--header` describe. It has no body."""
    header_pairs = [_parse_header(header) for header in headers]
    header_names = {name.lower() for name, _ in header_pairs}
    parsed_url = _parse_url(url)
    if "@" in parsed_url.raw_authority and "authorization" in header_names:
        raise ConfigError("Give a login in the URL or in an Authorization header, not in both.")
    return Request(_parse_method(method), parsed_url, header_pairs, None)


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
