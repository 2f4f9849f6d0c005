"""Whether one replica is clearly worse than its siblings, which are those of the same version.

Routing sends different requests to different replicas, so their ordinary figures cannot be
compared. A replica that looks unwell is therefore only a suspect, and gets a randomized
`Comparison`: each call that routing chose it for goes to it with a known probability, the share,
and otherwise to a sibling. A call is bad if it fails, or in a comparison of speed if it is slow.

If the replicas are alike, a call's result says nothing about where it went, whatever the clients
send. The evidence is a likelihood ratio for guessing that from the result. It is an e-value, so by
Ville's inequality it ever reaches 1 / risk with a probability of at most `risk`. The risk shrinks
with each comparison that finds nothing, so that their sum stays bounded too.

`Screening` says when a comparison begins, `Probation` when an ejected replica returns, and
`ReplacementPace` when the controller replaces one. `routing/outliers.py` applies the first three.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

ERRORS = "errors"
SLOW = "slow"

MIN_SLOW_S = 0.01
"""A shorter call is never slow. The delays of a busy machine can explain it."""
SLOWDOWN = 3
"""A replica is an outlier only if it takes this many times as long as its siblings."""
ERROR_STREAK = 3
"""So many errors in a row begin a comparison, however recently one found nothing."""


def max_ejected(replicas: int) -> int:
    """How many of so many replicas may be ejected. Half, rounded down: 1 of 3, and 0 of 1."""
    return replicas // 2


# Comparing a suspect with its siblings.

# The alternatives: the fraction of bad calls at the suspect, and at its siblings.
_ALTERNATIVES = ((0.99, 0.01), (0.8, 0.2), (0.95, 0.5), (0.5, 0.02), (0.15, 0.005))
# Their prior probabilities. The first is the most urgent.
_PRIORS = (0.5, 0.15, 0.1, 0.15, 0.1)
# The risk of the first comparison. A replica that fails every call is ejected after about eight.
_FIRST_RISK = 1e-3
# Comparisons that found nothing are forgotten after this long without another.
_FORGET_ALIKE_S = 600
# With this little evidence left, the comparison ends.
_ALIKE_EVIDENCE = 0.1
# An even share gives the most evidence for each call, and a smaller one the most for each bad call.
# Errors are urgent, so their share is even for a second, in which busy traffic decides, and
# after that for as long as the evidence is weak.
_EVEN_SHARE = 1 / 2
_EVEN_SHARE_S = 1.0
_PROBABLE_EVIDENCE = 4
_SMALL_SHARE = 1 / 8
# When the evidence suffices and the verdict is still open, the suspect is mostly left alone.
_MIN_SHARE = 1 / 30
# A verdict needs so many bad calls at the suspect, and so many good ones at its siblings.
_MIN_CALLS = 3
# So many good calls in a row clear a suspect. One that fails a fifth of its calls has a chance of
# 1% to do that. A slow one is slow in most calls.
_GOOD_STREAK = {ERRORS: 20, SLOW: 6}
# Siblings with so many bad calls, and at least this fraction, are no better than any suspect.
_HOPELESS_BAD_CALLS = 2
_HOPELESS_FRACTION = 0.7
# Bounds a comparison of replicas whose difference is too small for either verdict.
_MAX_CALLS = 2000
# Logarithms need a time above zero.
_MIN_TIME_S = 1e-4


class Verdict(Enum):
    OPEN = auto()
    ALIKE = auto()
    OUTLIER = auto()


@dataclass
class Arm:
    """The calls of a comparison that ended at the suspect, or those that ended at its siblings."""

    calls: int = 0
    bad: int = 0
    good_streak: int = 0
    _log_times: float = 0.0

    def add(self, is_bad: bool, service_s: float) -> None:
        self.calls += 1
        self._log_times += math.log(max(service_s, _MIN_TIME_S))
        if is_bad:
            self.bad += 1
            self.good_streak = 0
        else:
            self.good_streak += 1

    @property
    def typical_s(self) -> float:
        """The geometric mean of the times, which a few long requests move little."""
        return math.exp(self._log_times / self.calls)


class Comparison:
    """A sequential test of one suspect. A call is slow if it takes longer than `slow_s`."""

    def __init__(self, cause: str, risk: float, now: float, slow_s: float = math.inf) -> None:
        self.cause = cause
        self.slow_s = slow_s
        self.suspect = Arm()
        self.siblings = Arm()
        self._needed_evidence = 1 / risk
        self._began_at = now
        self._ratios = list(_PRIORS)
        """The likelihood ratio of each alternative, times its prior."""
        self._evidence = 1.0

    def share(self, now: float) -> float:
        """The probability with which the next call should go to the suspect."""
        if self._evidence >= self._needed_evidence:
            return _MIN_SHARE
        is_early = self._evidence < _PROBABLE_EVIDENCE or now - self._began_at < _EVEN_SHARE_S
        if self.cause == ERRORS and is_early:
            return _EVEN_SHARE
        return _SMALL_SHARE

    def add(self, draw: "Draw", is_bad: bool, service_s: float) -> None:
        """Count a drawn call that has ended."""
        arm = self.suspect if draw.is_for_suspect else self.siblings
        arm.add(is_bad, draw.own_time_s(service_s))
        for index, (if_suspect, if_sibling) in enumerate(_ALTERNATIVES):
            if not is_bad:
                if_suspect = 1 - if_suspect
                if_sibling = 1 - if_sibling
            overall = draw.share * if_suspect + (1 - draw.share) * if_sibling
            observed = if_suspect if draw.is_for_suspect else if_sibling
            self._ratios[index] *= observed / overall
        self._evidence = sum(self._ratios)

    def verdict(self) -> Verdict:
        if self._is_outlier():
            return Verdict.OUTLIER
        if self._is_futile():
            return Verdict.ALIKE
        return Verdict.OPEN

    def describe(self) -> str:
        """The figures behind a verdict of OUTLIER."""
        suspect = self.suspect
        siblings = self.siblings
        if self.cause == ERRORS:
            return (
                f"it failed {suspect.bad} of {suspect.calls} calls, "
                f"while other replicas failed {siblings.bad} of {siblings.calls}"
            )
        return (
            f"it took {suspect.typical_s * 1000:.0f} ms a call in {suspect.calls} calls, "
            f"while other replicas took {siblings.typical_s * 1000:.0f} ms in {siblings.calls}"
        )

    def _is_outlier(self) -> bool:
        if self._evidence < self._needed_evidence:
            return False
        if self.suspect.bad < _MIN_CALLS or self.siblings.calls - self.siblings.bad < _MIN_CALLS:
            return False
        if self.cause == ERRORS:
            return True
        return self.suspect.typical_s >= max(MIN_SLOW_S, SLOWDOWN * self.siblings.typical_s)

    def _is_futile(self) -> bool:
        siblings = self.siblings
        if siblings.bad >= max(_HOPELESS_BAD_CALLS, _HOPELESS_FRACTION * siblings.calls):
            return True
        return (
            self._evidence < _ALIKE_EVIDENCE
            or self.suspect.good_streak >= _GOOD_STREAK[self.cause]
            or self.suspect.calls + siblings.calls >= _MAX_CALLS
        )


@dataclass
class Draw:
    """A call's part in a comparison, or in the probation that follows it."""

    comparison: Comparison
    suspect_id: str
    share: float
    """The probability with which the call was to go to the suspect. It is 1 for a probe."""
    is_for_suspect: bool = False
    own_calls: int = 1
    other_calls: int = 0
    """The calls at the suspect when this one began: this router's, and those of other routers."""

    def own_time_s(self, service_s: float) -> float:
        """The least that the call would have taken without the calls of other routers."""
        return service_s * self.own_calls / (self.own_calls + self.other_calls)


