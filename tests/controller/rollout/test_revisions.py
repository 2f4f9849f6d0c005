"""Each version of a deployment has its own replicas, endpoints and traffic figures."""

import pytest

from miniserve.controller.admin.status import instance_status
from miniserve.wire.messages import DeploymentLoad, RevisionLoad, RouterReport
from tests.support.harness import wait_until
from tests.support.world import DEADLINE_S, WINDOW_S, World, deployment

KEY = ("app", "Model")


@pytest.fixture
def world():
    world = World(head={})
    world.deploy(deployment(num_replicas=2))
    world.settle()
    return world


def version(code):
    return deployment(code=code).version


def shown_revisions(world):
    status = instance_status(world.controller)["applications"]["app"]["deployments"]["Model"]
    return {revision["version"]: revision for revision in status["revisions"]}


def sizes(world):
    return {name: revision["num_replicas"] for name, revision in shown_revisions(world).items()}


def test_an_update_in_place_keeps_the_revision_and_replaces_its_spec(world):
    (revision,) = world.find().revisions
    world.deploy(deployment(num_replicas=2, user_config=1))
    world.settle()
    assert list(world.find().revisions) == [revision]
    assert revision.spec.config.user_config == 1


def test_a_replaced_revision_is_kept_until_its_rollback_window_ends(world):
    world.deploy(deployment(code="good 2", num_replicas=2))
    world.settle()
    assert sizes(world) == {version("good"): 0, version("good 2"): 2}
    world.run(WINDOW_S + 1)
    assert sizes(world) == {version("good 2"): 2}


def test_a_failed_revision_is_dropped_when_its_last_replica_has_exited(world):
    world.deploy(deployment(code="hangs", num_replicas=2))
    world.run(1)
    assert sizes(world) == {version("good"): 2, version("hangs"): 1}
    assert shown_revisions(world)[version("hangs")]["is_current"]
    world.run(DEADLINE_S)
    world.settle()
    assert sizes(world) == {version("good"): 2}
    assert shown_revisions(world)[version("good")]["is_current"]


def test_a_new_controller_can_start_replicas_of_the_rollback_revision(world):
    world.deploy(deployment(code="hangs", num_replicas=2))
    world.restart_controller()
    world.run(1)
    worker, process = world.processes("ready")[0]
    worker.end(process, "The process was killed by signal 9.")
    world.run(2)
    assert [process.fate()[0] for _, process in world.processes("ready")] == ["good", "good"]


def test_each_endpoint_names_its_version(world):
    world.deploy(deployment(code="good 2", num_replicas=2))
    expected = [version("good"), version("good 2")]
    world.run_until(
        lambda: [endpoint.version for endpoint in world.router.routes[KEY].replicas] == expected
    )


@pytest.mark.parametrize(
    "parts", [[], [RevisionLoad(version="dropped", running=1, statuses={"500": 3})]]
)
def test_load_of_no_known_revision_counts_for_the_deployment_alone(world, parts):
    load = DeploymentLoad(key=KEY, running=1, statuses={"500": 3}, revisions=parts)
    world.controller.receive(world.router.wire, RouterReport(span_s=1, loads=[load]))
    assert world.find().traffic.calls.errors == 3
    (shown,) = shown_revisions(world).values()
    assert (shown["running"], shown["requests"], shown["errors"]) == (0, 0, 0)


MODEL = """
@serve.deployment(num_replicas=2, rolling_update_percentage=0.5)
class Model:
    def __init__(self):
        if {is_new}:
            record("APP-starts", serve.get_replica_context().replica_tag)
            wait_for_gate(f"APP-{{serve.get_replica_context().replica_tag}}")

    async def __call__(self, request):
        if "hold" in request.query_params:
            await gate("APP-answer")
        if {is_new}:
            raise ValueError("a bad release")
        return "old"

app = Model.bind()
"""


def test_in_a_held_rollout_the_errors_of_the_new_version_are_only_in_its_revision(app):
    def revisions():
        """The old revision and the new one."""
        return sorted(app.deployment()["revisions"], key=lambda revision: revision["is_current"])

    app.write(MODEL.format(is_new=False))
    app.deploy()
    app.write(MODEL.format(is_new=True))
    app.deploy("--no-wait")
    # The first new replica comes up and the second does not, so both versions serve.
    wait_until(lambda: app.records("starts"))
    app.open_gate(app.records("starts")[0])
    wait_until(lambda: [revision["num_replicas"] for revision in revisions()] == [1, 2])

    # Two calls at a time, since a single one always goes to the oldest replica.
    with app.instance.traffic(clients=2, path=f"/{app.name}?hold", pause_s=0.01) as traffic:
        wait_until(lambda: [revision["running"] for revision in revisions()] == [1, 1])
        app.open_gate("answer")
        traffic.wait_for_more()
    sent = len(traffic.outcomes)
    failed = len(traffic.failures)
    assert 0 < failed < sent

    wait_until(lambda: sum(revision["requests"] for revision in revisions()) == sent)
    wait_until(lambda: revisions()[1]["recent"]["error_rps"] > 0)
    old, new = revisions()
    assert (old["requests"], old["errors"], old["recent"]["error_rps"]) == (sent - failed, 0, 0)
    assert (new["requests"], new["errors"]) == (failed, failed)
    assert old["recent"]["service_p99_s"] > 0 and new["recent"]["service_p99_s"] > 0
    assert (old["running"], new["running"]) == (0, 0)
    assert new["version"] == app.deployment()["version"] != old["version"]
