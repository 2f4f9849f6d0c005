"""Statistics of calls that have ended: totals for /metrics, and recent figures for the status.

A deployment keeps them for all its calls, and each revision for the calls that its replicas took.
"""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from miniserve.controller.histogram import Histogram

_RECENT_SECONDS = 10


class Figures(NamedTuple):
    """The rates and durations of the calls that ended in some period."""

    rps: float = 0.0
    error_rps: float = 0.0
    p50_s: float | None = None
    p99_s: float | None = None


_NO_CALLS = Figures()


class _Second(NamedTuple):
    figures: Figures
    durations: Histogram


_EMPTY_SECOND = _Second(_NO_CALLS, Histogram())


class CallStats:
    """Counts calls by status and by duration, in total and for each of the last ten seconds."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.durations = Histogram()
        self._past_seconds: deque[_Second] = deque(maxlen=_RECENT_SECONDS)
        self._durations_this_second = Histogram()
        self._calls_this_second = 0
        self._errors_this_second = 0

    @property
    def errors(self) -> int:
        return count_errors(self.statuses)

    def add(self, statuses: Mapping[str, int], duration_counts: list[int], sum_s: float) -> None:
        self.statuses.update(statuses)
        self.durations.add(duration_counts, sum_s)
        self._durations_this_second.add(duration_counts, sum_s)
        self._calls_this_second += sum(statuses.values())
        self._errors_this_second += count_errors(statuses)

    def end_second(self, span_s: float) -> Figures:
        """Close the present second, which really lasted `span_s`, and return its figures."""
        durations = self._durations_this_second
        calls = self._calls_this_second
        if not calls:  # Keeps an idle controller cheap.
            self._past_seconds.append(_EMPTY_SECOND)
            return _NO_CALLS
        figures = Figures(
            rps=round(calls / span_s, 2),
            error_rps=round(self._errors_this_second / span_s, 2),
            p50_s=durations.quantile(0.5),
            p99_s=durations.quantile(0.99),
        )
        self._past_seconds.append(_Second(figures, durations))
        self._durations_this_second = Histogram()
        self._calls_this_second = 0
        self._errors_this_second = 0
        return figures

    def recent(self) -> Figures:
        """The figures of about the last ten seconds."""
        durations = Histogram()
        durations.add(self._durations_this_second.counts, self._durations_this_second.sum_s)
        rps = 0.0
        error_rps = 0.0
        for second in self._past_seconds:
            durations.add(second.durations.counts, second.durations.sum_s)
            rps += second.figures.rps
            error_rps += second.figures.error_rps
        seconds = max(1, len(self._past_seconds))
        return Figures(
            rps=round(rps / seconds, 2),
            error_rps=round(error_rps / seconds, 2),
            p50_s=durations.quantile(0.5),
            p99_s=durations.quantile(0.99),
        )


def count_errors(statuses: Mapping[str, int]) -> int:
    """How many calls failed through the service's fault: any 5xx, and 408 for a timeout."""
    return sum(count for status, count in statuses.items() if status >= "500" or status == "408")
