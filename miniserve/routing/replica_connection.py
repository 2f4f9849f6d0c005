"""A router's link to one replica, and the calls that are on it."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from miniserve.exceptions import ReplicaDiedError
from miniserve.routing.call import Call
from miniserve.routing.pool import Member
from miniserve.wire import frames
from miniserve.wire.auth import Credentials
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
    OFFER,
    REFUSED,
    START_KINDS,
    WHOLE,
    FrameError,
)
from miniserve.wire.link import Address, Frame, Link, connect
from miniserve.wire.reconnect import stay_connected

if TYPE_CHECKING:
    from miniserve.routing.queue import DeploymentQueue

# A replica that has just died is unreachable until its route is withdrawn. That needs no warning.
_WARN_AFTER_S = 0.75

log = logging.getLogger("miniserve")


class Peer(Member):
    def __init__(
        self,
        queue: "DeploymentQueue",
        replica_id: str,
        address: Address,
        credentials: Credentials,
        is_local: bool,
    ) -> None:
        super().__init__(is_local)
        self.replica_id = replica_id
        self.version = ""
        self.calls: dict[int, Call] = {}
        self.is_connecting = True
        """On its first attempt, so its slots are about to be usable."""
        self.link: Link
        self._queue = queue
        self._has_warned = False
        self._lost = asyncio.Event()
        self._tasks = {task := asyncio.create_task(self._stay_connected(address, credentials))}
        task.add_done_callback(self._tasks.discard)  # Its traceback would keep this one alive.

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _stay_connected(self, address: Address, credentials: Credentials) -> None:
        async def connect_once() -> Link:
            self._lost.clear()
            return await connect(address, credentials, self._receive, self._lose)

        await stay_connected(connect_once, self._use_link, self._on_connect_failure)

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        if outage_s > _WARN_AFTER_S and not self._has_warned:
            self._has_warned = True
            log.warning("Cannot reach replica %s: %r", self.replica_id, error)
        self._queue.reachable(self, False)

    async def _use_link(self, link: Link) -> None:
        self.link = link
        self._has_warned = False
        try:
            self._queue.reachable(self, self.link.is_open)
            await self._lost.wait()
        finally:
            self.link.abort()
            self._drop()

    def _lose(self) -> None:
        """In the turn in which the link is lost, so that no further call is sent to its death."""
        if self.calls:  # Without any, `connect` may not have returned the link yet.
            never_sent = {
                frame[CALL_ID] for frame in self.link.unwritten if frame[KIND] in START_KINDS
            }
            for call_id in never_sent & self.calls.keys():
                self._queue.take_back(self.calls[call_id], self)
        self._drop()

    def _drop(self) -> None:
        self._lost.set()
        self._queue.reachable(self, False)
        for call in list(self.calls.values()):
            call.fail(ReplicaDiedError(f"Replica {self.replica_id} died during the call."))
            self._queue.release(call, self)

    def _receive(self, received: Sequence[Frame]) -> None:
        queue, calls = self._queue, self.calls
        for frame in received:
            kind = frame[KIND]
            if (call := calls.get(frame[CALL_ID])) is None:
                if kind == BYE:
                    self._take_leave()
                    break
                self._receive_news(frame)
            elif kind in (END, FAILED):
                call.finish(kind, frames.read_outcome(frame))
                queue.release(call, self)
            elif kind == REFUSED:
                queue.pool.set_open(self, False)
                queue.take_back(call, self)
            elif kind in (DATA, WHOLE, HEAD, CREDIT, CLOSE):
                call.receive(frame)
            else:
                call.fail(FrameError(self._log_unknown_kind(frame)))
                call.cancel()
        queue.dispatch()

    def _receive_news(self, frame: Frame) -> None:
        if frame[KIND] == OFFER:
            self._queue.offered(self, may_send_freely=frames.read_offer(frame))
        elif frame[KIND] == MODELS:
            self._queue.pool.set_models(self, frames.read_models(frame))
        elif frame[CALL_ID] == frames.NO_CALL:
            self._log_unknown_kind(frame)

    def _log_unknown_kind(self, frame: Frame) -> str:
        reason = frames.describe_unknown_kind(frame, f"Replica {self.replica_id}", "the router")
        log.warning("%s", reason)
        return reason

    def _take_leave(self) -> None:
        # This may be the link's first frame, before `connect` has returned it.
        self.close()
        self.is_connecting = False
        self._queue.pool.set_open(self, False)
        for call in list(self.calls.values()):
            self._queue.take_back(call, self)
