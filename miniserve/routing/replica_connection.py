"""A router's link to one replica, and the calls that the replica holds.

This is where the router's side of `wire/slot_protocol.py` meets real frames.
"""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from time import monotonic
from typing import Any, Protocol

from miniserve.config.priority import NORMAL
from miniserve.exceptions import ReplicaDiedError
from miniserve.routing.call import Call
from miniserve.routing.outliers import Member, OutlierDetector
from miniserve.routing.pool import Pool
from miniserve.wire import frames
from miniserve.wire.auth import Credentials, LinkRefusedError
from miniserve.wire.frames import (
    BYE,
    CALL_ID,
    CLOSE,
    CREDIT,
    DATA,
    END,
    FAILED,
    HEAD,
    KIND,
    MODELS,
    NO_CALL,
    OFFER,
    OTHERS,
    REFUSED,
    START_KINDS,
    WHOLE,
)
from miniserve.wire.link import Address, Frame, Link, connect
from miniserve.wire.reconnect import stay_connected
from miniserve.wire.slot_protocol import RouterEvent, RouterSide, RouterState

# A replica that has just died is unreachable until its route is withdrawn. That needs no warning.
_WARN_AFTER_S = 0.75
_GIVE_UP_AFTER_S = 30
# A replica on a silent node that does not answer a handshake within this time counts as lost.
_PROBE_TIMEOUT_S = 3
_PROBE_INTERVAL_S = 1

_OUTCOME_KINDS = frozenset({END, FAILED})
_STREAM_KINDS = frozenset({HEAD, DATA, CREDIT, CLOSE, WHOLE})
_PIECE_KINDS = frozenset({DATA, WHOLE})

log = logging.getLogger("miniserve")


class ConnectionOwner(Protocol):
    """What a connection needs of its DeploymentQueue, whose module imports this one."""

    pool: Pool[Any]
    outliers: OutlierDetector[Any]

    def dispatch(self) -> None: ...

    def on_long_unreachable(self, replica: "ConnectionToReplica", error: Exception) -> None: ...

    def count_queued(self) -> int: ...

    def room_at(self, replica: "ConnectionToReplica") -> int: ...

    def highest_queued_priority(self) -> int: ...

    def send_next_call(self, replica: "ConnectionToReplica") -> None: ...

    def record_cut_off(self, replica: "ConnectionToReplica") -> None: ...

    def release(self, call: Call, replica: "ConnectionToReplica") -> None: ...

    def requeue(self, call: Call, replica: "ConnectionToReplica") -> None: ...


