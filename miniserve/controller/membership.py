"""Node membership: how nodes join, reconnect, drain and leave.

A worker opens its channel with a NodeHello, both when it first joins and when it reconnects. Losing
the channel does not end the membership, since the node's replicas go on serving.

A node that has not been heard from for a few seconds is *silent*. Its replicas are `missing`, so
calls avoid them and others are started in their place. If the worker returns within the grace
period, they are adopted again. Otherwise the node is dropped.

A node that is told to end drains first. It gets no new replicas, and those that it has serve until
their successors are ready (`eviction.py`). When none is left, its worker is told to shut down.
"""

from miniserve.config import ProxyLocation
from miniserve.controller.cluster import Cluster
from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import NodeRecord
from miniserve.controller.replica_reports import ReplicaReports
from miniserve.spec import HEAD_NODE
from miniserve.wire.messages import DrainProxy, NodeHello, Shutdown, Welcome

NODE_SILENCE_S = 3
"""A node that sends nothing for this long is silent."""


class Membership:
    """Adds nodes to `Cluster.nodes`, drains them and removes them."""

    def __init__(self, cluster: Cluster, replica_reports: ReplicaReports) -> None:
        self.nodes_by_channel: dict[ControlChannel, ClusterNode] = {}
        self._cluster = cluster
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
        has_proxy = cluster.settings.proxy_location == ProxyLocation.EveryNode
        tracing = cluster.settings.tracing_config
        channel.send(Welcome(has_proxy=has_proxy, answers_pings=True, tracing_config=tracing))
        if hello.keeps_routes:
            cluster.routers.add_mirror(channel, hello.reads_route_changes)
        if node.is_silent:
            node.silent_since = None
            cluster.record_event("node", f"node {node_id} is back")
        self._replica_reports.handle_full_list(node, hello.replicas)
        if hello.is_leaving:
            self.on_leaving(node, hello.leaving_for_s)
        elif node.record.is_draining:
            channel.send(DrainProxy())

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
            release=hello.release,
            drain_timeout_s=hello.drain_timeout_s,
        )
        cluster.nodes[record.id] = ClusterNode(record, cluster.now)
        cluster.store.put(record)
        if not is_head:
            cluster.record_event("node", f"node {record.id} joined")

    # Leaving in good order

    def on_leaving(self, node: ClusterNode, leaving_for_s: float = 0) -> None:
        """A worker was told to end. If it is the head's, the whole instance may end with it."""
        cluster = self._cluster
        if node.record.id == HEAD_NODE and not self._do_nodes_outlive_head():
            cluster.begin_closing()
        elif node.leaving_since is None:
            node.leaving_since = cluster.now - leaving_for_s
            if not node.record.is_draining:
                message = f"node {node.record.id} is draining: it was told to end"
                cluster.record_event("node", message)
            self.drain(node)
            if all(one.leaving_since is not None for one in cluster.nodes.values()):
                cluster.begin_closing()

    def _do_nodes_outlive_head(self) -> bool:
        """True if other nodes keep serving without the head, and rejoin it when it returns."""
        settings = self._cluster.settings
        if settings.cluster and settings.cluster.provider == "local":
            return False
        return settings.lasting and len(self._cluster.nodes) > 1

    def drain(self, node: ClusterNode) -> None:
        """Close a node to new replicas. The deployments then move those that it has."""
        node.record.is_draining = True
        self._replica_reports.handle_draining(node)
        node.draining_since = self._cluster.now
        self._cluster.send(node.channel, DrainProxy())
        self._cluster.store.put(node.record)
        self._cluster.is_dirty = True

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
        self._cluster.routers.remove_mirror(channel)

    def check_nodes(self, awake_since: float) -> None:
        """Find the nodes that have left or are silent. Silence before `awake_since` is excused."""
        cluster = self._cluster
        for node in list(cluster.nodes.values()):
            is_head = node.record.id == HEAD_NODE
            silent_s = cluster.now - max(node.last_message_at, awake_since)
            if is_head and node.channel is not None and not cluster.is_head_worker_hung:
                node.last_message_at = cluster.now  # An idle head sends no heartbeats.
            elif silent_s <= NODE_SILENCE_S and not node.is_silent:
                if node.channel is None and node.leaving_since is not None and not node.replicas:
                    self._drop_with_event(node, "it has left")
            elif not is_head and not self._is_worth_waiting_for(node, silent_s):
                self._drop_with_event(node, f"no heartbeat for {silent_s:.0f} s")
            elif not node.is_silent:
                self._mark_silent(node)

    def drop_if_silent(self, node: ClusterNode, reason: str) -> None:
        """End the grace period of a node that is known to be gone."""
        if node.is_silent and self._cluster.nodes.get(node.record.id) is node:
            self._drop_with_event(node, reason)

    def _is_worth_waiting_for(self, node: ClusterNode, silent_s: float) -> bool:
        cluster = self._cluster
        is_in_time = silent_s <= cluster.settings.node_grace_s
        return is_in_time and bool(node.replicas) and not cluster.is_closing

    def _mark_silent(self, node: ClusterNode) -> None:
        cluster = self._cluster
        node.silent_since = cluster.now
        node.cpu = {}
        # The worker will then reconnect, and describe all its replicas.
        self._close_channel(node)
        self._replica_reports.handle_silence(node)
        message = f"node {node.record.id} is silent, so requests avoid its replicas"
        if node.record.id != HEAD_NODE:
            message += f". They are kept if it returns within {cluster.settings.node_grace_s:g} s"
        cluster.record_event("node", message)

    def _drop_with_event(self, node: ClusterNode, reason: str) -> None:
        self._record_loss(node, reason)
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
            self._cluster.routers.remove_mirror(node.channel)
            node.channel.close()
            node.channel = None
