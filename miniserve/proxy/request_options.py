"""The headers with which a client sets options for one request. They have Ray Serve's names."""

from itertools import product
from typing import NamedTuple

from miniserve.proxy.client_side import RequestRefusedError

# Some proxies turn underscores into hyphens, so each mixture of the two is accepted.
_MODEL_ID_HEADERS = [
    b"serve%cmultiplexed%cmodel%cid" % separators for separators in product(b"_-", repeat=3)
]
_TIMEOUT_HEADER = b"x-request-timeout-seconds"
_OUTLIVE_HEADER = b"x-request-disconnect-disabled"
OPTION_HEADERS = frozenset([*_MODEL_ID_HEADERS, _TIMEOUT_HEADER, _OUTLIVE_HEADER])

_MAX_TIMEOUT_S = 1e9  # A client may write "inf", and a timer needs a finite time.


class RequestOptions(NamedTuple):
    model_id: str
    """The multiplexed model that the request needs, or an empty string."""
    timeout_s: float | None
    outlives_client: bool
    """The handler runs to its end even if the client leaves."""


def parse_options(headers: dict[bytes, bytes]) -> RequestOptions:
    """Read the options from headers with lower-case names. Raises RequestRefusedError."""
    return RequestOptions(
        model_id=_model_id(headers),
        timeout_s=_timeout_s(headers),
        outlives_client=headers.get(_OUTLIVE_HEADER) == b"?1",  # True, as in RFC 8941.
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
