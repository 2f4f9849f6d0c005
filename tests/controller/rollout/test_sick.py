"""Replacing sick replicas, in the fake world."""

import pytest

from tests.support.world import DEADLINE_S, World, deployment

KEY = ("app", "Model")
ONE_CPU = {"ray_actor_options": {"num_cpus": 1}}


def running(world):
    replicas = world.find().replicas.in_state("running")
    return sorted(replicas, key=lambda replica: replica.ready_order)


def start(cpus=99, **options):
    world = World(head={"CPU": cpus})
    world.deploy(deployment(**ONE_CPU, **options))
    world.settle()
    return world


def sicken(world, cause, count):
    replicas = running(world)[:count]
    for replica in replicas:
        world.find().sick.replace(replica, cause, "It is unwell.")
    world.step()
    return {replica.id for replica in replicas}


def fewest_running_until_replaced(world):
    counts = []

    def is_done():
        counts.append(len(running(world)))
        assert world.phase() == "running"
        assert not world.find().census.old
        return not world.find().sick.by_id() and not any(world.disagreements())

    world.run_until(is_done)
    assert world.find().record.crashes == 0
    return min(counts)


@pytest.mark.parametrize("cause", ["stuck", "ejected"])
def test_replicas_that_are_out_of_service_leave_the_route_and_get_successors_at_once(cause):
    world = start(num_replicas=5)
    sick = sicken(world, cause, 3)
    assert world.find().census.starting == 3
    world.exchange(world.router)
    assert not sick & set(world.router.members(KEY))
    assert set(world.router.routes[KEY].draining) == sick
    assert fewest_running_until_replaced(world) == 5
    assert not sick & set(world.router.members(KEY))
    assert world.describe().count("is being replaced: It is unwell.") == 3


def test_the_last_replica_stays_in_the_route_however_sick_it_is():
    world = start()
    sick = sicken(world, "stuck", 1)
    world.exchange(world.router)
    assert set(world.router.members(KEY)) == sick


def test_replicas_that_still_serve_are_replaced_a_step_at_a_time():
    world = start(num_replicas=5)
    sicken(world, "memory", 5)
    assert world.find().census.starting == 1
    assert fewest_running_until_replaced(world) == 5


@pytest.mark.parametrize("limit", [{"cpus": 5}, {"max_surge_percent": 0}])
@pytest.mark.parametrize(("cause", "fewest"), [("stuck", 2), ("memory", 4)])
def test_with_no_room_for_a_successor_the_sick_replica_stops_first(limit, cause, fewest):
    world = start(num_replicas=5, **limit)
    sicken(world, cause, 3)
    assert fewest_running_until_replaced(world) == fewest


def test_a_replacement_goes_on_after_a_restart_of_the_controller():
    world = start(num_replicas=2)
    sick = sicken(world, "ejected", 1)
    world.restart_controller()
    assert world.find().sick.by_id().keys() == sick
    assert fewest_running_until_replaced(world) == 2


def test_a_replica_that_recovers_before_its_successor_is_ready_is_kept():
    world = start(num_replicas=2)
    before = running(world)
    sicken(world, "stuck", 1)
    world.find().sick.keep(before[0], "stuck")
    world.step()
    world.settle()
    assert running(world) == before


def test_a_stuck_replica_of_the_stable_version_gets_a_stand_in_during_an_update():
    world = start(num_replicas=2)
    world.deploy(deployment(code="hangs", num_replicas=2, **ONE_CPU))
    world.run(1)
    sick = sicken(world, "stuck", 1)
    world.run(DEADLINE_S // 2)
    assert world.phase() == "deploying"
    assert len(set(world.router.members(KEY)) - sick) == 2
