"""Decides when to launch, drain and remove nodes.

`nodes.py` makes one plan from one view of the cluster. `NodeScaler` repeats that over time, and
remembers what a single view does not show. Each node that it manages is in one of four groups:

    launching   requested from the provider, and not yet joined
    joined      connected, and able to take replicas
    leaving     draining or disconnected; it no longer counts toward `max_nodes`
    removed     its termination was requested; remembered until the provider's list can confirm it

A disconnected node that returns is joined again.

Outdated nodes are drained one at a time. Their replicas then need room, which launches new nodes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from miniserve.config import ClusterConfig
from miniserve.policy.backlog import Backlog, Shape, fits
from miniserve.policy.nodes import Node, NodeType, plan_new_nodes, throttle
from miniserve.policy.resources import Resources

# A failed launch pauses its node type. The pause doubles with each further failure, up to the
# maximum. Shorter pauses would notice a recovery sooner, and call a failing provider more often.
FIRST_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0
LOST_GRACE_S = 30.0
"""How long a disconnected node may take to return, unless `max_nodes` needs its place."""
LISTING_LAG_S = 10.0
"""How long a provider's list of nodes may take to show a launch or a removal."""

# `max_per_node` is planned as an extra resource for that deployment alone: a node offers
# `max_per_node` of it, and each replica takes one. The prefix sets its name apart from real ones.
_LIMIT_PREFIX = "\0"
# The type of a node that must not count toward any configured type.
_NO_TYPE = ""


@dataclass(frozen=True)
class Demand:
    """One deployment's unplaced replicas, plus those that its queue already calls for."""

    resources: Resources
    """What one replica reserves, as `reserved()` rounds it."""
    count: int
    max_per_node: int | None = None
    placed: Mapping[str, int] | None = None
    """The deployment's replicas by node id. If unset, all replicas count toward `max_per_node`."""


@dataclass(frozen=True)
class NodeView:
    """The current state of a connected node."""

    id: str
    type: str | None
    """None for the head and for nodes that were joined by hand. Those are never removed."""
    free: Resources
    """The node's `NodeCapacity.usable`."""
    replicas: int
    """The replicas of all deployments on the node, including draining ones."""
    seq: int
    """The order in which the node joined. An older node has a lower number."""
    draining: bool = False
    takes_replicas: bool = True
    """False if it keeps its place among `max_nodes`, but what is `free` cannot be used."""
    is_outdated: bool = False
    carries_requests: bool = False
    """True if its proxy has requests that a removal should wait for."""


class Launch(NamedTuple):
    node_id: str
    node_type: str


@dataclass
class NodeActions:
    """What the caller must do after a decision."""

    launch: list[Launch] = field(default_factory=list)
    drain: list[str] = field(default_factory=list)
    """The ids of nodes that must get no more replicas."""
    terminate: list[str] = field(default_factory=list)
    """The ids of nodes for the provider to remove."""
    events: list[str] = field(default_factory=list)
    """The reasons, for the event log."""


class _AwaitedNode(NamedTuple):
    """A launching or leaving node, and the time from which its timeout runs."""

    type: str
    since: float


class _Backoff(NamedTuple):
    """The pause of a node type after a failed launch."""

    length_s: float
    ends_at: float
    node_id: str = ""
    reason: str = ""
    """These two describe the latest failure."""