class RiskBudget:
    """The risk of a deployment's next comparison. The n-th gets the first one's, divided by n²."""

    def __init__(self) -> None:
        self._alike_count = 0
        self._alike_at = -math.inf

    def risk(self, now: float) -> float:
        if now - self._alike_at > _FORGET_ALIKE_S:
            self._alike_count = 0
        return _FIRST_RISK / (self._alike_count + 1) ** 2

    def on_alike(self, now: float) -> None:
        self._alike_count += 1
        self._alike_at = now


# When to compare.

# A replica's present speed is the median of so many calls, so one long request does not change it.
_RECENT_CALLS = 3
# After a comparison that found nothing, the next waits for both of these. They double each time,
# up to 160 calls and 32 s. About two calls then go to a sibling, which is 1% of them.
_FIRST_PAUSE_CALLS = 10
_FIRST_PAUSE_S = 2.0
_MAX_PAUSE_DOUBLINGS = 4
# A replica is warming up until it has served for both of these.
_WARM_UP_CALLS = 30
_WARM_UP_S = 15.0


class _Pause:
    """An exponential backoff, counted in seconds and in a replica's calls.

    The time that the calls would usually take counts in their place, so a replica that has turned
    ten times slower ends its pause after a tenth of them.
    """

    def __init__(self) -> None:
        self._doublings = 0
        self._until = -math.inf
        self._until_calls = 0
        self._until_busy_s = 0.0

    def is_over(self, replica: "Screening", now: float) -> bool:
        has_served = replica.calls >= self._until_calls or replica.busy_s > self._until_busy_s
        return has_served and now >= self._until

    def begin(self, replica: "Screening", now: float) -> None:
        calls = _FIRST_PAUSE_CALLS * 2**self._doublings
        self._until = now + _FIRST_PAUSE_S * 2**self._doublings
        self._until_calls = replica.calls + calls
        self._until_busy_s = replica.busy_s + calls * replica.busy_s / replica.calls
        self._doublings = min(self._doublings + 1, _MAX_PAUSE_DOUBLINGS)


