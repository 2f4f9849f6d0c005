"""What one simulation finds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from miniserve.tools.simulate.nodes import NodeUsage


@dataclass
class Result:
    """The cost and the waits of a run. Times are seconds since the first arrival."""

    late_s: float
    """A request that waited longer than this was late."""
    waits: list[float | None] = field(default_factory=list)
    """Each request's wait in the queue and for a batch, or None if the request was refused."""
    latencies: list[float | None] = field(default_factory=list)
    """Each request's time from its arrival to its answer, or None if it got no answer."""
    timeline: list[tuple[float, int]] = field(default_factory=list)
    """The time and the new target of each change."""
    reasons: list[str] = field(default_factory=list)
    """The reason for each entry of the timeline."""
    duration_s: float = 0.0
    replica_seconds: float = 0.0
    """The total time for which replicas were starting, ready or draining."""
    starts: int = 0
    cut_off: int = 0
    """Requests that were still running when their replica reached `graceful_shutdown_timeout_s`."""
    abandoned: int = 0
    """Requests whose client gave up, in the queue or at a replica."""
    nodes: NodeUsage | None = None

    @property
    def cost(self) -> float:
        """Node-seconds if there are nodes to pay for, and otherwise replica-seconds."""
        return self.nodes.seconds if self.nodes else self.replica_seconds

    @property
    def late_fraction(self) -> float:
        late = sum(1 for wait in self.waits if wait is not None and wait > self.late_s)
        return late / len(self.waits)


def quantile(sorted_values: Sequence[float], share: float) -> float:
    if not sorted_values:
        return 0.0  # Every request was refused.
    rank = math.ceil(share * len(sorted_values))
    return round(sorted_values[rank - 1], 6)
