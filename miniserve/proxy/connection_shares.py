"""Sharing `max_connections` between applications, so that a flood of one spares the others.

Below the limit, any application may hold any number of connections. At the limit, a new connection
takes the place of one that belongs to the application which holds the most, unless its own
application holds as many. The shares therefore converge on max-min fairness.

A connection belongs to the application of its latest request. Requests pay nothing for this: the
connections are counted only while the proxy is at its limit.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from miniserve.proxy.prefixes import PrefixTable

NO_APP = ""
"""The owner of connections that ask for a path of the proxy's own, or one that nothing serves."""

_OWN_PATHS = b"/-/"
# Counting takes about a microsecond for each connection. With this lifetime, it takes at most a
# twentieth of the proxy's time.
_LIFETIME_PER_CONNECTION_S = 20e-6


class SharedConnection(Protocol):
    """What the shares use of a connection."""

    latest_path: bytes
    """The path and query of its latest request. Empty if it has sent none."""

    def closing_cost(self) -> tuple[int, float]:
        """A sort key that is lowest for the connection that loses least by giving up its place."""


C = TypeVar("C", bound=SharedConnection)


class ConnectionShares(Generic[C]):
    """The connections of each application, as counted at one moment."""

    def __init__(self, connections: Iterable[C], prefixes: PrefixTable, now: float) -> None:
        self._prefixes = prefixes
        self._by_app: defaultdict[str, list[C]] = defaultdict(list)
        """The last of each list is the first to give up its place."""
        in_use = [connection for connection in connections if connection.latest_path]
        in_use.sort(key=lambda connection: connection.closing_cost(), reverse=True)
        for connection in in_use:
            self._by_app[self._app_of(connection)].append(connection)
        self.expires_at = now + len(in_use) * _LIFETIME_PER_CONNECTION_S

    def displace_for(self, newcomer: C) -> C | None:
        """Return the connection whose place the newcomer takes, or None if it may take none."""
        own = self._by_app[self._app_of(newcomer)]
        largest = max(self._by_app.values(), key=len)
        # With a difference of one, the two applications would only swap their shares.
        if len(largest) <= len(own) + 1:
            return None
        own.insert(0, newcomer)
        return largest.pop()

    def _app_of(self, connection: C) -> str:
        path, _, _ = connection.latest_path.partition(b"?")
        if path.startswith(_OWN_PATHS):
            return NO_APP
        entry = self._prefixes.match(path)
        if entry is None:
            return NO_APP
        return entry.app_name
