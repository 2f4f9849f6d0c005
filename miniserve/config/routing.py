"""The options under `backpressure_config`, and Ray Serve's `request_router_config`."""

from typing import Any, Literal, TypedDict

from miniserve.config.base import Options
from miniserve.config.fields import Float, option


class BackpressureConfig(Options):
    """How an HTTP client is told that the deployment's queue has refused its request."""

    place = "inside backpressure_config"

    status_code: Literal[503, 429] = option(503, "The status of a refusal.")
    retry_after_s: Float | None = option(
        None, "Its Retry-After. If unset, the time that the queue needs.", ge=0, le=1e9
    )


class RequestRouterConfig(TypedDict, total=False):
    """Accepted if it names a router whose work sessions do. See `_unsupported.py`."""

    request_router_class: str
    request_router_kwargs: dict[str, Any]
