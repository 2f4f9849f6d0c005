"""Orders of events that are too particular for chance to find, or to judge."""

import random

import pytest

from miniserve.controller.core import RECOVERY_S
from miniserve.wire import messages
from tests.support.fake_peers import Worker
from tests.support.world import DEADLINE_S, World, deployment

ONE_CPU = {"ray_actor_options": {"num_cpus": 1}}


def serving(*specs, **nodes):
    world = World([("app", spec.name) for spec in specs], **(nodes or {"head": {"CPU": 4}}))
    world.deploy(*specs)
    world.settle()
    return world


def ready(world, name="Model"):
    return world.router.members(("app", name))


def outcome(world):
    return world.controller.apps["app"].record.history[-1].outcome


def kill(world, replica_id):
    for worker, process in world.processes():
        if process.report.replica_id == replica_id:
            worker.end(process, "The process was killed by signal 9.")
    world.turn()


def test_a_new_controller_keeps_the_ages_and_the_autoscaled_count():
    scaling = {"min_replicas": 1, "max_replicas": 4, "upscale_delay_s": 1}
    world = serving(deployment(autoscaling_config=scaling))
    world.router.in_flight["app", "Model"] = 20
    world.run_until(lambda: len(ready(world)) == 4)
    kill(world, ready(world)[0])
    world.run(2)
    before = ready(world)
    world.restart_controller()
    world.run(10)
    assert ready(world) == before
    world.deploy(deployment(num_replicas=2))
    world.settle()
    assert ready(world) == before[:2]


@pytest.mark.parametrize("before", [{}, {"autoscaling_config": {"max_replicas": 4}}])
def test_a_deploy_that_raises_the_initial_count_applies_it_once(before):
    world = serving(deployment(**before))
    scaling = {"max_replicas": 4, "initial_replicas": 3, "downscale_delay_s": 5}
    world.deploy(deployment(autoscaling_config=scaling))
    world.settle()
    assert len(ready(world)) == 3

    world.run_until(lambda: len(ready(world)) == 1)
    world.deploy(deployment(autoscaling_config=scaling | {"max_replicas": 5}))
    world.run(2)
    assert world.find().spec.config.scaling.max_replicas == 5
    assert len(ready(world)) == 1


def test_a_new_controller_does_nothing_until_every_node_has_reported_or_its_wait_is_over():
    world = serving(deployment(num_replicas=2), head={}, b={})
    before = ready(world)
    world.workers["b"].is_cut_off = True
    world.restart_controller()
    world.run(RECOVERY_S - 1)
    assert (ready(world), len(world.processes())) == (before, 2)
    world.run(2)
    assert len(world.workers["head"].processes) == 2


@pytest.mark.parametrize("is_new", [False, True])
def test_a_paused_controller_gives_up_no_node(is_new):
    world = serving(deployment(num_replicas=2), head={}, b={})
    before = ready(world)
    if is_new:
        world.restart_controller()
    world.wait(60)
    world.step()
    world.run(5)
    assert ready(world) == before


def test_an_adopted_replica_is_not_stopped_before_the_routers_can_have_returned():
    world = serving(deployment(num_replicas=2))
    world.restart_controller()
    world.router.is_cut_off = True
    world.deploy(deployment(num_replicas=1))
    world.run(1)
    assert len(world.processes("ready")) == 2
    world.run(2)
    assert len(world.processes()) == 1


def test_a_returning_node_gets_no_replica_until_those_given_up_have_exited():
    world = serving(deployment(**ONE_CPU), head={}, b={"CPU": 1})
    (stray,) = ready(world)
    (node := world.workers["b"]).is_cut_off = True
    world.run(25)
    node.is_cut_off = False
    for _ in range(3):
        world.exchange(node)
        world.step()
    assert list(node.processes) == [stray]
    world.settle()
    assert ready(world) != [stray]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_stop_first_update_keeps_its_floor_through_further_deploys(is_restarted):
    world = serving(deployment(num_replicas=4, **ONE_CPU))
    for attempt in range(3):
        # It fits once two old replicas have gone, which is a step too many.
        options = {"ray_actor_options": {"num_cpus": 2}}
        world.deploy(deployment(code=f"good {attempt}", num_replicas=4, **options))
        if is_restarted:
            world.restart_controller()
        world.run(3)
        assert len(ready(world)) == 3


