"""The controller's side of a canary, against a fake cluster."""

import pytest

from miniserve.controller.admin.spec_edits import rolled_back
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.spec import DeployOptions
from miniserve.wire.messages import canary_key
from tests.support.fake_peers import Worker
from tests.support.world import World, deployment

MODEL = ("app", "Model")
FRONT = ("app", "Front")
ONE_CPU = {"ray_actor_options": {"num_cpus": 1}}
HOLD = {"steps": [10]}


def serving(*deployments, cpus=16):
    world = World([MODEL, FRONT], head={"CPU": cpus})
    world.deploy(*deployments)
    world.settle()
    return world


def share(world, key=MODEL):
    split = world.router.routes[key].canary
    return split.share if split else None


def hold(world, *deployments):
    world.deploy(*deployments, canary=HOLD)
    world.run_until(lambda: share(world) == 0.1)


def latest(world):
    return world.controller.apps["app"].record.history[-1]


def chain(code, count=2):
    return deployment("Model", code, num_replicas=count), deployment("Front", code, ["Model"])


@pytest.mark.parametrize("count", [1, 4, 20])
def test_a_canary_holds_at_its_share_beside_untouched_stable_replicas(count):
    world = serving(deployment(num_replicas=count))
    stable = world.router.members(MODEL)
    hold(world, deployment(code="good 2", num_replicas=count))
    world.run(30)
    assert (share(world), world.router.members(MODEL)) == (0.1, stable)
    assert len(world.router.members(canary_key(MODEL))) == (2 if count == 20 else 1)


@pytest.mark.parametrize("new", [{"code": "good 2"}, {"user_config": 2}])
def test_a_promotion_keeps_the_canarys_replicas_and_needs_room_for_only_one_more(new):
    options = {"num_replicas": 4, "user_config": 1, **ONE_CPU}
    world = serving(deployment(**options), cpus=5)
    hold(world, deployment(**options | new))
    (first,) = world.router.members(canary_key(MODEL))
    world.controller.promote("app")
    shares = set()

    def has_ended():
        shares.add(share(world))
        assert sum(side.replicas.count("running") for side in world.controller.deployments()) >= 4
        return world.canary() is None

    world.run_until(has_ended)
    world.settle()
    assert shares >= {0.25, 0.5, 0.75}
    assert first in world.router.members(MODEL)
    assert (latest(world).outcome, share(world)) == ("succeeded", None)


def test_timed_steps_advance_by_themselves():
    world = serving(deployment(num_replicas=4))
    steps = {"steps": [5, 50], "step_duration_s": 20}
    world.deploy(deployment(code="good 2", num_replicas=4), canary=steps)
    world.run_until(lambda: share(world) == 0.05)
    world.run(18)
    assert share(world) == 0.05
    world.run_until(lambda: share(world) == 0.5, 5)
    assert len(world.router.members(canary_key(MODEL))) == 2
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_a_canary_survives_a_restart_of_the_controller():
    world = serving(*chain("good"))
    hold(world, *chain("good 2"))
    keys = [MODEL, FRONT, canary_key(MODEL), canary_key(FRONT)]
    before = [world.router.members(key) for key in keys]
    world.restart_controller()
    world.run(10)
    assert [world.router.members(key) for key in keys] == before
    assert share(world) == 0.1
    world.controller.promote("app")
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_with_no_room_the_deploy_says_so_and_the_stable_version_is_untouched():
    world = serving(deployment(num_replicas=2, **ONE_CPU), cpus=2)
    stable = world.router.members(MODEL)
    world.deploy(deployment(code="good 2", num_replicas=2, **ONE_CPU), canary=HOLD)
    world.run(2)
    assert latest(world).outcome == "rolled_back"
    assert "no room for a replica of Model" in latest(world).message
    assert world.router.members(MODEL) == stable


