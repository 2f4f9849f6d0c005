"""The state machine of an application.

Theory of operation
-------------------

An application has a spec that it should run, and a phase that says how far it has got. It begins in
`deploying`. When every deployment runs the spec and the routers have acked the routes, it is
`running`, and that spec becomes the stable one.

                      FINISH
        deploying ---------------> running <-----------------+
          |     |                     |                      |
          |     | ROLL_BACK           | ROLL_BACK            | FINISH or
     FAIL |     |                     v                      | ROLLBACK_STALLED
          v     +---------------> rolling_back --------------+
        failed

An update that goes wrong is rolled back to the stable spec. An update that has finished can still
be rolled back to the spec before it, until its rollback window ends. A first deploy has nothing to
return to, so it fails instead. A `failed` application runs no replicas and keeps its error.

A rollback cannot itself be rolled back for being slow. If it stalls, the application counts as
`running`, so that nobody waits for it, and the controller keeps trying to start its replicas.

The diagram leaves out what can happen in any phase. DEPLOY leads to `deploying`, also from
`deleting`. DELETE leads to `deleting`, and the application is forgotten once its last replica has
exited. An exception in the controller can FAIL an application that has not yet failed and is not
being deleted; see `containment.py`. `TRANSITIONS` is complete.

This module only says which changes are legal. `history.py` applies the two events that users cause,
and `Application` applies the others.
"""

from enum import Enum, auto

from miniserve.controller.records import Phase


class AppEvent(Enum):
    """What can happen to an application."""

    DEPLOY = auto()
    """A user submitted a spec. Scaling, restarting and rolling back by hand are deploys too."""
    DELETE = auto()
    """A user deleted the application."""
    FINISH = auto()
    """Every deployment runs the spec, and every router has acked the routes."""
    ROLL_BACK = auto()
    """The spec failed, and there is an earlier one to return to."""
    FAIL = auto()
    """The spec failed, and there is none to return to."""
    ROLLBACK_STALLED = auto()
    """The replicas of the earlier spec do not come up either."""


TRANSITIONS: dict[tuple[Phase, AppEvent], Phase] = {
    ("deploying", AppEvent.DEPLOY): "deploying",
    ("deploying", AppEvent.DELETE): "deleting",
    ("deploying", AppEvent.FINISH): "running",
    ("deploying", AppEvent.ROLL_BACK): "rolling_back",
    ("deploying", AppEvent.FAIL): "failed",
    ("running", AppEvent.DEPLOY): "deploying",
    ("running", AppEvent.DELETE): "deleting",
    ("running", AppEvent.ROLL_BACK): "rolling_back",
    ("running", AppEvent.FAIL): "failed",
    ("rolling_back", AppEvent.DEPLOY): "deploying",
    ("rolling_back", AppEvent.DELETE): "deleting",
    ("rolling_back", AppEvent.FINISH): "running",
    ("rolling_back", AppEvent.ROLLBACK_STALLED): "running",
    # The spec that it returns to is itself in its rollback window, and its replicas crash.
    ("rolling_back", AppEvent.ROLL_BACK): "rolling_back",
    ("rolling_back", AppEvent.FAIL): "failed",
    ("failed", AppEvent.DEPLOY): "deploying",
    ("failed", AppEvent.DELETE): "deleting",
    ("deleting", AppEvent.DEPLOY): "deploying",
    ("deleting", AppEvent.DELETE): "deleting",
}


def next_phase(phase: Phase, event: AppEvent) -> Phase:
    """The phase that `event` leads to. An illegal event is a bug in the controller, and raises."""
    try:
        return TRANSITIONS[phase, event]
    except KeyError:
        raise RuntimeError(f"{event.name} is illegal for an application that is {phase}") from None
