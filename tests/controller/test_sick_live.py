"""Replicas that hang, crash or grow, and requests that outlast a scale-down, on a real instance."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import miniserve as serve
from tests.support.harness import is_alive, stays, wait_until

HANGS = """
@serve.deployment(health_check_timeout_s=1, {options})
class Model:
    def __call__(self, request):
        if "hang" in request.query_params:
            record(serve.get_replica_context().app_name)
            self.wait_for_the_database()
        return str(os.getpid())

    def wait_for_the_database(self):
        wait_for_gate(serve.get_replica_context().app_name)

app = Model.bind()
"""
HANGS_BEHIND_A_BATCH = """
@serve.deployment(health_check_timeout_s=1)
class Model:
    async def __call__(self, request):
        return await self.predict("hang" in request.query_params)

    @serve.batch(max_batch_size=1)
    async def predict(self, hangs):
        if any(hangs):
            record("batched")
            await asyncio.to_thread(wait_for_gate, "batched")
        return [str(os.getpid())]

app = Model.bind()
"""
GROWS = """
@serve.deployment(max_replica_memory="150MiB")
class Model:
    def __init__(self, mebibytes):
        self.kept = [b"x" * mebibytes * 2**20]

    def __call__(self, request):
        if "grow" in request.query_params:
            self.kept.append(b"x" * 200 * 2**20)
        return str(os.getpid())

app = Model.bind({mebibytes})
"""
SCALES = """
@serve.deployment(
    max_ongoing_requests=1,
    autoscaling_config={{
        "min_replicas": 1, "max_replicas": 3, "target_ongoing_requests": 1,
        "upscale_delay_s": 0, "downscale_delay_s": 1.5, "look_back_period_s": 0.5,
    }},
)
class Model:
    async def __call__(self, request):
        record("{name}", os.getpid())
        await gate(f"{name}-{{os.getpid()}}")
        return str(os.getpid())

