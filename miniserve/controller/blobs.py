"""Deciding when a stored blob is deleted.

A blob stays while a spec names it. A client uploads a blob before the deploy that names it, so an
upload also protects it, until that deploy has ended or an hour has passed.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from miniserve.controller.store import Store

_UPLOAD_GRACE_S = 3600
"""The longest that a build may take."""
_REUSABLE_BYTES = 16 * 2**20
"""This much of the latest uploads stays for the whole hour. A client may name one several times."""
_INTERVAL_S = 600


class BlobCollector:
    def __init__(self, store: Store, find_used: Callable[[], set[str]], now: float) -> None:
        self._store = store
        self._find_used = find_used
        # The deploy of a blob that an earlier controller received may still come.
        stored = {blob.name for blob in store.list_blobs()}
        self._open_uploads = Counter(stored - find_used())
        self._due_at = now

    def upload(self, data: bytes) -> str:
        """Store a blob and return its name."""
        name = self._store.put_blob(data)
        self._open_uploads[name] += 1
        return name

    def end_uploads(self, names: Iterable[str]) -> None:
        """The request for which these were uploaded has ended, in whatever way."""
        self._open_uploads -= Counter(names)
        self.collect_soon()

    def collect_soon(self) -> None:
        self._due_at = 0

    def collect_if_due(self, now: float) -> None:
        if now < self._due_at:
            return
        self._due_at = now + _INTERVAL_S
        used = self._find_used()
        reusable_bytes = 0
        unwanted = []
        for blob in self._store.list_blobs():
            is_recent = blob.age_s < _UPLOAD_GRACE_S
            if blob.name in used or (is_recent and blob.name in self._open_uploads):
                continue
            reusable_bytes += blob.size
            if not is_recent or reusable_bytes > _REUSABLE_BYTES:
                unwanted.append(blob.name)
                del self._open_uploads[blob.name]
        if unwanted:
            self._store.delete_blobs(unwanted)
