"""A deployment knows by a stored number which of its application's specs it follows."""

import pytest

from miniserve.controller.core import RECOVERY_S
from miniserve.controller.records import AppRecord, DeploymentRecord
from tests.support.world import World, deployment


def chain(model, front, **options):
    return (
        deployment("Model", model, num_replicas=2, **options),
        deployment("Front", front, ["Model"], **options),
    )


@pytest.fixture
def world():
    world = World([("app", "Model"), ("app", "Front")], head={"CPU": 4}, b={"CPU": 4})
    world.deploy(*chain("good", "good"))
    world.settle()
    return world


def stored_generations(world):
    (app,) = world.store.load(AppRecord)
    deployments = {record.spec.name: record for record in world.store.load(DeploymentRecord)}
    return app.generation, deployments["Model"].generation, deployments["Front"].generation


def replica_ids(world):
    return {process.report.replica_id for _, process in world.processes()}


def outcome(world):
    return world.controller.apps["app"].record.history[-1].outcome


def test_a_deploy_and_a_rollback_each_raise_the_generation(world):
    assert stored_generations(world) == (1, 1, 1)
    world.deploy(*chain("hangs", "good 2"))
    assert stored_generations(world) == (2, 2, 1)
    world.settle()
    assert outcome(world) == "rolled_back"
    assert stored_generations(world) == (3, 3, 3)


def test_an_application_that_is_deployed_while_it_is_deleted_continues_its_generations(world):
    world.controller.apply([], ["app"])
    world.deploy(*chain("good 2", "good 2"))
    world.settle()
    assert stored_generations(world) == (2, 2, 2)


@pytest.mark.parametrize("is_mid_rollout", [False, True])
def test_a_store_without_generations_restarts_nothing(world, is_mid_rollout):
    if is_mid_rollout:
        world.deploy(*chain("good 2", "hangs"))
        world.run(5)
    before = replica_ids(world)
    with world.store._db as db:
        db.execute("UPDATE records SET json = json_remove(json, '$.generation')")
    assert stored_generations(world) == (1, 0, 0)

    world.restart_controller()
    world.run(3)
    assert replica_ids(world) == before
    assert stored_generations(world) == (1, 1, 1)
    world.settle()
    assert outcome(world) == ("rolled_back" if is_mid_rollout else "succeeded")


def test_the_wait_for_stored_nodes_does_not_count_against_the_progress_deadline(world):
    world.deploy(*chain("good 2", "good 2", progress_deadline_s=RECOVERY_S - 1))
    world.remove(world.workers["b"])
    world.restart_controller()
    world.settle()
    assert outcome(world) == "succeeded"
