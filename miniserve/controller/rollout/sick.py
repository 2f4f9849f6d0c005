"""Replacing running replicas that are sick: stuck, ejected, or over their memory limit.

A sick replica keeps its version and its state, so its replacement is neither an update nor a crash.
It only stops counting as ready. The next pass therefore starts a successor, and stops the sick
replica when that is ready. `policy/rollout.py` has the arithmetic, also for the case that there is
no room for both.
"""

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import Replica, Sickness, SicknessCause
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.wire.messages import DeploymentLoad, ReplicaReport


class SickReplicas:
    """Marks the replicas of one deployment as sick, or as recovered."""

    def __init__(self, cluster: Cluster, replicas: ReplicaSet, record_event: RecordEvent) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._record_event = record_event
        self.may_have_blockage = False
        """False if no running replica has one, which spares each load report a search."""

    def by_id(self) -> dict[str, Sickness]:
        """The sickness of each replica that is being replaced, until its process has exited."""
        return {replica.id: replica.sickness for replica in self._replicas if replica.sickness}

    def handle_report(self, replica: Replica, report: ReplicaReport) -> None:
        """Follow what a worker says of a ready replica's blockage and memory."""
        replica.blockage = report.blockage
        if report.blockage is None:
            self.keep(replica, "stuck")
        elif report.blockage.has_waiting_calls:
            self.replace(replica, "stuck", report.blockage.reason)
        else:
            self.may_have_blockage = True

        if report.memory_excess:
            self.replace(replica, "memory", report.memory_excess)
        else:
            self.keep(replica, "memory")
        if report.memory_warning and report.memory_warning != replica.memory_warning:
            self._record_event("health", f"{replica.id} is over its limit: {report.memory_warning}")
        replica.memory_warning = report.memory_warning

    def handle_load(self, load: DeploymentLoad) -> None:
        """A blocked replica is stuck once other calls have to wait, or are refused."""
        has_waiting_calls = load.queued or load.wait_s or load.shed
        if not self.may_have_blockage or not has_waiting_calls:
            return
        self.may_have_blockage = False
        for replica in self._replicas:
            if replica.blockage is not None:
                self.may_have_blockage = True
                self.replace(replica, "stuck", replica.blockage.reason)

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
        self._replicas.recheck(replica)
