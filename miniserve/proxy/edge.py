"""What all of a proxy's connections share: routes, options, a coarse clock and the access log."""

import asyncio
import email.utils
import ipaddress
import itertools
import logging
import time
import uuid
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote_to_bytes

import orjson

from miniserve.actor.messages import Prefixes
from miniserve.actor.spec import Settings
from miniserve.routing.queue import DeploymentQueue
from miniserve.routing.router import Router

if TYPE_CHECKING:
    from miniserve.proxy.connection import Connection
    from miniserve.proxy.request import Request

log = logging.getLogger("miniserve")


class Mount(NamedTuple):
    below: bytes
    """The prefix with a slash at its end, so that /api does not take /apiary."""
    prefix: str
    queue: DeploymentQueue


class Edge:
    def __init__(self, settings: Settings) -> None:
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
        self.now = 0.0
        self.date = b""
        self.access_log = AccessLog(settings.access_log) if settings.access_log else None
        self._is_sweeping = False
        self._trusted: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        # A version 4 UUID for each request at the price of a counter: its last field counts.
        self._id_stem = str(uuid.uuid4())[:24]
        self._id_counter = itertools.count(uuid.uuid4().node >> 1)

    def new_request_id(self) -> str:
        return f"{self._id_stem}{next(self._id_counter):012x}"

    def find(self, path: bytes) -> Mount | None:
        path = (unquote_to_bytes(path) if b"%" in path else path) + b"/"
        for mount in self.mounts or ():
            if path.startswith(mount.below):
                return mount
        return None

    def trusts(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._trusted)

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
        # `since` is read from this clock, so it may be early by one period.
        overdue = self.now - shortest_s - period_s
        for connection in [one for one in self.connections if one.since < overdue]:
            connection.check_deadlines(self.now - connection.since - period_s)
        self._is_sweeping = bool(self.connections)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(period_s, self._sweep)

    def _update(self, message: Prefixes) -> None:
        self.options, self.is_closing = message.http_options, message.is_closing
        self._trusted = [ipaddress.ip_network(text) for text in self.options.trusted_proxies]
        is_first = self.mounts is None
        self.mounts = [
            Mount(prefix.rstrip("/").encode() + b"/", prefix, self.router.queue(key))
            for prefix, key in sorted(message.prefixes.items(), key=lambda item: -len(item[0]))
        ]
        for connection in list(self.connections) if is_first else ():
            connection.advance()


class AccessLog:
    """JSON Lines, which `simulate` and `load` read as a trace. Several proxies may append to it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines: list[bytes] = []
        self._is_failing = False

    def record(self, request: "Request") -> None:
        now = time.monotonic()
        arrived = request.arrived or now
        entry = {
            "timestamp": round(time.time() - (now - arrived), 6),
            "duration_s": round(now - request.sent, 6) if request.sent else None,
            "wait_s": round((request.sent or now) - arrived, 6),
            "latency_s": round(now - arrived, 6),
            "method": request.method.decode("latin-1"),
            "path": request.target.decode("latin-1"),
            "status": request.status,
            "request_id": request.request_id,
            "app": request.mount.queue.key[0] if request.mount else None,
        }
        if not self._lines:
            asyncio.get_running_loop().call_later(0.1, self.flush)
        self._lines.append(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))

    def flush(self) -> None:
        data, self._lines = b"".join(self._lines), []
        try:
            # Opened each time, so that the file can be rotated by renaming it.
            with open(self._path, "ab", buffering=0) as file:
                file.write(data)
        except OSError as error:
            if not self._is_failing:
                log.error("Cannot write the access log, so lines are being lost: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
