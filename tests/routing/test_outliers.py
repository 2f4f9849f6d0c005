"""Outlier ejection, with real routers and replicas."""

import asyncio
import os
import signal

import pytest
import sniffio

from miniserve import _context
from miniserve.routing import payloads
from tests.routing.in_process import Deployment, replica, until
from tests.support.harness import Instance, wait_until

APP = """
@serve.deployment(num_replicas={replicas})
class Model:
    async def __call__(self, request):
        if is_open(f"raise-{{os.getpid()}}"):
            raise RuntimeError("broken")
        slowdown = 10 if is_open(f"slow-{{os.getpid()}}") else 1
        if request.scope["path"].endswith("/stream"):
            return self.stream({seconds} * slowdown)
        await asyncio.sleep({seconds} * slowdown)
        return str(os.getpid())

    async def stream(self, seconds):
        await asyncio.sleep(seconds)
        yield str(os.getpid())

app = Model.bind()
"""


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("outliers")) as instance:
        yield instance.start()


def deploy(instance, name, replicas=4, seconds=0.05):
    """Returns the oldest replica."""
    source = APP.format(replicas=replicas, seconds=seconds)
    instance.deploy(source, "--name", name, "--route-prefix", f"/{name}", module=name)
    return instance.replicas(app=name)[0]


def events(instance, app):
    return "\n".join(event["message"] for event in instance.events() if event["app"] == app)


def test_an_oldest_replica_that_raises_is_ejected_and_replaced(instance):
    oldest = deploy(instance, "raising", seconds=0.2)
    with instance.traffic(clients=4, path="/raising", pause_s=0.1) as traffic:
        traffic.wait_for_more()
        instance.open_gate(f"raise-{oldest['pid']}")
        wait_until(lambda: "is being replaced" in events(instance, "raising"))
        wait_until(lambda: len(set(instance.pids(app="raising")) - {oldest["pid"]}) == 4)
        wait_until(lambda: oldest["pid"] not in instance.pids(app="raising"))
        traffic.wait_for_more()
    assert 3 <= len(traffic.failures) <= 25
    assert "is ejected from routing: it failed" in events(instance, "raising")
    assert "died" not in events(instance, "raising")


@pytest.mark.parametrize("path", ["whole", "stream"])
def test_an_oldest_replica_that_is_ten_times_slower_gets_few_requests(instance, path):
    oldest = deploy(instance, path, replicas=2, seconds=0.03)
    instance.open_gate(f"slow-{oldest['pid']}")
    with instance.traffic(clients=1, path=f"/{path}/{path}") as traffic:
        wait_until(lambda: "is ejected from routing: it took" in events(instance, path), 60)
        wait_until(lambda: len(traffic.outcomes) >= 60)
    assert not traffic.failures
    served = [outcome.text for outcome in traffic.outcomes]
    assert served.count(str(oldest["pid"])) <= len(served) / 3


def test_a_router_ejects_without_the_controller_and_tells_the_next_one(instance):
    oldest = deploy(instance, "alone", replicas=2, seconds=0)
    assert instance.get("/alone").status == 200
    controller = instance.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGSTOP)
    try:
        instance.open_gate(f"raise-{oldest['pid']}")
        statuses = [instance.get("/alone").status for _ in range(100)]
    finally:
        os.kill(controller, signal.SIGKILL)
    assert 3 <= statuses.count(500) <= 20
    wait_until(lambda: "is being replaced" in events(instance, "alone"))


# Handle calls, on the test's own loop.


@pytest.fixture
def as_in_a_replica(monkeypatch):
    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # See wire/event_loop.py.
    context = _context.ReplicaContext("app", "Model", _context.ReplicaID("r1"))
    monkeypatch.setattr(_context, "replica", context)


async def answer(exchange):
    return payloads.pack("well")


async def fail(exchange):
    raise RuntimeError("broken")


async def test_an_ejected_replica_returns_when_its_only_sibling_is_lost(as_in_a_replica):
    async with Deployment() as deployment:
        sibling = replica(answer)
        await deployment.add(replica(fail).accept)
        await deployment.add(sibling.accept)
        for _ in range(100):
            await asyncio.gather(deployment.call(), return_exceptions=True)
        assert [each.replica_id for each in deployment.queue.outliers.ejected] == ["r1"]
        sibling.stop_accepting()
        await until(lambda: not deployment.queue.outliers.ejected)
        with pytest.raises(RuntimeError, match="broken"):
            await deployment.call()


@pytest.mark.parametrize(("other_calls", "is_ejected"), [(0, True), (30, False)])
async def test_a_replica_is_not_blamed_for_the_calls_of_other_routers(
    as_in_a_replica, other_calls, is_ejected
):
    release = asyncio.Event()

    async def answer_slowly(exchange):
        if "hold" in exchange.meta:
            await release.wait()
        await asyncio.sleep(0.06)
        return payloads.pack("slow")

    async with Deployment() as deployment, Deployment() as other:
        oldest = replica(answer_slowly, limit=100)
        await other.add(oldest.accept, max_ongoing_requests=100)
        held = [other.call({"hold": True}) for _ in range(other_calls)]
        await until(lambda: oldest.running == other_calls)
        await deployment.add(oldest.accept)
        await deployment.add(replica(answer).accept)
        slow_calls = 0
        while slow_calls < 20 and not deployment.queue.outliers.ejected:
            slow_calls += await deployment.call() == "slow"
        assert bool(deployment.queue.outliers.ejected) == is_ejected
        release.set()
        await asyncio.gather(*held)
