"""Replacing running replicas that are sick: stuck, ejected, or over their memory limit.

A sick replica keeps its version and its state, so its replacement is neither an update nor a crash.
It only stops counting as ready. The next pass therefore starts a successor, and stops the sick
replica when that is ready. `policy/rollout.py` has the arithmetic, also for the case that there is
no room for both.
"""

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import Replica, Sickness, SicknessCause
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.rollout.route import RoutePublisher


class SickReplicas:
    """Marks the replicas of one deployment as sick, or as recovered."""

    def __init__(
        self,
        cluster: Cluster,
        replicas: ReplicaSet,
        route: RoutePublisher,
        record_event: RecordEvent,
    ) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._route = route
        self._record_event = record_event

    def by_id(self) -> dict[str, Sickness]:
        """The sickness of each replica that is being replaced, until its process has exited."""
        return {replica.id: replica.sickness for replica in self._replicas if replica.sickness}

    def replace(self, replica: Replica, cause: SicknessCause, reason: str) -> None:
        """Have a running replica replaced. `reason` is a whole sentence, for people.

        A repeated call does nothing, unless it takes a replica that still serves out of service.
        """
        if replica.state != "running":
            return
        sickness = Sickness(cause=cause, reason=reason)
        if replica.sickness and (replica.is_out_of_service or sickness.can_serve):
            return
        self._set(replica, sickness)
        self._record_event("health", f"{replica.id} is being replaced: {reason}")

    def keep(self, replica: Replica, cause: SicknessCause) -> None:
        """Call off a replacement for this cause, unless the replica is already stopping."""
        if replica.state == "running" and replica.sickness and replica.sickness.cause == cause:
            self._set(replica, None)
            self._record_event("health", f"{replica.id} has recovered, and is kept")

    def _set(self, replica: Replica, sickness: Sickness | None) -> None:
        replica.sickness = sickness
        self._cluster.store.put(replica)
        self._cluster.is_dirty = True
        self._route.on_replicas_changed()
