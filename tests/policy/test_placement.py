import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.config import ActorOptions, ClusterConfig
from miniserve.policy.node_scaling import Demand, NodeScaler
from miniserve.policy.placement import NodeCapacity, place, shortage
from miniserve.policy.resources import reserved

ROUNDING = Fraction(1, 10**6)
EXTREMES = [5e-324, 1e-7, 6e-7, 0.1, 1 / 3, 0.5, 1, 1.0000001, 1.5, 2, 4, 1e17, 1e308]

amounts = st.sampled_from(EXTREMES) | st.floats(0, 4) | st.floats(0, allow_infinity=False)
resources = st.dictionaries(st.sampled_from(["CPU", "GPU", "foo"]), amounts)
demands = resources.map(lambda given: ActorOptions.parse({"resources": given}).demand())
clusters = st.lists(resources, max_size=3)
backlogs = st.lists(demands, min_size=1, max_size=8)


def rooms_of(totals):
    return [NodeCapacity(f"node-{index}", total, index) for index, total in enumerate(totals)]


def fill(rooms, backlog, max_per_node=None):
    placed = []
    for demand in backlog:
        if fit := place("Model", demand, rooms, max_per_node):
            room, devices = fit
            room.take("Model", demand, devices)
            placed.append((room, demand, devices))
    return placed


@given(clusters, backlogs)
def test_no_node_and_no_gpu_is_overcommitted(totals, backlog):
    rooms = rooms_of(totals)
    used = Counter()
    for room, demand, devices in fill(rooms, backlog * 2):
        assert len(set(devices)) == math.ceil(demand.get("GPU", 0))
        for name, need in demand.items():
            assert room.total[name] > 0
            used[room.node_id, name] += Fraction(need) - ROUNDING
            assert used[room.node_id, name] <= room.total[name]
        for gpu in devices:
            used[room.node_id, gpu] += Fraction(min(demand["GPU"], 1)) - ROUNDING
            assert used[room.node_id, gpu] <= 1
        assert min([*room.free.values(), *room.gpus], default=0) >= 0


@given(clusters, backlogs, st.randoms())
def test_releasing_in_any_order_restores_every_node(totals, backlog, random):
    rooms = rooms_of(totals)
    placed = fill(rooms, backlog)
    random.shuffle(placed)
    for room, demand, devices in placed:
        room.release("Model", demand, devices)
    assert rooms == rooms_of(totals)


@given(clusters, demands)
def test_a_node_that_fits_is_found(totals, demand):
    total = dict(demand)
    if "GPU" in demand:
        demand["GPU"] = min(demand["GPU"], 8)
        total["GPU"] = math.ceil(demand["GPU"])
    assert place("Model", demand, rooms_of([*totals, total]))


@given(clusters, backlogs, st.integers(1, 3))
def test_no_node_gets_more_than_max_per_node(totals, backlog, limit):
    placed = fill(rooms_of(totals), backlog * 4, limit)
    assert max(Counter(room.node_id for room, _, _ in placed).values(), default=0) <= limit


@given(resources, backlogs, demands)
def test_a_shortage_names_a_resource_of_the_demand(total, backlog, demand):
    rooms = rooms_of([total])
    fill(rooms, backlog)
    if not place("Model", demand, rooms):
        reason = shortage(demand, rooms)
        assert any(f"{need:g} {name}" in reason for name, need in demand.items())


@pytest.mark.parametrize("name", ["CPU", "GPU", "foo"])
@pytest.mark.parametrize("need", [5e-324, 1e-7, 1e308])
def test_any_demand_for_a_resource_that_no_node_has_waits(name, need):
    rooms = rooms_of([{"memory": 1}])
    assert place("Model", {name: need}, rooms) is None
    expected = f"it needs {need:g} {name}, and the most free on a node is 0"
    assert shortage({name: need}, rooms) == expected


def test_ten_tenths_fill_one_cpu():
    assert len(fill(rooms_of([{"CPU": 1}]), [{"CPU": 0.1}] * 11)) == 10


@given(demands)
def test_the_node_scaler_launches_a_node_exactly_when_the_replica_would_fit_on_it(demand):
    total = {"CPU": 4, "GPU": 2}
    types = {"worker": {"resources": total, "max_nodes": 2}}
    scaler = NodeScaler(ClusterConfig.parse({"provider": "local", "node_types": types}))
    actions = scaler.decide(0, [Demand(reserved(demand), 1)], [])
    assert bool(actions.launch) == bool(place("Model", demand, rooms_of([total])))
