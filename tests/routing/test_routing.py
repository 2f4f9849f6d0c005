import asyncio
import contextlib
import gc
import os
import signal
import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import miniserve as serve
from miniserve._context import RequestContext
from miniserve.handle import DeploymentResponse
from miniserve.replica.slots import Slots
from miniserve.routing import payloads
from miniserve.routing.method_call import MethodCall
from miniserve.routing.pool import MAX_GUESSES, Candidate, Pool
from miniserve.routing.router import Router
from miniserve.wire.auth import Credentials
from miniserve.wire.frames import METHOD
from miniserve.wire.messages import Endpoint, Route
from tests.support.harness import wait_until

INDEX = st.integers(0, 5)
MODEL = st.sampled_from("abc")
RESET = st.tuples(st.just("reset"), st.sets(INDEX), st.integers(1, 4))
STEPS = st.lists(
    st.one_of(
        st.tuples(st.just("send"), st.just("") | MODEL, st.integers(1, 4)),
        st.tuples(st.just("finish"), INDEX, st.none()),
        st.tuples(st.just("open"), INDEX, st.booleans()),
        st.tuples(st.just("announce"), INDEX, st.lists(MODEL, unique=True)),
        RESET,
    ),
    min_size=20,
    max_size=60,
)


def naive_choice(oldest_first, limit, held, model):
    free = [one for one in oldest_first if one.is_open and one.in_flight < limit]

    def rank(one):
        loading = (0, 0) if not model or model in held[one] else (1, len(held[one]))
        return loading, not one.is_local, one.in_flight

    return min(free, key=rank, default=None)


@given(st.lists(st.booleans(), min_size=6, max_size=6), STEPS)
def test_the_pool_chooses_as_a_search_of_all_replicas_would(locality, steps):
    members, pool = [Candidate(is_local) for is_local in locality], Pool()
    held = {member: set() for member in members}
    pool.reset(members, 3)
    for member in members:
        pool.set_open(member, True)
    for step, first, second in steps:
        if step == "reset":
            pool.reset([members[index] for index in sorted(first)], second)
        elif step == "open":
            pool.set_open(members[first], second)
        elif step == "announce":
            pool.set_models(members[first], second)
            held[members[first]] = set(second)
        elif step == "finish" and members[first].in_flight:
            pool.add_in_flight(members[first], -1)
        for _ in range(second if step == "send" else 0):
            expected = naive_choice(pool.candidates, pool.limit, held, first)
            assert (pool.choose(first) if pool.with_room else None) is expected
            if expected:
                pool.add_in_flight(expected, 1)
                held[expected] |= {first} - {""}


def test_model_ids_that_no_replica_loads_do_not_pile_up():
    pool, member = Pool(), Candidate(is_local=True)
    pool.reset([member], 1)
    pool.set_open(member, True)
    pool.set_models(member, ["loaded"])
    for number in range(1000):
        pool.choose(str(number))
    assert "loaded" in member.models and len(pool._by_model) == 1 + MAX_GUESSES


async def test_a_call_outlives_a_replica_that_is_exiting_as_the_router_connects():
    async def answer(exchange):
        return payloads.pack("answered")

    exiting, staying = Slots(1, "token"), Slots(1, "token")
    staying.handlers[METHOD] = answer
    await exiting.close()
    loop, router = asyncio.get_running_loop(), Router("", Credentials("token"), "here")
    queue, endpoints = router.queue(("app", "Model")), []
    call = MethodCall(router, "id", "", "", "__call__", False, payloads.pack({}), {})
    call.begin(queue.key, RequestContext())
    async with contextlib.AsyncExitStack() as servers:
        servers.callback(queue.close)
        for seq, slots in enumerate([exiting, staying], 1):
            server = await loop.create_server(slots.accept, "127.0.0.1", 0)
            servers.callback(server.close)
            port = server.sockets[0].getsockname()[1]
            address = {"socket": "", "host": "127.0.0.1", "port": port}
            endpoints.append(Endpoint(replica_id=str(seq), node_id="there", **address))
            queue.update(Route(key=queue.key, seq=seq, replicas=endpoints))
            while any(peer.is_connecting for peer in queue.pool.candidates):
                await asyncio.sleep(0.001)
        assert await asyncio.wait_for(DeploymentResponse(call), 10) == "answered"


