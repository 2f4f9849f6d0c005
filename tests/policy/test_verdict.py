"""The tests for errors and latency, as tables and as a seeded simulation."""

import random
import statistics

import pytest

from miniserve.policy.verdict import (
    FALSE_ROLLBACK_RISK,
    ErrorTest,
    Tally,
    is_clearly_slower,
    median_interval,
    tolerated_rate,
)


@pytest.mark.parametrize(
    "history, new, is_worse",
    [
        ((1000, 0), (5, 5), True),
        ((1000, 0), (2, 2), False),
        ((1000, 0), (30, 10), True),
        ((1000, 200), (300, 66), False),
        ((1000, 200), (300, 150), True),
        ((100_000, 0), (100_000, 500), False),  # Stray errors in heavy traffic.
        ((100_000, 0), (100_000, 5000), True),
        ((10, 0), (30, 10), False),  # Ten successes say little about the old rate.
        ((10, 0), (30, 30), True),
        ((0, 0), (1000, 1000), False),
        ((50, 50), (1000, 1000), False),
    ],
)
def test_against_history(history, new, is_worse):
    test = ErrorTest(FALSE_ROLLBACK_RISK)
    test.add_alone(Tally(*new))
    assert test.is_worse_than(Tally(*history)) == is_worse


def test_errors_that_end_before_the_successes_are_no_evidence():
    test = ErrorTest(FALSE_ROLLBACK_RISK)
    test.add_alone(Tally(20, 20))
    assert test.is_worse_than(Tally(1000, 200))
    assert not test.is_worse_than(Tally(1000, 200), running=80)


@pytest.mark.parametrize(
    "share, old_errors, new_errors, is_worse",
    [
        (0.1, 0, 2, False),
        (0.1, 0, 4, True),
        (0.5, 0, 4, False),
        (0.5, 0, 10, True),
        (0.1, 90_000, 10_000, False),  # An outage that hits both.
        (0.1, 0, 100_000, True),
        (1, 0, 1000, False),
    ],
)
def test_side_by_side(share, old_errors, new_errors, is_worse):
    test = ErrorTest(FALSE_ROLLBACK_RISK)
    test.add_side_by_side(Tally(old_errors, old_errors), Tally(new_errors, new_errors), share)
    assert test.is_worse_side_by_side() == is_worse


def test_the_tolerated_rate_after_only_successes_is_the_exact_bound_and_the_margin():
    assert tolerated_rate(Tally(300, 0), 0.05) == pytest.approx(1 - 0.05 ** (1 / 300) + 0.02)


def draw(rng, requests, rate):
    return Tally(requests, sum(rng.random() < rate for _ in range(requests)))


def errors_until_alarm(rng, share, old_rate, new_rate):
    """Look after each 12 of 600 requests. None if there is never an alarm."""
    test = ErrorTest(FALSE_ROLLBACK_RISK)
    history = draw(rng, 200, old_rate)
    for _ in range(50):
        new = draw(rng, draw(rng, 12, share).errors, new_rate)
        if share == 1:
            test.add_alone(new)
        else:
            test.add_side_by_side(draw(rng, 12 - new.requests, old_rate), new, share)
        if test.is_worse_side_by_side() or test.is_worse_than(history):
            return test.new_alone.errors + test.new_beside.errors
    return None


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
@pytest.mark.parametrize("rate", [0.02, 0.2])
def test_an_equal_version_is_rolled_back_in_at_most_one_run_of_a_hundred(share, rate):
    rng = random.Random(1)
    runs = [errors_until_alarm(rng, share, rate, rate) for _ in range(300)]
    assert runs.count(None) >= 297


@pytest.mark.parametrize("share", [0.1, 1])
def test_a_version_that_fails_a_third_is_caught_after_few_errors(share):
    rng = random.Random(1)
    runs = [errors_until_alarm(rng, share, 0, 1 / 3) for _ in range(100)]
    assert None not in runs
    assert statistics.median(runs) <= 12


def test_a_median_needs_enough_calls_and_narrows_with_more():
    assert median_interval(29) is None
    assert median_interval(100) == pytest.approx((0.35, 0.65))


@pytest.mark.parametrize(
    "old_s, new_s, is_slower", [(0.01, 0.05, True), (0.1, 0.19, False), (0.001, 0.004, False)]
)
def test_twice_as_slow(old_s, new_s, is_slower):
    assert is_clearly_slower(new_at_least_s=new_s, old_at_most_s=old_s, ratio=2) == is_slower
