"""Updates that succeed: their steps, their order, and that no request notices."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from miniserve.config import DeploymentConfig
from miniserve.policy.rollout import step_size
from tests.support.apps import App
from tests.support.harness import Traffic, is_alive, wait_until

DEFAULT = DeploymentConfig().rolling_update_percentage
GATED = 'wait_for_gate("APP-go")'


@pytest.mark.parametrize(
    ("target", "percentage", "step"),
    [
        (10, DEFAULT, 2),
        (100, DEFAULT, 20),
        (14, DEFAULT, 2),
        (15, DEFAULT, 3),
        (7, 0.5, 3),
        (1, DEFAULT, 1),
        (4, DEFAULT, 1),
        (0, DEFAULT, 1),
        (10, 0.001, 1),
        (100, 0.29, 29),
        (100, 0.57, 57),
        (1, 1.0, 1),
        (37, 1.0, 37),
    ],
)
def test_a_step_is_the_share_rounded_down_and_at_least_one(target, percentage, step):
    assert step_size(target, percentage) == step


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 2),
        ({"rolling_update_percentage": 0.5}, 5),
        ({"rolling_update_percentage": 1.0}, 10),
        ({"max_surge_percent": 25}, 3),
    ],
)
def test_ten_replicas_are_replaced_a_step_at_a_time(app, options, step):
    app.deploy_model("v1", num_replicas=10)
    old = set(app.pids())
    seen = []

    def look():
        states = [replica["state"] for replica in app.replicas(None)]
        seen.append((states.count("RUNNING"), states.count("STARTING")))
        return app.status()["status"] == "RUNNING"

    with app.traffic() as traffic:
        app.deploy_model("v2", "--no-wait", constructor=GATED, num_replicas=10, **options)
        wait_until(lambda: app.records("starts").count("v2") >= step)
        assert not look() and seen == [(10, step)]
        assert set(app.pids()) == old
        app.open_gate("go")
        wait_until(look, interval_s=0.005)
    assert min(ready for ready, _ in seen) == 10
    assert max(ready + starting for ready, starting in seen) == 10 + step
    assert app.records("starts").count("v2") == 10
    assert not old & set(app.pids()) and not traffic.failures


def test_an_update_starts_first_and_says_that_it_can_serve(app):
    app.deploy_model("v1", num_replicas=3)
    # Each new replica waits for a gate of its own, so that every stage can be looked at.
    own_gate = 'wait_for_gate(f"APP-{serve.get_replica_context().replica_tag}")'
    with app.traffic() as traffic:
        app.deploy_model("v2", "--no-wait", constructor=own_gate, num_replicas=3)
        for done in range(3):
            wait_until(lambda done=done: app.records("starts").count("v2") == done + 1)
            traffic.wait_for_more()
            (starting,) = app.replicas("STARTING")
            status, deployment = app.status(), app.deployment()
            assert len(app.replicas()) == 3
            assert (status["status"], status["can_serve"]) == ("DEPLOYING", True)
            assert deployment["status"] == "UPDATING" and f"{done} of 3" in deployment["message"]
            app.open_gate(starting["replica_id"])
        app.wait_until_running()
    assert app.answer() == "v2" and not traffic.failures


@contextlib.contextmanager
def traffic_to_a_plain_server():
    """Requests that pass through no miniserve process, so only the machine can delay them."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with Traffic(server.server_port, clients=2, pause_s=0.02) as traffic:
                yield traffic
        finally:
            server.shutdown()


def test_no_request_waits_for_the_slow_constructor_of_a_single_replica(app):
    app.deploy_model("v1")
    with app.traffic() as traffic, traffic_to_a_plain_server() as control:
        said = app.deploy_model("v2", constructor="time.sleep(2)").stdout
        traffic.wait_for_more()
    assert not traffic.failures and not control.failures
    assert {outcome.text for outcome in traffic.outcomes} == {"v1", "v2"}
    slowest = max(outcome.seconds for outcome in traffic.outcomes)
    machine_stall = max(outcome.seconds for outcome in control.outcomes)
    assert slowest < machine_stall + 0.25
    for words in ("will restart Model (code)", "0 of 1 ready", "is running at", "watched for"):
        assert words in said


