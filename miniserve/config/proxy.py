"""The options of the proxies: `proxy_location` and `http_options`."""

import enum
import ipaddress
from typing import Literal, Self

from pydantic import field_validator, model_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.errors import option_error
from miniserve.config.fields import (
    Amount,
    Float,
    Int,
    option,
)


class ProxyLocation(enum.StrEnum):
    """Which nodes run a proxy, and so accept HTTP requests."""

    EveryNode = "EveryNode"
    HeadOnly = "HeadOnly"
    Disabled = "Disabled"


class HTTPOptions(Options):
    """The options of the proxies. The address and TLS options apply when an instance starts."""

    place = "inside http_options"
    unsupported = UNSUPPORTED["http_options"]

    host: str = option("127.0.0.1", "The address to listen on.", restarts=True)
    port: Int = option(
        8000, "The port to listen on. 0 picks a free port.", restarts=True, ge=0, le=65535
    )
    root_path: str = option("", "The path prefix under which a reverse proxy exposes this server.")
    request_timeout_s: Amount | None = option(
        None, "A request that takes longer, including queueing, gets 408. 0 means no limit."
    )
    request_timeout_status: Literal[408, 504] = option(
        408, "The status for that timeout. A browser may repeat a request after 408, even a POST."
    )
    keep_alive_timeout_s: Amount = option(
        90.0, "A connection that is idle for this long is closed."
    )
    read_timeout_s: Float = option(
        30.0,
        "A request gets 408 if its headers, or the next piece of its body, take longer than this.",
        gt=0,
    )
    ws_ping_interval_s: Amount = option(
        20.0, "The time between two pings to a WebSocket's client. 0 turns pings off."
    )
    ws_ping_timeout_s: Amount = option(
        20.0,
        "A WebSocket is closed if its client is silent this long after a ping. 0 means no limit.",
    )
    max_header_bytes: Int = option(
        2**16,
        "The maximum size of the request line and headers. A larger request gets 431.",
        ge=256,
    )
    max_body_bytes: Int = option(
        2**32, "The maximum size of a body or a WebSocket message. A larger body gets 413.", ge=0
    )
    max_connections: Int = option(
        20_000, "The maximum open connections per proxy. Further connections get 503.", ge=1
    )
    max_queued_bytes: Int = option(
        2**28,
        "The maximum total size of one deployment's queued requests. Further ones get 503.",
        ge=1,
    )
    trusted_proxies: list[str] = option([], "Networks whose X-Forwarded-* headers are trusted.")
    ssl_certfile: str | None = option(None, "Serve HTTPS with this certificate.", restarts=True)
    ssl_keyfile: str | None = option(None, "The certificate's key.", restarts=True)
    ssl_keyfile_password: str | None = option(None, "The key's password.", restarts=True)
    ssl_ca_certs: str | None = option(None, "Further certificate authorities.", restarts=True)

    @field_validator("trusted_proxies")
    @classmethod
    def _normalize_networks(cls, values: list[str]) -> list[str]:
        try:
            return [str(ipaddress.ip_network(value, strict=False)) for value in values]
        except ValueError:
            raise ValueError("should hold addresses or networks, such as 10.0.0.0/8") from None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise option_error(
                ["ssl_certfile"], "give both ssl_certfile and ssl_keyfile, or neither."
            )
        return self
