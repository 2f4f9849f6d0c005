"""The loop round the launch plan: what is on its way, what failed, and what is idle."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from miniserve.config import ClusterConfig
from miniserve.policy.backlog import Backlog, fits
from miniserve.policy.nodes import Node, NodeType, throttle
from miniserve.policy.resources import Resources

FIRST_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0
LOST_GRACE_S = 30.0
"""How long a node that was cut off may take to return, unless its place is needed."""
LISTING_LAG_S = 10.0
"""How long a provider's list may take to show a launch or a removal."""


@dataclass(frozen=True)
class Demand:
    """One deployment's unplaced replicas, plus those that its queue already calls for."""

    resources: Resources
    count: int
    max_per_node: int | None = None
    placed: Mapping[str, int] | None = None
    """Its replicas by node id, for `max_per_node`. Unset, any replica might be one of them."""


@dataclass(frozen=True)
class NodeView:
    """A node that has joined, and is in touch."""

    id: str
    type: str | None
    """None for the head and for nodes joined by hand, which are never removed."""
    free: Resources
    """`GPU` is the untouched devices, plus the largest remainder of a shared one."""
    replicas: int
    """Draining ones too."""
    seq: int
    draining: bool = False


@dataclass
class NodeActions:
    launch: list[tuple[str, str]] = field(default_factory=list)
    """Node ids, each with its type."""
    drain: list[str] = field(default_factory=list)
    terminate: list[str] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


