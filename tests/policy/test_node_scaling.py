from collections import Counter

import pytest

from miniserve.config import ClusterConfig
from miniserve.policy.node_scaling import Demand, NodeScaler, NodeView

CPU = {"CPU": 1}


class FakeCluster:
    """A scaler, with a provider and one deployment of one-CPU replicas played round it."""

    def __init__(self, boot_s=10, **config):
        config.setdefault("node_types", {"a": {"resources": {"CPU": 2}, "max_nodes": 100}})
        self.config = ClusterConfig.parse(config)
        self.scaler = NodeScaler(self.config)
        self.boot_s, self.now, self.wanted = boot_s, 0.0, 0
        self.booting, self.nodes, self.draining = {}, {}, []
        self.broken, self.silent = set(), set()
        self.launches, self.terminated, self.events = [], [], []

    def run(self, seconds):
        for _ in range(int(seconds * 2)):
            self.step()

    def step(self):
        for node_id, (kind, due) in list(self.booting.items()):
            if due <= self.now and kind not in self.silent:
                self.nodes[node_id] = self.booting.pop(node_id)[0]
        views, left = [], self.wanted
        for seq, (node_id, kind) in enumerate(self.nodes.items()):
            cpus = self.config.node_types[kind].resources["CPU"]
            held = 0 if node_id in self.draining else int(min(left, cpus))
            left -= held
            free = {"CPU": cpus - held}
            views.append(NodeView(node_id, kind, free, held, seq, node_id in self.draining))
        actions = self.scaler.decide(self.now, [Demand(CPU, left)], views)
        for node_id, kind in actions.launch:
            self.launches.append((self.now, kind))
            if kind in self.broken:
                self.scaler.launch_failed(self.now, node_id, "out of quota")
            else:
                self.booting[node_id] = kind, self.now + self.boot_s
        for node_id in actions.terminate:
            self.nodes.pop(node_id, None)
            self.booting.pop(node_id, None)
        self.draining += actions.drain
        self.terminated += actions.terminate
        self.events += actions.events
        self.now += 0.5


def node_types(**limits):
    return {name: {"resources": {"CPU": 2}, "max_nodes": most} for name, most in limits.items()}


def scaler(**config):
    return NodeScaler(ClusterConfig.parse({"node_types": node_types(a=9)} | config))


def view(node_id, cpus=0, replicas=1, seq=0, draining=False, kind="a"):
    return NodeView(node_id, kind, {"CPU": cpus}, replicas, seq, draining)


@pytest.mark.parametrize("speed", [0.2, 1])
def test_a_burst_launches_five_nodes_then_keeps_to_the_throttle_and_overshoots_by_none(speed):
    cluster = FakeCluster(upscaling_speed=speed)
    cluster.wanted = 80
    cluster.step()
    assert len(cluster.booting) == 5
    assert cluster.events == ["a nodes 0 → 5: 40 more needed for 80 waiting replicas"]
    for _ in range(400):
        cluster.step()
        assert len(cluster.booting) <= max(5, int(speed * len(cluster.nodes)))
    assert len(cluster.nodes) == len(cluster.launches) == 40
    assert cluster.launches[-1][0] == {0.2: 70, 1: 30}[speed]


def test_idle_nodes_drain_and_go_newest_first_down_to_the_minimum():
    cluster = FakeCluster(node_types={"a": {"resources": CPU, "max_nodes": 9, "min_nodes": 2}})
    cluster.wanted = 4
    cluster.run(20)
    cluster.wanted = 0
    cluster.run(60)
    assert cluster.draining == []
    cluster.step()
    assert (cluster.draining, cluster.terminated) == (["a-4", "a-3"], [])
    cluster.run(200)
    assert (list(cluster.nodes), len(cluster.launches)) == (["a-1", "a-2"], 4)