def test_a_target_that_does_not_fit_is_updated_without_stopping_all_that_serve():
    scaling = {"min_replicas": 1, "max_replicas": 10, "target_ongoing_requests": 1}
    options = {"autoscaling_config": scaling | {"upscale_delay_s": 1}, **ONE_CPU}
    world = serving(deployment(**options), head={"CPU": 2})
    world.router.in_flight["app", "Model"] = 20
    world.run_until(lambda: (world.find().record.target, len(ready(world))) == (10, 2))
    world.deploy(deployment(code="good 2", **options))
    world.run_until(lambda: outcome(world) != "deploying" or not ready(world))
    assert outcome(world) == "succeeded"


def test_the_room_that_an_update_frees_goes_to_its_own_successors():
    world = World(head={"CPU": 3})
    world.deploy(deployment(**ONE_CPU), app="first")
    world.deploy(deployment(num_replicas=2, **ONE_CPU))
    world.run(2)
    world.deploy(deployment(num_replicas=2, **ONE_CPU), app="first")
    world.deploy(deployment(code="good 2", num_replicas=2, **ONE_CPU))
    world.run(8)
    assert (outcome(world), len(ready(world))) == ("succeeded", 2)


@pytest.mark.parametrize("seed", range(10))
def test_an_update_ends_on_nodes_that_are_full(seed):
    world = serving(deployment(num_replicas=5, **ONE_CPU), head={"CPU": 3}, b={"CPU": 2})
    for code in ("raises", "good 2", "good 3"):
        spec = deployment(code=code, num_replicas=5, progress_deadline_s=600, **ONE_CPU)
        world.deploy(spec)
        world.jumble(random.Random(f"{seed} {code}"), 40)
    world.settle()
    assert outcome(world) == "succeeded"


def test_a_death_in_a_deployment_that_has_long_been_settled_does_not_fail_an_update():
    model = deployment()
    world = serving(model, deployment("Front", callees=["Model"]))
    world.deploy(model, deployment("Front", "hangs", ["Model"], progress_deadline_s=600))
    world.run(2 * DEADLINE_S)
    kill(world, ready(world)[0])
    world.run(2)
    assert outcome(world) == "deploying"


@pytest.mark.parametrize("state", ["exited", "unhealthy"])
def test_the_old_version_is_kept_at_strength_until_the_new_one_has_started(state):
    world = serving(deployment(num_replicas=2))
    world.deploy(deployment(code="hangs", num_replicas=2))
    world.run(1)
    worker, process = world.processes("ready")[0]
    if state == "exited":
        worker.end(process, "The process was killed by signal 9.")
    else:
        worker.update(process, state=state, error="It failed 3 health checks in a row.")
    world.run(2)
    assert (outcome(world), len(ready(world))) == ("deploying", 2)


def test_returning_to_the_running_version_in_mid_update_still_lets_it_scale_to_zero():
    options = {"autoscaling_config": {"min_replicas": 0, "downscale_delay_s": 2}}
    world = serving(deployment(**options))
    world.router.in_flight["app", "Model"] = 1
    world.run_until(lambda: ready(world))
    world.deploy(deployment(code="hangs", **options))
    world.deploy(deployment(**options))
    world.router.in_flight.clear()
    world.settle()
    assert world.processes() == []


@pytest.mark.parametrize("count", [1, 4], ids=["in reconfigure", "in new replicas"])
def test_the_failure_of_a_replaced_user_config_is_not_held_against_the_next(count):
    world = serving(deployment(user_config=1))
    world.deploy(deployment(user_config="raises", num_replicas=count))
    world.exchange(world.workers["head"])
    world.deploy(deployment(user_config=2, num_replicas=count))
    world.settle()
    assert outcome(world) == "succeeded"


