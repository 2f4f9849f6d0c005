import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.policy.stop_order import Candidate, stop_order


def serving(ready_order, node="head", others=1, on_draining_node=False):
    return Candidate(True, True, ready_order, on_draining_node, node, node == "head", others)


def starting(ready_order):
    return Candidate(True, False, ready_order, node="head", on_head=True)


def unplaced(ready_order):
    return Candidate(False, False, ready_order)


ORDERS = {
    "newest first": [serving(10), serving(9), serving(2)],
    "unplaced, then starting": [unplaced(2), unplaced(1), starting(4), starting(3), serving(5)],
    "a draining node first": [starting(3), serving(1, on_draining_node=True), serving(2, "b")],
    "the head last": [serving(1, "b", others=9), serving(2)],
    "the emptiest node first": [serving(1, "b"), serving(3, "c", 2), serving(2, "c", 2)],
    "one node at a time": [
        *(serving(ready_order, "c", 2) for ready_order in (4, 1)),
        *(serving(ready_order, "b", 2) for ready_order in (3, 2)),
    ],
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_who_goes_first(order):
    for listing in itertools.permutations(order):
        assert [listing[index] for index in stop_order(listing)] == order


@st.composite
def candidate_lists(draw):
    orders = draw(st.lists(st.integers(1, 99), unique=True, max_size=12))
    crowds = {node: draw(st.integers(1, 2)) for node in ("head", "b", "c", "d")}
    candidates = []
    for ready_order in orders:
        node = draw(st.sampled_from(list(crowds)))
        ready = serving(ready_order, node, crowds[node], on_draining_node=draw(st.booleans()))
        candidates.append(
            draw(
                st.sampled_from([ready, ready, ready, starting(ready_order), unplaced(ready_order)])
            )
        )
    return candidates


@given(candidate_lists(), st.permutations(["head", "b", "c", "d"]), st.randoms())
def test_names_and_the_order_of_listing_never_change_who_is_stopped(candidates, names, random):
    renamed = dict(zip(["head", "b", "c", "d"], names, strict=True))
    shuffled = [replica._replace(node=renamed.get(replica.node, "")) for replica in candidates]
    random.shuffle(shuffled)
    orders = [candidates[index].ready_order for index in stop_order(candidates)]
    assert [shuffled[index].ready_order for index in stop_order(shuffled)] == orders
    assert sorted(orders) == sorted(replica.ready_order for replica in candidates)


@given(candidate_lists())
def test_one_node_is_emptied_before_the_next_is_begun(candidates):
    order = [candidates[index] for index in stop_order(candidates)]
    nodes = [replica.node for replica in order if replica.ready and not replica.on_draining_node]
    assert len([node for node, _ in itertools.groupby(nodes)]) == len(set(nodes))
