"""The slot protocol: how routers share the slots of a replica. This module does no I/O.

The problem
-----------
A replica runs at most `max_ongoing_requests` calls at once, and each of those places is a slot.
Many routers may call it, and each knows only its own calls. So the replica enforces the limit.
Calls wait in routers and never in a replica, so that a waiting call can go to whichever replica
has room first.

Asking before each call would cost a round trip. So a router sends without asking, until
`max_ongoing_requests` of its own calls are at the replica (`routing/pool.py` counts them). A lone
router is therefore normally never refused. The two sides negotiate only when several routers
together have filled the slots.

The frames
----------
    start        router to replica   HTTP, WEBSOCKET or METHOD. Takes a slot if one is free.
    END, FAILED  replica to router   The handler has ended, and its slot is free.
    REFUSED      replica to router   No slot was free. The router has joined the replica's line.
    OFFER        replica to router   Slots are reserved for this router, which has left the line.
    WANT         router to replica   The router has used an offer, and joins the line again.
    DECLINE      router to replica   The router has no use for the slots that are still reserved.
    BYE          replica to router   The replica is exiting, and will begin no more calls.

A call that finds a free slot uses only the first two rows, and changes no state in the tables
below. A freed slot is offered to the first router in the line, so routers take turns however many
calls each has queued.

An example
----------
The replica has one slot. Router A has the calls a1 and a2, and router B has b1 and b2. An OPEN
router sends without asking. A WAITING router sends no call until it gets an OFFER.

    A                     replica                                   B
    start a1 -----------> runs a1
                          has no slot; the line is [B]  <---------- start b1
                          REFUSED b1 -----------------------------> requeues b1; WAITING
    <-------------------- END a1
                          OFFER; the line is [] ------------------>
    start a2 -----------> the slot is B's; the line is [A]
    WAITING <------------ REFUSED a2
                          runs b1 <-------------------------------- start b1
                          the line is [A, B] <--------------------- WANT, for b2
                          END b1 --------------------------------->
    <-------------------- OFFER; the line is [B]
    start a2; OPEN -----> runs a2

A uses the offer for its only queued call, so it sends no WANT and returns to OPEN. A router also
does so when the offer says that the replica is uncontended, which means that the line is empty and
a further slot is free.

Offers of several slots
-----------------------
With quick handlers, a round trip for each slot would take longer than the calls. So WANT says how
many calls the router has queued, and the slots that become free in one iteration of the event loop
go into one OFFER, up to that number. The router answers with a start frame for each slot, or with
fewer and then DECLINE. Slow calls seldom end together, so their slots are still offered one by one.

A router that names no number is offered one slot at a time. So is every router once the replica has
met a priority, because each slot is then a decision of its own.

Priorities
----------
A router stands in line with a priority: that of its refused call, or the one in its WANT. When a
higher call joins its queue, it sends WANT again, and keeps its place. Once a replica has met a
priority other than normal, it asks a `Precedence` which priority gets each freed slot, and offers
the slot to the first router that has it. The `Precedence` may also keep a free slot from a lower
priority, whose call is then refused.

A router whose own calls fill every slot has not been refused, so it is not in line. The first slot
that it frees may therefore go to a lower call of another router.

An OFFER names the priority that it is for. A router that has only lower calls by then sends DECLINE
and WANT. An older router counts as normal, and an older replica ignores priorities.

The offer deadline
------------------
A router that is frozen must not keep a slot from the others, so a reservation expires after
OFFER_DEADLINE_S. The router is not told. Its late start frame is treated like any other: it takes
a free slot, or it is refused and the router joins the line again.

Frames that cross
-----------------
A link keeps the order of frames in each direction, but each side acts on old information. These
cases are therefore legal:

- REFUSED reaches a WAITING router, which had sent several calls before the first refusal arrived.
- A start frame that was already on its way uses the reservation. The router's reply to the OFFER
  then finds no reservation: a start frame is treated like any other, and a DECLINE is ignored.
- WANT reaches the replica after a refusal has put the router in line and an offer has followed.
  The router then holds a reservation and is in line. Its next OFFER may find it OPEN.

Every REFUSED and every WANT puts the router in line, and only an OFFER takes it out. So every
WAITING router will receive an OFFER, unless its link closes.

BYE, and why no call runs twice
-------------------------------
A router sends a call again only with proof that no handler has begun it. There are three proofs:

1. The replica answered REFUSED.
2. The replica sent BYE and had not ended the call. It sends BYE only when no call is running, and
   ignores every frame from then on.
3. The link closed before the start frame was written to the socket.

When a link is lost, every other call on it fails with ReplicaDiedError, because it may have begun.

`routing/replica_connection.py` connects RouterSide to a link, and `replica/slots.py` does the same
for SlotAllocator.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol, TypeVar

from miniserve.config.priority import NORMAL
from miniserve.wire import frames
from miniserve.wire.link import Frame

OFFER_DEADLINE_S = 0.5
"""A longer deadline lets a frozen router idle a slot. A shorter one costs a busy router turns."""

State = TypeVar("State", bound=Enum)
Event = TypeVar("Event", bound=Enum)


class IllegalTransitionError(frames.FrameError):
    """An event happened in a state whose row of the table does not list it."""


def _next_state(table: Mapping[State, Mapping[Event, State]], state: State, event: Event) -> State:
    if event not in table[state]:
        raise IllegalTransitionError(f"{event.name} is not allowed in the state {state.name}.")
    return table[state][event]


# The router's side. A router has one state for each replica.


class RouterState(Enum):
    CONNECTING = auto()  # The first attempt to connect is under way.
    OPEN = auto()  # The router sends calls without asking.
    WAITING = auto()  # The router sends no call until it gets an offer.
    OFFERED = auto()  # The router answers the offer before it does anything else.
    DISCONNECTED = auto()  # The router is trying to connect again.
    DISMISSED = auto()  # The replica has sent BYE.


class RouterEvent(Enum):
    CONNECT = auto()
    DISCONNECT = auto()  # The link closed, or an attempt to connect failed.
    RECEIVE_REFUSED = auto()
    RECEIVE_OFFER = auto()
    RECEIVE_BYE = auto()
    USE_OFFER = auto()
    USE_OFFER_AND_WANT = auto()
    DECLINE_OFFER = auto()
    DECLINE_OFFER_AND_WANT = auto()


ROUTER_TRANSITIONS: Mapping[RouterState, Mapping[RouterEvent, RouterState]] = {
    RouterState.CONNECTING: {
        RouterEvent.CONNECT: RouterState.OPEN,
        RouterEvent.DISCONNECT: RouterState.DISCONNECTED,
        # BYE can arrive together with the end of the handshake, and so before CONNECT.
        RouterEvent.RECEIVE_BYE: RouterState.DISMISSED,
    },
    RouterState.OPEN: {
        RouterEvent.RECEIVE_REFUSED: RouterState.WAITING,
        RouterEvent.RECEIVE_OFFER: RouterState.OFFERED,
        RouterEvent.RECEIVE_BYE: RouterState.DISMISSED,
        RouterEvent.DISCONNECT: RouterState.DISCONNECTED,
    },
    RouterState.WAITING: {
        RouterEvent.RECEIVE_REFUSED: RouterState.WAITING,
        RouterEvent.RECEIVE_OFFER: RouterState.OFFERED,
        RouterEvent.RECEIVE_BYE: RouterState.DISMISSED,
        RouterEvent.DISCONNECT: RouterState.DISCONNECTED,
    },
    RouterState.OFFERED: {
        RouterEvent.USE_OFFER: RouterState.OPEN,
        RouterEvent.USE_OFFER_AND_WANT: RouterState.WAITING,
        RouterEvent.DECLINE_OFFER: RouterState.OPEN,
        RouterEvent.DECLINE_OFFER_AND_WANT: RouterState.WAITING,
    },
    RouterState.DISCONNECTED: {
        RouterEvent.CONNECT: RouterState.OPEN,
        RouterEvent.DISCONNECT: RouterState.DISCONNECTED,
        RouterEvent.RECEIVE_BYE: RouterState.DISMISSED,
    },
    RouterState.DISMISSED: {
        RouterEvent.RECEIVE_BYE: RouterState.DISMISSED,  # An older replica may send it twice.
        RouterEvent.DISCONNECT: RouterState.DISMISSED,
    },
}


class RouterSide:
    """One router's state toward one replica."""

    def __init__(self) -> None:
        self.state = RouterState.CONNECTING

    def apply(self, event: RouterEvent) -> None:
        """Change state. Raises IllegalTransitionError, and then changes nothing."""
        self.state = _next_state(ROUTER_TRANSITIONS, self.state, event)

    def answer_offer(
        self, queued: int, is_uncontended: bool, is_outranked: bool = False, slots: int = 1
    ) -> RouterEvent:
        """Receive an offer and choose the answer, which the caller must then send.

        `queued` is the number of waiting calls that could go to this replica. `is_outranked` means
        that the offer is for a higher priority than any of them has. `slots` is how many of them
        the router can send with this offer.
        """
        self.apply(RouterEvent.RECEIVE_OFFER)
        if queued == 0:
            answer = RouterEvent.DECLINE_OFFER
        elif is_outranked:
            answer = RouterEvent.DECLINE_OFFER_AND_WANT
        elif queued <= slots or is_uncontended:
            answer = RouterEvent.USE_OFFER
        else:
            answer = RouterEvent.USE_OFFER_AND_WANT
        self.apply(answer)
        return answer


