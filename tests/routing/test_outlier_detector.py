"""Which replicas the outlier detector ejects, in seeded simulations."""

import itertools

import pytest

from tests.routing.outlier_model import (
    UNEVEN_LENGTHS,
    Model,
    constant,
    failing,
    healthy,
    slower,
)

SEEDS = range(5)


def share_of(calls, replica=0):
    return sum(call.replica == replica for call in calls) / len(calls)


def serving(rate=40, length_s=0.2, warm_s=5, **options):
    model = Model(**options)
    model.open_loop(rate, constant(length_s))
    model.run(warm_s)
    return model


# Errors.


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("rate", "length_s"), [(40, 0.2), (200, 0.2), (2000, 0.001)])
def test_a_replica_that_fails_at_once_is_out_of_routing_within_a_second(rate, length_s, seed):
    model = serving(rate, length_s, warm_s=1, seed=seed, limit=20)
    model.behaviours[0] = failing()
    model.run(1)
    assert model.ejected == {0}
    assert share_of(model.run(3)) == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rate", [0.1, 2])
def test_under_light_traffic_a_failing_replica_costs_few_calls(rate, seed):
    model = serving(rate, seed=seed)
    model.behaviours[0] = failing()
    calls = []
    while not model.ejected:
        calls += model.run(1)
        assert sum(call.status == 500 for call in calls) <= 10


@pytest.mark.parametrize(
    "behaviour",
    [failing(0.2), failing(0.5), failing(status=503), failing(status=408, after_s=1)],
    ids=["a fifth", "half", "503", "timeouts"],
)
def test_other_ways_of_failing_are_ejected_too(behaviour):
    model = serving()
    model.behaviours[0] = behaviour
    model.run(30)
    assert model.changes[0][1] == {0}


@pytest.mark.parametrize("broken", [1, 2])
def test_failing_replicas_are_ejected_although_their_siblings_are_full(broken):
    model = Model()
    model.closed_loop(lambda random: random.uniform(0.1, 0.3), clients=40)
    model.run(1)
    model.behaviours[:broken] = [failing(after_s=0.01)] * broken
    calls = model.run(1.5)
    assert model.ejected == set(range(broken))
    assert sum(call.status == 500 for call in calls) < 100 * broken


def test_a_suspect_that_is_held_back_serves_again_although_no_sibling_frees_a_slot():
    model = Model(replicas=2, limit=1)
    model.at(0, lambda: model.submit(0.01))
    model.at(0, lambda: model.submit(1000))
    model.run(1)
    model.behaviours[0] = failing()
    model.closed_loop(constant(0.01))
    model.run(1)
    model.behaviours[0] = healthy
    assert len(model.run(1)) > 50


def test_a_failing_replica_is_found_among_siblings_that_fail_sometimes():
    model = serving()
    model.behaviours = [failing(0.1)] * 4
    model.run(60)
    model.behaviours[0] = failing()
    model.run(5)
    assert model.ejected == {0}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fraction", [0.01, 0.3, 0.7, 1])
def test_none_is_ejected_when_all_fail_alike(fraction, seed):
    model = serving(rate=20, seed=seed)
    model.behaviours = [failing(fraction)] * 4
    model.run(120)
    assert not model.changes


@pytest.mark.parametrize("pattern", ["x.", "x...", "xxx...", "x" * 50 + "." * 50])
def test_no_pattern_of_bad_requests_gets_a_replica_ejected(pattern):
    statuses = itertools.cycle([500 if mark == "x" else 200 for mark in pattern])

    def follow_the_request(call, model):
        call.status = next(statuses)
        return call.length_s

    model = Model()
    model.behaviours = [follow_the_request] * 4
    model.closed_loop(constant(0.02))
    model.run(120)
    assert not model.changes


def excused(call, model):
    call.is_excused = True
    return failing(status=503)(call, model)


@pytest.mark.parametrize("behaviour", [failing(status=404), failing(status=499), excused])
def test_what_is_not_the_replicas_fault_does_not_count(behaviour):
    model = serving()
    model.behaviours[0] = behaviour
    model.run(30)
    assert not model.changes


@pytest.mark.parametrize(
    ("replicas", "broken", "most"), [(1, 1, 0), (2, 1, 1), (3, 2, 1), (4, 3, 2)]
)
def test_at_most_half_are_ejected(replicas, broken, most):
    model = serving(rate=20, replicas=replicas)
    model.behaviours[:broken] = [failing()] * broken
    model.run(60)
    assert max((len(ejected) for _, ejected in model.changes), default=0) == most
    assert model.ejected <= set(range(broken))


def test_an_ejected_replica_returns_when_it_would_be_more_than_half():
    model = serving(replicas=2, rate=20)
    model.behaviours[0] = failing()
    model.run(3)
    assert model.ejected == {0}
    model.route(model.members[:1])
    assert not model.ejected
    assert share_of(model.run(1)) == 1


def test_a_bad_version_is_not_compared_with_another_and_keeps_its_calls():
    model = serving(versions="bbaa")
    model.behaviours[:2] = [failing()] * 2
    calls = model.run(30)
    assert not model.changes
    assert share_of(calls, 0) + share_of(calls, 1) > 0.9


def test_a_multiplexed_replica_is_ejected_for_errors_but_one_bad_model_moves_no_other():
    def fail_one_model(call, model):
        call.status = 500 if call.model_id == "bad" else 200
        return call.length_s

    model = Model(limit=100)
    model.behaviours = [fail_one_model] * 4
    model.open_loop(20, constant(0.05), model_id="good")
    model.run(1)
    model.open_loop(0.2, constant(0.05), model_id="bad")
    model.pool.set_models(model.members[0], ["good", "bad"])
    assert share_of(model.run(60)) == 1
    model.behaviours[0] = failing()
    model.run(4)
    assert model.ejected == {0}


