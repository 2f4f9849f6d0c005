"""`max_ongoing_requests`, held across all routers, and the links that they call over."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from miniserve.replica.exchange import Exchange
from miniserve.wire.auth import as_server
from miniserve.wire.frames import BYE, DECLINE, METHOD, MODELS, OFFER, REFUSED, WANT
from miniserve.wire.link import Frame, Link

# How long a router has to use or return a slot that was reserved for it.
_OFFER_DEADLINE_S = 0.5
_SLOW_S = 0.002

Handler = Callable[[Exchange], Coroutine[Any, Any, Any]]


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
            caller.link.send((OFFER, 0, not self._line and free > 1))

    def announce(self, models: Sequence[str]) -> None:
        self.models = tuple(models)
        for caller in self.callers:
            caller.link.send((MODELS, 0, self.models))

    async def close(self) -> None:
        """Begin no more calls, and give the routers time to read all that was sent."""
        self.is_closed = True
        self._line.clear()
        for caller in self.callers:
            caller.link.send((BYE, 0))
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

    def end(self, last: Frame, began: float) -> None:
        """Send a call's last frame, and free its slot."""
        del self.exchanges[last[1]]
        # A slow handler may have blocked the loop, and the next may be about to do the same.
        now = monotonic()
        if is_slow := now - began > _SLOW_S and now - self._hurried_at > _SLOW_S:
            self._hurried_at = now
        self.link.send_promptly(last, at_once=is_slow or not self.exchanges)
        self.slots.free()

    def _opened(self) -> None:
        self.slots.callers.add(self)
        self.link.send((BYE, 0) if self.slots.is_closed else (MODELS, 0, self.slots.models))

    def _receive(self, frames: Sequence[Frame]) -> None:
        slots = self.slots
        if slots.is_closed:
            return
        for frame in frames:
            kind = frame[0]
            if kind <= METHOD:
                if slots.take(self):
                    self.exchanges[frame[1]] = Exchange(self, frame, slots.handlers[kind])
                else:
                    self.link.send((REFUSED, frame[1]))
                    slots.line_up(self)
            elif kind == WANT:
                slots.line_up(self)
            elif kind == DECLINE:
                slots.give_back(self)
            elif exchange := self.exchanges.get(frame[1]):
                exchange.receive(frame)

    def _lost(self) -> None:
        self.slots.forget(self)
        for exchange in list(self.exchanges.values()):
            exchange.cancel()
