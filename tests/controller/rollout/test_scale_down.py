"""An automatic scale-down with long calls on every replica, in the fake world."""

import pytest

from miniserve.policy.stop_order import MAX_WAIT_FOR_CALLS_S
from tests.support.world import World, deployment

KEY = ("app", "Model")
SCALING = {
    "initial_replicas": 2,
    "max_replicas": 2,
    "target_ongoing_requests": 5,
    "downscale_delay_s": 2,
}


def scaling_down(cpus=2, **options):
    """Returns the world, and the replica that has been chosen to go."""
    world = World(head={"CPU": cpus})
    resources = {"num_cpus": 1}
    world.deploy(deployment(autoscaling_config=SCALING, ray_actor_options=resources, **options))
    world.settle()
    replicas = sorted(world.find().replicas, key=lambda replica: replica.ready_order)
    world.router.in_flight[KEY] = 2
    world.router.awaited_s = {replica.id: 5 for replica in replicas}
    world.run_until(lambda: world.find().record.target == 1)
    return world, replicas[-1]


def has_been_stopped(world, replica):
    process = world.workers["head"].processes.get(replica.id)
    return process is None or process.report.state != "ready"


def test_the_replica_leaves_the_route_and_stays_until_its_call_ends():
    world, newest = scaling_down()
    world.run(300)
    assert newest.id not in world.router.members(KEY)
    assert not has_been_stopped(world, newest)
    del world.router.awaited_s[newest.id]
    world.run(2)
    assert has_been_stopped(world, newest)


def test_the_wait_ends_after_an_hour():
    world, newest = scaling_down()
    world.run(2)
    newest.since -= MAX_WAIT_FOR_CALLS_S
    world.run(2)
    assert has_been_stopped(world, newest)


def test_a_stated_timeout_is_not_extended():
    world, newest = scaling_down(graceful_shutdown_timeout_s=20)
    world.run(2)
    assert has_been_stopped(world, newest)


@pytest.mark.parametrize(("cpus", "must_give_way"), [(2, True), (3, False)])
def test_the_replica_gives_way_to_a_deployment_that_needs_its_resources(cpus, must_give_way):
    world, newest = scaling_down(cpus)
    world.deploy(deployment(ray_actor_options={"num_cpus": 1}), app="other")
    world.run(3)
    assert has_been_stopped(world, newest) == must_give_way
