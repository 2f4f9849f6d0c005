"""What the status says about a rollout, in the fake world."""

from miniserve.controller.admin.status import instance_status
from tests.support.world import World, deployment


def deployment_status(world):
    return instance_status(world.controller)["applications"]["app"]["deployments"]["Model"]


def test_progress_is_one_line_without_the_version_or_the_failed_starts():
    world = World(head={"CPU": 4})
    world.deploy(deployment(num_replicas=2))
    world.settle()
    assert deployment_status(world)["progress"] is None

    world.deploy(deployment(code="raises", num_replicas=2))
    world.run_until(lambda: "failed starts" in deployment_status(world)["message"])
    shown = deployment_status(world)
    assert shown["progress"] == "0 of 2 ready; 2 still serving the version before"
    assert shown["message"].startswith(f"0 of 2 ready on {shown['version']}; 2 still serving")
