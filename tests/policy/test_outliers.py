"""The statistics and the pace of outlier ejection."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.policy.outliers import (
    ERRORS,
    SLOW,
    Comparison,
    Draw,
    ReplacementPace,
    RiskBudget,
    Verdict,
)


def chance_of_ejection(results, risk):
    """Exactly, over every way in which calls with these results can be drawn."""

    def chance_after(sides):
        comparison = Comparison(ERRORS, risk, now=0)
        for now, (is_for_suspect, is_bad) in enumerate(zip(sides, results, strict=False)):
            draw = Draw(comparison, "r1", comparison.share(now), is_for_suspect)
            comparison.add(draw, is_bad, service_s=1)
        verdict = comparison.verdict()
        if verdict is not Verdict.OPEN or len(sides) == len(results):
            return verdict is Verdict.OUTLIER
        share = comparison.share(len(sides))
        return share * chance_after([*sides, True]) + (1 - share) * chance_after([*sides, False])

    return chance_after([])


@given(st.lists(st.booleans(), min_size=6, max_size=9))
def test_whatever_clients_send_alike_replicas_are_ejected_with_at_most_the_risk(results):
    assert chance_of_ejection(results, risk=0.05) <= 0.05


def test_that_chance_is_not_simply_zero():
    assert chance_of_ejection([True, False] * 5, risk=0.05) > 0


def verdict_on_speed(suspect_s, sibling_s, other_calls=0):
    comparison = Comparison(SLOW, risk=1e-3, now=0, slow_s=0.12)
    for is_for_suspect in itertools.islice(itertools.cycle([True, False]), 30):
        draw = Draw(comparison, "r1", 0.5, is_for_suspect)
        service_s = sibling_s
        if is_for_suspect:
            draw.other_calls = other_calls
            service_s = suspect_s
        comparison.add(draw, service_s > comparison.slow_s, service_s)
    return comparison.verdict()


@pytest.mark.parametrize(
    ("suspect_s", "sibling_s", "other_calls", "verdict"),
    [
        (1.0, 0.1, 0, Verdict.OUTLIER),
        (1.0, 0.1, 1, Verdict.OUTLIER),
        (0.5, 0.1, 4, Verdict.OPEN),
        (0.2, 0.1, 0, Verdict.OPEN),
        (0.3, 0.3, 0, Verdict.ALIKE),
        (0.1, 0.1, 0, Verdict.ALIKE),
    ],
)
def test_an_outlier_is_three_times_slower_than_other_routers_calls_explain(
    suspect_s, sibling_s, other_calls, verdict
):
    assert verdict_on_speed(suspect_s, sibling_s, other_calls) is verdict


def test_the_risks_of_comparisons_that_find_nothing_have_a_bounded_sum():
    budget = RiskBudget()
    first = budget.risk(now=0)
    total = 0
    for now in range(10_000):
        total += budget.risk(now)
        budget.on_alike(now)
    assert total < first * math.pi**2 / 6
    assert budget.risk(now=20_000) == first


def test_a_fault_that_returns_in_each_successor_is_replaced_ever_more_rarely():
    pace = ReplacementPace()
    times = []
    for now in range(2000):
        if pace.is_due(ERRORS, ejected_at=0, now=now):
            pace.on_replaced(now)
            times.append(now)
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert pauses == [10, 20, 40, 80, 160, 320, 600, 600]
    pace.on_replaced(10_000)
    assert pace.is_due(ERRORS, ejected_at=0, now=10_010)
