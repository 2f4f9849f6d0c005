"""What tuned settings must achieve."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from miniserve.tools.simulate.result import Result, quantile

# A live deployment differs a little from its simulation, and the cheapest settings are those
# nearest to the limit. So they may use only this share of the time that is left for waiting.
_USABLE_SLACK = 0.8


class Figures(NamedTuple):
    """Of some requests of a run. One that got no answer counts as late, and as infinitely slow."""

    requests: int
    late_fraction: float
    p99_s: float

    @classmethod
    def of(cls, result: Result, first: int = 0) -> "Figures":
        latencies = [math.inf if one is None else one for one in result.latencies[first:]]
        pairs = zip(result.waits[first:], latencies, strict=True)
        late = sum(latency == math.inf or (wait or 0) > result.late_s for wait, latency in pairs)
        return cls(len(latencies), late / len(latencies), quantile(sorted(latencies), 0.99))


class Goal(NamedTuple):
    max_late: float | None
    max_p99_s: float | None

    def is_met(self, figures: Figures) -> bool:
        is_too_late = self.max_late is not None and figures.late_fraction > self.max_late
        is_too_slow = self.max_p99_s is not None and figures.p99_s > self.max_p99_s
        return not (is_too_late or is_too_slow)

    def slack_s(self, durations: Sequence[float]) -> float:
        """The time that the limit on p99 leaves for waiting. It may be negative."""
        assert self.max_p99_s is not None
        return self.max_p99_s - quantile(sorted(durations), 0.99)

    def with_margin(self, durations: Sequence[float]) -> "Goal":
        if self.max_p99_s is None:
            return self
        margin_s = (1 - _USABLE_SLACK) * max(0, self.slack_s(durations))
        return self._replace(max_p99_s=self.max_p99_s - margin_s)
