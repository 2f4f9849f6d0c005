"""Failed starts and crashes of one deployment's replicas, and the backoff that follows them."""

from typing import Literal

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import Replica
from miniserve.controller.rollout.faults import headline
from miniserve.policy.rollout import retry_delay

# A replica that crashes this soon after it became ready, and before any call, has in effect failed
# to start. One that has had a call may have been killed by it, and a delay would starve the others.
_EARLY_CRASH_S = 5
# Starts back off after this many early crashes in a row, beyond one for each replica of the target.
# Fewer would delay recovery from bad luck, and more would let a crash loop spin for longer.
_EARLY_CRASHES_BEFORE_BACKOFF = 5

Crash = Literal["died", "turned unhealthy"]
"""How a running replica was lost, in the words of the event."""


class Health:
    """The failures under one spec. A deployment makes a new one for each spec."""

    def __init__(self, cluster: Cluster, record_event: RecordEvent) -> None:
        self.failed_starts = 0
        """How many starts in a row have failed."""
        self.error = ""
        """Why the last replica failed to start or crashed."""
        self.crashed_at: float | None = None
        """When a replica last crashed."""
        self.is_recovering = False
        """True from a crash until the wanted number of replicas is ready again."""
        self.retry_at = 0.0
        """No new replica is created before this time."""
        self._cluster = cluster
        self._record_event = record_event
        self._early_crashes = 0

    def on_started(self, replica: Replica) -> None:
        if self.failed_starts:
            message = f"{replica.id} started, after {self.failed_starts} failed starts"
            self._record_event("health", message)
        self.failed_starts = 0
        self.retry_at = 0.0

    def on_failed_start(self, replica: Replica, error: str) -> None:
        self.failed_starts += 1
        self.error = error
        self._back_off(self.failed_starts)
        self._record_event("health", f"{replica.id} failed to start: {headline(error)}")

    def on_crash(self, replica: Replica, crash: Crash, error: str, target: int) -> None:
        self.error = error
        self.crashed_at = self._cluster.now
        self.is_recovering = True
        if self._cluster.now - replica.since < _EARLY_CRASH_S and not replica.has_had_call:
            self._early_crashes += 1
        else:
            self._early_crashes = 0
        tolerated = target + _EARLY_CRASHES_BEFORE_BACKOFF
        if self._early_crashes > tolerated:
            self._back_off(self._early_crashes - tolerated)
        message = f"{replica.id} {crash} and is being replaced: {headline(error)}"
        self._record_event("health", message)

    def _back_off(self, failures: int) -> None:
        self.retry_at = max(self.retry_at, self._cluster.now + retry_delay(failures))
