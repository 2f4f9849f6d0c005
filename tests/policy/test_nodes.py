import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.policy.nodes import Node, NodeType, nodes_to_launch

CPU, GPU = {"CPU": 1}, {"GPU": 1}
TYPES = {
    "small": NodeType({"CPU": 4}, 1000),
    "large": NodeType({"CPU": 64}, 1000),
    "gpu": NodeType({"CPU": 32, "GPU": 8}, 1000),
}


@pytest.mark.parametrize(
    ("demand", "needed"),
    [
        ([], {}),
        ([CPU], {"small": 1}),
        ([{}] * 50, {"small": 1}),
        ([CPU] * 68, {"large": 1, "small": 1}),
        ([{"CPU": 32}], {"large": 1}),  # though it would fill the GPU node's CPUs exactly
        ([CPU] * 32 + [GPU], {"gpu": 1}),
        ([{"CPU": 0.1}] * 40, {"small": 1}),
        ([{"CPU": 4 / 3}] * 3, {"small": 1}),
        ([{"GPU": 0.5}] * 16, {"gpu": 1}),
        ([{"GPU": 0.6}] * 9, {"gpu": 2}),
        ([{"GPU": 0.4}, {"GPU": 0.6}] * 8, {"gpu": 1}),
        ([{"CPU": 1, "GPU": 0}], {"small": 1}),
        ([{"CPU": 1, "GPU": 1}, {"GPU": 1, "CPU": 1}] * 4, {"gpu": 1}),
    ],
)
def test_demand_gets_the_nodes_that_it_fills_best(demand, needed):
    plan = nodes_to_launch(iter(demand), iter([]), TYPES)
    assert (plan.needed, plan.infeasible) == (needed, [])


def test_a_long_backlog_is_planned_whole():
    demand = [GPU, CPU] * 10_000
    assert nodes_to_launch(demand, [], TYPES).needed == {"gpu": 1000}
    types = TYPES | {"gpu": NodeType({"CPU": 32, "GPU": 8}, 2000)}
    nodes = [Node("large", {"CPU": 64}), Node("gpu", {"CPU": 32, "GPU": 8})] * 1000
    assert nodes_to_launch(demand, nodes, types).launch == {"gpu": 250}


def test_cpu_demand_leaves_a_gpu_node_to_gpu_demand():
    nodes = [Node("gpu", {"CPU": 4, "GPU": 1})]
    plan = nodes_to_launch([{"CPU": 4}, {"CPU": 1, "GPU": 1}], nodes, TYPES)
    assert plan.needed == {"small": 1}


def test_cpu_demand_takes_a_gpu_node_only_when_the_other_types_are_used_up():
    types = {"gpu": NodeType({"CPU": 4, "GPU": 1}, 9), "cpu": NodeType({"CPU": 3}, 2)}
    assert nodes_to_launch([{"CPU": 2}] * 2, [], types).needed == {"cpu": 2}
    assert nodes_to_launch([{"CPU": 2}] * 3, [], types).needed == {"cpu": 2, "gpu": 1}


def test_a_scarce_type_goes_to_the_demand_that_has_no_other():
    types = {"big": NodeType({"CPU": 8}, 1), "small": NodeType({"CPU": 3}, 4)}
    assert nodes_to_launch([{"CPU": 2}] * 4 + [{"CPU": 8}], [], types).needed == {
        "big": 1,
        "small": 4,
    }


def test_demand_that_no_type_fits_is_named_and_launches_nothing():
    odd = [{"TPU": 1}, {"TPU": 1}, {"CPU": 64, "GPU": 1}]
    plan = nodes_to_launch(odd, [], TYPES)
    assert plan.needed == plan.launch == {}
    assert sorted(plan.infeasible, key=len) == odd
    assert nodes_to_launch(odd[:2], [Node("by-hand", {"TPU": 2})], TYPES).infeasible == []


def test_minimum_nodes_are_launched_and_count_as_room():
    types = {"a": NodeType({"CPU": 2}, 9, min_nodes=3)}
    assert nodes_to_launch([], [Node("a", {})], types).needed == {"a": 2}
    assert nodes_to_launch([CPU] * 7, [], types).needed == {"a": 4}


@pytest.mark.parametrize(
    ("running", "launching", "speed", "launch"),
    [
        (0, 0, 0.2, 5),
        (0, 3, 0.2, 2),
        (10, 9, 0.2, 0),
        (100, 0, 0.2, 20),
        (100, 4, 0.29, 25),
        (0, 0, math.inf, 5),
        (1, 0, math.inf, 500),
    ],
)
def test_pending_launches_are_throttled(running, launching, speed, launch):
    nodes = [Node("a", {})] * running + [Node("a", CPU, launching=True)] * launching
    plan = nodes_to_launch([CPU] * 500, nodes, {"a": NodeType(CPU, 1000)}, speed)
    assert plan.needed == {"a": 500 - launching}
    assert plan.launch == ({"a": launch} if launch else {})


def test_types_share_the_throttle():
    assert nodes_to_launch([GPU] * 800 + [{"CPU": 64}] * 9, [], TYPES).launch == {
        "gpu": 3,
        "large": 2,
    }


@pytest.mark.parametrize("amount", [-1, math.nan, math.inf])
def test_an_impossible_amount_is_refused(amount):
    with pytest.raises(ValueError, match="0 or more"):
        nodes_to_launch([{"CPU": amount}], [], TYPES)