@pytest.mark.parametrize("is_followed", [False, True], ids=["alone", "behind a failing deploy"])
def test_a_replica_that_hangs_in_reconfigure_is_replaced(is_followed):
    world = serving(deployment(user_config=1))
    before = ready(world)
    world.deploy(deployment(user_config="hangs"))
    if is_followed:
        world.deploy(deployment(code="raises", user_config=1))
    world.run(DEADLINE_S + 5)
    world.settle()
    assert outcome(world) == "rolled_back"
    assert ready(world) != before


def test_a_draining_replica_is_taken_back_before_a_new_one_is_started():
    world = serving(deployment(num_replicas=2))
    before, head = ready(world), world.workers["head"]
    world.deploy(deployment(num_replicas=1))
    while not world.processes("stopping"):
        world.exchange(world.router)
        world.step()
        world.exchange(head)
    world.deploy(deployment(num_replicas=2))
    world.exchange(head)
    world.settle()
    assert ready(world) == before


def test_a_leaving_nodes_replicas_serve_until_their_successors_do():
    world = serving(deployment(num_replicas=2, **ONE_CPU), head={}, b={"CPU": 2})
    world.workers["c"] = Worker("c", {"CPU": 2})
    world.run(1)
    world.workers["b"].send(messages.NodeLeaving())
    while "b" in world.workers:
        assert len(ready(world)) >= 2
        world.run(1)
    assert len(world.workers["c"].processes) == 2


def test_replicas_that_die_as_soon_as_they_are_ready_are_started_ever_more_slowly():
    world = serving(deployment())
    for _ in range(4 * 60):
        for replica_id in ready(world):
            kill(world, replica_id)
        world.wait(0.25)
        world.turn()
    assert 10 < world.find().replicas.starts < 25
    world.settle()


def test_the_controller_ticks_slowly_only_when_idle_and_makes_no_pass_at_rest(monkeypatch):
    world = serving(deployment(num_replicas=2))
    controller, passes = world.controller, []
    monkeypatch.setattr(world.find(), "reconcile", lambda: passes.append(world.now))

    def next_delay_s():
        world.wait(1)
        world.exchange(world.router)
        return controller.step()

    assert next_delay_s() == 1
    world.router.in_flight["app", "Model"] = 3
    assert next_delay_s() < 0.3
    world.router.in_flight.clear()
    assert next_delay_s() == 1
    assert not passes


def test_a_head_that_was_silent_as_it_idled_keeps_its_replicas_when_its_link_blips():
    world = serving(deployment(num_replicas=2))
    before = ready(world)
    world.run(10)
    world.wait(0.9)
    world.hang_up(world.workers["head"])
    world.step()
    world.run(5)
    assert ready(world) == before


def test_crashes_within_the_rollback_window_do_not_undo_a_delete():
    def application(code):
        return deployment(code=code, num_replicas=2), deployment("Front", code, ["Model"])

    world = serving(*application("good"))
    world.deploy(*application("good 2"))
    world.settle()
    callees = ready(world)
    # The caller cannot stop until the router confirms, so its callee stays in service.
    world.router.is_cut_off = True
    world.controller.apply([], ["app"])
    for replica_id in callees:
        kill(world, replica_id)
    assert world.phase() == "deleting"
    world.router.is_cut_off = False
    world.settle()
    assert not world.controller.apps


def test_a_deployment_that_fits_only_in_part_can_still_be_updated():
    world = serving(deployment(num_replicas=2, **ONE_CPU), head={"CPU": 3})
    options = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 2}}
    world.deploy(deployment(code="good 2", **options))
    world.run(3)
    newest = deployment(code="good 3", **options)
    world.deploy(newest)
    world.run(3)
    assert [process.start.spec.version for _, process in world.processes()] == [newest.version]


def test_a_failure_that_was_stored_without_a_summary_still_tells_callers_its_cause():
    world = World(head={"CPU": 4})
    world.deploy(deployment(code="raises"))
    world.settle()
    world.run(1)
    cause = world.router.routes["app", "Model"].unavailable
    assert "it failed to start" in cause

    record = world.controller.apps["app"].record
    world.store.write_now([record.model_copy(update={"failure_summary": ""})])
    world.restart_controller()
    world.router.routes.clear()
    world.run(1)
    assert world.router.routes["app", "Model"].unavailable == cause
