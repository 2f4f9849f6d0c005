"""Decides how many replicas each side of a canary has, and how fast a promotion goes.

A share is the fraction of requests that go to the canary, from 0 to 1. A full count is the number
of replicas that would serve all the requests.
"""

import math
from collections.abc import Iterable

# Shares come from divisions, and 10 × 0.3 must not round up to 4 replicas.
_DIGITS = 6


def canary_count(full: int, share: float) -> int:
    """The canary's replicas for a share. It is at least one: 10% of 4 is 1, and 50% of 5 is 3."""
    return max(1, math.ceil(round(full * share, _DIGITS)))


def stable_count(full: int, share: float) -> int:
    """The stable replicas that a promotion keeps for the other requests. It is at least one."""
    return canary_count(full, 1 - share)


def promotion_count(full: int, share: float, step: int) -> int:
    """The canary's replicas during a promotion: those for its share, and one step more.

    With `stable_count`, that is at most one step above the full count, as in a rolling update.
    """
    return min(full, math.floor(round(full * share, _DIGITS)) + step)


def promoted_share(share: float, ready_and_full: Iterable[tuple[int, int]]) -> float:
    """The share that every deployment of the canary has the replicas for. It never falls."""
    fractions = [ready / full for ready, full in ready_and_full]
    return max(share, min([1.0, *fractions]))
