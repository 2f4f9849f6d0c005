"""An event for each replica that ends while callers still wait for it.

The routers count those calls, since a replica that is killed cannot. The worker knows why the
replica ended. Their reports come in any order, so they are collected briefly for one event.
"""

from dataclasses import dataclass

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica
from miniserve.controller.rollout.faults import headline
from miniserve.wire.messages import DeploymentKey, DeploymentLoad, ordinary_key

# Routers report four times a second. The worker may wait half a second for the replica's output.
_COLLECT_S = 1.0
_UNKNOWN_CAUSE = "The link to it was lost."


@dataclass
class _Ending:
    key: DeploymentKey
    first_reported_at: float
    calls: int = 0
    cause: str = _UNKNOWN_CAUSE


class CutOffCalls:
    """Joins the routers' counts with the workers' causes."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._endings: dict[str, _Ending] = {}
        """By replica id."""

    def handle_load(self, load: DeploymentLoad) -> None:
        for replica_id, calls in load.cut_off.items():
            self._ending(replica_id, ordinary_key(load.key)).calls += calls

    def handle_exit(self, replica: Replica, error: str) -> None:
        self._ending(replica.id, (replica.app, replica.deployment)).cause = headline(error)

    def record_events(self) -> None:
        """Record the endings whose reports should all be in. A closing controller cannot wait."""
        cluster = self._cluster
        for replica_id, ending in list(self._endings.items()):
            is_complete = cluster.now - ending.first_reported_at >= _COLLECT_S
            if is_complete or (cluster.is_closing and ending.calls):
                del self._endings[replica_id]
                self._record_event(replica_id, ending)

    def _ending(self, replica_id: str, key: DeploymentKey) -> _Ending:
        return self._endings.setdefault(replica_id, _Ending(key, self._cluster.now))

    def _record_event(self, replica_id: str, ending: _Ending) -> None:
        if not ending.calls:
            return
        count = f"{ending.calls} running requests were"
        if ending.calls == 1:
            count = "1 running request was"
        app, deployment = ending.key
        message = f"{count} cut off at {replica_id}: {ending.cause}"
        self._cluster.record_event("calls", message, app=app, deployment=deployment)
