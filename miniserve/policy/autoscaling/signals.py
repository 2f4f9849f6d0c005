"""What an autoscaling policy is told, and what it answers."""

from dataclasses import dataclass

TICK_S = 0.25
"""How often routers report, and policies decide, while a deployment is busy."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A deployment's traffic over all its routers, since the sample before."""

    mean: float = 0.0
    """Requests in flight, averaged over that time."""
    peak: int = 0
    running: int = 0
    """Requests at a replica, at the end of that time."""
    queued: int = 0
    arrivals: int = 0
    """New requests, refused ones too."""
    completed: int = 0
    """Requests that left a replica."""
    service_s: float = 0.0
    """The time that the completed requests spent at replicas, in sum."""
    oldest_s: float = 0.0
    """How long the oldest running request has been at its replica."""
    cpu: float = 0.0
    """Cores that the ready replicas use, in sum. It lags by up to half a second."""

    @property
    def in_flight(self) -> int:
        return self.running + self.queued


@dataclass(frozen=True, slots=True)
class ReplicaCapacity:
    """A deployment's replicas at the moment of a decision."""

    target: int
    ready: int
    slots: int
    """max_ongoing_requests."""
    startup_s: float | None = None
    """How long its replicas lately took to start, if one has."""
    cpus: float = float("inf")
    """The cores that its replicas could have between them."""


@dataclass(frozen=True, slots=True)
class Decision:
    """A new replica count, and the reason in numbers: "9.3 in flight, target 2 each"."""

    target: int
    reason: str


@dataclass(frozen=True, slots=True)
class Moment:
    """A sample as a policy gets it. Its clock stands still while there is no data."""

    now: float
    span_s: float
    sample: Sample
    fleet: ReplicaCapacity
    idle_s: float | None
    """How long there has been no traffic; None if this sample has some."""
