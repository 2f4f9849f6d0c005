import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.config import ActorOptions, ClusterConfig
from miniserve.policy.node_scaling import Demand, NodeScaler
from miniserve.policy.nodes import Node, nodes_to_launch
from miniserve.policy.placement import NodeCapacity, place, shortage
from miniserve.policy.resources import reserved

ROUNDING = Fraction(1, 10**6)
EXTREMES = [5e-324, 1e-7, 6e-7, 0.1, 1 / 3, 0.5, 1, 1.0000001, 1.5, 2, 4, 1e17, 1e308]

amounts = st.sampled_from(EXTREMES) | st.floats(0, 4) | st.floats(0, allow_infinity=False)
resources = st.dictionaries(st.sampled_from(["CPU", "GPU", "foo"]), amounts)
demands = resources.map(lambda given: ActorOptions.parse({"resources": given}).demand())
clusters = st.lists(resources, max_size=3)
backlogs = st.lists(demands, min_size=1, max_size=8)


def capacities_of(totals):
    return [NodeCapacity(f"node-{index}", total, index) for index, total in enumerate(totals)]


def fill(capacities, backlog, max_per_node=None):
    placed = []
    for demand in backlog:
        if fit := place("Model", demand, capacities, max_per_node):
            capacity, devices = fit
            capacity.take("Model", demand, devices)
            placed.append((capacity, demand, devices))
    return placed


@given(clusters, backlogs)
def test_no_node_and_no_gpu_is_overcommitted(totals, backlog):
    capacities = capacities_of(totals)
    used = Counter()
    for capacity, demand, devices in fill(capacities, backlog * 2):
        assert len(set(devices)) == math.ceil(demand.get("GPU", 0))
        for name, need in demand.items():
            assert capacity.total[name] > 0
            used[capacity.node_id, name] += Fraction(need) - ROUNDING
            assert used[capacity.node_id, name] <= capacity.total[name]
        for gpu in devices:
            used[capacity.node_id, gpu] += Fraction(min(demand["GPU"], 1)) - ROUNDING
            assert used[capacity.node_id, gpu] <= 1
        assert min([*capacity.free.values(), *capacity.gpus.free_shares], default=0) >= 0


@given(clusters, backlogs, st.randoms())
def test_releasing_in_any_order_restores_every_node(totals, backlog, random):
    capacities = capacities_of(totals)
    placed = fill(capacities, backlog)
    random.shuffle(placed)
    for capacity, demand, devices in placed:
        capacity.release("Model", demand, devices)
    assert capacities == capacities_of(totals)


@given(clusters, demands)
def test_a_node_that_fits_is_found(totals, demand):
    total = dict(demand)
    if "GPU" in demand:
        demand["GPU"] = min(demand["GPU"], 8)
        total["GPU"] = math.ceil(demand["GPU"])
    assert place("Model", demand, capacities_of([*totals, total]))


@given(clusters, backlogs, st.integers(1, 3))
def test_no_node_gets_more_than_max_per_node(totals, backlog, limit):
    placed = fill(capacities_of(totals), backlog * 4, limit)
    assert max(Counter(capacity.node_id for capacity, _, _ in placed).values(), default=0) <= limit


@given(resources, backlogs, demands)
def test_a_shortage_names_a_resource_of_the_demand(total, backlog, demand):
    capacities = capacities_of([total])
    fill(capacities, backlog)
    if not place("Model", demand, capacities):
        reason = shortage(demand, capacities)
        assert any(f"{need:g} {name}" in reason for name, need in demand.items())


@pytest.mark.parametrize("name", ["CPU", "GPU", "foo"])
@pytest.mark.parametrize("need", [5e-324, 1e-7, 1e308])
def test_any_demand_for_a_resource_that_no_node_has_waits(name, need):
    capacities = capacities_of([{"memory": 1}])
    assert place("Model", {name: need}, capacities) is None
    expected = f"it needs {need:g} {name}, and the most free on a node is 0"
    assert shortage({name: need}, capacities) == expected


def test_ten_tenths_fill_one_cpu():
    assert len(fill(capacities_of([{"CPU": 1}]), [{"CPU": 0.1}] * 11)) == 10


@given(demands)
def test_the_node_scaler_launches_a_node_exactly_when_the_replica_would_fit_on_it(demand):
    total = {"CPU": 4, "GPU": 2}
    types = {"worker": {"resources": total, "max_nodes": 2}}
    scaler = NodeScaler(ClusterConfig.parse({"provider": "local", "node_types": types}))
    actions = scaler.decide(0, [Demand(reserved(demand), 1)], [])
    assert bool(actions.launch) == bool(place("Model", demand, capacities_of([total])))


@settings(deadline=None)
@given(st.integers(0, 8), st.sampled_from([0.1, 1 / 6, 1 / 3, 0.6, 1, 1.5, 3]) | st.floats(0.05, 4))
def test_the_plan_fills_a_node_with_as_many_gpu_replicas_as_placement(gpu_count, amount):
    total = {"GPU": gpu_count}
    placed = len(fill(capacities_of([total]), [{"GPU": amount}] * 200))
    plan = nodes_to_launch([reserved({"GPU": amount})] * 200, [Node("head", total)], {})
    assert 200 - len(plan.infeasible) == placed
