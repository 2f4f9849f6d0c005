"""What all of a proxy's connections share: routes, options and a coarse clock."""

import email.utils
import ipaddress
import itertools
import time
import uuid
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from miniserve.instance.settings import NodeSettings
from miniserve.proxy.access_log import AccessLog
from miniserve.proxy.forwarded import Networks
from miniserve.proxy.prefixes import Mount
from miniserve.routing.router import Router
from miniserve.wire.messages import Prefixes

if TYPE_CHECKING:
    from miniserve.proxy.http1 import Connection

_PERCENT = ord("%")


class Edge:
    def __init__(self, settings: NodeSettings) -> None:
        self.router = Router(
            settings.controller_address, settings.credentials, settings.node_id, self._update
        )
        self.options = settings.http_options
        self.mounts: list[Mount] | None = None
        """Longest first. None until the controller has sent them; requests wait for that."""
        self.is_closing = False
        """The instance is shutting down, so new requests are refused."""
        self.is_draining = False
        """This node is leaving, so health checks fail."""
        self.connections: set[Connection] = set()
        self.surplus: set[Connection] = set()
        """Those among them that are being refused, and so do not count toward the limit."""
        self.now = 0.0
        self.date = b""
        self.access_log = AccessLog(settings.access_log) if settings.access_log else None
        self._is_sweeping = False
        self.trusted: Networks = ()
        # A version 4 UUID for each request at the price of a counter: its last field counts.
        self._id_stem = str(uuid.uuid4())[:24]
        self._id_counter = itertools.count(uuid.uuid4().node >> 1)

    def new_request_id(self) -> str:
        return f"{self._id_stem}{next(self._id_counter):012x}"

    def find(self, path: bytes) -> Mount | None:
        path = (unquote_to_bytes(path) if _PERCENT in path else path) + b"/"
        for mount in self.mounts or ():
            if path.startswith(mount.below):
                return mount
        return None

    def add(self, connection: "Connection") -> None:
        self.connections.add(connection)
        connection.since = time.monotonic()
        if not self._is_sweeping:
            self._sweep()

    def _sweep(self) -> None:
        """One timer for every connection's deadlines, so that no request sets its own."""
        self.now = time.monotonic()
        self.date = b"date: %b\r\n" % email.utils.formatdate(usegmt=True).encode()
        shortest_s = min(self.options.read_timeout_s, self.options.keep_alive_timeout_s)
        period_s = min(1, max(0.05, shortest_s / 8))
        self._is_sweeping = bool(self.connections)
        if self._is_sweeping:
            self.router.loop.call_later(period_s, self._sweep)
        # `since` is read from this clock, so it may be early by one period.
        overdue = self.now - shortest_s - period_s
        for connection in [one for one in self.connections if one.since < overdue]:
            connection.check_deadlines(self.now - connection.since - period_s)

    def _update(self, message: Prefixes) -> None:
        self.options, self.is_closing = message.http_options, message.is_closing
        self.trusted = tuple(map(ipaddress.ip_network, self.options.trusted_proxies))
        is_first = self.mounts is None
        self.mounts = [
            Mount(prefix.rstrip("/").encode() + b"/", prefix, self.router.queue(key))
            for prefix, key in sorted(message.prefixes.items(), key=lambda item: -len(item[0]))
        ]
        for connection in list(self.connections) if is_first else ():
            connection.advance()