def test_a_surge_of_zero_stops_first_a_step_at_a_time(app):
    app.deploy_model("v1", num_replicas=4)
    options = {"num_replicas": 4, "max_surge_percent": 0, "rolling_update_percentage": 0.5}
    with app.traffic() as traffic:
        app.deploy_model("v2", "--no-wait", constructor=GATED, **options)
        wait_until(lambda: app.records("starts").count("v2") == 2)
        states = sorted(replica["state"] for replica in app.replicas(None))
        assert states == ["RUNNING", "RUNNING", "STARTING", "STARTING"]
        assert "stop-first, as max_surge_percent is 0" in app.deployment()["message"]
        app.open_gate("go")
        app.wait_until_running()
    assert app.answer() == "v2" and len(app.pids()) == 4 and not traffic.failures


def test_without_room_an_update_stops_first_and_a_bad_one_still_goes_back(app):
    cpus = app.instance.status()["nodes"]["head"]["resources"]["CPU"]
    options = {"num_replicas": 2, "ray_actor_options": {"num_cpus": cpus / 2}}
    app.deploy_model("v1", **options)
    with app.traffic() as traffic:
        app.deploy_model("v2", "--no-wait", constructor=GATED, **options)
        wait_until(lambda: "v2" in app.records("starts"))
        assert len(app.replicas()) == 1
        assert "stop-first, as there is no room" in app.deployment()["message"]
        app.open_gate("go")
        app.wait_until_running()
        app.deploy_model("v3", constructor="1 / 0", code=1, **options)
    assert app.answer() == "v2" and len(app.pids()) == 2 and not traffic.failures


def test_the_instance_sets_the_default_step_and_a_deployment_its_own(instance):
    name = "MINISERVE_ROLLING_UPDATE_PERCENTAGE"
    refused = instance.cli("start", "--port", 0, "--admin-port", 0, env={name: "20"}, code=2)
    assert name in refused.stderr and "0.2" in refused.stderr
    app = App(instance.start(env={name: "0.5"}))
    app.deploy_model("v1", num_replicas=4, rolling_update_percentage=0.2)
    assert app.deployment()["deployment_config"]["rolling_update_percentage"] == 0.2
    app.deploy_model("v2", "--no-wait", constructor=GATED, num_replicas=4)
    wait_until(lambda: "v2" in app.records("starts"))
    assert len(app.replicas("STARTING")) == 2
    assert app.deployment()["deployment_config"]["rolling_update_percentage"] == 0.5


def test_the_same_config_again_changes_nothing(app):
    app.write_model("v1")
    override = {"name": "Model", "num_replicas": 2, "ray_actor_options": {"num_cpus": 0}}
    env = {"env_vars": {"A": "1", "B": "2"}}
    app.deploy_file(deployments=[override], runtime_env=env)
    before = app.pids(), app.status()["version"], app.outcomes()
    reordered = {
        "runtime_env": {"env_vars": {"B": "2", "A": "1"}},
        "deployments": [dict(reversed(override.items()))],
    }
    for entry in [*2 * [{"deployments": [override], "runtime_env": env}], reordered]:
        said = app.deploy_file(**entry).stdout
        assert "nothing changed" in said and f"miniserve restart {app.name}" in said
    assert (app.pids(), app.status()["version"], app.outcomes()) == before
    assert app.records("starts") == ["v1", "v1"]


def test_a_deploy_in_the_middle_of_another_replaces_it(app):
    app.deploy_model("v1", num_replicas=2)
    # The first replica of v2 becomes ready, and the second never does.
    hangs = 'time.sleep(600 * ((HERE / "APP-starts.record").read_text().count("v2") > 1))'
    app.write_model("v2", constructor=hangs, num_replicas=2)
    with app.traffic() as traffic:
        first = app.instance.spawn(*app.deploy_command)
        wait_until(lambda: app.records("starts").count("v2") == 2)
        stuck = wait_until(lambda: app.replicas("STARTING")[0]["pid"])
        app.deploy_model("v3", num_replicas=2)
        assert first.wait(30) == 1 and "a later deploy replaced this one" in first.output()
        wait_until(lambda: not is_alive(stuck), 10)
    assert {replica["version"] for replica in app.replicas()} == {app.deployment()["version"]}
    assert app.outcomes() == ["succeeded", "superseded", "succeeded"]
    assert app.answer() == "v3" and not traffic.failures


