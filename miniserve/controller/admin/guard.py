"""Who may use the admin API. It is decided from the headers, before any body is read."""

import hmac
import ipaddress
import os
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from miniserve.instance.settings import NodeSettings


class Guard:
    """`open_paths` hold nothing about the instance, so they need no token."""

    def __init__(self, app: ASGIApp, settings: NodeSettings, open_paths: set[str]) -> None:
        self._app = app
        self._token = settings.token.encode()
        self._open_paths = open_paths
        named = os.environ.get("MINISERVE_ADMIN_HOSTS", "").replace(",", " ").split()
        own = ["localhost", socket.gethostname(), settings.admin_host, settings.advertise_host]
        self._names = {name.lower() for name in (*own, *named) if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page elsewhere can point a name of its own at this address, but cannot forge these two.
        if not self._is_ours(host):
            advice = "Use the address, or list the name in MINISERVE_ADMIN_HOSTS on the head."
            return PlainTextResponse(f"The Host header is not this server's. {advice}", 403)
        if origin is not None and origin.partition("://")[2] != host:
            return PlainTextResponse("Requests from another origin are refused.", 403)
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        has_token = scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)
        if has_token or scope["path"] in self._open_paths:
            return None
        return PlainTextResponse(
            "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set "
            "MINISERVE_TOKEN. The token is in the file `token` under the head's MINISERVE_HOME.",
            401,
            {"www-authenticate": "Bearer"},
        )

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
