"""The calls that wait for one deployment: which goes next, and which are refused (shed).

Each priority has a *lane*, which is first in, first out. `priority.py` chooses among the lanes.

A lane has a limit on the wait if `max_wait_s` is set, or while its clients give up (`patience.py`).
A call is shed when it has waited longer than that. Once that has happened, a call is also shed on
arrival, if more calls are ahead of it than the lane has lately served within the limit.

The owner of a line does this:

    a call finds no free slot     `refuse_on_arrival`, `displace` while the queue is full, `add`
    a slot is free                `pop_overdue` until it returns None, and then `pop`
    time passes                   `pop_overdue`, while `has_limit`
    a call is answered            `record_answer`, if calls are waiting or `has_limit`
    a client gives up             `record_give_up`, and then `remove` if the call is waiting
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from miniserve.config.priority import LOW, NORMAL, PRIORITIES
from miniserve.policy.patience import Miss, Patience
from miniserve.policy.priority import Turns

# A priority whose calls are shed counts as waiting for a turn for this long.
_DEMAND_MEMORY_S = 5.0
# An overload has ended when the lane was empty for this share of the patience, and for the time in
# which all slots serve one call each and this many more. Shorter gaps occur during an overload.
_EMPTY_PATIENCE_SHARE = 0.25
_EMPTY_EXTRA_CALLS = 5
# It has also ended when no call was shed, or has waited half the limit, for this many patiences.
_CALM_PATIENCES = 2

_MAX_OVERTAKERS = 32
"""Ids rise with each arrival, so at most this many later calls overtake a call."""


class Waiting(Protocol):
    """What a line needs to know of a call."""

    id: int
    """Rises with the order of arrival."""
    priority: int
    arrived_at: float
    is_patient: bool
    """True if no client will give the call up, so that only `max_wait_s` can shed it."""


C = TypeVar("C", bound=Waiting)


class Limit(NamedTuple):
    """The limit that a shed call has exceeded, or would have."""

    wait_s: float
    patience_s: float | None
    """After how long the clients give up. None if the limit is `max_wait_s`."""


class _Lane(Generic[C]):
    """The waiting calls of one priority."""

    def __init__(self) -> None:
        self.calls: OrderedDict[int, C] = OrderedDict()
        """By id, oldest first."""
        self.probe: C | None = None
        """Held apart from `calls`. It gets a slot only if no other call waits."""
        self.patience = Patience()
        self.shed_at = -math.inf
        self.occupied_at = 0.0
        """When a call last waited here. Kept only while the line has a limit, as is the next."""
        self.overloaded_at = 0.0
        """When a call was last shed, or served after a long wait."""
        self.counting_since: float | None = None
        """When the lane began to fill `served_at`. None unless it is overloaded."""
        self.served_at: deque[float] = deque()

    def oldest(self) -> C | None:
        return next(iter(self.calls.values()), None)

    def insert_in_order(self, call: C) -> None:
        """Insert the call behind the older ones, which are few: they were all put back too."""
        older_ids = list(itertools.takewhile(lambda call_id: call_id < call.id, self.calls))
        self.calls[call.id] = call
        for call_id in reversed([*older_ids, call.id]):
            self.calls.move_to_end(call_id, last=False)

    def end_probe(self, is_patient: bool, now: float) -> None:
        """Return the probe to the front of the lane."""
        assert self.probe is not None
        self.probe.is_patient = is_patient
        self.insert_in_order(self.probe)
        self.probe = None
        if self.patience.limit_s is not None:
            self.patience.record_probe(is_patient, now)

    def count_served(self, period_s: float, now: float) -> int:
        while self.served_at and self.served_at[0] < now - period_s:
            self.served_at.popleft()
        return len(self.served_at)

    def stop_counting(self) -> None:
        self.counting_since = None
        self.served_at.clear()


class WaitingLine(Generic[C]):
    """Orders and sheds waiting calls. `list_running` returns the priority of each running call."""

    def __init__(self, list_running: Callable[[], Sequence[int]]) -> None:
        self.count = 0
        """The number of waiting calls."""
        self.has_limit = False
        """False if no call can be shed for its wait, so that those checks can be skipped."""
        self.has_priorities = False
        """True once a call has had another priority than normal."""
        self._list_running = list_running
        self._lanes: dict[int, _Lane[C]] = {priority: _Lane() for priority in PRIORITIES}
        self._normal_calls = self._lanes[NORMAL].calls
        self._turns = Turns()
        self._max_wait_s: float | None = None
        self._slots = 0
        self._moved_at = -math.inf
        """When a waiting call last got a slot, or a call was answered."""

    def configure(self, slots: int, max_wait_s: float | None) -> None:
        """Set the number of slots in all ready replicas, and the deployment's stated limit."""
        for lane in self._lanes.values():
            if slots != self._slots or max_wait_s != self._max_wait_s:
                lane.stop_counting()
            if slots == 0:  # Whoever waits for a first replica is not judged by earlier clients.
                lane.patience.forget()
        self._slots = slots
        self._max_wait_s = max_wait_s
        self._update_has_limit()

    # The order.

    def calls(self) -> list[C]:
        """Every waiting call, in the order of arrival."""
        calls: list[C] = []
        for lane in self._lanes.values():
            calls += lane.calls.values()
            if lane.probe is not None:
                calls.append(lane.probe)
        return sorted(calls, key=attrgetter("id"))

    def highest_priority(self) -> int:
        """The highest priority that waits, or the lowest of all if none does."""
        for priority, lane in self._lanes.items():
            if lane.calls or lane.probe is not None:
                return priority
        return LOW

    def is_first(self, call: C) -> bool:
        """True if the call is at the front of its lane."""
        return call is self._lanes[call.priority].oldest()

    def longest_wait_s(self, priority: int, now: float) -> float:
        oldest = self._lanes[priority].oldest()
        if oldest is None:
            return 0.0
        return now - oldest.arrived_at

    def add(self, call: C) -> None:
        """Put a call at the end of its lane."""
        self._lanes[call.priority].calls[call.id] = call
        self.count += 1
        if call.priority != NORMAL:
            self.has_priorities = True

    def put_back(self, call: C) -> None:
        """Return a call that a replica did not begin to its original place."""
        self._lanes[call.priority].insert_in_order(call)
        self.count += 1
        if call.priority != NORMAL:
            self.has_priorities = True

    def remove(self, call: C) -> None:
        lane = self._lanes[call.priority]
        if call is lane.probe:
            lane.probe = None
        else:
            del lane.calls[call.id]
        self.count -= 1

    def pop(self, now: float, suits: Callable[[C], bool] | None = None) -> C:
        """Remove and return the call that gets the next slot. The line must not be empty.

        A call that the slot `suits` may overtake a few calls of its priority that it does not.
        """
        self._moved_at = now
        self.count -= 1
        if not (self.has_priorities or self.has_limit or suits):  # Nearly every call.
            return self._normal_calls.popitem(last=False)[1]

        lane = self._choose_lane(now)
        call = lane.calls.pop(_choose_id(lane.calls, suits))
        limit = self._limit_of(lane)
        if limit is not None:
            lane.occupied_at = now
            if now - call.arrived_at > limit.wait_s / 2:
                lane.overloaded_at = now
            if lane.counting_since is not None:
                lane.served_at.append(now)
                lane.count_served(limit.wait_s, now)
        return call

    def _choose_lane(self, now: float) -> _Lane[C]:
        waiting = [priority for priority, lane in self._lanes.items() if lane.calls]
        if not waiting:
            lane = self._lanes[self.highest_priority()]
            lane.end_probe(False, now)
            return lane
        refused = [
            priority
            for priority, lane in self._lanes.items()
            if now - lane.shed_at < _DEMAND_MEMORY_S
        ]
        return self._lanes[self._turns.choose(waiting, self._list_running, refused)]

    # Shedding.

    def displace(self, priority: int, now: float) -> C | None:
        """Remove and return a call that makes room in a full queue for one of this priority.

        That is the newest call of the lowest priority, if it is lower. None means that the new call
        must be shed. A priority whose turn is due has a right to one place.
        """
        own_lane = self._lanes[priority]
        has_right = self._turns.is_due(priority) and not own_lane.calls
        for other in reversed(PRIORITIES):
            lane = self._lanes[other]
            kept = int(self._turns.is_due(other))
            if (other < priority or has_right) and len(lane.calls) > kept:
                lane.shed_at = now
                self.count -= 1
                return lane.calls.popitem()[1]
        own_lane.shed_at = now
        if priority != NORMAL:
            self.has_priorities = True
        return None

    def refuse_on_arrival(self, priority: int, now: float) -> Limit | None:
        """Return the limit that a new call would exceed, or None if it may wait."""
        lane = self._lanes[priority]
        self._review(lane, now)
        lane.occupied_at = now
        limit = self._limit_of(lane)
        if limit is None or lane.counting_since is None:
            return None
        if now - lane.counting_since < limit.wait_s or self._wants_probe(lane, now):
            return None
        # All slots may become free at once, as they do after a batch, so that many may always wait.
        if len(lane.calls) < max(self._slots, lane.count_served(limit.wait_s, now)):
            return None
        self._record_shed(lane, now)
        return limit

    def pop_overdue(self, now: float) -> tuple[C, Limit] | None:
        """Remove and return a call that has waited too long, with the limit that it exceeded."""
        for lane in self._lanes.values():
            if not lane.calls and lane.probe is None:
                continue
            lane.occupied_at = now
            self._review(lane, now)
            overdue = self._find_overdue(lane, now)
            if overdue is not None and self._wants_probe(lane, now):
                probe, _ = overdue
                lane.probe = lane.calls.pop(probe.id)
                overdue = self._find_overdue(lane, now)
            if overdue is not None:
                call, _ = overdue
                self.remove(call)
                self._record_shed(lane, now)
                return overdue
        return None

    def _find_overdue(self, lane: _Lane[C], now: float) -> tuple[C, Limit] | None:
        limit = self._limit_of(lane)
        if limit is None:
            return None
        for call in lane.calls.values():
            wait_s = now - call.arrived_at
            if wait_s <= limit.wait_s:
                break
            if self._max_wait_s is not None and wait_s > self._max_wait_s:
                return call, Limit(self._max_wait_s, None)
            if not call.is_patient:
                return call, limit
        return None

    def _limit_of(self, lane: _Lane[C]) -> Limit | None:
        learned_s = lane.patience.limit_s
        stated_s = self._max_wait_s
        if learned_s is not None and (stated_s is None or learned_s < stated_s):
            return Limit(learned_s, lane.patience.patience_s)
        if stated_s is not None:
            return Limit(stated_s, None)
        return None

    def _wants_probe(self, lane: _Lane[C], now: float) -> bool:
        patience = lane.patience
        if patience.limit_s is None or lane.probe is not None:
            return False
        if self._max_wait_s is not None and self._max_wait_s <= patience.probe_age_s:
            return False
        return patience.wants_probe(now)

    def _record_shed(self, lane: _Lane[C], now: float) -> None:
        lane.shed_at = now
        lane.overloaded_at = now
        lane.patience.record_refusal()
        if lane.counting_since is None and self._slots:
            lane.counting_since = now

    def _review(self, lane: _Lane[C], now: float) -> None:
        """Judge the lane's probe, and forget what the lane has learned if its overload is over."""
        patience = lane.patience
        limit = self._limit_of(lane)
        if limit is not None and self._has_overload_ended(lane, limit, now):
            lane.stop_counting()
            if patience.limit_s is not None:
                patience.forget()
        if lane.probe is not None and now - lane.probe.arrived_at >= patience.probe_age_s:
            lane.end_probe(True, now)
        if patience.limit_s is not None:
            patience.update(now)
        if limit is not None and limit.patience_s is not None and patience.limit_s is None:
            lane.stop_counting()
            self._update_has_limit()

    def _has_overload_ended(self, lane: _Lane[C], limit: Limit, now: float) -> bool:
        patience_s = limit.patience_s or limit.wait_s
        calls_per_slot = 1 + _EMPTY_EXTRA_CALLS / max(1, self._slots)
        serving_s = calls_per_slot * lane.patience.median_service_s
        long_gap_s = max(_EMPTY_PATIENCE_SHARE * patience_s, serving_s)
        is_empty = not lane.calls and now - lane.occupied_at > long_gap_s
        is_calm = now - lane.overloaded_at > _CALM_PATIENCES * patience_s
        # If no slot becomes free, shedding helps nobody, and a new replica may be on its way.
        is_stalled = now - self._moved_at > _CALM_PATIENCES * patience_s
        return is_empty or is_calm or is_stalled

    def _update_has_limit(self) -> None:
        self.has_limit = any(self._limit_of(lane) is not None for lane in self._lanes.values())

    # Evidence.

    def record_answer(self, priority: int, service_s: float, now: float) -> None:
        """Record an answer in time. `service_s` runs from sending the call to its first byte."""
        self._moved_at = now
        self._lanes[priority].patience.answers.append((now, service_s))

    def record_give_up(
        self, call: C, request: Hashable, sent_at: float | None, left_at: float
    ) -> None:
        """Record that a call timed out or lost its client. `sent_at` is None if it is waiting."""
        lane = self._lanes[call.priority]
        if call is lane.probe:
            lane.end_probe(False, left_at)
            return
        if call.is_patient or self._slots == 0:
            return
        if sent_at is None:
            has_line_moved = self._moved_at > call.arrived_at
            if call is not lane.oldest() or not has_line_moved:
                return
            sent_at = left_at
        had_limit = lane.patience.limit_s is not None
        lane.patience.record_miss(
            Miss(request, call.arrived_at, sent_at - call.arrived_at, left_at)
        )
        if not had_limit and lane.patience.limit_s is not None:
            lane.occupied_at = left_at
            lane.overloaded_at = left_at
        self._update_has_limit()


def _choose_id(calls: Mapping[int, C], suits: Callable[[C], bool] | None) -> int:
    first_id = next(iter(calls))
    if suits is not None:
        for call_id, call in calls.items():
            if call_id > first_id + _MAX_OVERTAKERS:
                break
            if suits(call):
                return call_id
    return first_id
