"""When the replicas of a node that was told to end are stopped without a successor.

A deployment moves its replicas off a draining node by itself, as in an update: each serves until
its successor is ready. That can fail in two ways. The node's time may run out, or there may be no
room for a successor. In the second case callers stop before their callees, so that a running
request can still make its calls.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Replica
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.wire.messages import Shutdown


class Evictions:
    def __init__(self, cluster: Cluster, registry: AppRegistry) -> None:
        self._cluster = cluster
        self._registry = registry

    def reconcile(self) -> None:
        """Stop the replicas that should wait no longer, and shut down each node that is empty."""
        cluster = self._cluster
        if cluster.is_closing:
            return
        for node in self._leaving_nodes():
            running = [replica for replica in node.replicas.values() if replica.state == "running"]
            for replica in running:
                with self._registry.guard(replica.app):
                    self._evict_if_due(node, replica)
            if not node.replicas and not node.count_reserving_orphans():
                cluster.send(node.channel, Shutdown())

    def _leaving_nodes(self) -> list[ClusterNode]:
        return [node for node in self._cluster.nodes.values() if node.leaving_since is not None]

    def _evict_if_due(self, node: ClusterNode, replica: Replica) -> None:
        assert node.leaving_since is not None
        deployment = self._registry.owner_of(replica)
        timeout_s = deployment.spec.config.graceful_shutdown_timeout_s
        # The replica's own drain should fit into the node's time, but may take only half of it.
        node_timeout_s = node.record.drain_timeout_s
        wait_s = max(node_timeout_s - timeout_s, node_timeout_s / 2)
        is_overdue = self._cluster.now - node.leaving_since > wait_s
        if is_overdue or not (self._can_get_successor(replica) or self._is_needed(deployment)):
            deployment.replicas.stop(replica, timeout_s)

    def _can_get_successor(self, replica: Replica) -> bool:
        deployment = self._registry.owner_of(replica)
        if not deployment.shortage or deployment.census.starting:
            return True
        return self._cluster.can_launch_node_for(replica.demand)

    def _is_needed(self, deployment: Deployment) -> bool:
        """True if a replica that is also leaving may still call the deployment."""
        for node in self._leaving_nodes():
            for replica in node.replicas.values():
                caller = self._registry.owner_of(replica)
                if caller is deployment:
                    continue
                if _calls(caller, deployment) and not _calls(deployment, caller):
                    return True
                is_other_app = replica.app != deployment.record.app
                if is_other_app and self._has_earlier_call(caller, replica, node):
                    return True  # Nothing shows beforehand which applications a handler calls.
        return False

    def _has_earlier_call(self, owner: Deployment, replica: Replica, node: ClusterNode) -> bool:
        """True if the replica runs a call that began before its node was told to end."""
        assert node.leaving_since is not None
        leaving_for_s = self._cluster.now - node.leaving_since
        if leaving_for_s > owner.spec.config.graceful_shutdown_timeout_s:
            return False
        return owner.traffic.has_call_from_before(node.leaving_since, replica_id=replica.id)


def _calls(caller: Deployment, callee: Deployment) -> bool:
    key = (callee.record.app, callee.spec.name)
    if key in caller.called_keys:
        return True
    return caller.record.app == callee.record.app and callee.spec.name in caller.spec.callees
