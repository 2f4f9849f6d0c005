"""Decides who may use the admin API, from the headers alone and before any body is read."""

import hmac
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from miniserve.instance.settings import NodeSettings


class AccessMiddleware:
    """Refuses a request that has a foreign Host or Origin header, or that lacks the token.

    `open_routes` reveal nothing about the instance, so they need no token.
    """

    def __init__(self, app: ASGIApp, settings: NodeSettings, open_routes: list[Route]) -> None:
        self._app = app
        self._token = settings.token.encode()
        self._open_routes = open_routes
        self._host_names = _own_host_names(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope)
        if refusal is None:
            await self._app(scope, receive, send)
        else:
            await refusal(scope, receive, send)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        origin = headers.get("origin")
        # Another site can point its own DNS name at this address (DNS rebinding), but its pages
        # cannot forge the Host and Origin headers.
        if not self._is_own_host(host):
            advice = "Use the address, or list the name in MINISERVE_ADMIN_HOSTS on the head."
            return PlainTextResponse(f"The Host header is not this server's. {advice}", 403)
        if origin is not None and origin.partition("://")[2] != host:
            return PlainTextResponse("Requests from another origin are refused.", 403)
        if self._has_token(headers) or self._is_open(scope):
            return None
        return PlainTextResponse(
            "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set "
            "MINISERVE_TOKEN. The token is in the file `token` under the head's MINISERVE_HOME.",
            401,
            {"www-authenticate": "Bearer"},
        )

    def _is_open(self, scope: Scope) -> bool:
        return any(route.matches(scope)[0] != Match.NONE for route in self._open_routes)

    def _has_token(self, headers: Headers) -> bool:
        authorization = headers.get("authorization", "").encode("latin-1")
        scheme, _, token = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)

    def _is_own_host(self, host_header: str) -> bool:
        """True for one of this server's names, and for any IP address, which involves no DNS."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        return name in self._host_names or _is_ip_address(name)


def _own_host_names(settings: NodeSettings) -> set[str]:
    names = ["localhost", socket.gethostname(), settings.admin_host, settings.advertise_host]
    names += os.environ.get("MINISERVE_ADMIN_HOSTS", "").replace(",", " ").split()
    return {name.lower() for name in names if name}


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
