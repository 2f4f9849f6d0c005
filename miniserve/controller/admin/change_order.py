"""The order of changes to applications: an earlier request never undoes a later one.

Changes do not queue, so none waits for another's build. Each has the time at which it was
requested. When a change is stored, it is compared with every earlier change that is still pending:

| The later change | The earlier, pending change |
|---|---|
| Names or prunes one of its applications | Is cancelled as a whole |
| Names another application | Goes on, but does not prune that application |
| Sets `http_options` | Goes on, but does not set `http_options` |

A change that is refused is not recorded, so it affects no other. The one exception is the delete of
an unknown application, because that application's first deploy may still be uploading.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import anyio

from miniserve.exceptions import MiniserveError

# A deploy becomes known only after its upload. It is then compared with this many past changes.
KEPT_CHANGES = 1000


@dataclass(frozen=True)
class Change:
    """One request that changes applications."""

    kind: str
    """The request's name in error messages, such as "rollback"."""
    apps: frozenset[str]
    requested_at: float
    """On the clock of `time.monotonic()`."""
    prunes: bool = False
    """True if the change deletes every application that it does not name."""
    sets_http_options: bool = False
    is_imperative: bool = False
    """True for `serve.run`, whose applications have no config."""
    spares_imperative: bool = False
    """True if the change prunes only applications that have a config, as the REST PUT does."""

    @classmethod
    def requested(
        cls,
        kind: str,
        apps: Iterable[str],
        elapsed_s: float = 0,
        *,
        prunes: bool = False,
        sets_http_options: bool = False,
        is_imperative: bool = False,
        spares_imperative: bool = False,
    ) -> "Change":
        """A change that was requested `elapsed_s` ago."""
        requested_at = time.monotonic() - elapsed_s
        return cls(
            kind,
            frozenset(apps),
            requested_at,
            prunes,
            sets_http_options,
            is_imperative,
            spares_imperative,
        )

    def prunes_kind(self, is_imperative: bool) -> bool:
        """True if this change deletes an application of that origin which it does not name."""
        return self.prunes and not (is_imperative and self.spares_imperative)


class PendingChange:
    """A change that is not stored yet, and what later changes mean for it."""

    def __init__(self, change: Change) -> None:
        self.change = change
        self.build_scope = anyio.CancelScope()
        """Cancelled when the change is overtaken."""
        self.refusal: str | None = None
        """The error message, once the change is overtaken."""
        self.apps_changed_later: set[str] = set()
        self.has_outdated_http_options = False

    def compare_with(self, other: Change) -> None:
        """Apply the table at the top of this module, if the stored change `other` is later."""
        if other.requested_at <= self.change.requested_at:
            return
        self.apps_changed_later |= other.apps
        if other.sets_http_options:
            self.has_outdated_http_options = True
        overtaken = self.change.apps
        if not other.prunes_kind(self.change.is_imperative):
            overtaken &= other.apps
        if overtaken and not self.refusal:
            self.refusal = (
                f"application {min(overtaken)}: a later {other.kind} overtook this deploy, so "
                "nothing was deployed. Deploy again if you still want it."
            )
            self.build_scope.cancel()

    def raise_if_overtaken(self) -> None:
        if self.refusal:
            raise MiniserveError(self.refusal)


class ChangeOrder:
    """Holds the pending changes and the latest stored ones, and compares them."""

    def __init__(self) -> None:
        self._pending: set[PendingChange] = set()
        self._stored: deque[Change] = deque()
        self._forgotten_until = -math.inf
        """The latest request time among the stored changes that have been dropped."""

    @contextlib.contextmanager
    def pending(self, change: Change) -> Iterator[PendingChange]:
        """Track a change until it is stored or has failed."""
        if change.requested_at < self._forgotten_until:
            raise MiniserveError(
                f"over {KEPT_CHANGES} later changes were made during this deploy's upload, so "
                "nothing was deployed. Deploy again if you still want it."
            )
        pending = PendingChange(change)
        for stored in self._stored:
            pending.compare_with(stored)
        pending.raise_if_overtaken()
        self._pending.add(pending)
        try:
            yield pending
        finally:
            self._pending.remove(pending)

    def record(self, change: Change) -> None:
        """Note that a change is stored. Call this in the mailbox action that stores it."""
        for pending in self._pending:
            pending.compare_with(change)
        self._stored.append(change)
        if len(self._stored) > KEPT_CHANGES:
            forgotten = self._stored.popleft()
            self._forgotten_until = max(self._forgotten_until, forgotten.requested_at)

    def is_pending(self, app: str) -> bool:
        """True if a deploy of this application is building, and has not been overtaken."""
        return any(app in pending.change.apps and not pending.refusal for pending in self._pending)
