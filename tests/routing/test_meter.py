import asyncio
from time import monotonic

import pytest

from miniserve import _context
from miniserve.exceptions import BackPressureError, ReplicaDiedError
from miniserve.routing import payloads
from miniserve.routing.meter import Meter
from miniserve.routing.method_call import MethodCall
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
    assert (first.shed, first.abandoned, second.shed) == (1, 0, 0)
    assert sum(first.latencies) == sum(first.waits) == 2
    assert first.service_s == new.service_s == pytest.approx(first.latency_s - first.wait_s)
    assert [(each.version, each.statuses) for each in second.revisions] == [("old", {"200": 1})]


@pytest.mark.parametrize(
    "error, counted", [(ValueError, 1), (BackPressureError, 0), (ReplicaDiedError, 0)]
)
async def test_one_request_counts_once_and_not_at_all_for_a_passed_on_refusal_or_loss(
    monkeypatch, error, counted
):
    context = _context.ReplicaContext("app", "Model", _context.ReplicaID("r1"))
    monkeypatch.setattr(_context, "replica", context)

    async def fail(exchange):
        raise error("in a nested call")

    async with Deployment() as deployment:
        await deployment.add(replica(fail).accept, "new")
        for _ in range(3):  # All have one request id.
            with pytest.raises(error):
                await deployment.call()
        (new,) = deployment.queue.take_load(monotonic()).revisions
    assert (new.requests, new.errors, new.statuses) == (counted, counted, {"500": 3})


@pytest.mark.parametrize(
    "status, wait_s, requests, errors",
    [
        (200, 0, 1, 0),
        (404, 0, 1, 0),
        (500, 0, 1, 1),
        (503, 0, 1, 1),  # The handler's own answer.
        (408, 0.1, 1, 1),
        (408, 0.9, 0, 0),
        (499, 0, 0, 0),
    ],
)
def test_which_statuses_count_for_and_against_a_version(status, wait_s, requests, errors):
    call = MethodCall(None, "id", "", "", "__call__", False, payloads.pack({}), {})
    call.status = status
    call.sent_at = wait_s
    meter = Meter()
    meter.record_arrival(0)
    meter.record_end(call, "new", 1)
    (new,) = meter.end_span(("app", "Model"), 1, 0, {}, 0, {}).revisions
    assert (new.requests, new.errors) == (requests, errors)
