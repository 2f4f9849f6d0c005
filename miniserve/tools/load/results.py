"""What a load test measured, and its summary."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hdrh.histogram import HdrHistogram

_MOST_MICROSECONDS = 86400 * 10**6


class Spread:
    """A distribution of times to three digits, in constant memory."""

    def __init__(self) -> None:
        self._histogram = HdrHistogram(1, _MOST_MICROSECONDS, 3)

    def add(self, seconds: float) -> None:
        self._histogram.record_value(min(int(seconds * 1e6), _MOST_MICROSECONDS))

    def percentiles(self) -> dict[str, float | None]:
        ranks = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
        if not self._histogram.get_total_count():
            return dict.fromkeys(ranks)
        found = self._histogram.get_percentile_to_value_dict([*ranks.values()])
        return {name: found[rank] / 1e6 for name, rank in ranks.items()}


class Sample(NamedTuple):
    """One interval of the run, up to `time_s`. Counts are a second."""

    time_s: float
    sent: float
    succeeded: float
    failed: float
    in_flight: int
    p50: float | None
    p99: float | None
    replicas: int | None


@dataclass
class Results:
    sent: int = 0
    ended: int = 0
    statuses: Counter[int] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    latency: Spread = field(default_factory=Spread)
    first_byte: Spread = field(default_factory=Spread)
    lag: Spread = field(default_factory=Spread)
    """How late the generator itself was."""
    samples: list[Sample] = field(default_factory=list)
    replicas: int | None = None
    elapsed_s: float = 0.0
    cpu_s: float = 0.0
    interrupted: bool = False
    warnings: list[str] = field(default_factory=list)
    _recent: list[float] = field(default_factory=list)
    _sampled: tuple[float, int, int, int] = (0.0, 0, 0, 0)

    def add_latency(self, seconds: float) -> None:
        self.latency.add(seconds)
        self._recent.append(seconds)

    def sample(self, now: float) -> None:
        """Close the present interval."""
        failed = self.errors.total()
        totals = (now, self.sent, self.ended - failed, failed)
        seconds, *counts = (new - old for new, old in zip(totals, self._sampled, strict=True))
        sent, good, bad = (count / seconds for count in counts)
        recent, self._recent, self._sampled = sorted(self._recent), [], totals
        p50, p99 = (recent[int(len(recent) * rank)] if recent else None for rank in (0.5, 0.99))
        self.samples.append(
            Sample(now, sent, good, bad, self.sent - self.ended, p50, p99, self.replicas)
        )

    def summary(self) -> dict[str, Any]:
        """The report that `--json` prints."""
        lag, warnings = self.lag.percentiles(), [*self.warnings]
        behind = "The load generator could not keep up, so the figures understate the server"
        # One stall on a busy machine is not worth a warning. A habit of them is.
        if (lag["p90"] or 0) > 0.01 or (lag["p99"] or 0) > 0.1:
            warnings.append(f"{behind}: it ran up to {lag['max']:.3f} s late.")
        elif self.cpu_s > 0.9 * self.elapsed_s > 0.5:
            warnings.append(f"{behind}: it used a whole CPU.")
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
            "generator_lag_s": lag,
            "interrupted": self.interrupted,
            "warnings": warnings,
        }
