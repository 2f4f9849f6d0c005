import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.policy.canary import canary_count, promoted_share, promotion_count, stable_count


@pytest.mark.parametrize(
    ("full", "share", "count"), [(1, 0.1, 1), (4, 0.1, 1), (5, 0.5, 3), (10, 0.3, 3), (0, 0.5, 1)]
)
def test_a_canary_has_the_replicas_for_its_share_and_at_least_one(full, share, count):
    assert canary_count(full, share) == count


@given(st.lists(st.integers(1, 200), min_size=1, max_size=3), st.floats(0, 1), st.integers(1, 5))
def test_a_promotion_ends_within_one_step_above_each_full_count(fulls, share, step):
    for _ in range(sum(fulls) + 1):
        counts = [promotion_count(full, share, step) for full in fulls]
        for full, count in zip(fulls, counts, strict=True):
            assert count + stable_count(full, share) <= full + step
        share = promoted_share(share, zip(counts, fulls, strict=True))
    assert share == 1
