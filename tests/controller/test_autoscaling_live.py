"""The autoscaler on real replicas and real traffic."""

import http.client
import itertools
import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import open_loop
from tests.support.harness import is_alive, stays, wait_until

_numbers = itertools.count()


class App:
    """One app of the shared instance. Its records and gates carry its name."""

    def __init__(self, instance, source):
        self.instance, self.name = instance, f"app{next(_numbers)}"
        source = source.replace("NAME", self.name)
        flags = "--name", self.name, "--route-prefix", f"/{self.name}"
        instance.deploy(source, *flags, module=self.name)

    def get(self, query="", **how):
        return self.instance.get(f"/{self.name}?{query}", **how)

    def status(self):
        return self.instance.deployment(app=self.name)

    def target(self):
        return self.status()["target_num_replicas"]

    def pids(self):
        return self.instance.pids(app=self.name)

    def records(self):
        return self.instance.records(self.name)

    def open_gate(self):
        self.instance.open_gate(self.name)


@pytest.fixture
def deploy(shared):
    apps = []
    yield lambda source: apps.append(App(shared, source)) or apps[-1]
    for app in apps:
        app.open_gate()
        shared.admin(f"/api/serve/applications/{app.name}", "DELETE")


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(32)
    yield threads
    threads.shutdown(wait=False)


def test_load_returns_to_exactly_zero_after_every_kind_of_ending(deploy, pool):
    app = deploy("""
        scaling = dict(min_replicas=0, max_replicas=2, upscale_delay_s=0.5, downscale_delay_s=0.5)

        @serve.deployment(autoscaling_config=scaling, max_ongoing_requests=2, max_queued_requests=6)
        class Mixed:
            def __init__(self):
                record("NAME")

            async def __call__(self, request):
                kind = request.url.query
                await asyncio.sleep(600 if kind == "timeout" else 0.02)
                if kind == "error":
                    raise ValueError
                return (f"{n}" for n in range(5)) if kind == "stream" else "ok"

        app = Mixed.bind()
    """)

    def send(kind):
        limit = {"x-request-timeout-seconds": "0.1"} if kind == "timeout" else {}
        return app.get(kind, headers=limit).status

    kinds = ["ok", "error", "timeout", "stream"]
    statuses = {*map(send, kinds), *pool.map(send, kinds * 49)}
    assert statuses == {200, 408, 500, 503}
    wait_until(lambda: not app.status()["replicas"], 15)
    assert (app.status()["running"], app.status()["queued"]) == (0, 0)
    starts = len(app.records())
    stays(lambda: app.target() == 0 and len(app.records()) == starts, 2)


def test_waiting_requests_count_as_load_and_each_gets_a_new_replica(deploy, pool):
    app = deploy("""
        scaling = dict(max_replicas=3, target_ongoing_requests=1, upscale_delay_s=0.5)

        @serve.deployment(autoscaling_config=scaling, max_ongoing_requests=1)
        async def hold():
            record("NAME", os.getpid())
            await gate("NAME")

        app = hold.bind()
    """)
    replies = [pool.submit(app.get) for _ in range(3)]
    wait_until(lambda: len(app.records()) == 3)
    assert sorted(map(int, app.records())) == sorted(app.pids())
    app.open_gate()
    assert [reply.result().status for reply in replies] == [200] * 3


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_handler_that_blocks_does_not_hide_its_load(deploy, pool, kind):
    app = deploy(f"""
        scaling = dict(max_replicas=3, target_ongoing_requests=1, upscale_delay_s=0.5)

        @serve.deployment(autoscaling_config=scaling)
        {kind} block():
            wait_for_gate("NAME")

        app = block.bind()
    """)
    replies = [pool.submit(app.get) for _ in range(3)]
    wait_until(lambda: app.target() == 3)
    assert not any(reply.done() for reply in replies)


