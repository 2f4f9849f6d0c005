"""The state machine of a replica, as the controller sees it.

Theory of operation
-------------------

A replica is created `unplaced`. Once a node has room for it, the node's worker is told to start it,
and it is `starting` until the worker reports it ready. Only a `running` replica is in its
deployment's route, so only a `running` replica is sent new calls.

A running replica stops in two steps, so that no call is lost. First it is `leaving`: it is out of
the route, but a router that has not seen the new route may still send to it. When every router has
acked that route, the worker is told to stop it. It is then `draining` until its process exits.

             PLACED             READY            STOP            UNROUTED
    unplaced ------> starting -------> running -------> leaving ----------> draining
                                        ^   ^              |                   |
                                        |   +--- RESUME ---+                   |
                                        |                                      |
                                        +--- READY --- resuming <--- RESUME ---+

If the target rises again meanwhile, taking a replica back is faster than starting one. A leaving
replica simply returns to the route. A draining one may have begun to exit, so it is `resuming`
until its worker reports it ready again.

When a node falls silent, all its replicas are `missing`. They count for nothing, so others are
started in their place, and they get calls only if no replica is running. If the worker returns
within the node's grace period, its report says which state each replica has.

The diagram leaves out the shortcuts. A replica that is in no route needs no ack, so STOP takes it
straight to `draining`. A worker can also stop a replica by itself, and a process can exit at any
time. `TRANSITIONS` is complete.

This module only says which changes are legal. `ReplicaSet` makes them, and sends the commands. A
worker's report that causes no event in the present state, such as a repeated "ready", is ignored
before it gets here.
"""

from enum import Enum, auto
from typing import Final, Literal

from miniserve.controller.records import ReplicaState

GONE: Final = "gone"
"""The final state. It is never stored, since the replica's record is deleted."""

NextState = ReplicaState | Literal["gone"]


class ReplicaEvent(Enum):
    """What can happen to a replica."""

    PLACED = auto()
    """The controller reserved resources for the replica on a node."""
    READY = auto()
    """The worker reported that the replica accepts calls."""
    STOP = auto()
    """The controller wants the replica to stop."""
    UNROUTED = auto()
    """Every router has acked a route without the replica."""
    RESUME = auto()
    """The controller wants a stopping replica to serve again."""
    WORKER_STOPS = auto()
    """The worker is stopping the replica by itself, for example after failed health checks."""
    NODE_SILENT = auto()
    """The replica's worker has stopped sending heartbeats."""
    STILL_STARTING = auto()
    """The worker has returned, and reported that the replica is starting."""
    EXITED = auto()
    """The process ended, or its node was lost."""


TRANSITIONS: dict[tuple[ReplicaState, ReplicaEvent], NextState] = {
    ("unplaced", ReplicaEvent.PLACED): "starting",
    ("unplaced", ReplicaEvent.STOP): GONE,
    ("starting", ReplicaEvent.READY): "running",
    ("starting", ReplicaEvent.STOP): "draining",
    ("starting", ReplicaEvent.WORKER_STOPS): "draining",
    ("starting", ReplicaEvent.NODE_SILENT): "missing",
    ("starting", ReplicaEvent.EXITED): GONE,
    ("running", ReplicaEvent.STOP): "leaving",
    ("running", ReplicaEvent.WORKER_STOPS): "draining",
    ("running", ReplicaEvent.NODE_SILENT): "missing",
    ("running", ReplicaEvent.EXITED): GONE,
    ("leaving", ReplicaEvent.UNROUTED): "draining",
    ("leaving", ReplicaEvent.RESUME): "running",
    ("leaving", ReplicaEvent.WORKER_STOPS): "draining",
    ("leaving", ReplicaEvent.NODE_SILENT): "missing",
    ("leaving", ReplicaEvent.EXITED): GONE,
    ("draining", ReplicaEvent.STOP): "draining",  # The command was lost, and is sent again.
    ("draining", ReplicaEvent.RESUME): "resuming",
    ("draining", ReplicaEvent.WORKER_STOPS): "draining",
    ("draining", ReplicaEvent.NODE_SILENT): "missing",
    ("draining", ReplicaEvent.EXITED): GONE,
    ("resuming", ReplicaEvent.READY): "running",
    ("resuming", ReplicaEvent.STOP): "draining",
    ("resuming", ReplicaEvent.WORKER_STOPS): "draining",
    ("resuming", ReplicaEvent.NODE_SILENT): "missing",
    ("resuming", ReplicaEvent.EXITED): GONE,
    ("missing", ReplicaEvent.READY): "running",
    ("missing", ReplicaEvent.STILL_STARTING): "starting",
    ("missing", ReplicaEvent.WORKER_STOPS): "draining",
    ("missing", ReplicaEvent.EXITED): GONE,
}


def next_state(state: ReplicaState, event: ReplicaEvent) -> NextState:
    """The state that `event` leads to. An illegal event is a bug in the controller, and raises."""
    try:
        return TRANSITIONS[state, event]
    except KeyError:
        raise RuntimeError(f"{event.name} is illegal for a replica that is {state}") from None