# Speed.


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("healthy_s", [0, 300], ids=["from its start", "later"])
@pytest.mark.parametrize("rate", [None, 2], ids=["sequential", "2 a second"])
def test_a_slow_oldest_replica_gets_few_calls_of_light_traffic(rate, healthy_s, seed):
    model = Model(seed=seed)
    if rate:
        model.open_loop(rate, constant(0.05))
    else:
        model.closed_loop(constant(0.05))
    model.run(healthy_s)
    model.behaviours[0] = slower(10)
    calls = model.run(100)
    assert share_of(calls[:100]) <= 0.12
    assert model.ejected == {0}


def test_two_slow_replicas_do_not_hide_each_other():
    model = Model()
    model.behaviours[:2] = [slower(10)] * 2
    model.closed_loop(constant(0.05))
    model.run(40)
    assert model.ejected == {0, 1}


def test_a_slow_replica_is_ejected_under_heavy_traffic():
    model = serving(rate=2000, length_s=0.003, warm_s=1)
    model.behaviours[0] = slower(10)
    model.run(2)
    assert model.ejected == {0}


@pytest.mark.parametrize("lengths", UNEVEN_LENGTHS)
def test_a_slow_replica_is_found_among_uneven_lengths(lengths):
    model = Model()
    model.closed_loop(UNEVEN_LENGTHS[lengths])
    model.run(60)
    model.behaviours[0] = slower(10)
    model.run(400)
    assert model.changes[0][1] == {0}


def test_a_replica_whose_callers_give_up_is_slow():
    model = Model()
    model.closed_loop(constant(0.2))
    model.run(10)
    model.behaviours[0] = failing(status=499, after_s=0.5)
    model.run(40)
    assert model.ejected == {0}


@pytest.mark.parametrize("lengths", UNEVEN_LENGTHS)
@pytest.mark.parametrize("rate", [None, 2, 20], ids=["sequential", "light", "busy"])
def test_healthy_replicas_with_uneven_lengths_are_not_ejected_in_ten_minutes(rate, lengths):
    for seed in range(2):
        model = Model(seed=seed)
        if rate:
            model.open_loop(rate, UNEVEN_LENGTHS[lengths])
        else:
            model.closed_loop(UNEVEN_LENGTHS[lengths])
        model.run(600)
        assert not model.changes


def test_a_client_with_long_requests_does_not_make_its_replica_an_outlier():
    model = Model()
    model.closed_loop(constant(2))
    model.closed_loop(constant(0.05))
    model.run(600)
    assert not model.changes


@pytest.mark.parametrize(
    ("times", "lengths"), [(2.5, constant(0.1)), (1.5, UNEVEN_LENGTHS["exponential"])]
)
def test_a_replica_that_is_somewhat_slower_stays(times, lengths):
    model = Model()
    model.behaviours[0] = slower(times)
    model.closed_loop(lengths)
    model.run(600)
    assert not model.changes


def test_a_local_replica_is_not_ejected_for_having_more_calls_than_remote_ones():
    model = Model(remote={1, 2, 3}, limit=20)
    model.behaviours = [
        lambda call, model: call.length_s * model.members[call.replica].in_flight
    ] * 4
    model.closed_loop(constant(0.05), clients=10)
    model.run(120)
    assert not model.changes


def test_a_remote_replica_is_not_compared_with_local_ones():
    model = Model(replicas=2, remote={1}, limit=1)
    model.behaviours[1] = slower(10)
    model.open_loop(20, constant(0.02))
    assert share_of(model.run(120), 1) > 0.05
    assert not model.changes


def test_a_new_replica_may_warm_up():
    model = Model(replicas=3)
    model.route(model.members[:2])
    model.open_loop(200, constant(0.02))
    model.run(5)
    model.route(model.members)
    model.behaviours[2] = slower(10)
    model.run(14)
    assert not model.changes
    model.run(10)
    assert model.ejected == {2}


def test_sequential_calls_to_a_fast_deployment_all_go_to_the_oldest():
    model = Model()
    model.closed_loop(lambda random: random.choices([0.002, 0.05], [99, 1])[0])
    assert share_of(model.run(20)) == 1


def test_checks_of_speed_are_sparse_and_leave_the_newest_idle():
    model = Model()
    model.closed_loop(constant(0.2))
    calls = model.run(600)
    assert 0.98 < share_of(calls) < 1
    assert {call.replica for call in calls} == {0, 1, 2}


# Probes.


@pytest.mark.parametrize("behaviour", [failing(), slower(10)], ids=["errors", "slow"])
def test_an_ejected_replica_gets_rare_probes_and_returns_when_it_is_well(behaviour):
    model = serving(rate=10, length_s=0.05)
    model.behaviours[0] = behaviour
    model.run(20)
    probes = [call for call in model.run(300) if call.replica == 0]
    assert 4 <= len(probes) <= 8
    assert model.ejected == {0}
    model.behaviours[0] = healthy
    model.run(62)
    assert not model.ejected
    assert share_of(model.run(10)) > 0.5


def test_a_slow_replica_returns_when_its_siblings_have_become_as_slow():
    model = serving(rate=4, length_s=0.05)
    model.behaviours[0] = slower(10)
    model.run(30)
    assert model.ejected == {0}
    model.behaviours = [slower(10)] * 4
    model.run(70)
    assert not model.ejected
