import pytest

from miniserve.policy.problems import WINDOW_S, Outcomes, RecentOutcomes


def after(*reports, now=0):
    recent = RecentOutcomes()
    for outcomes in reports:
        recent.add(outcomes, 0)
    recent.expire(now)
    return recent


@pytest.mark.parametrize(
    ("outcomes", "begins", "lasts"),
    [
        (Outcomes(100), False, False),
        (Outcomes(100, failed=2), False, True),
        (Outcomes(100, failed=3), True, True),
        (Outcomes(1000, failed=6), False, True),
        (Outcomes(1000, failed=4), False, False),
        (Outcomes(100, unanswered=50), False, True),
        (Outcomes(100, unanswered=95), True, True),
        (Outcomes(100, shed=90), False, False),
    ],
)
def test_failing_needs_a_count_and_a_share_and_ends_at_half_that_share(outcomes, begins, lasts):
    recent = after(outcomes)
    assert bool(recent.describe_failing(has_begun=False)) == begins
    assert bool(recent.describe_failing(has_begun=True)) == lasts


@pytest.mark.parametrize(
    ("outcomes", "is_shedding"),
    [
        (Outcomes(1000, shed=1), True),
        (Outcomes(100, abandoned=4), False),
        (Outcomes(100, abandoned=5), True),
        (Outcomes(100, failed=100), False),
    ],
)
def test_shedding_is_any_refusal_or_many_clients_that_give_up(outcomes, is_shedding):
    assert bool(after(outcomes).describe_shedding(has_begun=False)) == is_shedding


def test_failures_in_a_row_outlast_the_window_until_a_call_succeeds():
    recent = after(*[Outcomes(1, failed=1)] * 3, now=2 * WINDOW_S)
    assert recent.describe_failing(has_begun=False) == "The last 3 calls all failed."
    recent.add(Outcomes(1), 2 * WINDOW_S)
    assert recent.describe_failing(has_begun=True) is None


def test_everything_is_forgotten_in_a_minute():
    assert after(Outcomes(5, failed=5), now=60).is_empty
