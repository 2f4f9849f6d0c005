"""A replica's links from routers, and the calls that it accepts on them.

`wire/slot_protocol.py` decides which calls get a slot. This module feeds it the frames that arrive,
and starts an Exchange for each call that it admits.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic

from miniserve.config.priority import NORMAL
from miniserve.replica.exchange import Exchange, Handler
from miniserve.replica.priorities import SlotPriorities
from miniserve.wire import frames
from miniserve.wire.auth import as_server
from miniserve.wire.frames import CALL_ID, CANCEL, CLOSE, CREDIT, DATA, DECLINE, KIND, NO_CALL, WANT
from miniserve.wire.link import Frame, Link
from miniserve.wire.slot_protocol import ReplicaSide, SlotAllocator, Timer

# The last frame of a call that took longer than this is written at once, and not coalesced.
_SLOW_CALL_S = 0.002
# How long an exiting replica waits for routers to disconnect, once it has written everything.
_DISCONNECT_WAIT_S = 1.0
_DISCONNECT_POLL_S = 0.005

log = logging.getLogger("miniserve")


class Slots:
    """Accepts links from routers, and runs at most `max_ongoing_requests` of their calls."""

    def __init__(self, limit: int, token: str) -> None:
        self.handlers: dict[int, Handler] = {}
        """The handler for each kind of start frame."""
        self.on_error: Callable[[str, BaseException, str], None] = lambda *details: None
        """Called when a handler raises an unexpected exception."""
        self.on_idle: Callable[[], None] | None = None
        """Called whenever the last running call has ended."""
        self.is_closed = False
        self.allocator = SlotAllocator(limit, _call_later)
        self.priorities: SlotPriorities | None = None
        """None until a router names a priority other than normal."""
        self.last_call_began_at = 0.0
        self.last_call_ended_at = 0.0
        """The times of the call that has ended last. Zero if none has."""
        self._token = token
        self._connections: set[ConnectionFromRouter] = set()
        self._model_ids: Sequence[str] = ()

    @property
    def running(self) -> int:
        return self.allocator.running

    def accept(self) -> Link:
        """The protocol factory for the replica's listening sockets."""
        return ConnectionFromRouter(self, self._token).link

    def set_limit(self, limit: int) -> None:
        self.allocator.set_limit(limit)

    def note_priority(self, priority: int) -> None:
        """Begin to share the slots by priority, if this is the first that is not normal."""
        if priority == NORMAL or self.priorities is not None:
            return
        self.priorities = SlotPriorities(self.running, self.allocator.offer_free_slots)
        self.allocator.precedence = self.priorities
        headroom = self.priorities.headroom
        if self.last_call_ended_at:
            duration_s = self.last_call_ended_at - self.last_call_began_at
            headroom.record_end(NORMAL, duration_s, self.last_call_ended_at)
        if self.running:
            headroom.record_start(NORMAL, monotonic())

    def announce_models(self, model_ids: Sequence[str]) -> None:
        """Tell every router, present and future, which multiplexed models are loaded."""
        self._model_ids = tuple(model_ids)
        for connection in self._connections:
            connection.link.send(frames.make_models(self._model_ids))

    def stop_accepting(self) -> None:
        """Send BYE to every router, and begin no more calls. No call may be running."""
        if not self.is_closed:
            self.is_closed = True
            for connection in self._connections:
                self.allocator.dismiss(connection.side)

    async def close(self) -> None:
        """Stop accepting calls, and give the routers time to read all that was sent."""
        self.stop_accepting()
        # A silent router must not delay the exit for long, but a slow download may. So time counts
        # only while nothing is left to write.
        remaining_s = _DISCONNECT_WAIT_S
        while self._connections and remaining_s > 0:
            await asyncio.sleep(_DISCONNECT_POLL_S)
            if not self._has_unwritten_bytes():
                remaining_s -= _DISCONNECT_POLL_S

    def add_connection(self, connection: "ConnectionFromRouter") -> None:
        self._connections.add(connection)
        if self.is_closed:
            self.allocator.dismiss(connection.side)
        else:
            link = connection.link
            link.send(frames.make_models(self._model_ids, link.can_share_memory))

    def remove_connection(self, connection: "ConnectionFromRouter") -> None:
        self._connections.discard(connection)
        self.allocator.on_disconnect(connection.side)

    def count_other_calls(self, asker: "ConnectionFromRouter", within_s: float) -> int:
        """The answer to `frames.COUNT_OTHERS`."""
        since = monotonic() - within_s
        others = self._connections - {asker}
        return sum(connection.count_calls(since) for connection in others)

    def _has_unwritten_bytes(self) -> bool:
        links = (connection.link for connection in self._connections)
        return any(link.transport.get_write_buffer_size() for link in links)


