"""What workers report about replicas.

A report goes to the deployment that owns the replica. A replica without an owner is an orphan, and
is stopped.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Replica
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.wire.messages import BatchReport, ReplicaReport


class ReplicaReports:
    """Passes workers' reports to deployments, and releases the replicas that are gone."""

    def __init__(self, cluster: Cluster, registry: AppRegistry) -> None:
        self._cluster = cluster
        self._registry = registry

    def handle(self, node: ClusterNode, report: ReplicaReport) -> None:
        replica = node.replicas.get(report.replica_id)
        if replica is None:
            self._handle_orphan(node, report)
            return
        with self._registry.guard(replica.app):
            self._registry.owner_of(replica).handle_report(replica, report)
        if report.state == "exited":
            self._registry.cut_off_calls.handle_exit(replica, report.error)
            self._ensure_removed(node, replica)

    def handle_batches(self, node: ClusterNode, report: BatchReport) -> None:
        replica = node.replicas.get(report.replica_id)
        if replica is not None:
            with self._registry.guard(replica.app):
                self._registry.owner_of(replica).traffic.add_batches(report)

    def handle_full_list(self, node: ClusterNode, reports: list[ReplicaReport]) -> None:
        """Act on the list that a worker sends when it connects. A replica not in it is gone."""
        reported = {report.replica_id for report in reports}
        for replica in list(node.replicas.values()):
            # A config or its answer may have been lost with the link, so it is sent again.
            self._registry.owner_of(replica).replicas.pending_configs.pop(replica.id, None)
            if replica.id not in reported:
                self.handle_loss(node, replica)
        for replica_id in node.orphans.keys() - reported:
            node.remove_orphan(replica_id)
        for report in reports:
            self.handle(node, report)

    def handle_silence(self, node: ClusterNode) -> None:
        self._cluster.is_dirty = True
        for replica in list(node.replicas.values()):
            with self._registry.guard(replica.app):
                if replica.state != "missing":  # As an earlier controller may have stored it.
                    self._registry.owner_of(replica).handle_silence(replica)

    def handle_draining(self, node: ClusterNode) -> None:
        for replica in list(node.replicas.values()):
            with self._registry.guard(replica.app):
                self._registry.owner_of(replica).replicas.recheck(replica)

    def handle_loss(self, node: ClusterNode, replica: Replica) -> None:
        """Give up a replica whose exit nobody will report."""
        with self._registry.guard(replica.app):
            self._registry.owner_of(replica).handle_exit(replica, error=None)
        self._registry.cut_off_calls.handle_exit(
            replica, f"It was lost with node {node.record.id}."
        )
        self._ensure_removed(node, replica)

    def _handle_orphan(self, node: ClusterNode, report: ReplicaReport) -> None:
        if report.state == "exited":
            node.remove_orphan(report.replica_id)
            self._cluster.is_dirty = True
            return
        node.orphans.setdefault(report.replica_id, None)
        if report.state in ("starting", "ready"):
            self._cluster.stop_orphan(node, report.replica_id)

    def _ensure_removed(self, node: ClusterNode, replica: Replica) -> None:
        """Release a replica that is gone, even if its deployment raised while it handled that."""
        if replica.id not in node.replicas:
            return
        with self._registry.guard(replica.app, can_roll_back=False):
            self._registry.owner_of(replica).replicas.on_exit(replica)
        node.remove(replica)
        self._cluster.store.delete(replica)