class NodeScaler:
    """Chooses the nodes of a cluster. The controller and the simulator both call it."""

    def __init__(self, config: ClusterConfig, first_number: int = 1) -> None:
        self.next_number = first_number
        """The number in the next node's id. The controller stores it, so ids are never reused."""
        self._config = config
        self._now = 0.0  # The time of the last `decide()`.

        # The four groups, by node id.
        self._launching: dict[str, _AwaitedNode] = {}
        self._joined_types: dict[str, str] = {}
        self._leaving: dict[str, _AwaitedNode] = {}
        self._removed_at: dict[str, float] = {}

        self._empty_since: dict[str, float] = {}  # By node id.
        self._backoffs: dict[str, _Backoff] = {}  # By node type.
        self._obstacles: dict[str, str] = {}  # By node id.
        self._reported_shortages: set[str] = set()
        self._actions = NodeActions()  # Collected until `decide()` returns them.

    def decide(
        self, now: float, demand: Sequence[Demand], nodes: Sequence[NodeView]
    ) -> NodeActions:
        """Compare the demand with the connected nodes, and return what to do."""
        self._now = now
        self._update_groups(nodes)
        self._apply_timeouts()

        demand = [entry for entry in demand if entry.count > 0]
        serving = [node for node in nodes if not node.draining and node.id not in self._removed_at]
        self._drain_idle_nodes(demand, serving)
        staying = [node for node in serving if node.id not in self._actions.drain]
        self._launch_needed_nodes(demand, staying)
        self._drain_outdated_node(demand, staying, is_any_leaving=len(staying) < len(nodes))

        actions = self._actions
        self._actions = NodeActions()
        return actions

    @property
    def are_launches_failing(self) -> bool:
        """True from a failed launch until a node of that type has joined."""
        return bool(self._backoffs)

    def obstacles(self) -> dict[str, str]:
        """Why nodes have not joined, by id: those that are held up, and those that have failed."""
        launching_types = {node.type for node in self._launching.values()}
        obstacles = {
            node_id: reason
            for node_id, reason in self._obstacles.items()
            if node_id in self._launching
        }
        for type_name, backoff in self._backoffs.items():
            if self._now < backoff.ends_at or type_name in launching_types:
                obstacles[backoff.node_id] = backoff.reason
        return obstacles

    def note_obstacles(self, obstacles: Mapping[str, str]) -> None:
        """Take the provider's reasons why nodes have not started, by node id."""
        for node_id, reason in obstacles.items():
            if reason != self._obstacles.get(node_id):
                self._actions.events.append(f"node {node_id} is pending: {reason}")
        self._obstacles = dict(obstacles)

    def launch_failed(self, now: float, node_id: str, reason: str) -> None:
        """Pause the node's type. The next decision removes the node, and tries another type."""
        node = self._launching.pop(node_id, None)
        if node is None:
            return

        # Launches that fail during a pause began before it, so they do not lengthen it.
        backoff = self._backoffs.get(node.type)
        if backoff is None:
            backoff = _Backoff(FIRST_BACKOFF_S, now + FIRST_BACKOFF_S)
        elif now >= backoff.ends_at:
            length_s = min(2 * backoff.length_s, MAX_BACKOFF_S)
            backoff = _Backoff(length_s, now + length_s)
        if node_id in self._obstacles:
            reason += f" ({self._obstacles[node_id]})"
        self._backoffs[node.type] = backoff._replace(node_id=node_id, reason=reason)
        self._remove(now, node_id, f"{reason}; no launch of {node.type} for {backoff.length_s:g} s")

    def adopt(self, now: float, existing: Mapping[str, str]) -> None:
        """Compare the provider's list (node types by id) with the groups, so no node is leaked."""
        for node_id, removed_at in list(self._removed_at.items()):
            if now - removed_at > LISTING_LAG_S:
                del self._removed_at[node_id]
                if node_id in existing:
                    self._remove(now, node_id, "it outlived its removal")

        for node_id, node in list(self._launching.items()):
            if node_id not in existing and now - node.since > LISTING_LAG_S:
                self.launch_failed(now, node_id, "it ended before it joined")

        # An unknown node, such as one that an earlier controller launched, must join or time out.
        for node_id, type_name in existing.items():
            if not self._is_known(node_id):
                self._launching[node_id] = _AwaitedNode(type_name, now)

    def can_supply(self, resources: Resources) -> bool:
        """Whether a node that fits such a replica is launching, or may be launched."""
        node_counts = self._node_counts()
        launching_types = {node.type for node in self._launching.values()}
        for name, node_type in self._launchable_types([]).items():
            is_available = name in launching_types or node_counts[name] < node_type.max_nodes
            if is_available and fits(resources, node_type.resources):
                return True
        return False

    def _update_groups(self, connected: Sequence[NodeView]) -> None:
        """Move each node to the group that matches the list of connected nodes."""
        now = self._now
        # Every joined node counts as disconnected until the loop below finds it.
        for node_id, type_name in self._joined_types.items():
            self._leaving[node_id] = _AwaitedNode(type_name, now)
        self._joined_types = {}

        for node in connected:
            self._leaving.pop(node.id, None)
            if node.type is None or node.id in self._removed_at:
                continue
            if node.id in self._launching:
                del self._launching[node.id]
                self._backoffs.pop(node.type, None)

            if not node.draining:
                self._joined_types[node.id] = node.type
            elif node.replicas or node.carries_requests:
                # Without its type, a draining node is never removed to make way for a launch.
                self._leaving[node.id] = _AwaitedNode(_NO_TYPE, now)
            else:
                self._remove(now, node.id, "it has drained")

    def _apply_timeouts(self) -> None:
        now = self._now
        launch_timeout_s = self._config.launch_timeout_s
        for node_id, node in list(self._launching.items()):
            if now - node.since >= launch_timeout_s:
                self.launch_failed(now, node_id, f"it did not join in {launch_timeout_s:g} s")
        for node_id, node in list(self._leaving.items()):
            if now - node.since >= LOST_GRACE_S:
                self._remove(now, node_id, f"out of touch for {LOST_GRACE_S:g} s")

    def _drain_idle_nodes(self, demand: Sequence[Demand], serving: Sequence[NodeView]) -> None:
        """Drain the nodes that have been empty for `idle_timeout_s`, newest first."""
        now = self._now
        empty_ids = [node.id for node in serving if node.type and not node.replicas]
        self._empty_since = {node_id: self._empty_since.get(node_id, now) for node_id in empty_ids}
        idle_ids = {
            node_id
            for node_id, since in self._empty_since.items()
            if now - since >= self._config.idle_timeout_s
        }
        if not idle_ids:
            return

        # An idle node stays if demand is left for it after the busy nodes and the older idle ones.
        backlog = _build_backlog(demand, self._launchable_types(demand))
        unneeded = []
        for node in sorted(serving, key=lambda node: (node.id in idle_ids, node.seq)):
            is_needed = backlog.place(_room_on(node, demand))
            if node.id in idle_ids and not is_needed:
                unneeded.append(node.id)

        joined_counts = Counter(self._joined_types.values())
        for node_id in reversed(unneeded):
            type_name = self._joined_types[node_id]
            if joined_counts[type_name] > self._min_nodes(type_name):
                joined_counts[type_name] -= 1
                empty_s = now - self._empty_since[node_id]
                self._actions.drain.append(node_id)
                self._actions.events.append(f"draining node {node_id}: empty for {empty_s:.0f} s")

    def _launch_needed_nodes(self, demand: Sequence[Demand], staying: Sequence[NodeView]) -> None:
        node_types = self._launchable_types(demand)
        nodes = []
        for view in staying:
            nodes.append(Node(view.type or _NO_TYPE, _room_on(view, demand)))
        for node in self._launching.values():
            # An adopted node may be of a type that the cluster file does not have.
            free = node_types[node.type].resources if node.type in node_types else {}
            nodes.append(Node(node.type, free, launching=True))

        backlog = _build_backlog(demand, node_types)
        needed = plan_new_nodes(backlog, nodes, node_types)
        for name, count in throttle(needed, nodes, self._config.upscaling_speed).items():
            node_type = node_types[name]
            before = self._node_counts()[name]
            after = before + count
            if before + needed[name] <= node_type.min_nodes:
                reason = f"min_nodes is {node_type.min_nodes}"
            else:
                waiting = sum(entry.count for entry in demand)
                reason = f"{needed[name]} more needed for {waiting} waiting replicas"
            self._actions.events.append(f"{name} nodes {before} → {after}: {reason}")

            for _ in range(count):
                self._launch(name)
            self._remove_disconnected(name, keep=max(0, node_type.max_nodes - after))
        self._report_shortages(backlog)

    def _drain_outdated_node(
        self, demand: Sequence[Demand], staying: Sequence[NodeView], is_any_leaving: bool
    ) -> None:
        """Drain the emptiest outdated node, once the one before it has been replaced."""
        outdated = [node for node in staying if node.is_outdated]
        is_paused = any(self._now < backoff.ends_at for backoff in self._backoffs.values())
        if not outdated or self._launching or is_paused:
            return
        node = min(outdated, key=lambda node: (node.replicas, node.seq))
        # An empty one may hold the last place among `max_nodes`, which the other's replicas need.
        is_in_the_way = bool(demand) and not node.replicas
        if is_in_the_way or not is_any_leaving:
            self._actions.drain.append(node.id)
            self._actions.events.append(f"draining node {node.id}: it is outdated")

    def _launch(self, type_name: str) -> None:
        while True:
            node_id = f"{type_name}-{self.next_number}"
            self.next_number += 1
            if not self._is_known(node_id):
                break
        self._launching[node_id] = _AwaitedNode(type_name, self._now)
        self._actions.launch.append(Launch(node_id, type_name))

    def _remove_disconnected(self, type_name: str, keep: int) -> None:
        """Remove all but `keep` of a type's disconnected nodes, to stay within `max_nodes`."""
        node_ids = [node_id for node_id, node in self._leaving.items() if node.type == type_name]
        for node_id in node_ids[keep:]:
            self._remove(self._now, node_id, "it is out of touch, and its place is needed")

    def _remove(self, now: float, node_id: str, reason: str) -> None:
        self._leaving.pop(node_id, None)
        self._removed_at[node_id] = now
        self._actions.terminate.append(node_id)
        self._actions.events.append(f"removing node {node_id}: {reason}")

    def _report_shortages(self, backlog: Backlog) -> None:
        """Record why demand is left without a node. A shortage that lasts is recorded once."""
        infeasible = backlog.infeasible()
        shortages = set()
        for shape in backlog.waiting:
            if shape in infeasible:
                reason = "no node type has that much"
            else:
                reason = "every type that fits is at max_nodes, or paused after a failure"
            shortages.add(f"no node for replicas that need {_describe(shape)}: {reason}")
        self._actions.events.extend(sorted(shortages - self._reported_shortages))
        self._reported_shortages = shortages

    def _launchable_types(self, demand: Sequence[Demand]) -> dict[str, NodeType]:
        """The node types as the plan needs them. A paused type has a `max_nodes` of zero."""
        node_types = {}
        for name, configured in self._config.node_types.items():
            max_nodes = configured.max_nodes
            if name in self._backoffs and self._now < self._backoffs[name].ends_at:
                max_nodes = 0
            resources = _with_limits(configured.resources, demand)
            node_types[name] = NodeType(resources, max_nodes, configured.min_nodes)
        return node_types

    def _min_nodes(self, type_name: str) -> int:
        if type_name not in self._config.node_types:
            return 0
        return self._config.node_types[type_name].min_nodes

    def _node_counts(self) -> Counter[str]:
        """The nodes that count toward `max_nodes`, by type."""
        counts = Counter(self._joined_types.values())
        counts.update(node.type for node in self._launching.values())
        return counts

    def _is_known(self, node_id: str) -> bool:
        groups = (self._launching, self._joined_types, self._leaving, self._removed_at)
        return any(node_id in group for group in groups)


