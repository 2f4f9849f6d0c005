"""The table of route prefixes, which says which application serves a path."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from miniserve.routing.canary import MainQueue
from miniserve.spec import ApiKeys
from miniserve.wire.messages import PREVIEW_PATH

_PERCENT = ord("%")  # Searching bytes for an integer is faster than searching for b"%".
_PREVIEW_START = PREVIEW_PATH.encode()


class PreviewAccess(NamedTuple):
    """The secret path under which a canary is served alone, and that canary."""

    path: str
    """PREVIEW_PATH and the secret. The ordinary path follows it."""
    canary_id: int

    def ordinary_path(self, path_and_query: bytes) -> bytes:
        """Remove the secret path from the start of a request's path."""
        rest = path_and_query.removeprefix(self.path.encode())
        if rest.startswith(b"/"):
            return rest
        return b"/" + rest


class PrefixEntry:
    """One application's route prefix, and the queue of its ingress deployment."""

    def __init__(
        self,
        route_prefix: str,
        queue: MainQueue,
        preview: PreviewAccess | None = None,
        api_keys: ApiKeys | None = None,
    ) -> None:
        self.route_prefix = route_prefix
        self.queue = queue
        self.preview = preview
        self.api_keys = api_keys
        self.app_name = queue.key[0]
        self.path_start = route_prefix.rstrip("/").encode() + b"/"
        """The prefix with a slash at its end, so that `/api` does not match `/apiary`."""


class PrefixTable:
    """The route prefixes of all applications. The longest one that matches a path wins."""

    def __init__(
        self, entries: Iterable[PrefixEntry], previews: Iterable[PrefixEntry] = ()
    ) -> None:
        self.entries = sorted(entries, key=lambda entry: len(entry.route_prefix), reverse=True)
        self._previews = {entry.preview.path.encode(): entry for entry in previews if entry.preview}

    def match(self, path: bytes) -> PrefixEntry | None:
        """The entry that serves `path`, which is percent-encoded and has no query."""
        decoded = path + b"/"
        if _PERCENT in decoded:
            decoded = unquote_to_bytes(decoded)
        if decoded.startswith(_PREVIEW_START):
            return self._match_preview(path)
        for entry in self.entries:
            if decoded.startswith(entry.path_start):
                return entry
        return None

    def _match_preview(self, path: bytes) -> PrefixEntry | None:
        secret, _, rest = path.removeprefix(_PREVIEW_START).partition(b"/")
        entry = self._previews.get(_PREVIEW_START + secret)
        if entry is not None and unquote_to_bytes(b"/" + rest + b"/").startswith(entry.path_start):
            return entry
        return None
