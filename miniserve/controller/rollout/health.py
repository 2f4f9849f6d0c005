"""How one deployment's replicas have been failing, and when the next may be started."""

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import Replica
from miniserve.controller.rollout.faults import headline
from miniserve.policy.rollout import retry_delay

# So many deaths this soon after becoming ready are a loop, and further starts back off.
_CRASH_LOOP, _YOUNG_S = 5, 5


class Health:
    def __init__(self, cluster: Cluster, note: RecordEvent) -> None:
        self.failures = 0
        """Failed starts in a row."""
        self.error = ""
        """Why the last replica failed to start, died or turned unhealthy."""
        self.is_recovering = False
        """A replica died or turned unhealthy, and the count has not been reached since."""
        self.retry_at = 0.0
        self._cluster = cluster
        self._note = note
        self._crashes = 0

    def started(self, replica: Replica) -> None:
        if self.failures:
            self._note("health", f"{replica.id} started, after {self.failures} failed starts")
        self.failures, self.retry_at = 0, 0.0

    def failed_to_start(self, replica: Replica, error: str) -> None:
        self.failures, self.error = self.failures + 1, error
        self._back_off(self.failures)
        self._note("health", f"{replica.id} failed to start: {headline(error)}")

    def lost(self, replica: Replica, what: str, error: str, target: int) -> None:
        self.error, self.is_recovering = error, True
        is_young = self._cluster.now - replica.since < _YOUNG_S
        self._crashes = self._crashes + 1 if is_young else 0
        self._back_off(self._crashes - _CRASH_LOOP - target)
        self._note("health", f"{replica.id} {what} and is being replaced: {headline(error)}")

    def _back_off(self, failures: int) -> None:
        self.retry_at = max(self.retry_at, self._cluster.now + retry_delay(failures))