def test_only_the_idle_nodes_that_the_demand_needs_are_kept():
    nodes = [view("new", 2, 0, seq=2), view("old", 2, 0, seq=1), view("head", 1, 0, kind=None)]
    assert scaler(idle_timeout_s=0).decide(0, [Demand(CPU, 3)], nodes).drain == ["new"]
    assert scaler(idle_timeout_s=0).decide(0, [], nodes).drain == ["new", "old"]


def test_a_failed_launch_turns_to_another_type():
    cluster = FakeCluster(node_types=node_types(a=9, b=9))
    cluster.broken, cluster.wanted = {"a"}, 4
    cluster.run(60)
    assert cluster.launches == [(0, "a"), (0, "a"), (0.5, "b"), (0.5, "b")]
    assert "removing node a-1: out of quota; no launch of a for 5 s" in cluster.events


def test_the_pause_after_failures_doubles_and_ends_with_a_success():
    cluster = FakeCluster(boot_s=1)
    cluster.broken, cluster.wanted = {"a"}, 6
    cluster.run(70)
    assert Counter(when for when, _ in cluster.launches) == {0: 3, 5: 3, 15: 3, 35: 3}
    assert not cluster.scaler.can_supply(CPU)
    cluster.broken = set()
    cluster.run(10)
    cluster.broken, cluster.wanted = {"a"}, 7
    cluster.run(6)
    assert cluster.launches[-2:] == [(80, "a"), (85, "a")]


def test_a_node_that_never_joins_is_removed_and_another_type_tried():
    cluster = FakeCluster(node_types=node_types(a=9, b=9), launch_timeout_s=30)
    cluster.silent, cluster.wanted = {"a"}, 1
    cluster.run(60)
    assert (cluster.terminated, cluster.nodes) == (["a-1"], {"b-2": "b"})


def test_a_launch_that_leaves_the_providers_list_fails_early():
    nodes = scaler()
    nodes.decide(0, [Demand(CPU, 1)], [])
    nodes.adopt(1, {})
    assert nodes.decide(1, [], []).terminate == []
    nodes.adopt(11, {})
    assert nodes.decide(11, [], []).terminate == ["a-1"]


def test_a_lost_node_is_replaced_at_once_and_removed_unless_it_returns():
    nodes = scaler()
    nodes.decide(0, [], [view("a-7"), view("a-8")])
    nodes.adopt(1, {"a-7": "a", "a-8": "a"})
    actions = nodes.decide(1, [Demand(CPU, 2)], [])
    assert (actions.launch, actions.terminate) == ([("a-1", "a")], [])
    assert nodes.decide(31, [], [view("a-8")]).terminate == ["a-7"]


def test_a_lost_node_makes_way_at_max_nodes():
    nodes = scaler(node_types=node_types(a=1))
    nodes.decide(0, [], [view("a-7")])
    actions = nodes.decide(1, [Demand(CPU, 2)], [])
    assert (actions.launch, actions.terminate) == ([("a-1", "a")], ["a-7"])


def test_a_node_told_to_stop_is_replaced_while_it_drains_and_never_cut_short():
    nodes = scaler(node_types=node_types(a=1))
    leaving = [view("a-7", cpus=1, draining=True)]
    assert nodes.decide(0, [Demand(CPU, 1)], leaving).launch == [("a-1", "a")]
    assert nodes.decide(100, [], leaving).terminate == []
    assert nodes.decide(101, [], [view("a-7", replicas=0, draining=True)]).terminate == ["a-7"]


def test_after_a_restart_listed_nodes_count_as_launching_and_none_leaks():
    nodes = scaler()
    nodes.adopt(0, {"a-1": "a", "gone-2": "gone"})
    assert nodes.decide(0, [Demand(CPU, 3)], []).launch == [("a-2", "a")]
    assert nodes.decide(300, [], [view("a-1"), view("a-2")]).terminate == ["gone-2"]
    nodes.adopt(311, {"a-1": "a", "a-2": "a", "gone-2": "gone"})
    assert nodes.decide(311, [], [view("a-1"), view("a-2")]).terminate == ["gone-2"]


