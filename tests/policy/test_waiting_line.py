"""Shedding and priorities in simulated time. Five slots and calls of 0.5 s serve 10 a second."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.config.priority import HIGH, LOW, NORMAL, PRIORITIES
from miniserve.policy.priority import Headroom
from tests.policy.queue_model import Model, arrivals, count

SLOTS = 5
SERVICE_S = 0.5
CAPACITY = SLOTS / SERVICE_S


def exponential(mean_s):
    return lambda rng: rng.expovariate(1 / mean_s)


@pytest.mark.parametrize("is_cancellable", [True, False])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("overload", [1.5, 5, 20])
def test_nine_tenths_of_the_capacity_is_answered_in_time(overload, seed, is_cancellable):
    requests = arrivals(overload * CAPACITY, 30, SERVICE_S, patience_s=2, seed=seed)
    Model(SLOTS, is_cancellable).run(requests)
    assert count(requests, "answered") >= 0.9 * 30 * CAPACITY
    assert count(requests, "left") < 0.15 * 30 * CAPACITY


def test_clients_of_mixed_patience_are_answered_in_time():
    requests = arrivals(30, 60, SERVICE_S, lambda rng: rng.uniform(1.5, 6), seed=2)
    Model(SLOTS, is_cancellable=False).run(requests)
    assert count(requests, "answered") >= 0.9 * 60 * CAPACITY


def test_patient_clients_are_served_in_order_and_never_refused():
    requests = Model(SLOTS).run(arrivals(50, 20, exponential(SERVICE_S), seed=3))
    assert count(requests, "answered") == len(requests)
    sent_times = [request.sent_at for request in requests]
    assert sent_times == sorted(sent_times)


@pytest.mark.parametrize(
    "impatient",
    [
        pytest.param(lambda: arrivals(0.2, 20, SERVICE_S, patience_s=1), id="one at a time"),
        pytest.param(lambda: arrivals(2, 20, SERVICE_S, patience_s=0.1), id="hopeless"),
        pytest.param(lambda: arrivals(20, 1, SERVICE_S, 1, start=1, origin="a"), id="one request"),
    ],
)
def test_a_few_impatient_clients_get_no_patient_one_refused(impatient):
    patient = arrivals(15, 20, SERVICE_S)
    Model(SLOTS).run(patient + impatient())
    assert count(patient, "answered") == len(patient)


def test_a_backlog_after_the_overload_is_queued_whole():
    backlog = arrivals(200, 1, SERVICE_S, start=20)
    Model(SLOTS).run(arrivals(30, 15, SERVICE_S, patience_s=2) + backlog)
    assert count(backlog, "answered") == len(backlog)


def test_refusals_end_when_the_clients_become_patient_under_the_same_load():
    late = arrivals(30, 30, SERVICE_S, start=15)
    Model(SLOTS).run(arrivals(30, 15, SERVICE_S, patience_s=2) + late)
    assert count(late[: len(late) // 2], "shed") > 0
    assert count(late[len(late) // 2 :], "shed") == 0


def test_clients_that_leave_during_a_cold_start_get_nobody_refused():
    patient = arrivals(5, 10, SERVICE_S)
    Model(SLOTS, ready_at=10).run(patient + arrivals(10, 7, SERVICE_S, patience_s=2))
    assert count(patient, "answered") == len(patient)


def test_max_wait_s_bounds_every_wait_and_most_refusals_come_at_once():
    requests = Model(SLOTS, max_wait_s=1).run(arrivals(30, 30, SERVICE_S, seed=4))
    answered = [request for request in requests if request.outcome == "answered"]
    assert max(request.sent_at - request.arrived_at for request in answered) <= 1
    assert len(answered) >= 0.95 * 30 * CAPACITY
    delays = [one.ended_at - one.arrived_at for one in requests if one.outcome == "shed"]
    assert delays.count(0) > len(delays) / 2


def test_a_higher_priority_waits_only_for_the_next_free_slot():
    urgent = arrivals(2, 20, SERVICE_S, priority=HIGH, seed=5)
    Model(SLOTS).run(urgent + arrivals(30, 20, SERVICE_S, priority=LOW))
    waits = sorted(request.sent_at - request.arrived_at for request in urgent)
    assert waits[int(0.9 * len(waits))] <= SERVICE_S


@pytest.mark.parametrize("options", [{}, {"max_queued": 10}, {"max_wait_s": 3}])
def test_the_low_priority_is_shed_first_and_is_not_starved(options):
    low = arrivals(10, 60, SERVICE_S, priority=LOW)
    normal = arrivals(12, 60, SERVICE_S)
    Model(SLOTS, **options).run(low + normal)
    served = sum(request.outcome == "answered" and request.sent_at < 60 for request in low)
    assert 0.03 * 60 * CAPACITY <= served <= 0.1 * 60 * CAPACITY
    assert count(normal, "shed") <= count(low, "shed") / 3


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([2, 15, 40]),
            st.sampled_from([0.3, 1, 3, float("inf")]),
            st.sampled_from(PRIORITIES),
            st.integers(0, 10),
        ),
        min_size=1,
        max_size=4,
    ),
    st.none() | st.sampled_from([0.2, 2]),
    st.none() | st.sampled_from([0, 3, 30]),
)
def test_every_request_ends_once_and_none_that_is_shed_has_run(groups, max_wait_s, max_queued):
    requests = []
    for seed, (rate, patience_s, priority, start) in enumerate(groups):
        service_s = exponential(SERVICE_S)
        requests += arrivals(rate, 8, service_s, patience_s, start, seed, priority=priority)
    Model(SLOTS, max_wait_s=max_wait_s, max_queued=max_queued).run(requests)
    assert all(request.outcome for request in requests)
    assert all(request.sent_at is None for request in requests if request.outcome == "shed")


@pytest.mark.parametrize(
    ("low_s", "limit", "absent_s", "expected"),
    [
        (0.05, 5, 0, 5),  # Waiting for a call as short as one's own costs little.
        (0.05, 32, 0, 31),
        (5, 5, 0, 4),
        (5, 1, 0, 1),  # The only slot is never kept empty.
        (5, 5, 29, 4),
        (5, 5, 31, 5),
    ],
)
def test_slots_are_kept_for_a_higher_priority_while_it_has_traffic(
    low_s, limit, absent_s, expected
):
    headroom = Headroom()
    headroom.record_end(NORMAL, 0.05, now=0)
    headroom.record_end(LOW, low_s, now=0)
    assert headroom.slots_for(LOW, limit, now=absent_s) == expected
    assert headroom.slots_for(NORMAL, limit, now=absent_s) == limit
