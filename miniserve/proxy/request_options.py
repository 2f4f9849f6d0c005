"""The headers with which a client sets options for one request. Most have Ray Serve's names."""

from itertools import product
from typing import NamedTuple

from miniserve.config.priority import parse_priority
from miniserve.proxy.client_side import RequestRefusedError

# Some proxies turn underscores into hyphens, so each mixture of the two is accepted.
_MODEL_ID_HEADERS = [
    b"serve%cmultiplexed%cmodel%cid" % separators for separators in product(b"_-", repeat=3)
]
_TIMEOUT_HEADER = b"x-request-timeout-seconds"
_OUTLIVE_HEADER = b"x-request-disconnect-disabled"
_PRIORITY_HEADER = b"x-request-priority"
_SESSION_HEADERS = [b"x%csession%cid" % separators for separators in product(b"_-", repeat=2)]
OPTION_HEADERS = frozenset(
    [*_MODEL_ID_HEADERS, *_SESSION_HEADERS, _TIMEOUT_HEADER, _OUTLIVE_HEADER, _PRIORITY_HEADER]
)

_MAX_TIMEOUT_S = 1e9  # A client may write "inf", and a timer needs a finite time.


class RequestOptions(NamedTuple):
    model_id: str
    """The multiplexed model that the request needs, or an empty string."""
    session_id: str
    timeout_s: float | None
    outlives_client: bool
    """The handler runs to its end even if the client leaves."""
    priority: int | None
    """None if the request does not ask for one."""


def parse_options(headers: dict[bytes, bytes]) -> RequestOptions:
    """Read the options from headers with lower-case names. Raises RequestRefusedError."""
    return RequestOptions(
        model_id=_first_value(headers, _MODEL_ID_HEADERS),
        session_id=_first_value(headers, _SESSION_HEADERS),
        timeout_s=_timeout_s(headers),
        outlives_client=headers.get(_OUTLIVE_HEADER) == b"?1",  # True, as in RFC 8941.
        priority=_priority(headers),
    )


def _first_value(headers: dict[bytes, bytes], names: list[bytes]) -> str:
    for name in names:
        if headers.get(name):
            return headers[name].decode("utf-8", "replace")
    return ""


def _timeout_s(headers: dict[bytes, bytes]) -> float | None:
    try:
        seconds = float(headers.get(_TIMEOUT_HEADER, 0))
    except ValueError:
        raise RequestRefusedError(400, "x-request-timeout-seconds must be a number.") from None
    if seconds > 0:
        return min(seconds, _MAX_TIMEOUT_S)
    return None


def _priority(headers: dict[bytes, bytes]) -> int | None:
    if _PRIORITY_HEADER not in headers:
        return None
    name = headers[_PRIORITY_HEADER].decode("latin-1").strip().lower()
    try:
        priority = parse_priority(name)
    except ValueError:
        raise RequestRefusedError(400, "x-request-priority must be high, normal or low.") from None
    return priority
