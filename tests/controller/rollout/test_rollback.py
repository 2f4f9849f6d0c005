"""Updates that fail, and the way back."""

import os
import signal
import time

import pytest

from tests.support.harness import is_alive, stays, wait_until

RAISES = 'raise ValueError("no weights")'
HANGS = "time.sleep(600)"


def kill_and_wait_for_successor(app, pid):
    count = len(app.pids())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in (pids := app.pids()) and len(pids) == count)


def test_a_constructor_that_raises_costs_no_request_and_the_old_code_outlives_its_file(app):
    app.deploy_model("v1", num_replicas=3)
    pids, version = app.pids(), app.status()["version"]
    with app.traffic() as traffic:
        said = app.deploy_model("v2", constructor=RAISES, num_replicas=3, code=1).stderr
    status = app.status()
    assert app.pids() == pids and not traffic.failures
    assert (status["status"], status["version"]) == ("RUNNING", version)
    for text in (said, status["message"], status["deploys"][-1]["message"]):
        assert f"rolled back to {version}" in text and "ValueError: no weights" in text
    assert app.outcomes() == ["succeeded", "rolled_back"]
    assert app.records("starts").count("v2") == 3

    with app.traffic(clients=1) as traffic:
        kill_and_wait_for_successor(app, pids[0])
        traffic.wait_for_more()
    assert len(traffic.failures) <= 1  # The one that may have been running on it.
    assert app.records("starts")[6:] == ["v1"]


def test_a_first_deploy_that_fails_has_nothing_to_return_to_and_can_be_mended(app):
    said = app.deploy_model("v1", constructor=RAISES, code=1).stderr
    assert "nothing to return to" in said and "ValueError: no weights" in said
    assert app.status()["status"] == "DEPLOY_FAILED"
    assert app.instance.get(f"/{app.name}").status == 503
    assert "no earlier version" in app.instance.cli("rollback", app.name, code=1).stderr
    app.deploy_model("v2")
    assert app.answer() == "v2" and app.status()["message"] == ""


def test_a_constructor_that_hangs_fails_at_the_deadline_and_is_ended(app):
    app.deploy_model("v1", num_replicas=2)
    pids = app.pids()
    hangs = f'record("APP-pids", os.getpid()); {HANGS}'
    app.write_model("v2", constructor=hangs, num_replicas=2, progress_deadline_s=2)
    with app.traffic() as traffic:
        deploy = app.instance.spawn(*app.deploy_command)
        (stuck,) = map(int, wait_until(lambda: app.records("pids")))
        began = time.monotonic()
        assert deploy.wait(30) == 1 and "progress_deadline_s (2 s)" in deploy.output()
        wait_until(lambda: not is_alive(stuck))
        assert time.monotonic() - began < 10
    assert app.pids() == pids and not traffic.failures


def test_an_old_replica_that_dies_during_a_hanging_update_returns_with_the_old_code(app):
    app.deploy_model("v1")
    app.deploy_model("v2", "--no-wait", constructor=HANGS)
    wait_until(lambda: "v2" in app.records("starts"))
    kill_and_wait_for_successor(app, app.pids()[0])
    assert app.answer() == "v1" and app.status()["status"] == "DEPLOYING"
    app.instance.cli("rollback", app.name)
    assert app.outcomes() == ["succeeded", "superseded", "succeeded"]
    wait_until(lambda: len(app.replicas(None)) == 1, 10)


def test_a_version_that_breaks_after_ready_is_rolled_back_and_not_tried_again(app):
    options = {"num_replicas": 4, "health_check_period_s": 0.1}
    app.deploy_model("v1", **options)
    old = app.deployment()["version"]
    breaks = 'def check_health(self):\n    assert not is_open("APP-break"), "out of memory"'
    app.deploy_model("v2", methods=breaks, **options)
    app.open_gate("break")
    wait_until(lambda: app.outcomes() == ["succeeded", "rolled_back"])
    app.wait_until_running()
    assert [replica["version"] for replica in app.replicas()] == [old] * 4
    assert "out of memory" in app.status()["message"]

    wait_until(lambda: len(app.replicas(None)) == 4)
    starts, controller = app.records("starts"), app.instance.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGKILL)
    wait_until(lambda: app.instance.status()["controller_info"]["pid"] != controller)
    app.wait_until_running()
    stays(lambda: app.records("starts") == starts and app.answer() == "v1", 1)


def test_deaths_after_the_window_roll_nothing_back(app):
    app.deploy_model("v1")
    app.deploy_model("v2", rollback_window_s=0.2)
    wait_until(lambda: not app.status()["watched_for_s"])
    for _ in range(3):
        kill_and_wait_for_successor(app, app.pids()[0])
    assert app.answer() == "v2" and app.outcomes() == ["succeeded", "succeeded"]


def test_the_deadline_of_a_deployment_that_is_left_alone_counts_from_the_deploy(app, shared):
    app.write("""
        @serve.deployment(progress_deadline_s=3)
        class Back:
            def __init__(self):
                wait_for_gate("APP-go")

        @serve.deployment
        class Front:
            def __init__(self, back): ...

        app = Front.bind(Back.bind())
    """)
    app.open_gate("go")
    app.deploy()
    time.sleep(3)
    shared.close_gate(f"{app.name}-go")
    os.kill(app.pids("Back")[0], signal.SIGKILL)
    wait_until(lambda: not app.pids("Back"))
    scale = f"/api/serve/applications/{app.name}/deployments/Front/scale"
    shared.admin(scale, "POST", {"num_replicas": 2})
    app.open_gate("go")
    app.wait_until_running()
    assert app.outcomes() == ["succeeded", "succeeded"]