CHAIN = """
@serve.deployment
class Back:
    def __init__(self):
        record("APP-starts", "Back {version}")
        {back}

    def {version}(self):
        return "{version}"

    def v1(self):
        return "v1"

@serve.deployment(name="{name}")
class Front:
    def __init__(self, back):
        record("APP-starts", "{name} {version}")
        self.back = back
        {front}

    async def __call__(self):
        return await self.back.{version}.remote()

app = Front.bind(Back.bind())
"""


def deploy_chain(app, version, *flags, name="Front", back="", front=""):
    app.write(CHAIN.format(version=version, name=name, back=back, front=front))
    return app.deploy(*flags)


@pytest.mark.parametrize("name", ["Front", "Renamed"])
def test_callees_update_before_their_callers(app, name):
    deploy_chain(app, "v1")
    with app.traffic() as traffic:
        deploy_chain(app, "v2", "--no-wait", name=name, back=GATED)
        wait_until(lambda: "Back v2" in app.records("starts"))
        traffic.wait_for_more(20)
        assert app.records("starts")[2:] == ["Back v2"]
        app.open_gate("go")
        app.wait_until_running()
        assert app.answer() == "v2"
        wait_until(lambda: set(app.status()["deployments"]) == {"Back", name})
    assert not traffic.failures


def test_a_waiting_caller_drops_the_deploy_that_was_replaced(app):
    deploy_chain(app, "v1")
    deploy_chain(app, "v2", "--no-wait", front='wait_for_gate("APP-front")')
    wait_until(lambda: "Front v2" in app.records("starts"))
    with app.traffic() as traffic:
        deploy_chain(app, "v3", "--no-wait", back=GATED)
        wait_until(lambda: "Back v3" in app.records("starts"))
        app.open_gate("front")
        traffic.wait_for_more(30)
        app.open_gate("go")
        app.wait_until_running()
    assert not traffic.failures
    assert "v2" not in {outcome.text for outcome in traffic.outcomes}


def test_deployments_are_added_and_removed_under_load(app):
    app.deploy_model("alone")
    with app.traffic() as traffic:
        said = deploy_chain(app, "v1", name="Model").stdout
        assert "will start Back" in said and app.answer() == "v1"
        (back,) = app.pids("Back")
        assert "will remove Back" in app.deploy_model("alone again").stdout
        wait_until(lambda: list(app.status()["deployments"]) == ["Model"])
    assert not is_alive(back) and not traffic.failures


def test_an_update_at_zero_tries_one_replica_and_a_first_deploy_none(app):
    options = {"autoscaling_config": {"min_replicas": 0, "max_replicas": 4}}
    app.deploy_model("v1", **options)
    assert app.records("starts") == []
    app.deploy_model("v2", **options)
    assert app.records("starts") == ["v2"]
    wait_until(lambda: not app.replicas(None))
    assert (
        "ZeroDivisionError" in app.deploy_model("v3", constructor="1/0", code=1, **options).stderr
    )
    assert app.answer() == "v2"


def test_capacity_added_during_an_update_runs_the_new_version_outside_the_step(app):
    app.deploy_model("v1", num_replicas=2)
    app.write_model("v2", constructor=GATED, num_replicas=2)
    deploy = app.instance.spawn(*app.deploy_command)
    wait_until(lambda: "v2" in app.records("starts"))
    app.instance.cli("scale", f"{app.name}/Model", 5, "--no-wait")
    wait_until(lambda: app.records("starts").count("v2") == 4)
    assert app.records("starts").count("v1") == len(app.replicas()) == 2
    app.open_gate("go")
    assert deploy.wait(30) == 0, deploy.output()
    assert len(app.pids()) == 5
