"""What a load test measured, and its summary."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from hdrh.histogram import HdrHistogram

from miniserve.tools.load.tokens import TokenStream

_MAX_MICROSECONDS = 86400 * 10**6
_SIGNIFICANT_DIGITS = 3
_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}

# The generator warns when its lag passes either limit. They are percentiles, because a single stall
# on a busy machine does not distort the results.
_MAX_LAG_P90_S = 0.01
_MAX_LAG_P99_S = 0.1
# It also warns when it used this share of a CPU, unless the run was too short to tell.
_MAX_CPU_SHARE = 0.9
_MIN_CPU_S = 0.5


class Distribution:
    """A distribution of times to three significant digits, in constant memory."""

    def __init__(self) -> None:
        self._histogram = HdrHistogram(1, _MAX_MICROSECONDS, _SIGNIFICANT_DIGITS)

    def add(self, seconds: float) -> None:
        self._histogram.record_value(min(int(seconds * 1e6), _MAX_MICROSECONDS))

    def percentiles(self) -> dict[str, float | None]:
        """Seconds by the name of each percentile. All are None if nothing was added."""
        if self._histogram.get_total_count() == 0:
            return dict.fromkeys(_PERCENTILES)
        microseconds = self._histogram.get_percentile_to_value_dict(list(_PERCENTILES.values()))
        return {name: microseconds[rank] / 1e6 for name, rank in _PERCENTILES.items()}


class Sample(NamedTuple):
    """One interval of the run, which ends at `time_s`."""

    time_s: float
    # Requests a second during the interval.
    sent: float
    succeeded: float
    failed: float
    # The latency, in seconds, of the requests that ended during the interval.
    p50: float | None
    p99: float | None
    # Counts at the end of the interval.
    in_flight: int
    replicas: int | None


class _Totals(NamedTuple):
    """Counts from the start of the run until `time_s`."""

    time_s: float = 0.0
    sent: int = 0
    succeeded: int = 0
    failed: int = 0


@dataclass
class Results:
    """The measurements of one run. The generator updates them as it goes."""

    sent: int = 0
    ended: int = 0
    statuses: Counter[int] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    """By kind, such as "HTTP 503" or "timeout"."""
    latency: Distribution = field(default_factory=Distribution)
    each_latency: list[tuple[float, float]] | None = None
    """If it is a list, it gets when each request was due, and its latency."""
    first_byte: Distribution = field(default_factory=Distribution)
    tokens: int = 0
    first_token: Distribution = field(default_factory=Distribution)
    between_tokens: Distribution = field(default_factory=Distribution)
    lag: Distribution = field(default_factory=Distribution)
    """How late the generator itself was."""
    samples: list[Sample] = field(default_factory=list)
    replicas: int | None = None
    """The running replicas behind the URL, if they are known."""
    elapsed_s: float = 0.0
    cpu_s: float = 0.0
    interrupted: bool = False
    warnings: list[str] = field(default_factory=list)
    _interval_latencies: list[float] = field(default_factory=list)
    _interval_start: _Totals = field(default_factory=_Totals)

    @property
    def in_flight(self) -> int:
        return self.sent - self.ended

    def add_latency(self, sent_at: float, seconds: float) -> None:
        if self.each_latency is not None:
            self.each_latency.append((sent_at, seconds))
        self.latency.add(seconds)
        self._interval_latencies.append(seconds)

    def add_tokens(self, stream: TokenStream, sent_at: float) -> None:
        if not stream.times:
            return
        self.tokens += stream.count
        self.first_token.add(stream.times[0] - sent_at)
        for earlier, later in pairwise(stream.times):
            self.between_tokens.add(later - earlier)

    def add_warning(self, text: str) -> None:
        """Add a warning for the report, unless it is there already."""
        if text not in self.warnings:
            self.warnings.append(text)

    def take_sample(self, now: float) -> None:
        """End the current interval, add it to `samples`, and begin the next."""
        failed = self.errors.total()
        start = self._interval_start
        end = _Totals(time_s=now, sent=self.sent, succeeded=self.ended - failed, failed=failed)
        seconds = end.time_s - start.time_s
        latencies = sorted(self._interval_latencies)
        sample = Sample(
            time_s=now,
            sent=(end.sent - start.sent) / seconds,
            succeeded=(end.succeeded - start.succeeded) / seconds,
            failed=(end.failed - start.failed) / seconds,
            p50=_quantile(latencies, 0.5),
            p99=_quantile(latencies, 0.99),
            in_flight=self.in_flight,
            replicas=self.replicas,
        )
        self.samples.append(sample)
        self._interval_start = end
        self._interval_latencies = []

    def summary(self) -> dict[str, Any]:
        """The report that `--json` prints."""
        lag = self.lag.percentiles()
        return {
            "requests": self.ended,
            "errors": self.errors.total(),
            "error_rate": self.errors.total() / max(1, self.ended),
            "rps": round(self.ended / self.elapsed_s, 2),
            "duration_s": round(self.elapsed_s, 3),
            "statuses": {str(status): count for status, count in sorted(self.statuses.items())},
            "errors_by_kind": dict(self.errors.most_common()),
            "latency_s": self.latency.percentiles(),
            "ttfb_s": self.first_byte.percentiles(),
            **self._token_figures(),
            "generator_lag_s": lag,
            "interrupted": self.interrupted,
            "warnings": self.warnings + self._overload_warnings(lag),
        }

    def _token_figures(self) -> dict[str, Any]:
        if not self.tokens:
            return {}
        return {
            "tokens": self.tokens,
            "tokens_per_s": round(self.tokens / self.elapsed_s, 2),
            "ttft_s": self.first_token.percentiles(),
            "between_tokens_s": self.between_tokens.percentiles(),
        }

    def _overload_warnings(self, lag: dict[str, float | None]) -> list[str]:
        """A warning if the generator, and not the server, limited the run."""
        prefix = "The load generator could not keep up, so the figures understate the server"
        if (lag["p90"] or 0) > _MAX_LAG_P90_S or (lag["p99"] or 0) > _MAX_LAG_P99_S:
            return [f"{prefix}: it ran up to {lag['max']:.3f} s late."]
        cpu_limit_s = _MAX_CPU_SHARE * self.elapsed_s
        if cpu_limit_s > _MIN_CPU_S and self.cpu_s > cpu_limit_s:
            return [f"{prefix}: it used a whole CPU."]
        return []


def _quantile(sorted_values: list[float], fraction: float) -> float | None:
    if not sorted_values:
        return None
    return sorted_values[int(len(sorted_values) * fraction)]
