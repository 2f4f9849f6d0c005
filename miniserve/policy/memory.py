"""Whether a replica that is over its memory limit should be replaced.

Normally it should. But a replacement only helps if a fresh replica needs less than the limit.
Otherwise each successor would be replaced in turn. There are two signs of a limit that is too low:

- The replica is over it when it becomes ready.
- Several generations of replicas have passed it soon after their first call, as when a handler
  loads a model on first use. The next one that does so gets a short time to stop growing.

The size of such a replica is taken as its need. It is kept until it has grown well beyond that, so
a leak is still bounded.
"""

from dataclasses import dataclass

EARLY_S = 60
"""A replica that passes the limit this soon after its first call may simply need that much."""
EARLY_GENERATIONS = 3
"""One or two early replacements in a row can come from a few unusually large requests."""
SETTLE_S = 10
"""Long enough to load most models. A real leak goes on unchecked for this long."""
GROWTH_OVER_NEED = 1.25
"""Leaves room for the buffers of running calls."""


@dataclass
class Lineage:
    """What the replicas of one deployment learn from their predecessors, under one limit."""

    early_generations: int = 0
    """How many generations in a row have been replaced early."""


class MemoryBudget:
    """Judges the measured sizes of one replica against one limit. All sizes are in bytes."""

    def __init__(self, limit: int, lineage: Lineage, now: float) -> None:
        self.limit = limit
        self.need: int | None = None
        """Set if the limit is too low for a fresh replica."""
        self.is_exceeded = False
        """True if the replica should be replaced. This is final."""
        self._lineage = lineage
        self._early_generations = lineage.early_generations
        """As at the start, so that replicas which run side by side count as one generation."""
        self._early_until = now + EARLY_S
        self._settled_at: float | None = None

    @property
    def allowed(self) -> float:
        """The size above which the replica is replaced."""
        if self.need is None:
            return self.limit
        return GROWTH_OVER_NEED * self.need

    def on_ready(self, size: int) -> None:
        if size > self.limit:
            self.need = size

    def on_first_call(self, now: float) -> None:
        self._early_until = now + EARLY_S

    def on_size(self, size: int, now: float) -> None:
        if self.is_exceeded:
            return
        if size <= self.allowed:
            self._settled_at = None
        elif self.need is not None:
            self.is_exceeded = True
        elif self._settled_at is not None:
            if now >= self._settled_at:
                self.need = size
        elif now > self._early_until:
            self.is_exceeded = True
            self._lineage.early_generations = 0
        elif self._early_generations < EARLY_GENERATIONS:
            self.is_exceeded = True
            generations = max(self._lineage.early_generations, self._early_generations + 1)
            self._lineage.early_generations = generations
        else:
            self._settled_at = now + SETTLE_S