async def test_a_replica_that_has_left_the_route_is_freed_without_a_collection():
    loop, slots = asyncio.get_running_loop(), Slots(1, "token")
    queue = Router("", Credentials("token"), "here").queue(("app", "Model"))
    async with await loop.create_server(slots.accept, "127.0.0.1", 0) as server:
        address = {"socket": "", "host": "127.0.0.1", "port": server.sockets[0].getsockname()[1]}
        endpoint = Endpoint(replica_id="a", node_id="there", **address)
        queue.update(Route(key=queue.key, seq=1, replicas=[endpoint]))
        while not queue.pool.with_room:
            await asyncio.sleep(0.001)
        parts = [
            weakref.ref(one) for one in (*queue.pool.candidates, queue.pool.candidates[0].link)
        ]
        gc.disable()
        try:
            queue.update(Route(key=queue.key, seq=2))
            async with asyncio.timeout(10):
                while any(part() for part in parts):
                    await asyncio.sleep(0.001)
        finally:
            gc.enable()
    assert [part() for part in parts] == [None, None]


def test_a_call_that_could_not_be_written_goes_to_another_replica(shared, deploy):
    source = """
        @serve.deployment(num_replicas=2)
        class Callee:
            def __call__(self):
                return os.getpid()

        @serve.deployment
        class Caller:
            def __init__(self, callee):
                self.callee = callee

            async def __call__(self):
                record("unwritten", await self.callee.remote())
                wait_for_gate("unwritten")  # Its loop is blocked, so it hears of no death.
                return await self.callee.remote()

        app = Caller.bind(Callee.bind())
    """
    deploy("unwritten", source)
    with ThreadPoolExecutor() as clients:
        try:
            reply = clients.submit(shared.get, "/unwritten")
            first = int(wait_until(lambda: shared.records("unwritten"))[0])
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: first not in shared.pids("Callee", "unwritten"))
        finally:
            shared.open_gate("unwritten")
        assert reply.result().status == 200 and reply.result().json() != first


CONTENDED = """
    @serve.deployment(max_ongoing_requests=2)
    class Contended:
        running = peak = 0
        served = []

        async def __call__(self, caller):
            self.served.append(caller if isinstance(caller, str) else "proxy")
            self.running += 1
            self.peak = max(self.peak, self.running)
            await asyncio.sleep(0.003)
            self.running -= 1

        async def tally(self):
            return self.peak, self.served

    app = Contended.bind()
"""
SATURATE = """
    import sys

    async def client(handle):
        while not is_open("enough"):
            await handle.remote(sys.argv[1])

    async def main():
        handle = serve.get_app_handle("contended")
        await handle.remote(sys.argv[1])
        record("saturating")
        await asyncio.gather(*(client(handle) for _ in range(int(sys.argv[2]))))

    asyncio.run(main())
"""


def test_the_limit_holds_and_nobody_starves_with_four_routers_on_one_replica(
    shared, deploy, handle_of
):
    deploy("contended", CONTENDED)
    shared.write("saturate.py", SATURATE)
    callers = [
        shared.spawn("saturate.py", name, clients, program=[sys.executable])
        for name, clients in [("light", 4), ("medium", 20), ("heavy", 200)]
    ]
    wait_until(lambda: len(shared.records("saturating")) == 3, 60)
    tally = handle_of("contended").tally
    with shared.traffic(8, "/contended") as traffic:
        traffic.wait_for_more(10)
        start = len(tally.remote().result()[1])
        traffic.wait_for_more(200)
        peak, served = tally.remote().result()
    shared.open_gate("enough")
    assert [caller.wait(30) for caller in callers] == [0, 0, 0] and not traffic.failures
    shares = Counter(served[start:])
    assert peak == 2
    assert len(shares) == 4 and min(shares.values()) > max(shares.values()) / 2, shares


MODELS = """
    @serve.deployment(num_replicas=3, max_ongoing_requests=4)
    class Models:
        @serve.multiplexed(max_num_models_per_replica=2)
        async def load(self, model_id):
            record("loads", model_id)
            return model_id.upper()

        async def __call__(self):
            return await self.load(serve.get_multiplexed_model_id()), os.getpid()

    app = Models.bind()
"""


