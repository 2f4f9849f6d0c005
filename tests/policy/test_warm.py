"""Which templates are dropped, which node a replica prefers, and which start-up time applies."""

import pytest

from miniserve.policy.placement import NodeCapacity, place
from miniserve.policy.warm import Candidate, startup_now, to_drop


def template(idle_s=0, keep_s=900, **others):
    return Candidate(idle_s, others.pop("since_fork_s", 1000), keep_s, **others)


@pytest.mark.parametrize(
    ("candidate", "is_dropped"),
    [
        (template(idle_s=899), False),
        (template(idle_s=901), True),
        (template(keep_s=0), False),
        (template(idle_s=100, keep_s=None), False),
        (template(idle_s=200, keep_s=None), True),
        (template(is_wanted=False), True),
        (template(is_wanted=False, since_fork_s=0.1), False),
        (template(is_cheap=True, has_replicas=True), True),
        (template(is_cheap=True, since_fork_s=1), False),
    ],
)
def test_a_template_stays_while_it_is_of_use(candidate, is_dropped):
    assert bool(list(to_drop([candidate], free_memory_share=0.5))) == is_dropped


def test_short_memory_drops_the_longest_unused_template_that_no_replica_shares():
    candidates = [template(has_replicas=True), template(idle_s=5), template(idle_s=50)]
    assert list(to_drop(candidates, 0.05)) == [(2, "memory")]
    assert list(to_drop(candidates[:1], 0.05)) == []


@pytest.mark.parametrize(
    ("cold_s", "warm_s", "saved_s", "expected"),
    [
        (7, 0.1, None, 7),
        (7, 0.1, 6, 0.1),
        (7, None, 6, 1),
        (5, None, 6, 0.5),
        (None, None, 6, None),
    ],
)
def test_the_start_up_time_is_warm_only_while_there_is_a_template(
    cold_s, warm_s, saved_s, expected
):
    assert startup_now(cold_s, warm_s, saved_s) == expected


@pytest.mark.parametrize(("demand", "nodes"), [({"CPU": 1}, "bbaa"), ({}, "baba")])
def test_a_warm_node_comes_first_but_replicas_that_reserve_nothing_still_spread(demand, nodes):
    capacities = [NodeCapacity("a", {"CPU": 2}, seq=0), NodeCapacity("b", {"CPU": 2}, seq=1)]
    chosen = ""
    for _ in range(4):
        capacity, devices = place("Model", demand, capacities, saved_s={"b": 5})
        capacity.take("Model", demand, devices)
        chosen += capacity.node_id
    assert chosen == nodes