def test_an_idle_start_starts_only_the_minimum(deploy):
    app = deploy("""
        scaling = dict(min_replicas=2, max_replicas=10, upscaling_factor=2, upscale_delay_s=0.2)

        @serve.deployment(autoscaling_config=scaling)
        class Slow:
            def __init__(self):
                record("NAME")
                time.sleep(1)

        app = Slow.bind()
    """)
    stays(lambda: app.target() == 2, 1)
    assert (len(app.records()), app.status()["scalings"]) == (2, [])


def test_a_cold_start_under_a_trickle_does_not_overshoot(deploy, pool):
    app = deploy("""
        @serve.deployment(autoscaling_config=dict(min_replicas=0, max_replicas=10))
        class Slow:
            def __init__(self):
                record("NAME")
                time.sleep(2)

            async def __call__(self):
                await asyncio.sleep(0.02)

        app = Slow.bind()
    """)
    replies = []
    for _ in range(25):
        replies.append(pool.submit(app.get))
        time.sleep(0.2)  # The rate of arrivals.
    assert {reply.result().status for reply in replies} == {200}
    assert len(app.records()) <= 2
    assert app.target() == 1


def test_the_wait_for_a_batch_adds_replicas_although_slots_are_free(deploy, shared):
    app = deploy("""
        @serve.deployment(autoscaling_config=dict(max_replicas=4, target_wait_s=0.1))
        class Batches:
            @serve.batch(max_batch_size=32)
            async def run(self, items):
                await asyncio.sleep(0.1 + 0.04 * len(items))
                return items

            async def __call__(self):
                return await self.run("ok")

        app = Batches.bind()
    """)
    open_loop.run(shared.port, 8, open_loop.Clients(22, f"/{app.name}"))
    rises = [change for change in app.status()["scalings"] if "for batches" in change["message"]]
    assert rises[-1]["new"] >= 3


def test_callers_stop_rising_when_their_callee_is_full_and_the_reason_names_it(
    deploy, pool, shared
):
    app = deploy("""
        @serve.deployment(max_ongoing_requests=5)
        async def callee():
            await asyncio.sleep(0 if is_open("NAME") else 1)

        @serve.deployment(num_replicas="auto")
        class Caller:
            def __init__(self, callee):
                self.callee = callee

            async def __call__(self):
                await self.callee.remote()

        app = Caller.bind(callee.bind())
    """)

    def caller():
        return shared.status()["applications"][app.name]["deployments"]["Caller"]

    load = pool.submit(open_loop.run, shared.port, 10, open_loop.Clients(20, f"/{app.name}"))
    wait_until(lambda: "wait for callee, whose 5 slots are full" in caller()["why"])
    wait_until(lambda: caller()["queued"] > 100)
    assert caller()["target_num_replicas"] <= 5
    app.open_gate()
    load.result()


HELD = """
    delays = dict(upscale_delay_s=0.5, downscale_delay_s=2)
    scaling = dict(max_replicas=3, target_ongoing_requests=2, **delays)

    @serve.deployment(autoscaling_config=scaling, max_ongoing_requests=10)
    async def hold():
        await gate("NAME")

    app = hold.bind()
"""


def test_the_status_says_why_the_count_changed(deploy, pool):
    app, began = deploy(HELD), time.time()
    for _ in range(10):
        pool.submit(app.get)
    # The mean passes through 9.9, for which 5 are wanted too.
    wait_until(lambda: app.target() == 3 and "10.0 in flight" in app.status()["why"])
    assert re.search(r"10.0 in flight, target 2 each.*5 wanted.*3", app.status()["why"])
    app.open_gate()
    wait_until(lambda: app.target() == 1)
    changes = app.status()["scalings"]
    assert (changes[0]["old"], changes[-1]["new"]) == (1, 1)
    for change in changes:
        assert change["message"].startswith(f"{change['old']} → {change['new']}: ")
        assert "in flight" in change["message"]
        assert began < change["time"] < time.time() + 1