def test_a_promotion_to_more_replicas_than_fit_beside_the_last_stable_one_still_ends():
    world = serving(deployment(**ONE_CPU), cpus=2)
    hold(world, deployment(code="good 2", num_replicas=2, **ONE_CPU))
    world.controller.promote("app")
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_each_side_autoscales_on_its_own_load():
    scaling = {"min_replicas": 1, "max_replicas": 8, "upscale_delay_s": 0}
    world = serving(deployment(autoscaling_config=scaling))
    hold(world, deployment(code="good 2", autoscaling_config=scaling))
    world.router.in_flight[canary_key(MODEL)] = 8
    world.run_until(lambda: len(world.router.members(canary_key(MODEL))) > 1)
    assert len(world.router.members(MODEL)) == 1


def test_a_deployment_that_does_not_change_is_shared():
    world = serving(*chain("good"))
    hold(world, deployment("Model", "good 2", num_replicas=2), chain("good")[1])
    assert not world.router.routes[FRONT].canary.has_replicas
    assert share(world, FRONT) == 0.1
    assert len(world.processes()) == 4


def test_a_stable_callee_serves_until_its_stable_callers_have_exited():
    world = serving(*chain("good"))
    hold(world, *chain("good 2"))
    world.controller.promote("app")
    while world.canary() is not None:
        assert world.router.members(MODEL) or not world.find("Front").replicas
        world.wait(0.25)
        world.turn()
    world.settle()


def test_a_scale_applies_to_both_versions_and_the_canary_goes_on():
    world = serving(deployment(num_replicas=2))
    hold(world, deployment(code="good 2", num_replicas=2))
    number = latest(world).number
    world.deploy(deployment(code="good 2", num_replicas=11))
    world.run(5)
    assert len(world.router.members(MODEL)) == 11
    assert len(world.router.members(canary_key(MODEL))) == 2
    assert (share(world), latest(world).number) == (0.1, number)


def test_the_same_spec_with_another_share_moves_the_canary_to_it():
    world = serving(deployment())
    hold(world, deployment(code="good 2"))
    replicas = world.router.members(canary_key(MODEL))
    app = world.controller.apps["app"]
    options = DeployOptions.model_validate({"canary": {"steps": [50]}})
    app.confirm(app.record.spec.model_copy(update={"deploy_options": options}))
    world.run(2)
    assert (share(world), world.router.members(canary_key(MODEL))) == (0.5, replicas)


def test_another_canary_replaces_the_first():
    world = serving(deployment())
    hold(world, deployment(code="good 2"))
    first_id = world.router.routes[MODEL].canary.id
    spec = world.deploy(deployment(code="good 3"), canary={"steps": [20]})
    world.run_until(lambda: share(world) == 0.2)
    assert world.router.routes[MODEL].canary.id != first_id
    (endpoint,) = world.router.routes[canary_key(MODEL)].replicas
    assert endpoint.version == spec.deployments[0].version


@pytest.mark.parametrize("code", ["raises", "hangs"])
def test_a_canary_that_cannot_start_is_rolled_back(code):
    world = serving(deployment())
    stable = world.router.members(MODEL)
    world.deploy(deployment(code=code), canary=HOLD)
    world.settle()
    assert (latest(world).outcome, world.router.members(MODEL)) == ("rolled_back", stable)


def test_a_check_that_never_reports_is_rolled_back():
    world = serving(deployment())
    world.deploy(deployment(code="good 2"), check_timeout_s=5)
    world.run_until(lambda: world.canary().stage == "preview")
    with pytest.raises(MiniserveError, match="has not passed its check"):
        world.controller.promote("app")
    world.settle()
    assert "did not finish within 5 s" in latest(world).message


def test_a_first_deploy_has_no_prefix_until_its_check_passes():
    world = World(head={"CPU": 2})
    world.deploy(deployment(), check_timeout_s=60)
    world.run_until(lambda: world.canary().stage == "preview")
    registry = world.controller.registry
    assert (registry.route_prefixes(), len(registry.previews())) == ({}, 1)
    world.controller.pass_check("app", 1)
    world.settle()
    assert (registry.route_prefixes(), registry.previews()) == ({"/app": MODEL}, {})


