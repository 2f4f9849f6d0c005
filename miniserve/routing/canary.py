"""Dividing a deployment's calls between its ordinary replicas and those of a canary.

While an application has a canary, each of its calls is on one side: in the canary, or not. A call
from outside the application is assigned a side at random, and is pinned to it. The pin travels with
the call, and the handler's own calls inherit it, so a request stays in one version.

The canary's replicas have a route and a queue of their own, at `canary_key`. When that route stops
taking calls, the calls that wait for it move to the main queue. When the main route lists the
canary's replicas, as it does after a promotion, their links move there with the running calls.
"""

import random
from typing import NamedTuple, Protocol

from miniserve.exceptions import DeploymentUnavailableError
from miniserve.routing.call import Call
from miniserve.routing.queue import ConnectTo, DeploymentQueue
from miniserve.routing.report_timer import ReportTimer
from miniserve.wire.messages import NO_CANARY, CanarySplit, DeploymentKey, Route, canary_key

# Not the module's own generator, which user code in the same process may seed.
_random = random.SystemRandom()


class OwnSide(NamedTuple):
    """The application of the replica that runs a router, and the canary that it was started for."""

    app: str
    canary_id: int


class QueueOwner(Protocol):
    """What a main queue needs of its Router, whose module imports this one."""

    own_side: OwnSide | None

    @property
    def is_connected(self) -> bool: ...

    def subscribe(self, queue: DeploymentQueue) -> None: ...


class MainQueue(DeploymentQueue):
    """The queue that all of a deployment's calls are submitted to. It diverts the canary's."""

    def __init__(
        self,
        key: DeploymentKey,
        report_timer: ReportTimer,
        connect_to: ConnectTo,
        router: QueueOwner,
    ) -> None:
        super().__init__(key, report_timer, connect_to)
        self._router = router
        self._canary: CanaryQueue | None = None
        """Made for the deployment's first canary, and used again for later ones."""

    def submit_preview(self, call: Call, canary_id: int) -> None:
        """Submit a call that must be served in this canary, or else fail."""
        call.is_preview = True
        call.pin(self.key[0], (canary_id, True))
        has_route = self.route.seq != 0
        if has_route and not self._is_present(canary_id):
            call.fail(self._preview_error())
        else:
            self.submit(call)

    def update(self, route: Route) -> None:
        previous = self.route
        names_canary = route.canary is not None and route.canary.has_replicas
        if names_canary and self._canary is None:
            self._canary = CanaryQueue(self, self._report_timer, self._connect_to)
            self._router.subscribe(self._canary)
        if self._canary is not None:
            self._canary.move_replicas(route, self)
            self._canary.is_named = names_canary
        self._divert = self._divert_if_in_canary if route.canary else None
        self.route = route
        if previous.seq == 0:
            self._split_early_calls()
        elif previous.canary is not None and not self._is_present(previous.canary.id):
            self._fail_queued_previews()
        self._apply_route(previous)
        if self._canary is not None:
            self._canary.hand_back_if_closed()

    def take_back(self, calls: list[Call], canary: "CanaryQueue") -> None:
        """Take over calls that the canary will not serve. Previews among them fail."""
        movable = []
        for call in calls:
            if self._leave_canary(call):
                movable.append(call)
            else:
                canary.fail_unsent(call, self._preview_error())
        canary.move_calls(movable, self)

    def _divert_if_in_canary(self, call: Call) -> bool:
        """Submit the call to the canary's queue, or fail it. False if it belongs in this queue."""
        destination = self._destination_of(call)
        if destination is None:
            call.fail(self._preview_error())
        elif destination is not self:
            destination.submit(call)
        return destination is not self

    def _split_early_calls(self) -> None:
        """Assign a side to each call that was submitted before the first route."""
        in_canary = []
        for call in self._line.calls():
            destination = self._destination_of(call)
            if destination is self:
                continue
            self._dequeue(call)
            if destination is None:
                self.fail_unsent(call, self._preview_error())
            else:
                in_canary.append(call)
        if self._canary is not None:
            self.move_calls(in_canary, self._canary)

    def _fail_queued_previews(self) -> None:
        """Fail the previews that wait for shared replicas, once their canary has ended."""
        for call in self._line.calls():
            if call.is_preview:
                self._dequeue(call)
                self.fail_unsent(call, self._preview_error())

    def _destination_of(self, call: Call) -> DeploymentQueue | None:
        """Pin the call, and return the queue of its side. None for a preview that must fail."""
        app, _ = self.key
        split = self.route.canary
        pin = (call.pins or {}).get(app)
        if pin is None:
            if split is None:
                return self
            pin = (self._choose_side(split), False)
            call.pin(app, pin)
        canary_id, _ = pin
        if not self._is_present(canary_id):
            return None if call.is_preview else self
        if self._canary is None or not self._canary.is_named:
            return self  # Both sides share this deployment.
        if self._canary.is_open:
            return self._canary
        return self if self._leave_canary(call) else None

    def _is_present(self, canary_id: int) -> bool:
        return self.route.canary is not None and self.route.canary.id == canary_id

    def _choose_side(self, split: CanarySplit) -> int:
        """Return the canary id for a call that has no pin."""
        own_side = self._router.own_side
        if own_side is not None and own_side.app == self.key[0]:
            return own_side.canary_id
        if _random.random() < split.share and self._may_enter_canary():
            return split.id
        return NO_CANARY

    def _may_enter_canary(self) -> bool:
        """False if a call could be left waiting in the canary while this queue would serve it."""
        canary = self._canary
        if canary is None or not canary.is_named:
            return True
        if not canary.is_open:
            return False
        if canary.has_working_replica() or not self.has_working_replica():
            return True
        # The canary may be scaled to zero. Only the controller can start a replica for it.
        return canary.route.seq != 0 and self._router.is_connected

    def _leave_canary(self, call: Call) -> bool:
        """Remove the call's pin and return True, unless the call is part of a preview.

        Without a pin, the handler's own calls stay on the side of the replica that runs it. That is
        the old version after a rollback, and the new one after a promotion.
        """
        app, _ = self.key
        assert call.pins is not None
        _, is_preview = call.pins[app]
        if is_preview:
            return False
        call.unpin(app)
        return True

    def _preview_error(self) -> DeploymentUnavailableError:
        return DeploymentUnavailableError(f"The preview of {self._name} is not available.")


class CanaryQueue(DeploymentQueue):
    """The queue of a deployment's canary replicas. Between canaries it has no links or calls."""

    def __init__(self, main: MainQueue, report_timer: ReportTimer, connect_to: ConnectTo) -> None:
        super().__init__(canary_key(main.key), report_timer, connect_to)
        self.is_named = False
        """True while the main route says that the deployment has canary replicas."""
        self._main = main
        # With one sequence of ids, a call keeps its id and its place in line when it moves.
        self._call_ids = main._call_ids

    @property
    def is_open(self) -> bool:
        """True if calls may wait here. They may also wait for the first route."""
        return self.is_named and not self.route.unavailable and not self.route.is_closing

    def update(self, route: Route) -> None:
        previous = self.route
        self.route = route
        self.hand_back_if_closed()
        self._apply_route(previous)

    def hand_back_if_closed(self) -> None:
        """Move the queued calls to the main queue, if they may not wait here."""
        if self._line.count and not self.is_open:
            self._main.take_back(self._dequeue_all(), self)

    def _queue_again(self, call: Call) -> None:
        if self.is_open:
            super()._queue_again(call)
        else:
            self._main.take_back([call], self)