def test_every_router_sends_a_model_to_the_replica_that_holds_it(shared, deploy, handle_of):
    deploy("models", MODELS)
    handle = handle_of("models")
    with pytest.raises(ValueError, match="model id is empty"):
        handle.remote().result()

    def by_header(name, header="serve_multiplexed_model_id"):
        return tuple(shared.get("/models", headers={header: name}).json())

    homes = {name: by_header(name) for name in "abcdef"}
    assert sorted(Counter(pid for _, pid in homes.values()).values()) == [2, 2, 2]
    for name in "fcadbe" * 3:
        assert handle.options(multiplexed_model_id=name).remote().result() == homes[name]
        assert by_header(name, "Serve-Multiplexed-Model-Id") == homes[name]
    assert shared.records("loads") == [*"abcdef"] and homes["a"][0] == "A"


BATCHES = """
    @serve.deployment
    class Batches:
        @serve.batch(max_batch_size=32, batch_wait_timeout_s=600)
        async def __call__(self, numbers):
            return [len(numbers)] * len(numbers)

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=600)
        async def invert(self, numbers):
            return [1 / number if number else ZeroDivisionError("zero") for number in numbers]

        @serve.batch(
            max_batch_size=32,
            batch_wait_timeout_s=0.2,
            batch_size_fn=lambda tables: sum(map(len, tables)),
        )
        async def weigh(self, tables):
            return [sum(map(len, tables))] * len(tables)

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=600)
        async def misshapen(self, numbers):
            return numbers[:1]

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=600)
        async def spell(self, words):
            for index in range(max(map(len, words))):
                yield [word[index : index + 1] or StopIteration for word in words]

"""


@pytest.fixture(scope="module")
def batches_app(deploy):
    deploy("batches", BATCHES + "    app = Batches.options(max_ongoing_requests=32).bind()")


@pytest.fixture
def batches(batches_app, handle_of):
    return handle_of("batches")


def test_a_batch_above_the_limit_warns_and_one_within_it_fills(shared, batches):
    source = BATCHES + "    app = Batches.options(max_ongoing_requests=8).bind()"
    ended = shared.deploy(source, "--name", "capped", "--route-prefix", "/capped", module="capped")
    said = ended.stdout + ended.stderr
    assert "max_batch_size" in said and "max_ongoing_requests" in said
    assert [one.result(timeout_s=30) for one in [*map(batches.remote, range(32))]] == [32] * 32


def test_an_unset_limit_lets_the_largest_batch_fill(deploy, handle_of):
    deploy("uncapped", BATCHES + "    app = Batches.bind()")
    responses = [*map(handle_of("uncapped").remote, range(64))]
    assert [one.result(timeout_s=30) for one in responses] == [32] * 64


def test_one_bad_item_fails_alone(batches):
    one, two, bad, four = map(batches.invert.remote, [1, 2, 0, 4])
    assert (one.result(), two.result(), four.result()) == (1, 0.5, 0.25)
    with pytest.raises(ZeroDivisionError, match="zero"):
        bad.result()


def test_weighted_batches_stay_under_the_cap_and_a_call_that_cannot_be_weighed_fails_alone(batches):
    *good, bad, last = map(batches.weigh.remote, [[0] * 12] * 10 + [None, [0] * 12])
    with pytest.raises(TypeError, match="has no len"):
        bad.result()
    assert max(one.result(timeout_s=30) for one in [*good, last]) == 24


def test_a_result_of_the_wrong_shape_fails_each_caller(batches):
    for response in [*map(batches.misshapen.remote, range(2))]:
        with pytest.raises(serve.exceptions.RayServeException, match="one entry for each of its 2"):
            response.result(timeout_s=30)


def test_a_batched_generator_streams_to_each_caller(batches):
    streams = [*map(batches.options(stream=True).spell.remote, ["ab", "wxyz"])]
    with ThreadPoolExecutor() as threads:
        assert [*threads.map("".join, streams)] == ["ab", "wxyz"]
