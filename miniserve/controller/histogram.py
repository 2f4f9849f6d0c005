"""A histogram of durations."""

from dataclasses import dataclass, field
from itertools import zip_longest

from miniserve.wire.messages import LATENCY_BUCKETS


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    sum_s: float = 0.0

    def add(self, counts: list[int], sum_s: float) -> None:
        self.counts = [a + b for a, b in zip_longest(self.counts, counts, fillvalue=0)]
        self.sum_s += sum_s

    def quantile(self, share: float) -> float | None:
        """An estimate, by a straight line across the bucket that it falls in."""
        rank, low = share * sum(self.counts), 0.0
        if not rank:
            return None
        for count, high in zip(self.counts, LATENCY_BUCKETS, strict=False):
            if rank <= count:
                return round(low + (high - low) * rank / count, 6)
            rank, low = rank - count, high
        return low
