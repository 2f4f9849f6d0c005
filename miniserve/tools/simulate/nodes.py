"""The nodes of a simulation under `--cluster`.

Placement and node scaling are the controller's own policies. This module stands in for the
provider: a launched node always joins, after `boot_s`, and a terminated node is gone at once.
"""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from miniserve.config import ActorOptions, ClusterConfig, DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.policy.node_scaling import Demand, NodeScaler, NodeView
from miniserve.policy.placement import NodeCapacity, Placement, place, shortage
from miniserve.policy.resources import Resources, reserved
from miniserve.spec import HEAD_NODE

_DEPLOYMENT = "simulated"


@dataclass
class NodeUsage:
    """The cost of a run in nodes. A node counts from its launch, and the head does not count."""

    seconds: float
    launches: int
    timeline: list[tuple[float, int]]
    """The time and the new node count of each change."""


class _BootingNode(NamedTuple):
    node_id: str
    seq: int
    joins_at: float


class Nodes:
    """The head and the launched nodes, on which one deployment's replicas are placed."""

    def __init__(self, cluster: ClusterConfig, config: DeploymentConfig, head: Resources) -> None:
        self._cluster = cluster
        self._scaler = NodeScaler(cluster)
        actor_options = config.ray_actor_options or ActorOptions()
        self._demand = actor_options.demand(default_cpus=1)
        self._reserved = reserved(self._demand)
        self._max_per_node = config.max_replicas_per_node

        self._capacities = {HEAD_NODE: NodeCapacity(HEAD_NODE, head)}  # Of the joined nodes.
        self._types: dict[str, str] = {}  # Of the launched nodes, booting or joined.
        self._booting: deque[_BootingNode] = deque()
        self._draining: set[str] = set()
        self._launches = 0
        self._timeline = [(0.0, 0)]
        self._check_replicas_can_start(head)

    def _check_replicas_can_start(self, head: Resources) -> None:
        """Refuse a cluster on which no replica would ever start, since the run would not end."""
        cluster = self._cluster
        capacities = [NodeCapacity(HEAD_NODE, head)]
        for name, node_type in cluster.node_types.items():
            if node_type.max_nodes:
                capacities.append(NodeCapacity(name, node_type.resources))
        if place(_DEPLOYMENT, self._demand, capacities) is None:
            raise ConfigError(f"A replica fits no node type: {shortage(self._demand, capacities)}.")
        if cluster.boot_s >= cluster.launch_timeout_s:
            raise ConfigError(
                f"No node would join: boot_s ({cluster.boot_s:g}) should be below "
                f"launch_timeout_s ({cluster.launch_timeout_s:g})."
            )

    @property
    def quiet(self) -> bool:
        """True if no node is booting or can be removed, so nothing changes until replicas do."""
        if self._booting:
            return False
        node_counts = Counter(self._types.values())
        for node_id, type_name in self._types.items():
            is_empty = not self._capacities[node_id].replicas
            if is_empty and node_counts[type_name] > self._cluster.node_types[type_name].min_nodes:
                return False
        return True

    def prepare(self, replicas: int) -> None:
        """Launch and join `min_nodes`, and the nodes for the first replicas, at time zero."""
        self.decide(0.0, replicas)
        while self._booting:
            self.join_booted(self._cluster.boot_s)
            self.decide(0.0, replicas)

    def reserve(self) -> Placement | None:
        """Reserve the resources of one replica. Return None if no node has them free."""
        open_nodes = [
            capacity
            for node_id, capacity in self._capacities.items()
            if node_id not in self._draining
        ]
        placement = place(_DEPLOYMENT, self._demand, open_nodes, self._max_per_node)
        if placement is not None:
            placement.capacity.take(_DEPLOYMENT, self._demand, placement.devices)
        return placement

    def release(self, placement: Placement) -> None:
        placement.capacity.release(_DEPLOYMENT, self._demand, placement.devices)

    def join_booted(self, now: float) -> None:
        """Make the nodes that have finished booting available to replicas."""
        while self._booting and self._booting[0].joins_at <= now:
            node = self._booting.popleft()
            node_type = self._cluster.node_types[self._types[node.node_id]]
            capacity = NodeCapacity(node.node_id, node_type.resources, node.seq)
            self._capacities[node.node_id] = capacity

    def decide(self, now: float, waiting_replicas: int) -> None:
        """Ask the node scaler what to do, and do it."""
        demand = Demand(self._reserved, waiting_replicas, self._max_per_node)
        views = [self._view(capacity) for capacity in self._capacities.values()]
        actions = self._scaler.decide(now, [demand], views)

        self._draining.update(actions.drain)
        for node_id in actions.terminate:
            del self._types[node_id]
            del self._capacities[node_id]
            self._draining.discard(node_id)
        for node_id, type_name in actions.launch:
            self._launches += 1
            self._types[node_id] = type_name
            self._booting.append(_BootingNode(node_id, self._launches, now + self._cluster.boot_s))
        self._record_count(now)

    def _view(self, capacity: NodeCapacity) -> NodeView:
        return NodeView(
            id=capacity.node_id,
            type=self._types.get(capacity.node_id),
            free=capacity.usable,
            replicas=capacity.replicas.total(),
            seq=capacity.seq,
            draining=capacity.node_id in self._draining,
        )

    def _record_count(self, now: float) -> None:
        """Add the node count to the timeline if it changed. One instant has only one entry."""
        last_changed_at, last_count = self._timeline[-1]
        if len(self._types) == last_count:
            return
        if last_changed_at == now:
            self._timeline.pop()
        self._timeline.append((now, len(self._types)))

    def usage(self, end: float) -> NodeUsage:
        """The cost of the nodes from time zero to `end`."""
        steps = pairwise([*self._timeline, (end, 0)])
        seconds = sum(count * (until - since) for (since, count), (until, _) in steps)
        return NodeUsage(seconds, self._launches, self._timeline)
