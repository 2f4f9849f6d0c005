"""A histogram of durations, with the buckets that routers count into."""

from dataclasses import dataclass, field
from itertools import zip_longest

from miniserve.wire.messages import LATENCY_BUCKETS


def _empty_counts() -> list[int]:
    return [0] * (len(LATENCY_BUCKETS) + 1)


@dataclass
class Histogram:
    """How many durations fell into each bucket, and their sum."""

    counts: list[int] = field(default_factory=_empty_counts)
    """A count for each upper bound in LATENCY_BUCKETS, and a last one for longer durations."""
    sum_s: float = 0.0

    def add(self, counts: list[int], sum_s: float) -> None:
        pairs = zip_longest(self.counts, counts, fillvalue=0)
        self.counts = [present + added for present, added in pairs]
        self.sum_s += sum_s

    def quantile(self, share: float) -> float | None:
        """Estimate a quantile by linear interpolation in its bucket. None if there is no data."""
        rank = share * sum(self.counts)
        if not rank:
            return None
        low = 0.0
        for count, high in zip(self.counts, LATENCY_BUCKETS, strict=False):
            if rank <= count:
                return round(low + (high - low) * rank / count, 6)
            rank -= count
            low = high
        return low
