"""Tells the autoscaler about batches. The routers cannot see how long a call waits for one."""

import asyncio
import threading

from miniserve.policy.autoscaling.signals import TICK_S, BatchTotals
from miniserve.wire.channel import Channel
from miniserve.wire.messages import BatchLoad, BatchReport


class BatchReporter:
    """Sums up the batches that end, and sends the sums one tick after the first of them."""

    def __init__(self, replica_id: str, worker: Channel) -> None:
        self._replica_id = replica_id
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._totals: dict[str, BatchTotals] = {}

    def record(self, function: str, size: int, seconds: float, wait_s: float, at_once: int) -> None:
        """Count a batch. A user's thread may call this, if it runs an event loop of its own."""
        batch = BatchTotals.of_batch(size, seconds, wait_s, at_once)
        with self._lock:
            if not self._totals:
                self._loop.call_soon_threadsafe(self._loop.call_later, TICK_S, self._send)
            self._totals[function] = batch.plus(self._totals.get(function, BatchTotals()))

    def _send(self) -> None:
        with self._lock:
            totals = self._totals
            self._totals = {}
        functions = {name: BatchLoad(**each._asdict()) for name, each in totals.items()}
        self._worker.send(BatchReport(replica_id=self._replica_id, functions=functions))