class Box:
    """One node for the naive packer: exact fractions, and one replica at a time."""

    def __init__(self, resources):
        self.free = {name: Fraction(str(amount)) for name, amount in resources.items()}
        self.gpus = [Fraction(1)] * int(self.free.pop("GPU", 0))

    def put(self, demand):
        need = {name: Fraction(str(amount)) for name, amount in demand.items()}
        gpu = need.pop("GPU", 0)
        share = min(gpu, 1)
        devices = [i for i, left in enumerate(self.gpus) if left >= share][: math.ceil(gpu)]
        if len(devices) < gpu or any(self.free.get(name, 0) < need[name] for name in need):
            return False
        for index in devices:
            self.gpus[index] -= share
        for name in need:
            self.free[name] -= need[name]
        return True


def packs(demand, nodes):
    """Whether any assignment at all places the whole demand."""

    def search(rest, held):
        if not rest:
            return True
        tried = set()
        for index, resources in enumerate(nodes):
            if (key := repr((resources, held[index]))) not in tried:
                tried.add(key)
                box, items = Box(resources), [*held[index], rest[0]]
                more = [*held[:index], items, *held[index + 1 :]]
                if all(map(box.put, items)) and search(rest[1:], more):
                    return True
        return False

    return search(sorted(demand, key=lambda d: -d.get("GPU", 0)), [[] for _ in nodes])


def amounts(**choices):
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.fixed_dictionaries({}, optional=optional)


demands = amounts(CPU=[0.1, 0.5, 1, 2, 3], GPU=[0.3, 0.5, 0.6, 1, 2], disk=[1, 5])
offers = amounts(CPU=[1, 2, 4, 16], GPU=[1, 2, 4], disk=[5, 8])
limits = st.integers(0, 6)
thorough = settings(derandomize=True, deadline=None, max_examples=300)


@thorough
@given(st.lists(demands, max_size=7), st.lists(offers, max_size=3), st.lists(offers, max_size=3))
def test_the_plan_has_room_for_every_feasible_demand_and_no_empty_node(demand, free, kinds):
    types = {str(index): NodeType(offer, 99) for index, offer in enumerate(kinds)}
    nodes = [Node("head", resources) for resources in free]
    plan = nodes_to_launch(demand, nodes, types)
    feasible = list(demand)
    for entry in plan.infeasible:
        assert not any(Box(offer).put(entry) for offer in kinds)
        feasible.remove(entry)
    new = [types[name].resources for name in Counter(plan.needed).elements()]
    assert packs(feasible, free + new)
    for name, count in plan.needed.items():
        assert 0 < count <= sum(Box(types[name].resources).put(entry) for entry in feasible)
    assert nodes_to_launch(demand[::-1], nodes, types) == plan


@thorough
@given(demands, st.integers(0, 60), st.lists(offers, max_size=5), offers, limits)
def test_one_shape_needs_exactly_the_naive_packers_nodes(shape, count, free, offer, most):
    boxes, new = [Box(resources) for resources in free], 0
    for _ in range(count):
        placed = any(box.put(shape) for box in boxes)
        if not placed and new < most and (box := Box(offer)).put(shape):
            boxes.append(box)
            new += 1
    nodes = [Node("head", resources) for resources in free]
    plan = nodes_to_launch([shape] * count, nodes, {"a": NodeType(offer, most)})
    assert plan.needed == ({"a": new} if new else {})


@thorough
@given(st.lists(st.sampled_from([0.1, 0.3, 1, 1.5, 2, 3, 4]), max_size=80))
def test_many_sizes_need_exactly_the_nodes_of_first_fit_decreasing(sizes):
    boxes = []
    for size in sorted(sizes, reverse=True):
        if not any(box.put({"CPU": size}) for box in boxes):
            boxes.append(Box({"CPU": 4}))
            boxes[-1].put({"CPU": size})
    plan = nodes_to_launch([{"CPU": size} for size in sizes], [], {"a": NodeType({"CPU": 4}, 99)})
    assert plan.needed.get("a", 0) == len(boxes)


@thorough
@given(
    st.lists(demands, max_size=30),
    st.dictionaries(st.sampled_from("abc"), st.builds(NodeType, offers, limits, limits)),
    st.lists(st.builds(Node, st.sampled_from("abcz"), offers, st.booleans()), max_size=8),
)
def test_the_plan_keeps_to_the_limits(demand, types, nodes):
    plan = nodes_to_launch(demand, nodes, types)
    have = Counter(node.type for node in nodes)
    for name, kind in types.items():
        total = have[name] + plan.needed.get(name, 0)
        assert min(kind.min_nodes, kind.max_nodes) <= total <= max(kind.max_nodes, have[name])
        assert plan.launch.get(name, 0) <= plan.needed.get(name, 0)
    allowed = max(0, 5 - sum(node.launching for node in nodes))
    assert sum(plan.launch.values()) == min(allowed, sum(plan.needed.values()))
    assert all(plan.launch.values())


def test_the_plan_does_not_round_the_amounts_that_it_is_given():
    types = {"a": NodeType({"CPU": 2, "GPU": 1}, 9)}
    assert nodes_to_launch([{"CPU": 2 / 3}] * 3, [], types).needed == {"a": 1}
    assert nodes_to_launch([{"GPU": 1 / 6}] * 6, [], types).needed == {"a": 1}