# The replica's side. For each router, it keeps that router's place in its line.


class LineState(Enum):
    IDLE = auto()  # The router waits for nothing. It may have calls running.
    IN_LINE = auto()
    RESERVED = auto()  # Slots are held for the router.
    RESERVED_AND_IN_LINE = auto()
    CLOSED = auto()  # The link is lost, or the replica has sent BYE.


class LineEvent(Enum):
    SEND_REFUSED = auto()
    RECEIVE_WANT = auto()
    SEND_OFFER = auto()
    USE_RESERVATION = auto()  # A start frame has taken the last reserved slot, or was refused.
    RECEIVE_DECLINE = auto()
    EXPIRE_OFFER = auto()
    CLOSE = auto()


LINE_TRANSITIONS: Mapping[LineState, Mapping[LineEvent, LineState]] = {
    LineState.IDLE: {
        LineEvent.SEND_REFUSED: LineState.IN_LINE,
        LineEvent.RECEIVE_WANT: LineState.IN_LINE,
        LineEvent.RECEIVE_DECLINE: LineState.IDLE,
        LineEvent.CLOSE: LineState.CLOSED,
    },
    LineState.IN_LINE: {
        LineEvent.SEND_REFUSED: LineState.IN_LINE,
        LineEvent.RECEIVE_WANT: LineState.IN_LINE,
        LineEvent.RECEIVE_DECLINE: LineState.IN_LINE,
        LineEvent.SEND_OFFER: LineState.RESERVED,
        LineEvent.CLOSE: LineState.CLOSED,
    },
    LineState.RESERVED: {
        LineEvent.USE_RESERVATION: LineState.IDLE,
        LineEvent.RECEIVE_DECLINE: LineState.IDLE,
        LineEvent.EXPIRE_OFFER: LineState.IDLE,
        LineEvent.RECEIVE_WANT: LineState.RESERVED_AND_IN_LINE,
        LineEvent.CLOSE: LineState.CLOSED,
    },
    LineState.RESERVED_AND_IN_LINE: {
        LineEvent.USE_RESERVATION: LineState.IN_LINE,
        LineEvent.RECEIVE_DECLINE: LineState.IN_LINE,
        LineEvent.EXPIRE_OFFER: LineState.IN_LINE,
        LineEvent.RECEIVE_WANT: LineState.RESERVED_AND_IN_LINE,
        # The offer is repeated. A router never holds more than one reservation.
        LineEvent.SEND_OFFER: LineState.RESERVED,
        LineEvent.CLOSE: LineState.CLOSED,
    },
    LineState.CLOSED: {
        LineEvent.CLOSE: LineState.CLOSED,
    },
}

