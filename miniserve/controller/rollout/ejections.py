"""The replicas that routers have ejected as outliers: showing them, and replacing them.

Each router decides for itself, in `routing/outliers.py`, and lists its ejections in every report.
Nothing here is stored, because a new controller gets the lists again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import Replica
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.rollout.sick import SickReplicas
from miniserve.controller.routers import ConnectedRouter
from miniserve.policy.outliers import ReplacementPace, max_ejected
from miniserve.wire.messages import Ejection


class EjectedReplica(NamedTuple):
    replica_id: str
    cause: str
    """Either "errors" or "slow"."""
    message: str
    """A sentence that names the replica and has the figures."""
    since: float


class Ejections:
    """One deployment's ejected replicas. Iterating gives those that are ejected, earliest first.

    A running replica counts while some router has ejected it, and then while it waits for its
    successor. However the routers differ, at most half of the running replicas count.
    """

    def __init__(
        self, cluster: Cluster, replicas: ReplicaSet, sick: SickReplicas, record_event: RecordEvent
    ) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._sick = sick
        self._record_event = record_event
        self._by_router: dict[ConnectedRouter, Sequence[Ejection]] = {}
        self._ejected: dict[str, EjectedReplica] = {}
        self._pace = ReplacementPace()

    def __iter__(self) -> Iterator[EjectedReplica]:
        return iter(self._ejected.values())

    def __len__(self) -> int:
        return len(self._ejected)

    def handle_report(self, router: ConnectedRouter, ejections: Sequence[Ejection]) -> None:
        """Replace a router's list. It is empty for a router that has disconnected."""
        if ejections == self._by_router.get(router, []):
            return
        if ejections:
            self._by_router[router] = ejections
        else:
            del self._by_router[router]
        self._cluster.is_dirty = True

    def reconcile(self, *, may_replace: bool) -> None:
        """Follow the routers' lists. With `may_replace`, replace a replica if that is due."""
        if not self._by_router and not self._ejected:
            return
        running = {replica.id: replica for replica in self._replicas.in_state("running")}
        self._follow_reports(running)
        if may_replace and not any(replica.sickness for replica in running.values()):
            self._replace_one(running)

    def _follow_reports(self, running: dict[str, Replica]) -> None:
        reported: dict[str, Ejection] = {}
        for ejections in self._by_router.values():
            for ejection in ejections:
                reported.setdefault(ejection.replica_id, ejection)

        for replica_id in list(self._ejected):
            if replica_id not in running:
                del self._ejected[replica_id]
            elif replica_id not in reported and not running[replica_id].is_out_of_service:
                del self._ejected[replica_id]
                self._record_event("health", f"{replica_id} is back in routing")

        limit = max_ejected(len(running))
        while len(self._ejected) > limit:
            self._ejected.popitem()
        for replica_id, ejection in reported.items():
            is_new = replica_id in running and replica_id not in self._ejected
            if is_new and len(self._ejected) < limit:
                self._add(ejection)

    def _add(self, ejection: Ejection) -> None:
        message = f"{ejection.replica_id} is ejected from routing: {ejection.figures}"
        self._ejected[ejection.replica_id] = EjectedReplica(
            ejection.replica_id, ejection.cause, message, self._cluster.now
        )
        self._record_event("health", message)

    def _replace_one(self, running: dict[str, Replica]) -> None:
        now = self._cluster.now
        for ejected in self:
            if self._pace.is_due(ejected.cause, ejected.since, now):
                self._pace.on_replaced(now)
                reason = f"It has been ejected from routing for {now - ejected.since:.0f} s."
                self._sick.replace(running[ejected.replica_id], "ejected", reason)
                return