def test_max_per_node_calls_for_nodes_though_there_is_room():
    nodes = [view("x", cpus=2), view("y", cpus=2)]
    demand = Demand({}, 3, max_per_node=1, placed={"x": 1})
    assert len(scaler().decide(0, [demand], nodes).launch) == 2
    assert len(scaler().decide(0, [Demand({}, 3, max_per_node=1)], nodes).launch) == 3


def test_a_huge_demand_is_planned_by_its_count():
    assert len(scaler().decide(0, [Demand(CPU, 10**12)], []).launch) == 5


def test_demand_without_a_node_is_explained_once():
    nodes, demand = scaler(), [Demand({"GPU": 1}, 2, max_per_node=1)]
    actions = nodes.decide(0, demand, [])
    assert actions.launch == []
    assert actions.events == ["no node for replicas that need GPU 1: no node type has that much"]
    assert nodes.decide(1, demand, []).events == []


def test_supply_ends_when_the_last_allowed_node_has_joined():
    nodes = scaler(node_types=node_types(a=1))
    assert nodes.can_supply(CPU) and not nodes.can_supply({"CPU": 3})
    nodes.decide(0, [Demand(CPU, 1)], [])
    assert nodes.can_supply(CPU)
    nodes.decide(1, [], [view("a-1")])
    assert not nodes.can_supply(CPU)


def outdated(node_id, replicas=1, **fields):
    seq = int(node_id.rpartition("-")[2])
    return NodeView(node_id, "a", {"CPU": 1}, replicas, seq, **({"is_outdated": True} | fields))


def test_outdated_nodes_are_drained_one_at_a_time_once_the_last_is_replaced():
    policy = scaler()
    first, second = outdated("old-1", takes_replicas=False), outdated("old-2", takes_replicas=False)
    assert policy.decide(0, [], [first, second]).drain == ["old-1"]

    first = outdated("old-1", draining=True)
    actions = policy.decide(1, [Demand(CPU, 1)], [first, second])
    assert (actions.launch, actions.drain) == ([("a-1", "a")], [])  # old-2's room does not count.
    fresh = outdated("a-1", is_outdated=False)
    assert policy.decide(2, [], [first, second, fresh]).drain == []
    actions = policy.decide(3, [], [outdated("old-1", 0, draining=True), second, fresh])
    assert (actions.terminate, actions.drain) == (["old-1"], [])
    assert policy.decide(4, [], [second, fresh]).drain == ["old-2"]


def test_an_empty_outdated_node_gives_up_the_last_place_to_waiting_replicas():
    policy = scaler(node_types=node_types(a=1))
    nodes = [outdated("old-1", draining=True), outdated("old-2", 0, takes_replicas=False)]
    assert policy.decide(0, [], nodes).drain == []
    assert policy.decide(1, [Demand(CPU, 1)], nodes).drain == ["old-2"]


def test_no_further_outdated_node_is_drained_while_launches_fail():
    policy = scaler()
    nodes = [outdated("old-1", takes_replicas=False)]
    actions = policy.decide(0, [Demand(CPU, 1)], nodes)
    assert (actions.launch, actions.drain) == ([("a-1", "a")], [])
    policy.launch_failed(1, "a-1", "exceeded quota")
    assert policy.decide(2, [Demand(CPU, 1)], nodes).drain == []
    assert policy.are_launches_failing
    assert policy.obstacles() == {"a-1": "exceeded quota"}


def test_why_a_node_is_pending_is_reported_once_and_again_when_it_times_out():
    policy = scaler(launch_timeout_s=10)
    policy.decide(0, [Demand(CPU, 1)], [])
    events = []
    for now in (1, 2, 11):
        policy.note_obstacles({"a-1": "untolerated taint"})
        assert policy.obstacles() == {"a-1": "untolerated taint"}
        events += policy.decide(now, [Demand(CPU, 1)], []).events
    assert events[:2] == [
        "node a-1 is pending: untolerated taint",
        "removing node a-1: it did not join in 10 s (untolerated taint); no launch of a for 5 s",
    ]
