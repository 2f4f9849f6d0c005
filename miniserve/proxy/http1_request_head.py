"""The HTTP/1.1 rules for a request's head."""

import httptools

from miniserve.proxy.client_side import Refusal


def _origin_form(target: bytes) -> bytes:
    """`http://host/path?query#fragment`, or any tail of it, becomes `/path?query`."""
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserInvalidURLError:
        raise Refusal(400, "Malformed request target.") from None
    return (url.path or b"/") + (b"?" + url.query if url.query else b"")
