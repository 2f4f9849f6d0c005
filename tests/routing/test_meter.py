import asyncio
from time import monotonic

import pytest

from miniserve import _context
from miniserve.exceptions import BackPressureError
from miniserve.routing import payloads
from miniserve.wire.messages import LATENCY_BUCKETS
from tests.routing.in_process import Deployment, replica


async def test_a_report_counts_each_call_under_the_version_that_served_it(monkeypatch):
    context = _context.ReplicaContext("app", "Model", _context.ReplicaID("r2"))
    monkeypatch.setattr(_context, "replica", context)
    gate = asyncio.Event()

    async def succeed(exchange):
        await gate.wait()
        return payloads.pack("answered")

    async def fail(exchange):
        raise ValueError("bad version")

    async with Deployment() as deployment:
        await deployment.add(replica(succeed).accept, "old")
        await deployment.add(replica(fail).accept, "new", max_queued_requests=1)
        slow, failing, queued, refused = [deployment.call() for _ in range(4)]
        for response, error in [
            (failing, ValueError),
            (queued, ValueError),
            (refused, BackPressureError),
        ]:
            with pytest.raises(error):
                await response
        first = deployment.queue.take_load(monotonic())
        gate.set()
        await slow
        second = deployment.queue.take_load(monotonic())

    new, old = first.revisions
    assert (new.version, new.running, new.statuses) == ("new", 0, {"500": 2})
    assert (old.version, old.running, old.statuses) == ("old", 1, {})
    assert len(new.service_times) == len(LATENCY_BUCKETS) + 1 and sum(new.service_times) == 2
    assert (first.statuses, first.completed, first.running) == ({"500": 2, "503": 1}, 2, 1)
    assert sum(first.latencies) == sum(first.waits) == 2
    assert first.service_s == new.service_s == pytest.approx(first.latency_s - first.wait_s)
    assert [(each.version, each.statuses) for each in second.revisions] == [("old", {"200": 1})]
