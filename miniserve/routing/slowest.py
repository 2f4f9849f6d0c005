"""Picking the slowest requests of a span, for the controller to keep. See `meter.py`."""

import heapq
from typing import NamedTuple

from miniserve.routing.call import Call
from miniserve.wire import timings
from miniserve.wire.messages import DeploymentKey, SlowRequest, TimedStep, ordinary_key
from miniserve.wire.timings import Timings

_KEPT_IN_A_SPAN = 3
_WEBSOCKET_ACCEPTED = 101


class _Kept(NamedTuple):
    """The facts of a call. The call itself may hold a large body."""

    latency_s: float
    call_id: int
    """Breaks a tie, so that the other fields are never compared."""
    request_id: str
    name: str
    replica_id: str
    wait_s: float
    run_s: float
    status: int
    timings: Timings | None


class SlowestCalls:
    def __init__(self) -> None:
        self.threshold_s = 0.0
        """A call that took no longer than this need not be added."""
        self._heap: list[_Kept] = []

    def add(self, call: Call, now: float) -> None:
        """A stream may rightly be long, so it is ranked by the time to its first piece."""
        latency_s = (call.first_byte_at or now) - call.arrived_at
        if latency_s <= self.threshold_s or call.status == _WEBSOCKET_ACCEPTED:
            return
        sent_at = call.sent_at or now
        request_id, name = call.describe()
        kept = _Kept(
            latency_s,
            call.id,
            request_id,
            name,
            call.replica_id,
            sent_at - call.arrived_at,
            now - sent_at,
            call.status,
            call.timings,
        )
        if len(self._heap) < _KEPT_IN_A_SPAN:
            heapq.heappush(self._heap, kept)
        else:
            heapq.heapreplace(self._heap, kept)
        if len(self._heap) == _KEPT_IN_A_SPAN:
            self.threshold_s = self._heap[0].latency_s

    def as_records(self, key: DeploymentKey) -> list[SlowRequest]:
        return [_as_record(kept, ordinary_key(key)) for kept in self._heap]


def _as_record(kept: _Kept, key: DeploymentKey) -> SlowRequest:
    app, deployment = key
    steps = [
        TimedStep(
            app=app,
            deployment=deployment,
            replica_id=kept.replica_id,
            name=kept.name,
            wait_s=kept.wait_s,
            run_s=kept.run_s,
            status=kept.status,
        )
    ]
    for depth, step in timings.flatten(kept.timings, kept.wait_s):
        fields = step._asdict()
        del fields["inner"], fields["slots"]
        steps.append(TimedStep(depth=depth, **fields))
    return SlowRequest(request_id=kept.request_id, latency_s=kept.latency_s, steps=steps)
