"""Whether a deployment is failing or shedding, from how its recent calls ended.

A problem begins when enough calls end badly, both in number and as a share of all. It then lasts
until that share has halved, so that a rate near the threshold does not switch it on and off.
"""

from collections import deque
from dataclasses import dataclass, fields

WINDOW_S = 10
"""The same period as the rates in the status."""

# One or two bad calls are an incident, and not a state of the deployment.
_MIN_CALLS = 3
# Few services promise less than 99%.
_MIN_FAILED_SHARE = 0.01
# Some clients always leave, for reasons of their own.
_MIN_ABANDONED_SHARE = 0.05
# A caller may cancel many calls on purpose, such as the slower one of each hedged pair.
_MIN_UNANSWERED_SHARE = 0.9
# With little traffic a window holds too few calls, so failures in a row count for this long.
_STREAK_S = 60


@dataclass
class Outcomes:
    """Counts of calls that have ended. A call is in `ended`, and in at most one of the others."""

    ended: int = 0
    failed: int = 0
    """With a 5xx answer, an exception, or a timeout that the queue did not cause."""
    shed: int = 0
    """Refused by the queue."""
    abandoned: int = 0
    """Given up in the queue, or after a long wait in it."""
    unanswered: int = 0
    """Given up by the client while a replica ran them, before any of the answer."""

    def add(self, other: "Outcomes", sign: int = 1) -> None:
        for field in fields(self):
            total = getattr(self, field.name) + sign * getattr(other, field.name)
            setattr(self, field.name, total)


class RecentOutcomes:
    """The outcomes of one deployment's calls in the last WINDOW_S, and what they amount to."""

    def __init__(self) -> None:
        self._reports: deque[tuple[float, Outcomes]] = deque()
        self._window = Outcomes()
        self._streak = 0
        """How many of the latest calls have all failed."""
        self._streak_at = 0.0
        """When the last of those failed."""

    @property
    def is_empty(self) -> bool:
        return not self._reports and not self._streak

    def add(self, outcomes: Outcomes, now: float) -> None:
        if not outcomes.ended:
            return
        self._reports.append((now, outcomes))
        self._window.add(outcomes)
        if outcomes.failed == outcomes.ended:
            self._streak += outcomes.failed
            self._streak_at = now
        else:
            self._streak = 0

    def end_streak(self) -> None:
        """The deployment has changed, so its earlier failures say nothing about its next call."""
        self._streak = 0

    def expire(self, now: float) -> None:
        while self._reports and self._reports[0][0] <= now - WINDOW_S:
            _, outcomes = self._reports.popleft()
            self._window.add(outcomes, sign=-1)
        if now - self._streak_at >= _STREAK_S:
            self._streak = 0

    def describe_failing(self, *, has_begun: bool) -> str | None:
        """A sentence with the figures, or None if the deployment is not failing."""
        window = self._window
        calls = f"of {window.ended:,} calls in the last {WINDOW_S} s"
        if self._exceeds(window.failed, _MIN_FAILED_SHARE, has_begun):
            return f"{window.failed:,} {calls} failed."
        if self._streak >= _MIN_CALLS:
            return f"The last {self._streak:,} calls all failed."
        if self._exceeds(window.unanswered, _MIN_UNANSWERED_SHARE, has_begun):
            return f"The clients of {window.unanswered:,} {calls} left without an answer."
        return None

    def describe_shedding(self, *, has_begun: bool) -> str | None:
        """A sentence with the figures, or None if the deployment keeps up with its calls."""
        window = self._window
        if not window.shed and not self._exceeds(window.abandoned, _MIN_ABANDONED_SHARE, has_begun):
            return None
        return (
            f"Of {window.ended:,} calls in the last {WINDOW_S} s, the queue refused"
            f" {window.shed:,}, and {window.abandoned:,} gave up waiting."
        )

    def _exceeds(self, count: int, min_share: float, has_begun: bool) -> bool:
        if has_begun:
            return count > 0 and count >= self._window.ended * min_share / 2
        return count >= _MIN_CALLS and count >= self._window.ended * min_share