def test_deploy_ends_even_if_the_way_back_is_broken_too(app):
    needs_weights = 'assert is_open("APP-weights"), "the weights have gone"'
    app.open_gate("weights")
    app.deploy_model("v1", constructor=needs_weights)
    app.instance.close_gate(f"{app.name}-weights")
    app.deploy_model("v2", constructor=RAISES, max_surge_percent=0, code=1)
    status = app.status()
    assert status["status"] == "UNHEALTHY" and "the weights have gone" in status["message"]
    app.open_gate("weights")
    app.wait_until_running()
    assert app.answer() == "v1"


def test_rollback_runs_the_modules_as_they_were_beside_the_data_as_it_is(app, shared):
    def deploy(version):
        shared.write(f"{app.name}_parts/words.py", f"WORD = {version!r}")
        app.write("""
            @serve.deployment
            def speak():
                from APP_parts.words import WORD
                return f"{WORD} {(HERE / 'APP.txt').read_text()}"

            app = speak.bind()
        """)
        app.deploy()

    shared.write(f"{app.name}.txt", "old data")
    for version in ("v1", "v2", "v3"):
        deploy(version)
    shared.cli("scale", "speak", 2)
    shared.write(f"{app.name}.txt", "new data")
    (shared.folder / f"{app.name}_parts/words.py").unlink()
    app.write("this is not Python")

    shared.cli("rollback")
    assert app.answer() == "v2 new data"
    history = [line.split() for line in shared.cli("rollback", "--history").stdout.splitlines()]
    assert [line[0] for line in history] == ["1", "2", "3", "4", "5"]
    assert history[1][3] == history[4][3] == app.status()["version"]
    shared.cli("rollback", app.name, "--to", 1)
    assert app.answer() == "v1 new data"
    assert "There are: 1, 2, 3" in shared.cli("rollback", "--to", 99, code=1).stderr


RECONFIGURE = """
async def reconfigure(self, config):
    record("APP-configs", config)
    if config == "hangs":
        await asyncio.sleep(600)
    if config == "slow":
        await gate("APP-go")
    self.config = config  # Before the check, so that a failure leaves it half changed.
    assert config != "bad", "no such threshold"

def __call__(self):
    return self.config
"""


def configure(app, value, *flags, code=0, **options):
    override = {"name": "Model", "user_config": value, **options}
    return app.deploy_file(*flags, deployments=[override], code=code)


def test_user_config_and_limits_change_in_place_a_step_at_a_time(app):
    app.write_model("v1", methods=RECONFIGURE, num_replicas=4, rolling_update_percentage=0.5)
    configure(app, "first")
    pids = app.pids()
    said = configure(app, "slow", "--no-wait").stdout
    assert 'update in place Model (user_config "first" → "slow")' in said
    wait_until(lambda: app.records("configs").count("slow") == 2)
    stays(lambda: app.records("configs").count("slow") == 2, 0.3)
    app.open_gate("go")
    app.wait_until_running()
    configure(app, "slow", max_ongoing_requests=9)
    assert app.records("configs") == ["first"] * 4 + ["slow"] * 4
    assert app.deployment()["deployment_config"]["max_ongoing_requests"] == 9
    app.instance.cli("rollback")
    assert app.answer() == "first" and app.pids() == pids


def test_a_reconfigure_that_raises_brings_the_previous_value_back_in_place(app):
    app.write_model("v1", methods=RECONFIGURE, num_replicas=3)
    configure(app, "first")
    pids = app.pids()
    assert "no such threshold" in configure(app, "bad", code=1).stderr
    assert app.records("configs")[3:] == ["bad", "first"]
    assert app.answer() == "first" and app.pids() == pids
    assert app.deployment()["deployment_config"]["user_config"] == "first"


@pytest.mark.parametrize("sleep", ["await asyncio.sleep", "time.sleep"])
def test_a_reconfigure_that_hangs_fails_at_the_deadline_and_its_replica_is_replaced(app, sleep):
    methods = RECONFIGURE.replace("await asyncio.sleep", sleep)
    app.write_model("v1", methods=methods, num_replicas=2, graceful_shutdown_timeout_s=0.5)
    configure(app, "first")
    pids = app.pids()
    assert "progress_deadline_s" in configure(app, "hangs", progress_deadline_s=1, code=1).stderr
    wait_until(lambda: sum(map(is_alive, pids)) == 1)
    assert len(app.pids()) == 2 and app.answer() == "first"


def test_asking_twice_for_a_user_config_that_fails_is_told_twice(app):
    methods = RECONFIGURE.replace('!= "bad"', '!= "slow"')
    app.write_model("v1", methods=methods)
    configure(app, "first")
    configure(app, "slow", "--no-wait")
    again = app.instance.spawn("deploy", f"{app.name}.json")
    wait_until(lambda: "nothing changed" in again.output())
    app.open_gate("go")
    assert again.wait(30) == 1 and "no such threshold" in again.output()
