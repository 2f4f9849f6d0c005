"""What is reported about users' code: its own metrics, its exceptions, its memory and its CPU.

The controller only keeps these for the admin API. They are not stored, and decide nothing.
"""

from collections import deque
from typing import Any

from miniserve.controller.cluster import Cluster
from miniserve.controller.error_groups import ErrorGroups
from miniserve.controller.nodes import ClusterNode
from miniserve.policy.symptoms import MemoryHistory
from miniserve.wire.messages import Directory, HandlerError, ReplicaMetrics, UsageReport

_KEPT_ERRORS = 50
# The metrics of this many exited replicas are kept, so that their last counts can be scraped.
_KEPT_EXITED_REPLICAS = 100

MetricFamily = dict[str, Any]
"""A metric's `name`, `type`, `help` and `samples`."""


class UserTelemetry:
    """The latest errors and metrics of all replicas, within fixed bounds."""

    def __init__(self, cluster: Cluster) -> None:
        self.errors: deque[dict[str, Any]] = deque(maxlen=_KEPT_ERRORS)
        """The latest exceptions of handlers, oldest first."""
        self.error_groups = ErrorGroups()
        self.metrics: dict[str, list[MetricFamily]] = {}
        """By the id of the replica. The replica that reported longest ago comes first."""
        self._cluster = cluster

    def add_error(self, node: ClusterNode, error: HandlerError) -> None:
        replica = node.replicas.get(error.replica_id)
        if replica is None:
            return
        replica.last_traceback = error.traceback
        replica.last_traceback_at = self._cluster.now
        origin = {"time": self._cluster.now, "app": replica.app, "deployment": replica.deployment}
        self.errors.append(origin | error.model_dump(exclude={"earlier_request_ids"}))
        self.error_groups.add((replica.app, replica.deployment), error, self._cluster.now)

    def forget_errors_outside(self, directory: Directory) -> None:
        """Drop the groups of applications that have been deleted."""
        groups = self.error_groups.by_deployment
        for app, deployment in list(groups):
            if app not in directory.deployments:
                del groups[app, deployment]

    def update_usage(self, node: ClusterNode, report: UsageReport) -> None:
        for replica_id, usage in report.replicas.items():
            replica = node.replicas.get(replica_id)
            if replica is None:
                continue
            replica.usage = usage
            if replica.state != "starting":  # Loading a model is no leak.
                history = node.memory_histories.setdefault(replica_id, MemoryHistory())
                history.add(self._cluster.now, usage.memory_bytes)
        for replica_id in node.memory_histories.keys() - node.replicas.keys():
            del node.memory_histories[replica_id]

    def update_metrics(self, node: ClusterNode, report: ReplicaMetrics) -> None:
        if report.replica_id not in node.replicas:
            return
        if report.replica_id in self.metrics:
            del self.metrics[report.replica_id]  # So that it moves to the end.
        else:
            self._forget_oldest_exited()
        self.metrics[report.replica_id] = report.families

    def _forget_oldest_exited(self) -> None:
        alive: set[str] = set()
        for node in self._cluster.nodes.values():
            alive.update(node.replicas)
        exited = [replica_id for replica_id in self.metrics if replica_id not in alive]
        for replica_id in exited[:-_KEPT_EXITED_REPLICAS]:
            del self.metrics[replica_id]
