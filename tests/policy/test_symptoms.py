import random

import pytest

from miniserve.policy.symptoms import MemoryHistory, is_slow, looks_stuck

MIB = 2**20


def history_of(size_mib_at, seconds, step_s=1):
    history = MemoryHistory()
    for now in range(0, seconds + 1, step_s):
        history.add(now, int(size_mib_at(now) * MIB))
    return history


@pytest.mark.parametrize(
    ("size_mib_at", "seconds", "is_growing"),
    [
        (lambda now: 100 + 5 * now, 20, True),
        (lambda now: 500 + now / 300, 40_000, True),
        (lambda now: 100 + 5 * max(0, now - 3000), 3020, True),
        (lambda now: 100, 3000, False),
        (lambda now: 100 if now < 10 else 900, 20, False),
        (lambda now: 100 + 5 * min(now, 60), 3000, False),
        (lambda now: 300 + random.Random(now).uniform(-10, 10), 3000, False),
        (lambda now: 8000 + now, 100, False),
    ],
    ids=["fast", "slow", "late", "flat", "one-step", "full-cache", "noise", "small-share"],
)
def test_only_steady_growth_is_pointed_out(size_mib_at, seconds, is_growing):
    assert bool(history_of(size_mib_at, seconds).steady_growth(seconds)) == is_growing


def test_a_month_of_sizes_stays_small():
    assert len(history_of(lambda now: 100, 30 * 86_400, step_s=15).samples) < 300


@pytest.mark.parametrize(
    ("p99_s", "usual_s", "expected"),
    [(1.5, None, True), (0.5, None, False), (0.5, 0.1, True), (0.02, 0.001, False)],
)
def test_slow_means_long_or_much_longer_than_usual(p99_s, usual_s, expected):
    assert is_slow(p99_s, usual_s) == expected


@pytest.mark.parametrize(
    ("age_s", "usual_s", "expected"), [(6, None, True), (4, 0.01, False), (50, 30, False)]
)
def test_a_call_hangs_only_if_calls_are_usually_much_shorter(age_s, usual_s, expected):
    assert looks_stuck(age_s, usual_s) == expected
