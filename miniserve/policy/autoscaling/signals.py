"""The inputs and the output of an autoscaling decision.

The caller gives the autoscaler a `Sample` of the traffic and the `ReplicaCapacity`. The autoscaler
passes both to a policy as a `Moment`, and returns a `Decision` if the replica count should change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

TICK_S = 0.25
"""How often routers report, and policies decide, while a deployment has traffic.

A shorter tick would react sooner to a burst, and cost more control messages.
"""


class BatchTotals(NamedTuple):
    """Sums over some finished batches of one `@serve.batch` function."""

    batches: float = 0
    calls: float = 0
    seconds: float = 0
    squared_calls: float = 0
    """The sum of each batch's size, squared."""
    call_seconds: float = 0
    """The sum of each batch's size times its duration."""
    longest_wait_s: float = 0
    """The longest that a batch which was due had to wait for another to end."""
    at_once: float = 1
    """`max_concurrent_batches`."""

    @classmethod
    def of_batch(cls, size: int, seconds: float, wait_s: float, at_once: int) -> "BatchTotals":
        return cls(1, size, seconds, size * size, size * seconds, wait_s, at_once)

    def plus(self, earlier: "BatchTotals", weight: float = 1) -> "BatchTotals":
        """Add earlier batches, of which each counts as `weight` batches."""
        return BatchTotals(
            self.batches + weight * earlier.batches,
            self.calls + weight * earlier.calls,
            self.seconds + weight * earlier.seconds,
            self.squared_calls + weight * earlier.squared_calls,
            self.call_seconds + weight * earlier.call_seconds,
            max(self.longest_wait_s, earlier.longest_wait_s),
            self.at_once,
        )


class CalleeLoad(NamedTuple):
    """The calls that a deployment's replicas make to another deployment."""

    in_flight: int = 0
    ended: int = 0
    """The calls that ended in any way, also in the queue."""
    slots: int = 0
    """Of all the callee's ready replicas."""
    is_full: bool = False
    """True if all those slots are busy, and the callee will get no more."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A deployment's traffic over all its routers, in the interval since the previous sample."""

    mean: float = 0.0
    """Requests in flight, averaged over the interval."""
    peak: int = 0
    """The most requests in flight during the interval."""
    running: int = 0
    """Requests at a replica, at the end of the interval."""
    queued: int = 0
    """Requests that wait for a slot, at the end of the interval."""
    arrivals: int = 0
    """New requests, including those that a router failed because its queue was full."""
    completed: int = 0
    """Requests that ended at a replica."""
    service_s: float = 0.0
    """The total time that the completed requests spent at replicas."""
    oldest_s: float = 0.0
    """How long the oldest running request has been at its replica."""
    cpu: float = 0.0
    """The total cores that the ready replicas use. The figure lags by up to half a second."""
    unserved: int = 0
    """Requests that were shed, or abandoned after waiting in the queue."""
    batches: Mapping[str, BatchTotals] = field(default_factory=dict)
    """The batches that ended, by function."""
    callees: Mapping[str, CalleeLoad] = field(default_factory=dict)
    """By the callee's name."""
    missing: int = 0
    """The unserved requests that would still be running, had there been slots for them.

    The autoscaler works this out, and also adds them to `mean` and `peak`.
    """

    @property
    def in_flight(self) -> int:
        return self.running + self.queued

    @property
    def demand(self) -> int:
        """The requests that could use a slot now."""
        return self.running + self.queued + self.missing


@dataclass(frozen=True, slots=True)
class ReplicaCapacity:
    """A deployment's replicas at the time of a decision."""

    target: int
    """The replica count that is wanted now."""
    ready: int
    """The replicas that can take requests."""
    slots: int
    """The requests that one replica runs at a time: `max_ongoing_requests`."""
    startup_s: float | None = None
    """How long recent replicas took to start. None until one has started."""
    cpus: float = math.inf
    """The total cores that are available to the deployment's replicas."""


class Moment(NamedTuple):
    """Everything that a policy is told for one decision."""

    now: float
    """The policy's clock, in seconds.

    The clock stands still while load reports are missing, so that such a gap does not count as
    idle time or use up a delay.
    """
    span_s: float
    """The length of the interval that `sample` covers."""
    sample: Sample
    capacity: ReplicaCapacity
    idle_s: float | None
    """How long there has been no traffic. None if `sample` has traffic."""


class Count(NamedTuple):
    """A number of replicas that one rule asks for or allows, and why, as a clause for people."""

    replicas: int
    reason: str


@dataclass(frozen=True, slots=True)
class Decision:
    """A new replica count, and the reason in numbers: "9.3 in flight, target 2 each"."""

    target: int
    reason: str
