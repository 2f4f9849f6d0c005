"""The nodes of a simulation: the controller's placement and node scaling, with a boot time."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise

from miniserve.config import ActorOptions, ClusterConfig, DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.policy.node_scaling import Demand, NodeScaler, NodeView
from miniserve.policy.placement import NodeCapacity, place, shortage
from miniserve.policy.resources import Resources
from miniserve.spec import HEAD_NODE

_DEPLOYMENT = "simulated"


@dataclass(frozen=True)
class Place:
    room: NodeCapacity
    demand: Resources
    devices: list[int]

    def release(self) -> None:
        self.room.release(_DEPLOYMENT, self.demand, self.devices)


@dataclass
class NodeUsage:
    """Nodes count from their launch, booting included. The head does not count."""

    seconds: float = 0.0
    launches: int = 0
    timeline: list[tuple[float, int]] = field(default_factory=lambda: [(0.0, 0)])


class Nodes:
    def __init__(self, cluster: ClusterConfig, config: DeploymentConfig, head: Resources) -> None:
        self._cluster = cluster
        self._scaler = NodeScaler(cluster)
        self._demand = (config.ray_actor_options or ActorOptions()).demand(default_cpus=1)
        self._max_per_node = config.max_replicas_per_node
        self._rooms = {HEAD_NODE: NodeCapacity(HEAD_NODE, head)}
        self._types: dict[str, str] = {}
        self._booting: deque[tuple[float, str]] = deque()
        self._draining: set[str] = set()
        self._usage = NodeUsage()

        offers = [kind.resources for kind in cluster.node_types.values() if kind.max_nodes]
        rooms = [NodeCapacity("", resources) for resources in (head, *offers)]
        if not place(_DEPLOYMENT, self._demand, rooms):
            raise ConfigError(f"A replica fits no node type: {shortage(self._demand, rooms)}.")
        if cluster.boot_s >= cluster.launch_timeout_s:
            raise ConfigError(
                f"No node would join: boot_s ({cluster.boot_s:g}) should be below "
                f"launch_timeout_s ({cluster.launch_timeout_s:g})."
            )

    @property
    def quiet(self) -> bool:
        """Whether nothing will change until the replicas do."""
        have, kinds = Counter(self._types.values()), self._cluster.node_types
        return not self._booting and all(
            self._rooms[node].replicas or have[kind] <= kinds[kind].min_nodes
            for node, kind in self._types.items()
        )

    def prepare(self, replicas: int) -> None:
        """Have `min_nodes`, and the nodes for the first replicas, there from the beginning."""
        self.decide(0.0, replicas)
        while self._booting:
            self.join(self._cluster.boot_s)
            self.decide(0.0, replicas)

    def take(self) -> Place | None:
        rooms = [room for node, room in self._rooms.items() if node not in self._draining]
        if not (found := place(_DEPLOYMENT, self._demand, rooms, self._max_per_node)):
            return None
        found[0].take(_DEPLOYMENT, self._demand, found[1])
        return Place(found[0], self._demand, found[1])

    def join(self, now: float) -> None:
        while self._booting and self._booting[0][0] <= now:
            node = self._booting.popleft()[1]
            resources = self._cluster.node_types[self._types[node]].resources
            self._rooms[node] = NodeCapacity(
                node, resources, self._usage.launches - len(self._booting)
            )

    def decide(self, now: float, waiting: int) -> None:
        views = [self._view(room) for room in self._rooms.values()]
        actions = self._scaler.decide(
            now, [Demand(self._demand, waiting, self._max_per_node)], views
        )
        self._draining.update(actions.drain)
        for node in actions.terminate:
            del self._types[node], self._rooms[node]
            self._draining.discard(node)
        for node, kind in actions.launch:
            self._types[node] = kind
            self._booting.append((now + self._cluster.boot_s, node))
            self._usage.launches += 1
        timeline = self._usage.timeline
        if len(self._types) != timeline[-1][1]:
            if timeline[-1][0] == now:
                timeline.pop()
            timeline.append((now, len(self._types)))

    def _view(self, room: NodeCapacity) -> NodeView:
        node, replicas = room.node_id, room.replicas.total()
        return NodeView(
            node, self._types.get(node), room.usable, replicas, room.seq, node in self._draining
        )

    def usage(self, end: float) -> NodeUsage:
        steps = pairwise([*self._usage.timeline, (end, 0)])
        self._usage.seconds = sum(count * (until - since) for (since, count), (until, _) in steps)
        return self._usage