class ConnectionFromRouter:
    """A replica's link from one router, and that router's running calls."""

    def __init__(self, slots: Slots, token: str) -> None:
        self.loop = asyncio.get_running_loop()  # Kept, as this makes a system call in Python 3.11.
        self.link = Link(self._handle_frames, self._on_disconnect, as_server(token), self._on_open)
        self.side = ReplicaSide(self._send_slot_frame)
        self._slots = slots
        self._exchanges: dict[int, Exchange] = {}
        self._slow_call_flushed_at = 0.0
        self._call_ended_at = -math.inf

    def count_calls(self, since: float) -> int:
        """This router's running calls. If it has none, 1 if a call has ended after `since`."""
        return len(self._exchanges) or int(self._call_ended_at > since)

    def end_call(self, last_frame: Frame, began_at: float) -> None:
        """Send a call's last frame, and free its slot."""
        exchange = self._exchanges.pop(last_frame[CALL_ID])
        # A slow handler may have blocked the loop, and the next one may be about to do the same,
        # which would hold this frame back. Calls that end together, as a batch does, still share
        # a write.
        now = monotonic()
        self._call_ended_at = now
        is_slow = now - began_at > _SLOW_CALL_S and now - self._slow_call_flushed_at > _SLOW_CALL_S
        if is_slow:
            self._slow_call_flushed_at = now
        slots = self._slots
        is_urgent = is_slow or not self._exchanges
        # If the freed slot is offered at once, that is more urgent still, and is written first.
        self.link.send_promptly(last_frame, is_urgent and not slots.allocator.has_line)

        if slots.priorities is None:
            slots.last_call_began_at = began_at
            slots.last_call_ended_at = now
        else:
            slots.priorities.on_end(frames.read_priority(exchange.meta), now - began_at, now)
        slots.allocator.on_call_ended()
        if is_urgent:
            self.link.flush()
        if slots.on_idle is not None and not slots.running:
            slots.on_idle()

    def report_error(self, request_id: str, error: BaseException, traceback: str) -> None:
        self._slots.on_error(request_id, error, traceback)

    def _send_slot_frame(self, frame: Frame) -> None:
        # The slots of an offer are idle until the router has answered it.
        self.link.send_promptly(frame, at_once=frame[KIND] == frames.OFFER)

    def _on_open(self) -> None:
        self._slots.add_connection(self)

    def _on_disconnect(self) -> None:
        self._slots.remove_connection(self)
        for exchange in list(self._exchanges.values()):
            exchange.cancel()

    def _handle_frames(self, received: Sequence[Frame]) -> None:
        """A malformed frame raises before it takes a slot, and the link is then closed."""
        slots = self._slots
        if slots.is_closed:
            return
        for frame in received:
            kind = frame[KIND]
            call_id = frame[CALL_ID]
            if kind in slots.handlers:
                start = frames.read_start(frame)
                if call_id in self._exchanges:
                    raise frames.FrameError(f"A router started call {call_id} twice.")
                priority = NORMAL
                if start.meta:
                    priority = frames.read_priority(start.meta)
                    slots.note_priority(priority)
                if slots.allocator.on_start(self.side, call_id, priority):
                    if slots.priorities is not None:
                        slots.priorities.on_start(priority)
                    self._exchanges[call_id] = Exchange(self, start, slots.handlers[kind])
                    if frames.COUNT_OTHERS in start.meta:
                        count = slots.count_other_calls(self, start.meta[frames.COUNT_OTHERS])
                        self.link.send(frames.make_others(call_id, count))
            elif kind in (CANCEL, CREDIT, DATA, CLOSE):
                # The call may have ended, or been refused, while this frame was on its way.
                if call_id in self._exchanges:
                    self._exchanges[call_id].receive(frame)
            elif kind == WANT:
                priority, wanted_slots = frames.read_want(frame)
                slots.note_priority(priority)
                slots.allocator.on_want(self.side, priority, wanted_slots)
            elif kind == DECLINE:
                slots.allocator.on_decline(self.side)
            else:
                self._on_unknown_kind(frame)

    def _on_unknown_kind(self, frame: Frame) -> None:
        reason = frames.describe_unknown_kind(frame, "A router", "the replica")
        log.warning("%s", reason)
        call_id = frame[CALL_ID]
        if call_id in self._exchanges:
            self._exchanges[call_id].abort(reason)
        elif call_id != NO_CALL:
            self.link.send(frames.make_failed(call_id, (reason, None)))


def _call_later(delay_s: float, callback: Callable[[], None]) -> Timer:
    # The loop is looked up on each use, since Slots may be created before it runs.
    return asyncio.get_running_loop().call_later(delay_s, callback)
