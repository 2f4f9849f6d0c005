"""Whether a new version is clearly worse than the old one. docs/verdicts.md has measurements.

The controller looks at the counts four times a second, and an ordinary significance test that is
repeated so often raises many false alarms. So the tests for errors use an e-value: a product of
likelihood ratios, whose expectation stays at most 1 while the new version is no worse. By Ville's
inequality it ever reaches 1 / risk with a probability of at most `risk`, however often one looks.

There are two tests, and each gets half of the risk:

- Side by side. If the new version takes a share p of the requests and is no worse, then each error
  is its own with a probability of at most p. An outage that hits both versions is no evidence.
- Against history, for requests that the new version served alone. If it is no worse, then each of
  them fails with a probability of at most `tolerated_rate`.
"""

import math
from functools import lru_cache
from typing import NamedTuple

FALSE_ROLLBACK_RISK = 0.01
"""For a whole update. It is divided among the deployments that are judged."""

# The alternatives: how many times higher the new version's odds of an error may be.
_ODDS_RATIOS = (2, 5, 20, 100)
# Real errors come in clusters, which heavy traffic would otherwise turn into proof.
_RATE_MARGIN = 0.02
_BISECTION_STEPS = 30

_MIN_TIMED_CALLS = 30
# The interval around a median is this many standard errors wide on each side.
_MEDIAN_STANDARD_ERRORS = 3
# A busy router's own delays can explain a smaller difference.
_MIN_SLOWDOWN_S = 0.005


class Tally(NamedTuple):
    """A number of requests, and how many of them failed."""

    requests: int = 0
    errors: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.requests + other.requests, self.errors + other.errors)

    @property
    def rate(self) -> float:
        return self.errors / max(1, self.requests)


class Evidence:
    """An e-value against the claim that each trial is a hit with at most a given probability."""

    def __init__(self) -> None:
        self._log_ratios = [0.0] * len(_ODDS_RATIOS)

    def add(self, *, trials: int, hits: int, probability: float) -> None:
        for index, odds_ratio in enumerate(_ODDS_RATIOS):
            expected_gain = 1 - probability + probability * odds_ratio
            self._log_ratios[index] += hits * math.log(odds_ratio)
            self._log_ratios[index] -= trials * math.log(expected_gain)

    def is_conclusive(self, risk: float) -> bool:
        """True if the mean of the likelihood ratios has reached 1 / risk."""
        largest = max(self._log_ratios)  # Factored out, so that `exp` cannot overflow.
        scaled = [math.exp(log_ratio - largest) for log_ratio in self._log_ratios]
        log_mean = largest + math.log(sum(scaled) / len(scaled))
        return log_mean >= -math.log(risk)


class ErrorTest:
    """Both tests, for one deployment in one update."""

    def __init__(self, risk: float) -> None:
        self.old_beside = Tally()
        self.new_beside = Tally()
        """The requests of each version while both served."""
        self.new_alone = Tally()
        self._risk = risk
        self._evidence_beside = Evidence()

    def add_side_by_side(self, old: Tally, new: Tally, share: float) -> None:
        """Count a period in which the new version took at most `share` of the requests."""
        self.old_beside = self.old_beside.plus(old)
        self.new_beside = self.new_beside.plus(new)
        errors = old.errors + new.errors
        self._evidence_beside.add(trials=errors, hits=new.errors, probability=share)

    def add_alone(self, new: Tally) -> None:
        self.new_alone = self.new_alone.plus(new)

    def is_worse_side_by_side(self) -> bool:
        return self._evidence_beside.is_conclusive(self._risk / 2)

    def is_worse_than(self, history: Tally, *, running: int = 0) -> bool:
        """The test against history. The `running` requests count as successes.

        Errors often end sooner than successes, so the first requests to end are no fair sample.
        """
        new = self.new_alone.plus(Tally(requests=running))
        return is_clearly_worse(new, history, self._risk / 2)


def is_clearly_worse(new: Tally, history: Tally, risk: float) -> bool:
    """Whether `new` fails more often than `history` did. Never true if there is no history."""
    if not new.errors:
        return False
    evidence = Evidence()
    probability = tolerated_rate(history, risk / 2)
    evidence.add(trials=new.requests, hits=new.errors, probability=probability)
    return evidence.is_conclusive(risk / 2)


@lru_cache  # The controller asks at every pass, and a history seldom changes.
def tolerated_rate(history: Tally, risk: float) -> float:
    """An upper confidence bound (Chernoff's) on the true error rate, plus a margin."""
    if history.errors >= history.requests:
        return 1.0
    max_divergence = -math.log(risk) / history.requests
    low = history.rate
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if _divergence(history.rate, middle) < max_divergence:
            low = middle
        else:
            high = middle
    return min(1.0, high + _RATE_MARGIN)


def _divergence(observed: float, assumed: float) -> float:
    """The Kullback-Leibler divergence between two error rates, both below 1."""
    divergence = (1 - observed) * math.log((1 - observed) / (1 - assumed))
    if observed:
        divergence += observed * math.log(observed / assumed)
    return divergence


def median_interval(calls: int) -> tuple[float, float] | None:
    """The quantiles of a sample between which the true median lies. None for too small a sample.

    For example, with 100 calls these are the quantiles 0.35 and 0.65.
    """
    if calls < _MIN_TIMED_CALLS:
        return None
    half_width = _MEDIAN_STANDARD_ERRORS * 0.5 / math.sqrt(calls)
    return 0.5 - half_width, 0.5 + half_width


def is_clearly_slower(*, new_at_least_s: float, old_at_most_s: float, ratio: float) -> bool:
    """Whether the new median is above `ratio` times the old, given a confidence bound on each."""
    if new_at_least_s - old_at_most_s < _MIN_SLOWDOWN_S:
        return False
    return new_at_least_s > ratio * old_at_most_s