def test_promote_without_a_canary_and_a_canary_with_a_new_ingress_are_refused():
    world = serving(deployment())
    with pytest.raises(MiniserveError, match="no canary to promote"):
        world.controller.promote("app")
    with pytest.raises(ConfigError, match="Model would become Front"):
        world.deploy(*chain("good 2"), canary=HOLD)
    assert world.phase() == "running"


@pytest.mark.parametrize("new_cpus", [1, 2])
def test_a_promotion_with_little_room_keeps_replicas_for_each_sides_share(new_cpus):
    world = serving(deployment(num_replicas=10, **ONE_CPU), cpus=10 + new_cpus)
    count = 10 // new_cpus
    new = deployment(code="good 2", num_replicas=count, ray_actor_options={"num_cpus": new_cpus})
    world.deploy(new, check_timeout_s=60)
    world.run_until(lambda: world.canary().stage == "preview")
    world.controller.pass_check("app", 2)

    def has_ended():
        sides = world.controller.deployments()
        assert sum(side.replicas.count("running") for side in sides) >= count - 1
        return world.canary() is None

    world.run_until(has_ended)
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_a_rollback_ends_the_check_of_a_deploy_that_changes_only_a_count():
    world = serving(deployment())
    world.deploy(deployment(num_replicas=2), check_timeout_s=60)
    world.run_until(lambda: world.canary().stage == "preview")
    world.controller.apply([rolled_back(world.controller.apps["app"].record, None)])
    assert world.canary() is None
    world.settle()
    assert len(world.router.members(MODEL)) == 1


def test_with_no_room_for_an_added_deployment_the_deploy_says_so():
    world = serving(deployment("Front", **ONE_CPU), cpus=1)
    front = deployment("Front", "good 2", ["Model"], **ONE_CPU)
    world.deploy(deployment(**ONE_CPU), front, canary=HOLD)
    world.run(2)
    assert "no room for a replica of Model" in latest(world).message


def shut_down_and_start(world):
    resources = world.workers["head"].resources
    world.controller.close()
    world.run_until(lambda: world.controller.is_finished)
    world.workers = {"head": Worker("head", resources)}
    world.restart_controller()


def test_after_a_shutdown_a_promotion_resumes_only_with_all_of_its_deployments():
    world = serving(*chain("good", 4))
    hold(world, *chain("good 2", 4))
    world.controller.promote("app")
    world.run_until(lambda: share(world) > 0.1)
    shut_down_and_start(world)

    def has_ended():
        split = world.find("Front").split
        # Otherwise the stable Front would be taken for a shared one, and call the new Model.
        assert split is None or split.has_replicas or not split.share
        return world.canary() is None

    world.run_until(has_ended)
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_a_slow_start_after_a_shutdown_does_not_use_up_a_timed_step():
    world = serving(deployment())
    world.deploy(deployment(code="good 2"), canary={"steps": [10], "step_duration_s": 5})
    world.run_until(lambda: share(world) == 0.1)
    shut_down_and_start(world)
    for _ in range(8):  # Messages pass, but no replica becomes ready.
        world.wait(1)
        for peer in world.peers:
            world.exchange(peer)
        world.step()
    world.run(3)
    assert (world.canary().stage, share(world)) == ("serving", 0.1)
    world.settle()
    assert latest(world).outcome == "succeeded"


def test_a_promotion_follows_the_replicas_of_an_autoscaler_that_is_out_of_room():
    scaling = {"min_replicas": 1, "max_replicas": 20, "upscale_delay_s": 0}
    world = serving(deployment(autoscaling_config=scaling, **ONE_CPU), cpus=5)
    hold(world, deployment(code="good 2", autoscaling_config=scaling, **ONE_CPU))
    world.router.in_flight[MODEL] = 100
    world.run_until(lambda: world.find().record.target == 20)
    world.run(2)
    world.controller.promote("app")
    world.run_until(lambda: share(world) > 0.1)
    assert share(world) == 0.25
    world.run_until(lambda: latest(world).outcome == "succeeded")
