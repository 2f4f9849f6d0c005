"""Node membership: how nodes join, reconnect, drain and leave.

A worker opens its channel with a NodeHello, both when it first joins and when it reconnects. Losing
the channel does not end the membership, since the node's replicas go on serving. A node is dropped
when it has been silent for too long, and its replicas are then replaced elsewhere.

A node that is told to end drains first. It gets no new replicas, and those that it has serve until
their successors are ready. When none is left, its worker is told to shut down.
"""

from miniserve.config import ProxyLocation
from miniserve.controller.cluster import Cluster
from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import NodeRecord, Replica
from miniserve.controller.replica_reports import ReplicaReports
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.spec import HEAD_NODE
from miniserve.wire.messages import NodeHello, Shutdown, Welcome

NODE_SILENCE_S = 3
"""A node that sends nothing for this long is dropped."""
MIGRATION_S = 20
"""How long the replicas of a node that is told to end may wait for their successors."""


class Membership:
    """Adds nodes to `Cluster.nodes`, drains them and removes them."""

    def __init__(
        self, cluster: Cluster, registry: AppRegistry, replica_reports: ReplicaReports
    ) -> None:
        self.nodes_by_channel: dict[ControlChannel, ClusterNode] = {}
        self._cluster = cluster
        self._registry = registry
        self._replica_reports = replica_reports

    @property
    def is_complete(self) -> bool:
        """True if the head and every other known node are connected."""
        nodes = self._cluster.nodes
        return HEAD_NODE in nodes and all(node.channel for node in nodes.values())

    @property
    def has_leaving_node(self) -> bool:
        return any(node.leaving_since is not None for node in self._cluster.nodes.values())

    # Joining

    def admit(self, channel: ControlChannel, hello: NodeHello) -> None:
        """Accept a worker that joins or reconnects, unless another worker has its node id."""
        cluster = self._cluster
        node_id = hello.node_id
        known = cluster.nodes.get(node_id)
        if known is not None and known.record.incarnation != hello.incarnation:
            if known.channel is not None:
                refusal = (
                    f"a node with the id {node_id!r} has already joined. Choose another --node-id."
                )
                channel.send(Welcome(refusal=refusal))
                return
            if node_id != HEAD_NODE:  # The head has a new worker at every start of the instance.
                self._record_loss(known, "its worker was restarted")
            self._drop(known)
        if node_id not in cluster.nodes:
            self._add(hello)

        node = cluster.nodes[node_id]
        self._close_channel(node)
        self.nodes_by_channel[channel] = node
        node.channel = channel
        node.last_message_at = cluster.now
        cluster.is_dirty = True
        channel.send(Welcome(has_proxy=cluster.settings.proxy_location == ProxyLocation.EveryNode))
        self._replica_reports.handle_full_list(node, hello.replicas)
        if hello.is_leaving:
            self.on_leaving(node)

    def _add(self, hello: NodeHello) -> None:
        cluster = self._cluster
        is_head = hello.node_id == HEAD_NODE
        record = NodeRecord(
            id=hello.node_id,
            seq=0 if is_head else cluster.next_sequence(),
            incarnation=hello.incarnation,
            type=hello.node_type,
            resources=hello.resources,
            host=hello.host,
            pid=hello.pid,
            http_port=hello.http_port,
        )
        cluster.nodes[record.id] = ClusterNode(record, cluster.now)
        cluster.store.put(record)
        if not is_head:
            cluster.record_event("node", f"node {record.id} joined")

    # Leaving in good order

    def on_leaving(self, node: ClusterNode) -> None:
        """A worker was told to end. If it is the head's, the whole instance may end with it."""
        cluster = self._cluster
        if node.record.id == HEAD_NODE and not self._do_nodes_outlive_head():
            cluster.begin_closing()
        elif node.leaving_since is None:
            node.leaving_since = cluster.now
            if not node.record.is_draining:
                message = f"node {node.record.id} is draining: it was told to end"
                cluster.record_event("node", message)
            self.drain(node)

    def _do_nodes_outlive_head(self) -> bool:
        """True if other nodes keep serving without the head, and rejoin it when it returns."""
        settings = self._cluster.settings
        if settings.cluster and settings.cluster.provider == "local":
            return False
        return settings.lasting and len(self._cluster.nodes) > 1

    def drain(self, node: ClusterNode) -> None:
        """Close a node to new replicas. The deployments then move those that it has."""
        node.record.is_draining = True
        self._cluster.store.put(node.record)
        self._cluster.is_dirty = True

    def evict_from_leaving_nodes(self) -> None:
        """Stop the replicas that should wait no longer, and shut down each node that is empty."""
        cluster = self._cluster
        for node in cluster.nodes.values():
            if node.leaving_since is None:
                continue
            is_overdue = cluster.now - node.leaving_since > MIGRATION_S
            running = [replica for replica in node.replicas.values() if replica.state == "running"]
            for replica in running:
                with self._registry.guard(replica.app):
                    if is_overdue or not self._can_get_successor(replica):
                        self._evict(replica)
            if not node.replicas and not node.count_reserving_orphans():
                cluster.send(node.channel, Shutdown())

    def _can_get_successor(self, replica: Replica) -> bool:
        deployment = self._registry.owner_of(replica)
        if not deployment.shortage or deployment.census.starting:
            return True
        return self._cluster.can_launch_node_for(replica.demand)

    def _evict(self, replica: Replica) -> None:
        deployment = self._registry.owner_of(replica)
        deployment.replicas.stop(replica, deployment.spec.config.graceful_shutdown_timeout_s)

    def dismiss_all(self) -> None:
        """Tell every node to shut down, the head last. This is a closing controller's last act."""
        cluster = self._cluster
        for node in sorted(cluster.nodes.values(), key=lambda node: node.record.seq, reverse=True):
            cluster.store.delete(node.record)
            cluster.send(node.channel, Shutdown())
        cluster.flush()

    # Losing nodes

    def on_disconnect(self, channel: ControlChannel) -> None:
        self.nodes_by_channel.pop(channel).channel = None

    def drop_lost_nodes(self, awake_since: float) -> None:
        """Drop the nodes that have left or are silent. Silence before `awake_since` is excused."""
        now = self._cluster.now
        for node in list(self._cluster.nodes.values()):
            if node.record.id == HEAD_NODE and node.channel is not None:
                node.last_message_at = now  # An idle head sends no heartbeats.
            elif node.channel is None and node.leaving_since is not None:
                self._record_loss(node, "it has left")
                self._drop(node)
            elif now - max(node.last_message_at, awake_since) > NODE_SILENCE_S:
                self._record_loss(node, f"no heartbeat for {NODE_SILENCE_S} s")
                self._drop(node)

    def _record_loss(self, node: ClusterNode, reason: str) -> None:
        message = f"node {node.record.id} is gone"
        if node.replicas:
            message += f", with {len(node.replicas)} replicas"
        self._cluster.record_event("node", f"{message}: {reason}")

    def _drop(self, node: ClusterNode) -> None:
        for replica in list(node.replicas.values()):
            self._replica_reports.handle_loss(node, replica)
        self._close_channel(node)
        del self._cluster.nodes[node.record.id]
        self._cluster.store.delete(node.record)

    def _close_channel(self, node: ClusterNode) -> None:
        if node.channel is not None:
            del self.nodes_by_channel[node.channel]
            node.channel.close()