class ConnectionToReplica(Member):
    """Keeps a link to the replica connected until `close`, and handles the frames from it."""

    def __init__(
        self,
        queue: ConnectionOwner,
        replica_id: str,
        address: Address,
        credentials: Credentials,
        is_local: bool,
    ) -> None:
        super().__init__(replica_id, is_local)
        self.slots = 0
        """Its `max_ongoing_requests`, for the access log."""
        self.app_version = ""
        """The id that people see. If the controller names none, it is `version`."""
        self.socket = ""
        """As in the replica's Endpoint. It tells apart two replicas that have had one id."""
        self.calls: dict[int, Call] = {}
        """The calls that the replica holds, by id, in the order in which they were sent."""
        self.link: Link
        self._queue = queue
        self._address = address
        self._credentials = credentials
        self._side = RouterSide()
        self._wanted_priority = NORMAL
        """The priority with which this router stands in the replica's line, while it is WAITING."""
        self._disconnected = asyncio.Event()
        self._can_share_memory = False
        self._has_warned = False
        self._is_in_doubt = False
        """True while its node is silent, unless it has answered the last probe."""
        self._probing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(stay_connected(self._connect, self._use_link, self._on_connect_failure))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        # A cancelled task's traceback refers to this object, so a task that has ended is dropped.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def is_connecting(self) -> bool:
        """True during the first attempt to connect, when the slots are about to be usable."""
        return self._side.state is RouterState.CONNECTING

    def close(self) -> None:
        """Disconnect for good. The calls that the replica still holds will fail."""
        for task in self._tasks:
            task.cancel()

    def move_to(self, queue: ConnectionOwner) -> None:
        """Serve another queue from here on."""
        self._queue = queue

    def oldest_awaited_call(self) -> Call | None:
        """The oldest call at the replica that has not been cancelled."""
        return next((call for call in self.calls.values() if not call.is_cancelled), None)

    def raise_priority(self, priority: int) -> None:
        """If this router is in the replica's line with a lower priority, ask with this one."""
        if self._side.state is RouterState.WAITING and priority > self._wanted_priority:
            self._want(priority)

    def _want(self, priority: int) -> None:
        self._wanted_priority = priority
        self.link.send(frames.make_want(priority, self._queue.count_queued()))

    def _apply(self, event: RouterEvent) -> None:
        self._side.apply(event)
        self._update_pool()

    def _update_pool(self) -> None:
        is_open = self._side.state is RouterState.OPEN and not self._is_in_doubt
        self._queue.pool.set_open(self, is_open)

    # A replica whose node is silent.

    def set_missing(self, is_missing: bool) -> None:
        """The replica may be gone with its machine, or only its worker may be paused. Find out."""
        if is_missing and self._probing is None and self._tasks:
            self._set_in_doubt(True)
            self._probing = self._start(self._keep_probing())
        elif not is_missing and self._probing is not None:
            self._probing.cancel()
            self._probing = None
            self._set_in_doubt(False)

    def _set_in_doubt(self, is_in_doubt: bool) -> None:
        self._is_in_doubt = is_in_doubt
        self._update_pool()

    async def _keep_probing(self) -> None:
        while True:
            has_answered = await self._probe()
            self._set_in_doubt(not has_answered)
            if has_answered:
                self._queue.dispatch()
            elif self.is_reachable and not self.is_connecting:
                self.link.abort()  # This fails its calls.
            await asyncio.sleep(_PROBE_INTERVAL_S)

    async def _probe(self) -> bool:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                link = await connect(self._address, self._credentials, lambda _: None, lambda: None)
        except (OSError, LinkRefusedError):
            return False
        link.abort()
        return True

    # Connecting and disconnecting.

    async def _connect(self) -> Link:
        self._disconnected.clear()
        self._can_share_memory = False
        return await connect(
            self._address, self._credentials, self._handle_frames, self._on_disconnect
        )

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        if outage_s > _WARN_AFTER_S and not self._has_warned:
            self._has_warned = True
            log.warning("Cannot reach replica %s: %r", self.replica_id, error)
        self._mark_unreachable()
        # A handshake that ends unanswered only shows that the replica's event loop is busy.
        is_busy = isinstance(error, ConnectionResetError)
        if outage_s > _GIVE_UP_AFTER_S and not is_busy and self._probing is None:
            self._queue.on_long_unreachable(self, error)

    def _mark_unreachable(self) -> None:
        """Stop choosing this replica. An ejected sibling may have to take its place."""
        self._apply(RouterEvent.DISCONNECT)
        self.is_reachable = False
        self._queue.outliers.enforce_limit()
        self._queue.dispatch()

    async def _use_link(self, link: Link) -> None:
        self.link = link
        self._has_warned = False
        self.is_reachable = True
        if self._can_share_memory:
            link.share_memory()
        try:
            self._apply(RouterEvent.CONNECT)
            self._queue.dispatch()
            await self._disconnected.wait()
        finally:
            link.abort()
            self._end_link()

    def _on_disconnect(self) -> None:
        """Requeue the calls that were never written, and fail the rest.

        Runs synchronously when the link closes, so that no further call is sent on it.
        """
        if self.calls:  # With no calls, `connect` may not have returned the link yet.
            for frame in self.link.unwritten:
                if frame[KIND] in START_KINDS and frame[CALL_ID] in self.calls:
                    self._queue.requeue(self.calls[frame[CALL_ID]], self)
        self._end_link()

    def _end_link(self) -> None:
        """Mark the link as closed, send queued calls elsewhere, and fail the calls that are here.

        This runs when the link closes and again when its task ends, so it is safe to call twice.
        """
        self._disconnected.set()
        self._mark_unreachable()
        for call in list(self.calls.values()):
            if not call.is_cancelled:
                self._queue.record_cut_off(self)
            call.is_excused = True
            call.fail(ReplicaDiedError(f"Replica {self.replica_id} died during the call."))
            self._queue.release(call, self)

    # Frames from the replica.

    def _handle_frames(self, received: Sequence[Frame]) -> None:
        """A malformed frame or an illegal transition raises, and the link is then closed."""
        queue = self._queue
        now = monotonic()
        for frame in received:
            kind = frame[KIND]
            call = self.calls.get(frame[CALL_ID])
            if call is None:
                self._handle_frame_without_call(frame)
            elif kind in _OUTCOME_KINDS:
                if len(frame) > frames.PLAIN_LAST_FRAME_LENGTH:
                    call.is_excused |= frames.read_is_excused(frame)
                    call.timings = frames.read_timings(frame)
                call.finish(kind, frames.read_outcome(frame))
                if queue.outliers.is_active:
                    queue.outliers.on_call_ended(self, call, call.first_byte_at or now, now)
                queue.release(call, self)
            elif kind in _STREAM_KINDS:
                if not call.first_byte_at and kind in _PIECE_KINDS and not call.is_cancelled:
                    call.first_byte_at = now
                call.receive(frame)
            elif kind == OTHERS and call.draw is not None:
                call.draw.other_calls = frames.read_others(frame)
            elif kind == REFUSED:
                self._on_refused(call)
            else:
                call.fail(frames.FrameError(self._report_unknown_kind(frame)))
                call.cancel()
        queue.dispatch()

    def _handle_frame_without_call(self, frame: Frame) -> None:
        """Handle a frame about the replica. A frame for a call that has ended is dropped."""
        kind = frame[KIND]
        if kind == OFFER:
            self._on_offer(*frames.read_offer(frame))
        elif kind == MODELS:
            self._on_models(frame)
        elif kind == BYE:
            self._on_bye()
        elif frame[CALL_ID] == NO_CALL:
            self._report_unknown_kind(frame)

    def _on_models(self, frame: Frame) -> None:
        self._queue.pool.set_models(self, frames.read_models(frame))
        if frames.read_can_share_memory(frame):
            self._can_share_memory = True
            # If `connect` has not returned the link yet, `_use_link` does this.
            if self._side.state is RouterState.OPEN:
                self.link.share_memory()

    def _on_refused(self, call: Call) -> None:
        # The refusal has put this router in line with the call's priority, unless it had a higher.
        is_in_line = self._side.state is RouterState.WAITING
        if not is_in_line or call.priority > self._wanted_priority:
            self._wanted_priority = call.priority
        self._apply(RouterEvent.RECEIVE_REFUSED)
        self._queue.requeue(call, self)
        self.raise_priority(self._queue.highest_queued_priority())

    def _on_offer(self, is_uncontended: bool, priority: int, offered_slots: int) -> None:
        queue = self._queue
        # Earlier frames of this read may have freed slots or requeued calls. Those go first.
        queue.dispatch()
        room = queue.room_at(self)
        queued = queue.count_queued() if room else 0
        slots = min(offered_slots, room, queued)
        is_outranked = queue.highest_queued_priority() < priority
        answer = self._side.answer_offer(queued, is_uncontended, is_outranked, slots)
        self._update_pool()
        if answer not in (RouterEvent.USE_OFFER, RouterEvent.USE_OFFER_AND_WANT):
            slots = 0
        for _ in range(slots):
            queue.send_next_call(self)
        if slots < offered_slots:
            self.link.send(frames.make_decline())
        if self._side.state is RouterState.WAITING:
            self._want(queue.highest_queued_priority())
        self.link.flush()  # The offered slots are idle until this arrives.

    def _on_bye(self) -> None:
        # This may be the first frame, before `connect` has returned, so `self.link` may be unset.
        self._apply(RouterEvent.RECEIVE_BYE)
        self.close()
        for call in list(self.calls.values()):
            self._queue.requeue(call, self)

    def _report_unknown_kind(self, frame: Frame) -> str:
        """Log the frame's kind, and return the message."""
        reason = frames.describe_unknown_kind(frame, f"Replica {self.replica_id}", "the router")
        log.warning("%s", reason)
        return reason