_IN_LINE_STATES = (LineState.IN_LINE, LineState.RESERVED_AND_IN_LINE)
_RESERVED_STATES = (LineState.RESERVED, LineState.RESERVED_AND_IN_LINE)


class Timer(Protocol):
    def cancel(self) -> None: ...


class Precedence(Protocol):
    """What an allocator needs of the rules for priorities, which this layer cannot import."""

    def may_take_slot(self, priority: int, reserved: Sequence[int], limit: int) -> bool:
        """Whether a free slot may go to this priority. `reserved` has that of each such slot."""

    def choose(self, waiting: Collection[int]) -> int:
        """Which of the waiting priorities gets a free slot."""


class ReplicaSide:
    """A replica's state toward one router, and the function that sends a frame to that router."""

    def __init__(self, send: Callable[[Frame], None]) -> None:
        self.state = LineState.IDLE
        self.send = send
        self.priority = NORMAL
        """The priority with which the router is in line."""
        self.reserved_priority = NORMAL
        """The priority of its last offer."""
        self.wanted_slots = 1
        """The number in the WANT with which it is in line."""
        self.reserved_slots = 0


class SlotAllocator:
    """Counts a replica's slots, and decides which router gets each one."""

    def __init__(
        self, limit: int, call_later: Callable[[float, Callable[[], None]], Timer]
    ) -> None:
        self.limit = limit
        self.running = 0
        self.precedence: Precedence | None = None
        """None while every call is normal."""
        self._call_later = call_later
        # Only `_apply` changes these two, so they always agree with the routers' states.
        self._line: dict[ReplicaSide, None] = {}
        """An ordered set. The router that has waited longest is first."""
        self._reservations: dict[ReplicaSide, Timer] = {}
        """Each router that holds a reservation, with the timer that ends it."""
        self._reserved_slots = 0
        """The sum over those routers."""
        self._is_offer_due = False
        """Slots have become free in this iteration of the loop, and are yet to be offered."""

    @property
    def has_line(self) -> bool:
        return bool(self._line)

    def on_start(self, router: ReplicaSide, call_id: int, priority: int = NORMAL) -> bool:
        """Take a slot for the call and return True, or send REFUSED and return False."""
        if self._is_offer_due:
            self.offer_free_slots()  # The routers in line come first.
        is_reserved = router.reserved_slots > 0
        if is_reserved:
            self._reserve(router, router.reserved_slots - 1)
            if not router.reserved_slots:
                self._apply(router, LineEvent.USE_RESERVATION)
        # Even a call with a reservation is refused if the limit has been lowered since the offer.
        is_slot_free = self.running + self._reserved_slots < self.limit
        if is_slot_free and (self.precedence is None or is_reserved or self._may_take(priority)):
            self.running += 1
            return True
        if router.reserved_slots:
            self._apply(router, LineEvent.USE_RESERVATION)
        if router not in self._line:
            router.wanted_slots = 1  # The number in its last WANT is out of date.
        self._join_line(router, LineEvent.SEND_REFUSED, priority)
        router.send(frames.make_refused(call_id))
        if is_reserved:
            self.offer_free_slots()
        return False

    def on_call_ended(self) -> None:
        self.running -= 1
        if not self._line:
            return
        if not self.running or self.precedence is not None:
            self.offer_free_slots()
        elif not self._is_offer_due:
            self._is_offer_due = True
            self._call_later(0, self.offer_free_slots)

    def on_want(self, router: ReplicaSide, priority: int, slots: int = 1) -> None:
        router.wanted_slots = slots
        self._join_line(router, LineEvent.RECEIVE_WANT, priority)
        self.offer_free_slots()

    def on_decline(self, router: ReplicaSide) -> None:
        self._apply(router, LineEvent.RECEIVE_DECLINE)
        self.offer_free_slots()

    def on_disconnect(self, router: ReplicaSide) -> None:
        """Drop the router's place and reservation. Its running calls keep their slots."""
        self._apply(router, LineEvent.CLOSE)
        self.offer_free_slots()

    def dismiss(self, router: ReplicaSide) -> None:
        """Send BYE. Call it only when no call is running, and ignore the router's frames after."""
        self._apply(router, LineEvent.CLOSE)
        router.send(frames.make_bye())

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.offer_free_slots()

    def _on_offer_expired(self, router: ReplicaSide) -> None:
        router.wanted_slots = 1  # It may be frozen, and must not keep many slots idle again.
        self._apply(router, LineEvent.EXPIRE_OFFER)
        self.offer_free_slots()

    def offer_free_slots(self) -> None:
        self._is_offer_due = False
        while self._line:
            free = self.limit - self.running - self._reserved_slots
            if free <= 0:
                return
            router = self._choose_router()
            if router is None:
                return
            self._offer(router, free)

    def _offer(self, router: ReplicaSide, free: int) -> None:
        """A router that holds a reservation already gets a new one in its place."""
        slots = 1
        if self.precedence is None:
            slots = min(router.wanted_slots, router.reserved_slots + free)
        router.reserved_priority = router.priority
        self._reserve(router, slots)
        self._apply(router, LineEvent.SEND_OFFER)
        is_uncontended = not self._line and free > slots
        router.send(frames.make_offer(is_uncontended, router.priority, slots))

    def _reserve(self, router: ReplicaSide, slots: int) -> None:
        self._reserved_slots += slots - router.reserved_slots
        router.reserved_slots = slots

    def _choose_router(self) -> ReplicaSide | None:
        if self.precedence is None:
            return next(iter(self._line))
        waiting = {router.priority for router in self._line}
        allowed = [priority for priority in waiting if self._may_take(priority)]
        if not allowed:
            return None
        chosen = self.precedence.choose(allowed)
        return next(router for router in self._line if router.priority == chosen)

    def _may_take(self, priority: int) -> bool:
        assert self.precedence is not None
        reserved = []
        for router in self._reservations:
            reserved += [router.reserved_priority] * router.reserved_slots
        return self.precedence.may_take_slot(priority, reserved, self.limit)

    def _join_line(self, router: ReplicaSide, event: LineEvent, priority: int) -> None:
        if router not in self._line or priority > router.priority:
            router.priority = priority
        self._apply(router, event)

    def _apply(self, router: ReplicaSide, event: LineEvent) -> None:
        """Change the router's state, and update the line and the reservations to match."""
        router.state = _next_state(LINE_TRANSITIONS, router.state, event)

        if router.state in _IN_LINE_STATES:
            self._line.setdefault(router)  # A router that is already in line keeps its place.
        else:
            self._line.pop(router, None)

        is_reserved = router.state in _RESERVED_STATES
        if is_reserved and router not in self._reservations:
            timer = self._call_later(OFFER_DEADLINE_S, lambda: self._on_offer_expired(router))
            self._reservations[router] = timer
        elif not is_reserved and router in self._reservations:
            self._reservations.pop(router).cancel()
            self._reserve(router, 0)