@pytest.mark.parametrize("stall_s", [0, 0.5])
def test_delays_are_seconds_however_slow_the_controller_is(deploy, pool, shared, stall_s):
    app = deploy(HELD)
    replies = [pool.submit(app.get) for _ in range(10)]
    wait_until(lambda: app.target() == 3)
    controller = psutil.Process(shared.status()["controller_info"]["pid"])
    load_ends = time.time()
    app.open_gate()
    assert {reply.result().status for reply in replies} == {200}
    has_ended = time.time()

    def has_dropped():
        controller.send_signal(signal.SIGSTOP)
        time.sleep(stall_s)
        controller.send_signal(signal.SIGCONT)
        return app.target() == 1

    wait_until(has_dropped)
    drops = [one["time"] for one in app.status()["scalings"] if one["new"] < one["old"]]
    # Counting passes, eight of them a delay, would take 4 s and more when each is stalled.
    assert load_ends + 2 <= drops[0] and drops[-1] < has_ended + 2 + 2


def test_a_starting_replica_goes_first_and_then_the_newest(deploy, shared):
    app = deploy("""
        @serve.deployment
        class Slow:
            def __init__(self):
                record("NAME", os.getpid())
                if is_open("NAME-hang"):
                    time.sleep(600)

            async def __call__(self):
                await asyncio.sleep(0.02)

        app = Slow.bind()
    """)

    def scale(count):
        path = f"/api/serve/applications/{app.name}/deployments/Slow/scale"
        assert shared.admin(path, "POST", {"num_replicas": count}).status == 200

    with shared.traffic(8, f"/{app.name}") as traffic:
        for count in (2, 3):
            scale(count)
            wait_until(lambda count=count: len(app.pids()) == count)
        shared.open_gate(f"{app.name}-hang")
        scale(4)
        a, b, c, d = map(int, wait_until(lambda: len(app.records()) == 4 and app.records()))
        for count, stopped, left in [(3, d, [a, b, c]), (2, c, [a, b]), (1, b, [a])]:
            scale(count)
            wait_until(lambda stopped=stopped: not is_alive(stopped))
            assert app.pids() == left
            traffic.wait_for_more()
    assert not traffic.failures


def test_a_draining_replica_is_taken_back_before_a_new_one_starts(deploy, pool, shared):
    app = deploy("""
        @serve.deployment(num_replicas=2, max_ongoing_requests=1)
        async def hold():
            record("NAME")
            await gate("NAME")

        app = hold.bind()
    """)
    pids, replies = app.pids(), [pool.submit(app.get) for _ in range(2)]
    wait_until(lambda: len(app.records()) == 2)
    shared.cli("scale", "hold", 1, "--app", app.name)
    assert app.pids() == pids[:1]
    shared.cli("scale", "hold", 2, "--app", app.name)
    app.open_gate()
    assert {reply.result().status for reply in replies} == {200}
    assert app.pids() == pids


def test_an_access_log_can_be_simulated_and_replayed(instance):
    instance.serve(
        """
        @serve.deployment
        async def echo(request):
            record("calls", f"{request.method} {request.url.path}")

        app = echo.bind()
        """,
        *("--access-log", "access.jsonl"),
    )
    connection = http.client.HTTPConnection("127.0.0.1", instance.port)
    for method, path in [("GET", "/a"), ("DELETE", "/b"), ("GET", "/c")]:
        connection.request(method, path)
        connection.getresponse().read()
    connection.close()
    log = instance.folder / "access.jsonl"
    wait_until(lambda: len(log.read_text().splitlines()) == 3)
    (instance.folder / "copy.jsonl").write_text(log.read_text())

    assert json.loads(instance.cli("simulate", "copy.jsonl", "--json").stdout)["requests"] == 3
    replay = instance.cli("load", instance.url, "--trace", "copy.jsonl", "--json")
    assert json.loads(replay.stdout)["statuses"] == {"200": 3}
    calls = instance.records("calls")
    assert sorted(calls[3:]) == sorted(calls[:3])
