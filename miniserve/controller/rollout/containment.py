"""Keeping an exception in the controller to the application whose data caused it.

A spec is stored before it is acted on. A spec that made the controller raise would therefore end
every later controller too, and with them the whole instance. So all code that works on one
application runs under one of two guards.

`guard` is for logic that changes state. After an exception, that state may be half changed. The
guard only notes the exception, since its caller may be iterating over replicas. In the next pass,
`Application.recover` does one of two things:

- It rolls back, if an update is in progress or in its rollback window.
- Otherwise it abandons the application. The deployments are dropped without running their logic
  again, the replicas become orphans of their nodes and are stopped, and the application fails.

`guard_view` is for code that only reads, such as the status. An exception there has damaged
nothing, so it is reported and the application keeps serving.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from miniserve.controller.cluster import Cluster
from miniserve.controller.rollout.faults import headline

View = Literal["status", "metrics"]


@dataclass
class CaughtException:
    """An exception that waits for `Application.recover`."""

    traceback: str
    can_roll_back: bool = True


class Containment:
    """The guards of one application, and what they have caught."""

    def __init__(self, cluster: Cluster, app_name: str) -> None:
        self.is_abandoned = False
        """True once the application is abandoned. Further exceptions would tell nothing new."""
        self.view_errors: dict[View, str] = {}
        """For each view that raised when it was last built, the exception in one line."""
        self._cluster = cluster
        self._app_name = app_name
        self._caught: CaughtException | None = None
        self._reported_views: set[View] = set()

    def reset(self) -> None:
        """Begin again with a new spec, whose exceptions are reported afresh."""
        self.is_abandoned = False
        self.view_errors.clear()
        self._reported_views.clear()

    @contextmanager
    def guard(self, *, can_roll_back: bool = True) -> Iterator[None]:
        """Catch an exception in the application's logic, and keep the first for `take_exception`.

        Pass `can_roll_back=False` where an exception would leave a deployment with a wrong list of
        replicas. A rollback could not repair that.
        """
        try:
            yield
        except Exception:
            self.note_exception(can_roll_back=can_roll_back)

    def note_exception(self, *, can_roll_back: bool = True) -> None:
        """What `guard` does with an exception. Call it in an `except` block."""
        if self.is_abandoned:
            return
        if self._caught is None:
            self._caught = CaughtException(_format_exception())
        if not can_roll_back:
            self._caught.can_roll_back = False
        self._cluster.is_dirty = True

    def take_exception(self) -> CaughtException | None:
        """Hand over what `guard` caught, if anything, and record its traceback as an event."""
        caught = self._caught
        self._caught = None
        if caught is not None:
            self._record_event(f"the controller raised:\n{caught.traceback}")
        return caught

    @contextmanager
    def guard_view(self, view: View) -> Iterator[None]:
        """Catch an exception in a view. Views are polled, so only the first becomes an event."""
        try:
            yield
        except Exception:
            text = _format_exception()
            self.view_errors[view] = headline(text)
            if view not in self._reported_views:
                self._reported_views.add(view)
                self._record_event(f"the controller raised while it built the {view}:\n{text}")
        else:
            self.view_errors.pop(view, None)

    def _record_event(self, message: str) -> None:
        self._cluster.record_event("health", message, app=self._app_name)


def _format_exception() -> str:
    """The traceback of the exception being handled. A lone surrogate could not be stored."""
    return traceback.format_exc().encode(errors="backslashreplace").decode().rstrip()
