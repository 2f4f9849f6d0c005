"""Shedding and priorities on a real instance. `bench/resilience.py` has the figures."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import miniserve as serve
from miniserve.exceptions import MiniserveError
from tests.support import open_loop
from tests.support.harness import wait_until

GATED = """
@serve.deployment(max_ongoing_requests=1, {options})
class Gated:
    async def __call__(self, request):
        return await self.work(request.query_params["name"])

    async def work(self, name):
        record(serve.get_replica_context().app_name, name)
        await gate(serve.get_replica_context().app_name)
        return name

app = Gated.bind()
"""
NESTED = """
from miniserve import _context

@serve.deployment
class Leaf:
    def __call__(self):
        return _context.request.get().priority

@serve.deployment
class Front:
    def __init__(self, leaf):
        self.leaf = leaf

    async def __call__(self, request):
        return [await self.leaf.remote(), await self.leaf.options(priority="high").remote()]

    async def inherited(self):
        return await self.leaf.remote()

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=60)
    async def batched(self, items):
        return [await self.leaf.remote()] * len(items)

app = Front.bind(Leaf.bind())
"""
LOW = {"x-request-priority": "low"}


def wait_for_queued(instance, app, count):
    wait_until(lambda: instance.deployment(app=app)["queued"] == count)


@pytest.mark.parametrize("definition", ["async def", "def"])
def test_when_clients_give_up_the_rest_are_refused_early_and_the_slots_do_useful_work(
    shared, deploy, definition
):
    name = definition.replace(" ", "_") + "_overload"
    sleep = {"async def": "await asyncio.sleep", "def": "time.sleep"}[definition]
    source = f"""
        @serve.deployment
        class Slow:
            {definition} __call__(self, request):
                record("{name}")
                {sleep}(0.25)

        app = Slow.bind()
        """
    deploy(name, source)
    clients = open_loop.Clients(40, f"/{name}", patience_s=1.5)
    open_loop.run(shared.port, 6, clients)

    # In a first-in-first-out queue, no request that is sent after the first 3 s is answered.
    late = [answer.status for answer in clients.answers if answer.sent_s > 3.5]
    assert late.count(200) > late.count(open_loop.GAVE_UP)
    refusals = clients.with_status(503)
    assert "Slow is overloaded" in refusals[-1].text
    assert "its clients give up after" in refusals[-1].text
    assert "retry-after: " in refusals[-1].head
    assert len(shared.records(name)) <= len(clients.answers) - len(refusals)


def test_a_call_past_max_wait_s_is_refused_and_never_runs(shared, deploy, handle_of):
    deploy("limited", GATED.format(options="max_wait_s=0.2"))
    handle = handle_of("limited").work
    running = handle.remote("running")
    wait_until(lambda: shared.records("limited"))

    reply = shared.get("/limited?name=http")
    assert reply.status == 503
    assert "max_wait_s is 0.2" in reply.text
    assert int(reply.headers["retry-after"]) >= 1
    with pytest.raises(serve.exceptions.BackPressureError, match="max_wait_s is"):
        handle.remote("handle").result()

    shared.open_gate("limited")
    assert running.result() == "running"
    assert handle.remote("later").result() == "later"
    assert shared.records("limited") == ["running", "later"]


def test_queued_calls_run_by_priority_and_then_in_order(shared, deploy, handle_of):
    deploy("ordered", GATED.format(options=""))
    handle = handle_of("ordered")
    responses = [handle.work.remote("running")]
    wait_until(lambda: shared.records("ordered"))
    for name in ["low 1", "normal 1", "high 1", "low 2", "high 2", "normal 2"]:
        responses.append(handle.options(priority=name.split()[0]).work.remote(name))
    wait_for_queued(shared, "ordered", 6)
    shared.open_gate("ordered")
    for response in responses:
        response.result()
    expected = ["running", "high 1", "high 2", "normal 1", "normal 2", "low 1", "low 2"]
    assert shared.records("ordered") == expected


def test_a_priority_holds_between_routers_that_compete_for_a_replica(shared, deploy, handle_of):
    deploy("shared_slot", GATED.format(options=""))
    handle = handle_of("shared_slot").work
    # Open the link now. A call that waits for its link is queued, but the replica has not seen it.
    with pytest.raises(MiniserveError, match="no method"):
        handle.nosuch.remote().result()
    with ThreadPoolExecutor() as threads:
        for _ in range(4):
            threads.submit(shared.get, "/shared_slot?name=proxy", headers=LOW)
        wait_for_queued(shared, "shared_slot", 3)
        for _ in range(3):
            handle.remote("script")
        wait_for_queued(shared, "shared_slot", 6)
        shared.open_gate("shared_slot")
    assert shared.records("shared_slot") == ["proxy", *["script"] * 3, *["proxy"] * 3]


def test_a_full_queue_drops_a_low_call_for_a_normal_one(shared, deploy):
    deploy("full", GATED.format(options="max_queued_requests=1"))
    with ThreadPoolExecutor() as threads:
        threads.submit(shared.get, "/full?name=running")
        wait_until(lambda: shared.records("full"))
        low = threads.submit(shared.get, "/full?name=low", headers=LOW)
        wait_for_queued(shared, "full", 1)
        normal = threads.submit(shared.get, "/full?name=normal")
        try:
            assert low.result(timeout=30).status == 503
        finally:
            shared.open_gate("full")
        assert normal.result().text == "normal"
    assert shared.records("full") == ["running", "normal"]


@pytest.fixture(scope="module")
def nested(deploy):
    deploy("nested", NESTED)


@pytest.mark.parametrize(("header", "expected"), [("low", -1), ("LOW", -1), ("high", 0)])
def test_a_client_can_only_lower_its_priority_and_nested_calls_inherit_it(
    shared, nested, header, expected
):
    assert shared.get("/nested", headers={"x-request-priority": header}).json() == [expected, 1]


def test_a_trusted_proxy_can_raise_a_priority(instance):
    instance.start("--http-options", '{"trusted_proxies": ["127.0.0.1"]}')
    instance.deploy(NESTED)
    assert instance.get(headers={"x-request-priority": "high"}).json() == [1, 1]


def test_a_handle_keeps_its_priority_through_other_options(nested, handle_of):
    handle = handle_of("nested").options(priority="low")
    assert handle.inherited.remote().result() == -1
    assert handle.options(method_name="inherited").remote().result() == -1
    assert handle.options(priority="normal").inherited.remote().result() == 0


def test_a_batch_has_the_highest_priority_of_its_calls(nested, handle_of):
    handle = handle_of("nested").batched
    responses = [handle.options(priority=name).remote(name) for name in ("low", "high")]
    assert [response.result() for response in responses] == [1, 1]


@pytest.mark.parametrize("priority", ["urgent", "", 1, ["low"]])
def test_a_handle_refuses_an_unknown_priority(priority):
    with pytest.raises(ValueError, match="'high', 'normal' or 'low'"):
        serve.handle.DeploymentHandle("Model", "default").options(priority=priority)


@pytest.mark.parametrize("priority", [b"urgent", b"1", b"\xff"])
def test_the_proxy_refuses_an_unknown_priority(shared, nested, priority):
    with socket.create_connection(("127.0.0.1", shared.port), timeout=30) as client:
        head = b"GET /nested HTTP/1.1\r\nconnection: close\r\nx-request-priority: %s\r\n\r\n"
        client.sendall(head % priority)
        response = client.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 400")
    assert b"high, normal or low" in response
