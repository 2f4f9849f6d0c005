"""The headers with which a client sets options for one request. Most have Ray Serve's names."""

from itertools import product
from typing import NamedTuple

from miniserve.config.priority import NORMAL, parse_priority
from miniserve.proxy.client_side import RequestRefusedError

# Some proxies turn underscores into hyphens, so each mixture of the two is accepted.
_MODEL_ID_HEADERS = [
    b"serve%cmultiplexed%cmodel%cid" % separators for separators in product(b"_-", repeat=3)
]
_TIMEOUT_HEADER = b"x-request-timeout-seconds"
_OUTLIVE_HEADER = b"x-request-disconnect-disabled"
_PRIORITY_HEADER = b"x-request-priority"
OPTION_HEADERS = frozenset([*_MODEL_ID_HEADERS, _TIMEOUT_HEADER, _OUTLIVE_HEADER, _PRIORITY_HEADER])

_MAX_TIMEOUT_S = 1e9  # A client may write "inf", and a timer needs a finite time.


class RequestOptions(NamedTuple):
    model_id: str
    """The multiplexed model that the request needs, or an empty string."""
    timeout_s: float | None
    outlives_client: bool
    """The handler runs to its end even if the client leaves."""
    priority: int


def parse_options(headers: dict[bytes, bytes], is_trusted: bool) -> RequestOptions:
    """Read the options from headers with lower-case names. Raises RequestRefusedError.

    `is_trusted` is true for a request from a trusted proxy, which may raise the priority.
    """
    return RequestOptions(
        model_id=_model_id(headers),
        timeout_s=_timeout_s(headers),
        outlives_client=headers.get(_OUTLIVE_HEADER) == b"?1",  # True, as in RFC 8941.
        priority=_priority(headers, is_trusted),
    )


def _model_id(headers: dict[bytes, bytes]) -> str:
    for name in _MODEL_ID_HEADERS:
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


def _priority(headers: dict[bytes, bytes], is_trusted: bool) -> int:
    name = headers.get(_PRIORITY_HEADER, b"normal").decode("latin-1").strip().lower()
    try:
        priority = parse_priority(name)
    except ValueError:
        raise RequestRefusedError(400, "x-request-priority must be high, normal or low.") from None
    if is_trusted:
        return priority
    return min(priority, NORMAL)
