"""The problems of a deployment, wherever they are shown."""

import re

import miniserve as serve
from tests.support.harness import wait_until
from tests.support.world import World, deployment


def kinds(instance, app):
    return [problem["kind"] for problem in instance.deployment(app=app)["problems"]]


def metric(instance, name, app, labels=""):
    pattern = rf'^miniserve_{name}{{application="{app}",deployment="Model"{labels}}} (.*)'
    return float(re.search(pattern, instance.admin("/metrics").text, re.M)[1])


def test_a_healthy_deployment_whose_requests_fail_says_so_everywhere(shared, deploy, handle_of):
    source = """
        @serve.deployment
        def Model(request):
            if "bad" in request.query_params:
                raise LookupError("no such \\x1b[2J row")

        app = Model.bind()
        """
    deploy("fails", source)
    assert shared.get("/fails").status == 200
    assert kinds(shared, "fails") == []
    assert metric(shared, "problems", "fails", ',kind="failing"') == 0

    for _ in range(5):
        assert shared.get("/fails?bad").status == 500
    wait_until(lambda: "5 of 6 calls" in str(shared.deployment(app="fails")["problems"]))
    assert shared.deployment(app="fails")["status"] == "HEALTHY"
    table = shared.cli("status", "--name", "fails").stdout
    assert re.search(r"problem: failing: .* The latest exception: LookupError: no such", table)
    assert "\x1b" not in table
    assert metric(shared, "problems", "fails", ',kind="failing"') == 1
    assert any(event["message"].startswith("failing: ") for event in shared.events())
    (problem,) = serve.status().applications["fails"].deployments["Model"].problems
    assert problem.kind == "failing"


def test_refusals_and_clients_that_give_up_are_shedding_and_not_failing(shared, deploy):
    source = """
        @serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
        async def Model(request):
            record("full")
            await gate("full")

        app = Model.bind()
        """
    deploy("full", source)
    with shared.connect() as running:
        running.sendall(b"GET /full HTTP/1.1\r\n\r\n")
        wait_until(lambda: shared.records("full"))
        with shared.connect() as queued:
            queued.sendall(b"GET /full HTTP/1.1\r\n\r\n")
            wait_until(lambda: shared.deployment(app="full")["queued"])
            assert [shared.get("/full").status for _ in range(5)] == [503] * 5
        wait_until(lambda: metric(shared, "requests_abandoned_total", "full") == 1)
        assert metric(shared, "requests_shed_total", "full") == 5
        wait_until(lambda: kinds(shared, "full") == ["shedding"])


def current_kinds(world):
    return [problem.kind for problem in world.find().problems.current()]


def test_a_replica_without_room_is_a_problem_until_it_is_not_wanted():
    world = World(head={"CPU": 1})
    options = {"ray_actor_options": {"num_cpus": 1}}
    world.deploy(deployment(num_replicas=2, **options))
    world.run(2)
    assert current_kinds(world) == ["cannot be placed"]
    world.deploy(deployment(num_replicas=1, **options))
    world.run(2)
    assert current_kinds(world) == []


def test_a_replaced_replica_stays_listed_for_ten_seconds():
    world = World(head={"CPU": 1})
    world.deploy(deployment())
    world.settle()
    (replica,) = world.find().replicas
    world.find().sick.replace(replica, "stuck", "It is stuck.")
    world.run(5)
    (problem,) = world.find().problems.current()
    assert (problem.kind, problem.replica_id) == ("stuck", replica.id)
    assert "This ended" in problem.message
    world.run(10)
    assert current_kinds(world) == []
