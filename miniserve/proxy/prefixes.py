"""The table of route prefixes, which says which application serves a path."""

from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from miniserve.routing.queue import DeploymentQueue

_PERCENT = ord("%")  # Searching bytes for an integer is faster than searching for b"%".


class PrefixEntry:
    """One application's route prefix, and the queue of its ingress deployment."""

    def __init__(self, route_prefix: str, queue: DeploymentQueue) -> None:
        self.route_prefix = route_prefix
        self.queue = queue
        self.app_name = queue.key[0]
        self.path_start = route_prefix.rstrip("/").encode() + b"/"
        """The prefix with a slash at its end, so that `/api` does not match `/apiary`."""


class PrefixTable:
    """The route prefixes of all applications. The longest one that matches a path wins."""

    def __init__(self, entries: Iterable[PrefixEntry]) -> None:
        self.entries = sorted(entries, key=lambda entry: len(entry.route_prefix), reverse=True)

    def match(self, path: bytes) -> PrefixEntry | None:
        """The entry that serves `path`, which is percent-encoded and has no query."""
        if _PERCENT in path:
            path = unquote_to_bytes(path)
        path += b"/"
        for entry in self.entries:
            if path.startswith(entry.path_start):
                return entry
        return None
