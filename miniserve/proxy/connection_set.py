"""A proxy's open client connections, with their limit and the timer that they share.

Setting a timer, or even reading the time, would be a measurable part of a small request's cost.
So one periodic sweep updates a coarse clock. Each connection notes by that clock when it last made
progress, and the sweep checks the deadlines of those that have made none for a while.
"""

import asyncio
import email.utils
import time
from typing import Protocol

from miniserve.proxy.connection_shares import ConnectionShares, SharedConnection
from miniserve.proxy.state import ProxyState

# More sweeps make a timeout more exact, and each sweep visits every connection.
_SWEEPS_PER_TIMEOUT = 8
_MIN_SWEEP_PERIOD_S = 0.05
_MAX_SWEEP_PERIOD_S = 1.0  # The Date header shows seconds.


class TrackedConnection(SharedConnection, Protocol):
    """What the set uses of `http1.Connection`, which imports this module."""

    last_progress: float

    def advance(self) -> None: ...

    def check_deadlines(self, stalled_s: float) -> None: ...

    def close_after_response(self) -> None: ...

    def close_when_idle(self) -> None: ...

    def give_up_place(self) -> None: ...


class ConnectionSet:
    """The open connections of one proxy."""

    def __init__(self, proxy: ProxyState) -> None:
        self.now = 0.0
        """The coarse clock: `time.monotonic()` at the last sweep."""
        self.date_header = b""
        """The Date line for responses, as of the last sweep."""
        self._proxy = proxy
        self._open: set[TrackedConnection] = set()
        self._admitted: set[TrackedConnection] = set()
        """Those that count toward the limit. The others are closing, or have sent no head yet."""
        self._shares: ConnectionShares[TrackedConnection] | None = None
        self._is_sweeping = False
        proxy.on_first_prefixes.append(self._start_waiting_requests)

    def __len__(self) -> int:
        return len(self._open)

    def add(self, connection: TrackedConnection) -> bool:
        """Track a new connection. Return False if it exceeds `max_connections`."""
        self._open.add(connection)
        connection.last_progress = time.monotonic()  # `now` is stale if no sweep is running.
        if not self._is_sweeping:
            self._sweep()
        return self._admit_if_room(connection)

    def make_room_for(self, connection: TrackedConnection) -> bool:
        """Admit a connection that exceeded the limit, if its application is owed a larger share."""
        while not self._admit_if_room(connection):
            displaced = self._displace_for(connection)
            if displaced is None:
                return False
            if displaced in self._admitted:  # It may have closed since it was counted.
                self._admitted.remove(displaced)
                displaced.give_up_place()
        return True

    def discard(self, connection: TrackedConnection) -> None:
        self._open.discard(connection)
        self._admitted.discard(connection)

    def _admit_if_room(self, connection: TrackedConnection) -> bool:
        if len(self._admitted) >= self._proxy.options.max_connections:
            return False
        self._admitted.add(connection)
        return True

    def _displace_for(self, newcomer: TrackedConnection) -> TrackedConnection | None:
        if self._proxy.prefixes is None:
            return None
        now = time.monotonic()
        if self._shares is None or now > self._shares.expires_at:
            self._shares = ConnectionShares(self._admitted, self._proxy.prefixes, now)
        return self._shares.displace_for(newcomer)

    def close_after_responses(self) -> None:
        for connection in self._open:
            connection.close_after_response()

    def close_when_idle(self) -> None:
        """Close the idle connections now, and each of the others after its current response."""
        for connection in list(self._open):
            connection.close_when_idle()

    def _start_waiting_requests(self) -> None:
        for connection in list(self._open):
            connection.advance()

    def _sweep(self) -> None:
        """Update the clock and check deadlines. Repeats for as long as a connection is open."""
        self.now = time.monotonic()
        if self._shares is not None and self.now > self._shares.expires_at:
            self._shares = None  # Or it would keep closed connections in memory.
        self.date_header = b"date: %b\r\n" % email.utils.formatdate(usegmt=True).encode()

        options = self._proxy.options
        shortest_timeout_s = min(options.read_timeout_s, options.keep_alive_timeout_s)
        period_s = shortest_timeout_s / _SWEEPS_PER_TIMEOUT
        period_s = min(max(period_s, _MIN_SWEEP_PERIOD_S), _MAX_SWEEP_PERIOD_S)
        self._is_sweeping = bool(self._open)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(period_s, self._sweep)

        # `last_progress` comes from the coarse clock, so it may be one period too early.
        # Allow for that, so that no timeout fires before its time.
        corrected_now = self.now - period_s
        cutoff = corrected_now - shortest_timeout_s
        stalled = [connection for connection in self._open if connection.last_progress < cutoff]
        for connection in stalled:
            connection.check_deadlines(corrected_now - connection.last_progress)
