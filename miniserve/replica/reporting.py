"""What a replica tells its worker, for the controller: metrics, errors, and how calls fare."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import anyio

from miniserve import _context, metrics
from miniserve.replica.exchange import Exchange, Handler
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    Blockage,
    BlockageReport,
    FirstCall,
    HandlerError,
    ReplicaMetrics,
)

_METRICS_DELAY_S = 1
"""Changes within this time are coalesced into one message."""
_MAX_ERRORS_PER_SECOND = 5
"""Further errors are only in the replica's log."""
_MAX_TRACEBACK_CHARACTERS = 8000
_MAX_REQUEST_ID_CHARACTERS = 200
_FLUSH_POLL_S = 0.005


class Reporter:
    """Sends metrics and errors to the worker, at a limited rate."""

    def __init__(self, replica_id: str, worker: Channel) -> None:
        self._replica_id = replica_id
        self._worker = worker
        self._current_second = 0
        self._errors_this_second = 0

    def start_sending_metrics(self) -> None:
        """Send the metrics, and send them again shortly after each change."""
        loop = asyncio.get_running_loop()

        def send_soon() -> None:
            loop.call_soon_threadsafe(loop.call_later, _METRICS_DELAY_S, self.send_metrics)

        _context.announce_metrics = send_soon
        self.send_metrics()

    def send_metrics(self) -> None:
        families = metrics.snapshot()
        if families:
            self._worker.send(ReplicaMetrics(replica_id=self._replica_id, families=families))

    def send_handler_error(self, request_id: str, traceback: str) -> None:
        second = int(anyio.current_time())
        if second != self._current_second:
            self._current_second = second
            self._errors_this_second = 0
        self._errors_this_second += 1
        if self._errors_this_second > _MAX_ERRORS_PER_SECOND:
            return
        # The round trip replaces lone surrogates, which the message's JSON could not hold.
        text = traceback[-_MAX_TRACEBACK_CHARACTERS:].encode(errors="replace").decode()
        error = HandlerError(
            replica_id=self._replica_id,
            request_id=request_id[:_MAX_REQUEST_ID_CHARACTERS],
            traceback=text,
        )
        self._worker.send(error)

    def send_blockage(self, blockage: Blockage | None) -> None:
        self._worker.send(BlockageReport(blockage=blockage))

    def announce_first_call(self, handlers: dict[int, Handler]) -> None:
        """Wrap the handlers until the first call, so that later calls pay nothing."""
        originals = dict(handlers)

        def answer_first_call(exchange: Exchange) -> Coroutine[Any, Any, Any]:
            handlers.update(originals)
            self._worker.send(FirstCall())
            self._worker.link.flush()  # The call may end this process.
            return originals[exchange.start.kind](exchange)

        handlers.update(dict.fromkeys(originals, answer_first_call))

    async def flush(self) -> None:
        """Wait until every message to the worker has left this process."""
        link = self._worker.link
        link.flush()
        await anyio.sleep(0)
        while link.transport.get_write_buffer_size():
            await anyio.sleep(_FLUSH_POLL_S)
