"""Slow replicas are left alone; stuck, sick and dead ones are replaced."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import is_alive, stays, wait_until


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)


def deploy(shared, name, source, *arguments):
    shared.deploy(source, "--name", name, "--route-prefix", f"/{name}", *arguments, module=name)


def health_events(shared, app):
    return [one for one in shared.events() if (one["kind"], one["app"]) == ("health", app)]


def test_busy_is_not_dead(shared, background):
    source = """
        @serve.deployment(
            max_ongoing_requests=1, health_check_period_s=0.25, health_check_timeout_s=0.5
        )
        class Busy:
            def __call__(self):
                record("busy")
                wait_for_gate("busy")
                return "done"

            def check_health(self):
                record("busy-checks")

        app = Busy.bind()
    """
    deploy(shared, "busy", source)
    pids = shared.pids(app="busy")
    reply = background(shared.get, "/busy")
    wait_until(lambda: shared.records("busy"))
    checks = len(shared.records("busy-checks"))
    # Three checks that went unanswered would take 3.75 s.
    stays(lambda: shared.pids(app="busy") == pids, 4.5, 0.25)
    assert len(shared.records("busy-checks")) > checks + 3
    shared.open_gate("busy")
    assert reply.result().text == "done"
    assert health_events(shared, "busy") == []


def test_a_slow_import_and_constructor_are_left_alone_and_never_called_ready(shared):
    source = """
        record("slow", "import")
        if len((HERE / "slow.record").read_text().split()) > 1:  # The first is the builder's.
            wait_for_gate("import")

        @serve.deployment(
            autoscaling_config={"min_replicas": 1, "max_replicas": 2},
            health_check_period_s=0.1,
            health_check_timeout_s=0.1,
        )
        class Slow:
            def __init__(self):
                record("slow", "constructor")
                wait_for_gate("constructor")

            async def __call__(self):
                return "up"

        app = Slow.bind()
    """

    def is_called_ready():
        app = shared.status()["applications"].get("slow")
        deployments = app["deployments"].values() if app else ()
        states = [replica["state"] for one in deployments for replica in one["replicas"]]
        signs = [one["status"] == "HEALTHY" for one in deployments] + ["RUNNING" in states]
        return bool(app) and (app["status"] == "RUNNING" or app["can_serve"] or any(signs))

    shared.write("slow.py", source)
    command = shared.spawn("deploy", "slow:app", "--name", "slow", "--route-prefix", "/slow")
    for begun, gate in ((2, "import"), (3, "constructor")):
        while len(shared.records("slow")) < begun:
            assert command.poll() is None, command.output()
            stays(lambda: not is_called_ready(), 0.05)
        stays(lambda: not is_called_ready(), 2.3)  # Three unanswered checks would take 2.1 s.
        shared.open_gate(gate)
    wait_until(is_called_ready)
    assert shared.get("/slow").text == "up"
    assert command.wait(30) == 0
    assert shared.records("slow") == ["import", "import", "constructor"]
    shared.cli("delete", "slow")


def test_a_replica_whose_loop_is_stuck_is_replaced_and_its_callers_get_errors(shared, background):
    source = """
        @serve.deployment(num_replicas=2, health_check_period_s=0.3, health_check_timeout_s=0.5)
        async def sticky(request):
            if "stick" in request.query_params:
                record("stuck", os.getpid())
                time.sleep(600)
            return "fine"

        app = sticky.bind()
    """
    deploy(shared, "sticky", source)
    before = shared.pids(app="sticky")
    with shared.traffic(3, "/sticky", pause_s=0.02) as traffic:
        reply = background(shared.get, "/sticky?stick")
        stuck = int(wait_until(lambda: shared.records("stuck"))[0])
        assert reply.result(15).status == 502
        wait_until(lambda: len(set(shared.pids(app="sticky")) - {stuck}) == 2)
    assert not is_alive(stuck)
    assert set(before) - {stuck} < set(shared.pids(app="sticky"))
    assert len(traffic.failures) <= 3  # Each client had at most one request there.
    assert {outcome.status for outcome in traffic.failures} <= {502}
    assert [shared.get("/sticky").text for _ in range(5)] == ["fine"] * 5
    (event,) = health_events(shared, "sticky")
    assert "turned unhealthy" in event["message"]


def test_a_sick_replica_is_replaced_but_finishes_its_request(shared, background):
    source = """
        @serve.deployment(health_check_period_s=0.1)
        class Sick:
            is_sick = False

            async def __call__(self):
                self.is_sick = True
                await gate("sick")
                return str(os.getpid())

            def check_health(self):
                assert not self.is_sick, "the database has gone"

        app = Sick.bind()
    """
    deploy(shared, "sick", source)
    (first,) = shared.pids(app="sick")
    reply = background(shared.get, "/sick")
    wait_until(lambda: set(shared.pids(app="sick")) - {first})
    assert "the database has gone" in health_events(shared, "sick")[0]["message"]
    shared.open_gate("sick")
    assert reply.result().text == str(first)
    wait_until(lambda: not is_alive(first))


def test_a_killed_replica_fails_its_request_once_and_takes_its_children_with_it(shared, background):
    source = """
        import subprocess

        @serve.deployment
        async def parent(request):
            if "wait" in request.query_params:
                record("children", subprocess.Popen(["sleep", "100"]).pid)
                await asyncio.sleep(100)
            return "fine"

        app = parent.bind()
    """
    deploy(shared, "parent", source)
    reply = background(shared.get, "/parent?wait")
    (child,) = wait_until(lambda: shared.records("children"))
    os.kill(shared.pids(app="parent")[0], signal.SIGKILL)
    assert reply.result().status == 502
    assert shared.get("/parent").text == "fine"
    assert shared.records("children") == [child]
    wait_until(lambda: not is_alive(int(child)), 5)
    assert "killed by signal 9" in health_events(shared, "parent")[0]["message"]


def test_a_replica_that_keeps_failing_to_start_backs_off_says_why_and_recovers(shared):
    source = """
        @serve.deployment
        class Fragile:
            def __init__(self):
                if is_open("outage"):
                    record("attempts", time.monotonic())
                    raise OSError("the weights cannot be read")

            def __call__(self):
                return "up"

        app = Fragile.bind()
    """
    deploy(shared, "fragile", source)
    shared.open_gate("outage")
    os.kill(shared.pids(app="fragile")[0], signal.SIGKILL)
    wait_until(lambda: len(shared.records("attempts")) >= 6)

    app, reply = shared.app("fragile"), shared.get("/fragile")
    assert (app["status"], app["can_serve"]) == ("UNHEALTHY", False)
    assert "OSError: the weights cannot be read" in app["message"]
    assert reply.status == 503
    assert "weights" not in reply.text
    times = map(float, shared.records("attempts"))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(gap >= least for gap, least in zip(gaps, [0, 0.1, 0.2, 0.4, 0.8], strict=False))

    shared.close_gate("outage")
    wait_until(lambda: shared.get("/fragile").status == 200, interval_s=0.1)
    wait_until(lambda: shared.app("fragile")["status"] == "RUNNING")