class Screening:
    """One replica's recent calls at one router, and whether they make it a suspect."""

    def __init__(self) -> None:
        # The router updates the first four itself, because it does so for every call.
        self.calls = 0
        """The calls that have ended at the replica."""
        self.busy_s = 0.0
        """The sum of their times."""
        self.first_call_at = math.inf
        self.times: deque[float] = deque(maxlen=_RECENT_CALLS)
        self.speed_checks = 0
        self._errors_in_a_row = 0
        self._calls_at_last_error = 0
        self._checked_s = math.inf
        """Its time for a call when the last comparison of its speed began."""
        self._pauses = {ERRORS: _Pause(), SLOW: _Pause()}

    @property
    def error_streak(self) -> int:
        """How many of its latest calls have failed in a row."""
        if self._calls_at_last_error == self.calls:
            return self._errors_in_a_row
        return 0

    @property
    def recent_s(self) -> float:
        """Its present time for a call. Zero if it has had none."""
        return statistics.median_low(self.times or [0.0])

    def on_error(self) -> None:
        """Note that the call which was last counted in `calls` has failed."""
        if self._calls_at_last_error != self.calls - 1:
            self._errors_in_a_row = 0
        self._errors_in_a_row += 1
        self._calls_at_last_error = self.calls

    def is_suspect_after_error(self, now: float) -> bool:
        return self.error_streak >= ERROR_STREAK or self._pauses[ERRORS].is_over(self, now)

    def is_suspect_for_speed(self, now: float) -> bool:
        """True if it is time for a check, or if the replica has become much slower than it was."""
        if len(self.times) < _RECENT_CALLS or min(self.times) < MIN_SLOW_S:
            return False
        has_slowed = self.recent_s > SLOWDOWN * self._checked_s
        return has_slowed or self._pauses[SLOW].is_over(self, now)

    def begin_speed_check(self) -> float:
        """Return the time above which a call is slow in the comparison."""
        self.speed_checks += 1
        self._checked_s = self.recent_s
        return max(MIN_SLOW_S, self._checked_s / SLOWDOWN)

    def is_colder_than(self, other: "Screening", now: float) -> bool:
        """True if it is warming up, and the other replica has had a head start."""
        is_warm = self.calls >= _WARM_UP_CALLS and now - self.first_call_at >= _WARM_UP_S
        has_head_start = other.first_call_at < self.first_call_at and other.calls > self.calls
        return has_head_start and not is_warm

    def on_alike(self, cause: str, now: float) -> None:
        self._pauses[cause].begin(self, now)


# After an ejection.

# The wait for a probe doubles after each that fails, since a probe is a client's request.
_FIRST_PROBE_S = 5.0
_MAX_PROBE_S = 60.0
# A replica that was bad in every call returns after so many good probes in a row. One that was bad
# in a fifth of them needs five times as many. Either has a chance of under 5% to pass by luck.
_GOOD_PROBES = 3


class Probation:
    """An ejected replica's probes. After a good one, the next is due at once."""

    def __init__(self, comparison: Comparison, now: float) -> None:
        self.comparison = comparison
        self.probe_at = now + _FIRST_PROBE_S
        self._wait_s = _FIRST_PROBE_S
        self._needed = math.ceil(_GOOD_PROBES * comparison.suspect.calls / comparison.suspect.bad)
        self._good_streak = 0

    @property
    def is_passed(self) -> bool:
        return self._good_streak >= self._needed

    def on_probe_sent(self, now: float) -> None:
        """Schedule the next probe as if this one were bad, since it may never end."""
        self._wait_s = min(2 * self._wait_s, _MAX_PROBE_S)
        self.probe_at = now + self._wait_s

    def add(self, is_bad: bool, now: float) -> None:
        if is_bad:
            self._good_streak = 0
        else:
            self._good_streak += 1
            self.probe_at = now


# A replica that fails is replaced before its first probe, which would probably fail a request. A
# slow one gets two probes first, because the cause is often its machine, and passes.
_REPLACE_AFTER_S = {ERRORS: 2.0, SLOW: 30.0}
# The pause after a replacement doubles each time, and starts again once there has been none for
# twice the longest pause. So a fault that returns in each successor costs six replicas an hour.
_FIRST_REPLACEMENT_PAUSE_S = 10.0
_MAX_REPLACEMENT_PAUSE_S = 600.0


class ReplacementPace:
    """The limit on how often one deployment's ejected replicas are replaced."""

    def __init__(self) -> None:
        self._replaced_at = -math.inf
        self._pause_s = 0.0

    def is_due(self, cause: str, ejected_at: float, now: float) -> bool:
        wait_s = _REPLACE_AFTER_S.get(cause, _REPLACE_AFTER_S[SLOW])
        return now >= max(ejected_at + wait_s, self._replaced_at + self._pause_s)

    def on_replaced(self, now: float) -> None:
        if now - self._replaced_at > 2 * _MAX_REPLACEMENT_PAUSE_S:
            self._pause_s = _FIRST_REPLACEMENT_PAUSE_S
        else:
            self._pause_s = min(2 * self._pause_s, _MAX_REPLACEMENT_PAUSE_S)
        self._replaced_at = now