def _build_backlog(demand: Sequence[Demand], node_types: Mapping[str, NodeType]) -> Backlog:
    shape_counts = []
    for index, entry in enumerate(demand):
        amounts = dict(entry.resources)
        if entry.max_per_node:
            amounts[f"{_LIMIT_PREFIX}{index}"] = 1.0
        shape_counts.append((tuple(amounts.items()), entry.count))
    type_resources = {name: node_type.resources for name, node_type in node_types.items()}
    return Backlog(shape_counts, type_resources)


def _room_on(node: NodeView, demand: Sequence[Demand]) -> Resources:
    if not node.takes_replicas:
        return {}
    return _with_limits(node.free, demand, node)


def _with_limits(
    free: Resources, demand: Sequence[Demand], node: NodeView | None = None
) -> Resources:
    """`free`, plus the replicas that each `max_per_node` still allows on `node` or a new node."""
    amounts = dict(free)
    for index, entry in enumerate(demand):
        if not entry.max_per_node:
            continue
        if node is None:
            placed = 0
        elif entry.placed is None:
            placed = node.replicas
        else:
            placed = entry.placed.get(node.id, 0)
        amounts[f"{_LIMIT_PREFIX}{index}"] = max(0, entry.max_per_node - placed)
    return amounts


def _describe(shape: Shape) -> str:
    """A demand in words, such as "CPU 2, GPU 1"."""
    parts = [f"{name} {amount:g}" for name, amount in shape if not name.startswith(_LIMIT_PREFIX)]
    if not parts:
        return "a node each"
    return ", ".join(parts)