class NodeScaler:
    def __init__(self, config: ClusterConfig, first_number: int = 1) -> None:
        self.next_number = first_number
        self._config = config
        self._joined: dict[str, str] = {}
        self._launching: dict[str, tuple[str, float]] = {}  # the type, and since when
        self._lost: dict[str, tuple[str, float]] = {}
        self._removed: dict[str, float] = {}
        self._idle_since: dict[str, float] = {}
        self._backoff: dict[str, tuple[float, float]] = {}  # by type: its length, and its end
        self._said: set[str] = set()
        self._now = 0.0
        self._actions = NodeActions()

    def decide(
        self, now: float, demand: Sequence[Demand], nodes: Sequence[NodeView]
    ) -> NodeActions:
        self._now = now
        self._observe(nodes)
        serving = [node for node in nodes if not node.draining and node.id not in self._removed]
        demand = [entry for entry in demand if entry.count > 0]
        self._drain_idle(demand, serving)
        self._launch(demand, [node for node in serving if node.id not in self._actions.drain])
        actions, self._actions = self._actions, NodeActions()
        return actions

    def launch_failed(self, now: float, node_id: str, reason: str) -> None:
        """The next decision removes what is left of the node, and turns to another type."""
        if node_id not in self._launching:
            return
        kind, _ = self._launching.pop(node_id)
        length, end = self._backoff.get(kind, (FIRST_BACKOFF_S / 2, now))
        if now >= end:  # launches that fail together are one failure
            length = min(2 * length, MAX_BACKOFF_S)
            self._backoff[kind] = length, now + length
        self._remove(now, node_id, f"{reason}; no launch of {kind} for {length:g} s")

    def adopt(self, now: float, existing: Mapping[str, str]) -> None:
        """Take in the provider's list, of ids with their types, so that no node is leaked."""
        for node_id, since in list(self._removed.items()):
            if now - since > LISTING_LAG_S:
                del self._removed[node_id]
                if node_id in existing:
                    self._remove(now, node_id, "it outlived its removal")
        for node_id, (_, since) in list(self._launching.items()):
            if node_id not in existing and now - since > LISTING_LAG_S:
                self.launch_failed(now, node_id, "it ended before it joined")
        for node_id, kind in existing.items():
            if not self._knows(node_id):
                self._launching[node_id] = kind, now

    def can_supply(self, resources: Resources) -> bool:
        """Whether a node that fits is launching, or may be launched."""
        have, launching = self._count(), {kind for kind, _ in self._launching.values()}
        return any(
            fits(resources.items(), kind.resources)
            and (name in launching or have[name] < kind.max_nodes)
            for name, kind in self._types([]).items()
        )

    def _knows(self, node_id: str) -> bool:
        return any(node_id in s for s in (self._joined, self._launching, self._lost, self._removed))

    def _count(self) -> Counter[str]:
        return Counter([*self._joined.values(), *(kind for kind, _ in self._launching.values())])

    def _remove(self, now: float, node_id: str, reason: str) -> None:
        self._lost.pop(node_id, None)
        self._removed[node_id] = now
        self._actions.terminate.append(node_id)
        self._actions.events.append(f"removing node {node_id}: {reason}")

    def _observe(self, nodes: Sequence[NodeView]) -> None:
        now, timeout = self._now, self._config.launch_timeout_s
        self._lost |= {node_id: (kind, now) for node_id, kind in self._joined.items()}
        self._joined = {}
        for node in nodes:
            self._lost.pop(node.id, None)
            if node.type is None or node.id in self._removed:
                continue
            if self._launching.pop(node.id, None):
                self._backoff.pop(node.type, None)
            if not node.draining:
                self._joined[node.id] = node.type
            elif not node.replicas:
                self._remove(now, node.id, "it has drained")
            else:  # on its way out: its successor need not wait for it
                self._lost[node.id] = "", now
        for node_id, (_, since) in list(self._launching.items()):
            if now - since >= timeout:
                self.launch_failed(now, node_id, f"it did not join in {timeout:g} s")
        for node_id, (_, since) in list(self._lost.items()):
            if now - since >= LOST_GRACE_S:
                self._remove(now, node_id, f"out of touch for {LOST_GRACE_S:g} s")

    def _types(self, demand: Sequence[Demand]) -> dict[str, NodeType]:
        """The types as they may be launched now."""
        types = {}
        for name, kind in self._config.node_types.items():
            paused = name in self._backoff and self._now < self._backoff[name][1]
            room = _room(kind.resources, demand)
            types[name] = NodeType(room, 0 if paused else kind.max_nodes, kind.min_nodes)
        return types

    def _drain_idle(self, demand: Sequence[Demand], serving: list[NodeView]) -> None:
        now, timeout = self._now, self._config.idle_timeout_s
        empty = [node.id for node in serving if node.type and not node.replicas]
        self._idle_since = {node_id: self._idle_since.get(node_id, now) for node_id in empty}
        due = {node_id for node_id, since in self._idle_since.items() if now - since >= timeout}
        if not due:
            return
        # An empty node stays if the demand needs it after the busy nodes and the older ones.
        backlog = _backlog(demand, self._types(demand))
        by_use = sorted(serving, key=lambda node: (node.id in due, node.seq))
        unused = [node for node in by_use if not backlog.place(_room(node.free, demand, node))]
        have = Counter(self._joined.values())
        for node in reversed(unused):
            kind = self._config.node_types.get(node.type or "")
            if node.type and node.id in due and have[node.type] > (kind.min_nodes if kind else 0):
                have[node.type] -= 1
                idle_s = now - self._idle_since[node.id]
                self._actions.drain.append(node.id)
                self._actions.events.append(f"draining node {node.id}: empty for {idle_s:.0f} s")

    def _launch(self, demand: Sequence[Demand], serving: list[NodeView]) -> None:
        types = self._types(demand)
        nodes = [Node(node.type or "", _room(node.free, demand, node)) for node in serving]
        for kind, _ in self._launching.values():
            nodes.append(Node(kind, types[kind].resources if kind in types else {}, True))
        backlog = _backlog(demand, types)
        needed = backlog.plan(nodes)
        for kind, count in throttle(needed, nodes, self._config.upscaling_speed).items():
            before, waiting = self._count()[kind], sum(entry.count for entry in demand)
            why = f"{needed[kind]} more needed for {waiting} waiting replicas"
            if before + needed[kind] <= types[kind].min_nodes:
                why = f"min_nodes is {types[kind].min_nodes}"
            self._actions.events.append(f"{kind} nodes {before} → {before + count}: {why}")
            for _ in range(count):
                while self._knows(node_id := f"{kind}-{self.next_number}"):
                    self.next_number += 1
                self.next_number += 1
                self._launching[node_id] = kind, self._now
                self._actions.launch.append((node_id, kind))
            lost = [node_id for node_id, (its, _) in self._lost.items() if its == kind]
            for node_id in lost[max(0, types[kind].max_nodes - before - count) :]:
                self._remove(self._now, node_id, "it is out of touch, and its place is needed")
        self._explain(backlog)

    def _explain(self, backlog: Backlog) -> None:
        """Say why demand is left without a node, once for as long as that lasts."""
        infeasible, reasons = dict(backlog.infeasible()), set()
        for shape in backlog.left:
            needs = ", ".join(f"{name} {amount:g}" for name, amount in shape if name[:1] != "\0")
            why = "every type that fits is at max_nodes, or paused after a failure"
            why = "no node type has that much" if shape in infeasible else why
            reasons.add(f"no node for replicas that need {needs or 'a node each'}: {why}")
        self._actions.events += sorted(reasons - self._said)
        self._said = reasons


# `max_per_node` is planned as a resource of the deployment's own, of which each replica takes one.
def _backlog(demand: Sequence[Demand], types: Mapping[str, NodeType]) -> Backlog:
    shapes = []
    for index, entry in enumerate(demand):
        slot = [(f"\0{index}", 1.0)] if entry.max_per_node else []
        shapes.append(((*entry.resources.items(), *slot), entry.count))
    return Backlog(shapes, types)


def _room(free: Resources, demand: Sequence[Demand], node: NodeView | None = None) -> Resources:
    room = dict(free)
    for index, entry in enumerate(demand):
        if entry.max_per_node:
            placed = entry.placed
            taken = 0 if not node else node.replicas if placed is None else placed.get(node.id, 0)
            room[f"\0{index}"] = max(0, entry.max_per_node - taken)
    return room
