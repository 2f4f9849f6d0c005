"""The inputs and the output of an autoscaling decision.

The caller gives the autoscaler a `Sample` of the traffic and the `ReplicaCapacity`. The autoscaler
passes both to a policy as a `Moment`, and returns a `Decision` if the replica count should change.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

TICK_S = 0.25
"""How often routers report, and policies decide, while a deployment has traffic.

A shorter tick would react sooner to a burst, and cost more control messages.
"""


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

    @property
    def in_flight(self) -> int:
        return self.running + self.queued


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


@dataclass(frozen=True, slots=True)
class Decision:
    """A new replica count, and the reason in numbers: "9.3 in flight, target 2 each"."""

    target: int
    reason: str
