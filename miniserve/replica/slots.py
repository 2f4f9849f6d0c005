"""`max_ongoing_requests`, held across all routers, and the links that they call over."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from time import monotonic

from miniserve.replica.exchange import Exchange, Handler
from miniserve.wire import frames
from miniserve.wire.auth import as_server
from miniserve.wire.frames import (
    CALL_ID,
    CANCEL,
    CLOSE,
    CREDIT,
    DATA,
    DECLINE,
    KIND,
    NO_CALL,
    WANT,
)
from miniserve.wire.link import Frame, Link

# How long a router has to use or return a slot that was reserved for it.
_OFFER_DEADLINE_S = 0.5
_SLOW_S = 0.002

log = logging.getLogger("miniserve")


class Slots:
    """Routers that were refused line up, and each freed slot is offered to the first of them."""

    def __init__(self, limit: int, token: str) -> None:
        self.limit = limit
        self.running = 0
        self.handlers: dict[int, Handler] = {}
        """By the kind of a call's first frame."""
        self.on_error: Callable[[str, str], None] = lambda request_id, traceback: None
        self.on_idle: Callable[[], None] | None = None
        self.is_closed = False
        self.token = token
        self.callers: set[Caller] = set()
        self.models: Sequence[str] = ()
        self._line: dict[Caller, None] = {}
        self._reserved: dict[Caller, asyncio.TimerHandle] = {}

    def accept(self) -> Link:
        return Caller(self).link

    def take(self, caller: "Caller") -> bool:
        if self._reserved and caller in self._reserved:
            self._reserved.pop(caller).cancel()
        if self.running + len(self._reserved) >= self.limit:
            return False
        self.running += 1
        return True

    def free(self) -> None:
        self.running -= 1
        if self._line:
            self.offer()
        if self.on_idle and not self.running:
            self.on_idle()

    def line_up(self, caller: "Caller") -> None:
        self._line.setdefault(caller)
        self.offer()

    def give_back(self, caller: "Caller") -> None:
        if timer := self._reserved.pop(caller, None):
            timer.cancel()
        self.offer()

    def forget(self, caller: "Caller") -> None:
        self.callers.discard(caller)
        self._line.pop(caller, None)
        self.give_back(caller)

    def offer(self) -> None:
        while self._line and (free := self.limit - self.running - len(self._reserved)) > 0:
            del self._line[caller := next(iter(self._line))]
            if caller not in self._reserved:
                later = asyncio.get_running_loop().call_later
                self._reserved[caller] = later(_OFFER_DEADLINE_S, self.give_back, caller)
            caller.link.send(frames.make_offer(not self._line and free > 1))

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.offer()

    def stop_accepting(self) -> None:
        self.is_closed = True

    def announce_models(self, models: Sequence[str]) -> None:
        self.models = tuple(models)
        for caller in self.callers:
            caller.link.send(frames.make_models(self.models))

    async def close(self) -> None:
        """Begin no more calls, and give the routers time to read all that was sent."""
        self.is_closed = True
        self._line.clear()
        for caller in self.callers:
            caller.link.send(frames.make_bye())
        patience_s = 1.0  # A silent router must not hold up the exit, but a slow download may.
        while self.callers and patience_s > 0:
            await asyncio.sleep(0.005)
            if not any(caller.link.transport.get_write_buffer_size() for caller in self.callers):
                patience_s -= 0.005


class Caller:
    """One router's link."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.loop = asyncio.get_running_loop()  # Asking costs a system call before Python 3.12.
        self.exchanges: dict[int, Exchange] = {}
        self._hurried_at = 0.0
        self.link = Link(self._receive, self._lost, as_server(slots.token), self._opened)

    def report_error(self, request_id: str, traceback: str) -> None:
        self.slots.on_error(request_id, traceback)

    def end_call(self, last_frame: Frame, began_at: float) -> None:
        """Send a call's last frame, and free its slot."""
        del self.exchanges[last_frame[CALL_ID]]
        # A slow handler may have blocked the loop, and the next may be about to do the same.
        now = monotonic()
        if is_slow := now - began_at > _SLOW_S and now - self._hurried_at > _SLOW_S:
            self._hurried_at = now
        self.link.send_promptly(last_frame, at_once=is_slow or not self.exchanges)
        self.slots.free()

    def _opened(self) -> None:
        self.slots.callers.add(self)
        self.link.send(
            frames.make_bye() if self.slots.is_closed else frames.make_models(self.slots.models)
        )

    def _receive(self, received: Sequence[Frame]) -> None:
        slots = self.slots
        if slots.is_closed:
            return
        for frame in received:
            kind = frame[KIND]
            if kind in slots.handlers:
                start = frames.read_start(frame)
                if slots.take(self):
                    self.exchanges[start.call_id] = Exchange(self, start, slots.handlers[kind])
                else:
                    self.link.send(frames.make_refused(start.call_id))
                    slots.line_up(self)
            elif kind == WANT:
                slots.line_up(self)
            elif kind == DECLINE:
                slots.give_back(self)
            elif kind not in (CANCEL, CREDIT, DATA, CLOSE):
                self._on_unknown_kind(frame)
            elif exchange := self.exchanges.get(frame[CALL_ID]):
                exchange.receive(frame)

    def _on_unknown_kind(self, frame: Frame) -> None:
        reason = frames.describe_unknown_kind(frame, "A router", "the replica")
        log.warning("%s", reason)
        call_id = frame[CALL_ID]
        if call_id in self.exchanges:
            self.exchanges[call_id].abort(reason)
        elif call_id != NO_CALL:
            self.link.send(frames.make_failed(call_id, (reason, None)))

    def _lost(self) -> None:
        self.slots.forget(self)
        for exchange in list(self.exchanges.values()):
            exchange.cancel()
