"""Verdicts on errors and latency, against a fake cluster."""

import pytest

from miniserve.controller.admin.status import instance_status
from miniserve.wire.messages import canary_key
from tests.support.world import WINDOW_S, World, deployment

MODEL = ("app", "Model")
FRONT = ("app", "Front")
CANARY = canary_key(MODEL)
OLD = deployment()
NEW = deployment(code="good 2")


def with_history(*deployments, errors=0):
    """A world whose deployments have each served 1,000 requests, `errors` of each 50 badly."""
    world = World([MODEL, FRONT], head={"CPU": 16})
    world.deploy(*deployments)
    world.settle()
    for _ in range(20):
        for spec in deployments:
            world.report_calls(("app", spec.name), spec.version, 50, errors)
    world.run(1)
    return world


def update(world, *deployments, **options):
    world.deploy(*deployments, **options)
    world.run_until(lambda: world.phase() == "running")


def serve(world, spec, seconds, errors=0, service_s=0.01):
    """Report 50 requests each second."""
    for _ in range(seconds):
        world.report_calls(("app", spec.name), spec.version, 50, errors, service_s)
        world.run(1)


def status(world):
    return instance_status(world.controller)["applications"]["app"]


def outcome(world):
    return status(world)["deploys"][-1]["outcome"]


def events(world):
    return "\n".join(event.message for event in world.controller.cluster.events)


def hold(world, spec, **canary):
    world.deploy(spec, canary={"steps": [10]} | canary)
    world.run_until(lambda: world.canary().share == 0.1)


def test_a_version_that_fails_a_third_is_rolled_back_with_both_counts():
    world = with_history(OLD)
    update(world, NEW)
    serve(world, NEW, 1, errors=17)
    world.settle()
    assert (outcome(world), world.find().spec.version) == ("rolled_back", OLD.version)
    counts = "failed 17 of 50 requests, where the old one had failed 0 of 1000"
    assert counts in events(world) and counts in status(world)["message"]
    assert not status(world)["is_watched"]


@pytest.mark.parametrize("errors", [0, 10])
def test_an_equal_version_stays_and_its_watch_ends(errors):
    world = with_history(OLD, errors=errors)
    update(world, NEW)
    serve(world, NEW, WINDOW_S - 1, errors)
    assert status(world)["is_watched"]
    serve(world, NEW, 3, errors)
    assert not status(world)["is_watched"] and world.controller.is_at_rest
    serve(world, NEW, 2, errors=50)
    assert (outcome(world), status(world)["warnings"]) == ("succeeded", [])


def test_with_rollback_on_errors_off_there_is_only_a_warning():
    new = deployment(code="good 2", rollback_on_errors=False, max_latency_ratio=9)
    assert new.version == NEW.version
    world = with_history(OLD)
    update(world, new)
    serve(world, new, 2, errors=50)
    assert outcome(world) == "succeeded"
    assert "rollback_on_errors is off" in status(world)["warnings"][0]


def test_a_deploy_that_does_not_watch_errors_is_not_judged():
    world = with_history(OLD)
    update(world, NEW, watches_errors=False)
    serve(world, NEW, WINDOW_S + 2, errors=50)
    assert (outcome(world), status(world)["warnings"]) == ("succeeded", [])


@pytest.mark.parametrize("old_errors, expected", [(0, "rolled_back"), (50, "deploying")])
def test_in_a_rollout_only_errors_that_the_old_version_lacks_count(old_errors, expected):
    world = with_history(deployment(num_replicas=10))
    world.deploy(deployment(code="good 2", num_replicas=10))
    world.run_until(lambda: world.find().revisions.current.count("running"))
    world.report_calls(MODEL, NEW.version, 20, 20)
    world.report_calls(MODEL, OLD.version, 50, old_errors)
    world.wait(0.3)
    world.turn()
    assert outcome(world) == expected


def test_an_update_during_an_outage_is_not_blamed_for_it():
    world = with_history(OLD)
    serve(world, OLD, 2, errors=50)
    update(world, NEW)
    serve(world, NEW, 3, errors=50)
    assert outcome(world) == "succeeded"


@pytest.mark.parametrize("errors", [0, 50])
def test_an_old_version_that_fails_as_much_after_the_rollback_is_reported(errors):
    world = with_history(OLD)
    update(world, NEW)
    serve(world, NEW, 1, errors=50)
    world.settle()
    serve(world, OLD, 4, errors)
    assert ("warning: Deployment Model: the old version fails too" in events(world)) == bool(errors)
    assert bool(status(world)["warnings"]) == bool(errors)


def test_a_user_config_is_judged_and_rolled_back():
    world = with_history(deployment(user_config=1))
    update(world, deployment(user_config=2))
    serve(world, OLD, 1, errors=50)
    world.settle()
    assert (outcome(world), world.find().spec.config.user_config) == ("rolled_back", 1)


def test_a_caller_that_did_not_change_is_judged():
    front = deployment("Front", callees=["Model"])
    world = with_history(OLD, front)
    update(world, NEW, front)
    serve(world, front, 1, errors=50)
    assert outcome(world) == "rolled_back" and "Deployment Front" in status(world)["message"]