app = Model.bind()
"""


def events(instance, app):
    return "\n".join(event["message"] for event in instance.events() if event["app"] == app)


def give_up_on(instance, app, count):
    """Send requests that hang, and leave once they have all begun."""
    with contextlib.ExitStack() as connections:
        for _ in range(count):
            client = connections.enter_context(instance.connect())
            client.sendall(f"GET /{app}?hang HTTP/1.1\r\n\r\n".encode())
        wait_until(lambda: len(instance.records(app)) == count)


def test_a_stuck_replica_gets_a_successor_and_logs_its_stacks(shared, deploy):
    deploy("stuck", HANGS.format(options=""))
    (stuck,) = shared.pids(app="stuck")
    give_up_on(shared, "stuck", 5)
    reply = shared.get("/stuck")
    assert reply.status == 200
    assert reply.text != str(stuck)
    wait_until(lambda: not is_alive(stuck), 10)
    assert "It is stuck" in events(shared, "stuck")
    assert "in wait_for_the_database" in shared.cli("logs", "--app", "stuck").stdout
    assert "stuck" in [problem["kind"] for problem in shared.deployment(app="stuck")["problems"]]


def test_a_replica_whose_only_batch_is_stuck_gets_a_successor(shared, deploy):
    deploy("batched", HANGS_BEHIND_A_BATCH)
    (stuck,) = shared.pids(app="batched")
    give_up_on(shared, "batched", 1)
    with shared.traffic(clients=1, path="/batched", timeout_s=0.5) as traffic:
        wait_until(lambda: any(outcome.status == 200 for outcome in traffic.outcomes))
    assert str(stuck) not in [outcome.text for outcome in traffic.outcomes]
    shared.open_gate("batched")


def test_a_long_call_that_someone_waits_for_is_not_stuck(shared, deploy):
    deploy("awaited", HANGS.format(options="max_ongoing_requests=2"))
    (pid,) = shared.pids(app="awaited")
    give_up_on(shared, "awaited", 1)
    with ThreadPoolExecutor() as threads:
        long = threads.submit(shared.get, "/awaited?hang")
        wait_until(lambda: len(shared.records("awaited")) == 2)
        queued = threads.submit(shared.get, "/awaited")
        try:
            stays(lambda: "stuck" not in events(shared, "awaited"), 2.5)
        finally:
            shared.open_gate("awaited")
    assert [long.result().text, queued.result().text] == [str(pid)] * 2


def test_a_blocked_replica_that_nobody_needs_is_kept(shared, deploy):
    deploy("unneeded", HANGS.format(options="max_ongoing_requests=1"))
    (pid,) = shared.pids(app="unneeded")
    give_up_on(shared, "unneeded", 1)
    wait_until(lambda: "It is stuck" in shared.cli("logs", "--app", "unneeded").stdout)
    shared.open_gate("unneeded")
    assert shared.pids(app="unneeded") == [pid]
    assert "is being replaced" not in events(shared, "unneeded")


def test_replicas_that_requests_kill_are_replaced_without_backoff(shared, deploy):
    deploy(
        "killed",
        """
        @serve.deployment
        def app(request):
            os._exit(1)

        app = app.bind()
        """,
    )
    # With backoff the delays would double from the seventh crash on, and add up to many minutes.
    deadline = time.monotonic() + 60
    for _ in range(25):
        assert shared.get("/killed", timeout_s=deadline - time.monotonic()).status == 502
    wait_until(lambda: "1 running request was cut off" in events(shared, "killed"))


def test_a_replica_that_outgrows_its_limit_is_replaced_without_a_failure(shared, deploy):
    deploy("grows", GROWS.format(mebibytes=1))
    with shared.traffic(clients=2, path="/grows", pause_s=0.01) as traffic:
        grown = int(shared.get("/grows?grow").text)
        wait_until(lambda: not is_alive(grown))
        traffic.wait_for_more()
    assert not traffic.failures
    assert "which is over max_replica_memory (150 MiB)" in events(shared, "grows")
    assert len(shared.pids(app="grows")) == 1


def test_a_limit_that_is_too_low_for_a_fresh_replica_is_reported_and_replaces_nothing(
    shared, deploy
):
    deploy("large", GROWS.format(mebibytes=200))
    wait_until(lambda: "is too low" in events(shared, "large"))
    stays(lambda: "is being replaced" not in events(shared, "large"), 1.5)
    (problem,) = shared.deployment(app="large")["problems"]
    assert problem["kind"] == "over memory"


@pytest.mark.parametrize("limit", ["lots", 512, -1, "1.5 elephants", True])
def test_a_memory_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(ValueError, match=r"max_replica_memory.*'512MiB'"):
        serve.deployment(max_replica_memory=limit)(print)


@contextlib.contextmanager
def three_busy_replicas(instance, app):
    """Gives their pids, oldest first, and the replies by pid once the block has ended."""
    replies = {}
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(instance.get, f"/{app}") for _ in range(3)]
        wait_until(lambda: len(instance.records(app)) == 3)
        pids = instance.pids(app=app)
        try:
            yield pids, replies
        finally:
            for pid in pids:
                instance.open_gate(f"{app}-{pid}")
    replies.update({future.result().text: future.result().status for future in futures})


def test_a_scale_down_passes_over_the_replica_with_a_long_request(shared, deploy):
    deploy("long", SCALES.format(name="long"))
    with three_busy_replicas(shared, "long") as ((oldest, middle, newest), replies):
        shared.open_gate(f"long-{oldest}")
        shared.open_gate(f"long-{middle}")
        wait_until(lambda: shared.pids(app="long") == [newest])
    assert replies[str(newest)] == 200


def test_a_scale_down_that_cuts_a_request_at_a_stated_timeout_is_an_event(shared, deploy):
    source = HANGS.format(options="num_replicas=2, max_ongoing_requests=1, OPTION")
    deploy("cut", source.replace("OPTION", "graceful_shutdown_timeout_s=0.2"))
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(shared.get, "/cut?hang") for _ in range(2)]
        try:
            wait_until(lambda: len(shared.records("cut")) == 2)
            path = "/api/serve/applications/cut/deployments/Model/scale"
            assert shared.admin(path, "POST", {"num_replicas": 1}).status == 200
            wait_until(lambda: "1 running request was cut off" in events(shared, "cut"))
        finally:
            shared.open_gate("cut")
    assert sorted(future.result().status for future in futures) == [200, 502]
    assert "killed at graceful_shutdown_timeout_s" in events(shared, "cut")
