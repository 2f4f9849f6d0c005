"""What a replica tells its worker, for the controller: metrics, errors, and how calls fare."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import anyio

from miniserve import _context, metrics
from miniserve.app.tracebacks import user_traceback
from miniserve.replica import threads
from miniserve.replica.error_reports import ErrorReporter
from miniserve.replica.exchange import Exchange, Handler
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    AutoscalingStats,
    Blockage,
    BlockageReport,
    FirstCall,
    ReplicaMetrics,
)

_METRICS_DELAY_S = 1
"""Changes within this time are coalesced into one message."""
_FLUSH_POLL_S = 0.005
_STATS_INTERVAL_S = 0.5
_STATS_TIMEOUT_S = 10

log = logging.getLogger("miniserve")


class Reporter:
    """Sends metrics and errors to the worker, at a limited rate."""

    def __init__(self, replica_id: str, worker: Channel) -> None:
        self._replica_id = replica_id
        self._worker = worker
        self.errors = ErrorReporter(replica_id, worker.send)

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

    async def send_stats(self, record: Callable[[], Any]) -> NoReturn:
        """Keep reporting what `record_autoscaling_stats` returns. A failure gives no sample."""
        last_error = ""
        while True:
            try:
                with anyio.fail_after(_STATS_TIMEOUT_S):
                    values = {
                        name: float(value) for name, value in (await threads.call(record)).items()
                    }
                if not all(map(math.isfinite, values.values())):
                    raise ValueError(f"the values should be finite, got {values}")
                self._worker.send(AutoscalingStats(replica_id=self._replica_id, values=values))
            except Exception as error:
                if repr(error) != last_error:
                    log.error("record_autoscaling_stats failed:\n%s", user_traceback(error))
                last_error = repr(error)
            await anyio.sleep(_STATS_INTERVAL_S)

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
        self.errors.send_waiting()
        link = self._worker.link
        link.flush()
        await anyio.sleep(0)
        while link.transport.get_write_buffer_size():
            await anyio.sleep(_FLUSH_POLL_S)