def test_a_callee_that_did_not_change_is_not_judged():
    world = with_history(OLD, deployment("Front", callees=["Model"]))
    update(world, OLD, deployment("Front", "good 2", ["Model"]))
    serve(world, OLD, 1, errors=50)
    assert outcome(world) == "succeeded"


def test_a_scale_inside_the_window_does_not_end_the_watch():
    world = with_history(OLD)
    update(world, NEW)
    update(world, deployment(code="good 2", num_replicas=2))
    serve(world, NEW, 1, errors=50)
    assert outcome(world) == "rolled_back"


def test_the_next_update_is_compared_with_the_version_that_it_replaces():
    world = with_history(OLD, errors=25)
    update(world, NEW)
    serve(world, NEW, 4)
    third = deployment(code="good 3")
    update(world, third)
    serve(world, third, 1, errors=25)
    world.settle()
    assert world.find().spec.version == NEW.version


@pytest.mark.parametrize("is_after_update", [False, True])
def test_the_baseline_and_the_watch_survive_a_restart_and_a_long_silence(is_after_update):
    world = with_history(OLD)
    world.wait(86400)
    if is_after_update:
        update(world, NEW)
    world.restart_controller()
    world.run(1)
    if not is_after_update:
        update(world, NEW)
    serve(world, NEW, 1, errors=50)
    assert "had failed 0 of 1000" in status(world)["message"]


@pytest.mark.parametrize("seconds, warning", [(0, "too little traffic"), (1, "no verdict")])
def test_without_history_or_traffic_the_status_says_so(seconds, warning):
    world = World(head={"CPU": 4})
    update(world, OLD)
    update(world, NEW)
    serve(world, NEW, seconds, errors=50)
    world.run(WINDOW_S + 2)
    (text,) = status(world)["warnings"]
    assert warning in text and outcome(world) == "succeeded"


@pytest.mark.parametrize(
    "ratio, expected", [(None, "succeeded"), (8, "succeeded"), (3, "rolled_back")]
)
def test_a_slower_version_is_rolled_back_only_past_its_ratio(ratio, expected):
    world = with_history(OLD)
    update(world, deployment(code="good 2", max_latency_ratio=ratio))
    serve(world, NEW, 5, service_s=0.05)
    assert outcome(world) == expected
    if expected == "succeeded":
        assert "warning: Deployment Model: the new version is slower" in events(world)
        assert "slower" in status(world)["warnings"][0]


def test_a_slow_warm_up_is_left_out():
    world = with_history(OLD)
    update(world, deployment(code="good 2", max_latency_ratio=2))
    serve(world, NEW, 2, service_s=1)
    serve(world, NEW, 3)
    assert (outcome(world), status(world)["warnings"]) == ("succeeded", [])


@pytest.mark.parametrize("old_errors, expected", [(0, "rolled_back"), (45, "deploying")])
def test_a_canary_is_compared_with_the_stable_side(old_errors, expected):
    world = with_history(OLD)
    hold(world, NEW)
    world.report_calls(MODEL, OLD.version, 135, old_errors)
    world.report_calls(CANARY, NEW.version, 15, 5)
    world.run(1)
    assert outcome(world) == expected


def test_a_promoted_canary_is_still_judged():
    world = with_history(OLD)
    hold(world, NEW)
    world.controller.promote("app")
    world.run_until(lambda: world.phase() == "running")
    serve(world, NEW, 1, errors=50)
    assert outcome(world) == "rolled_back"


def test_the_errors_of_a_preview_are_no_evidence():
    world = with_history(OLD)
    world.deploy(NEW, canary={"steps": [10]}, check_timeout_s=60)
    world.run_until(lambda: world.canary().stage == "preview")
    world.report_calls(CANARY, NEW.version, 50, 50)
    world.run(1)
    world.controller.pass_check("app", 2)
    world.report_calls(CANARY, NEW.version, 50, 50)  # The check's last calls are reported late.
    world.turn()
    world.run(3)
    world.report_calls(MODEL, OLD.version, 900)
    world.run(1)
    assert world.canary().share == 0.1 and "failed" not in events(world)
    world.report_calls(CANARY, NEW.version, 10, 10)
    world.run(1)
    assert "failed 10 of 10 requests" in status(world)["message"]


def test_each_timed_step_reports_its_evidence_or_the_lack_of_it():
    world = with_history(OLD)
    hold(world, NEW, steps=[10, 50], step_duration_s=3)
    world.report_calls(MODEL, OLD.version, 450, 2)
    world.report_calls(CANARY, NEW.version, 50)
    world.settle()
    assert "The new Model failed 0 of 50 requests, and the old one 2 of 450" in events(world)
    (warning,) = status(world)["warnings"]
    assert warning == "Step 2 of the canary had too little traffic to judge: 0 requests."


def test_a_lone_replica_that_keeps_failing_after_most_of_the_window_is_rolled_back():
    world = with_history(OLD)
    update(world, NEW)
    for _ in range(2):
        world.run(WINDOW_S - 2)
        ((worker, process),) = world.processes("ready")
        worker.end(process, "It failed 3 health checks in a row.")
        world.run(1)
    assert outcome(world) == "rolled_back"
