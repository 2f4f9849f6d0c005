"""Which deploy a rollback by hand returns to, and what the history then says."""

import pytest

from miniserve.config import CanaryConfig
from miniserve.controller.admin.spec_edits import rolled_back, scaled
from miniserve.controller.admin.status import instance_status
from miniserve.exceptions import MiniserveError
from miniserve.spec import AppSpec, DeployOptions
from tests.support.world import World, deployment


def record_of(world):
    return world.controller.apps["app"].record


def play(script):
    """Each word is code to deploy, `scale`, `back` or `back:N`. With `&`, it is not waited for."""
    world = World(head={"CPU": 4})
    for word in script.split():
        action, _, number = word.rstrip("&").partition(":")
        if action == "back":
            world.controller.apply([rolled_back(record_of(world), int(number) if number else None)])
        elif action == "scale":
            world.controller.apply([scaled(record_of(world).spec, "Model", {"num_replicas": 2})])
        else:
            world.deploy(deployment(code=action))
        if not word.endswith("&"):
            world.settle()
            world.restart_controller()
            world.settle()
    return world


def code_of(spec):
    return spec.deployments[0].source.args["code"]


def marks(world):
    deploys = instance_status(world.controller)["applications"]["app"]["deploys"]
    return {one["number"]: one["rolled_back_by"] for one in deploys if one["rolled_back_by"]}


@pytest.mark.parametrize(
    ("script", "code", "marked"),
    [
        ("a b c back", "b", {3: 4}),
        ("a b c back back", "a", {3: 4, 4: 5, 2: 5}),
        ("a b c back& back", "a", {3: 4, 4: 5, 2: 5}),
        ("a b c scale back", "b", {3: 5, 4: 5}),
        ("a b c& back", "b", {3: 4}),
        ("a b c& back:1", "a", {2: 4, 3: 4}),
        ("a b raises back", "a", {2: 4}),
        ("a b c d back:2 back", "a", {4: 5, 5: 6}),
        ("a b back b c back", "b", {2: 3, 5: 6}),
        ("a b back c back", "a", {2: 3, 4: 5}),
        ("a b back back:2", "b", {2: 3, 3: 4, 1: 4}),
    ],
)
def test_a_rollback_marks_what_it_leaves_and_the_next_goes_further_back(script, code, marked):
    world = play(script)
    assert code_of(record_of(world).spec) == code
    assert marks(world) == marked


@pytest.mark.parametrize("script", ["a b back", "a b& back", "a b a back", "a b c back:1"])
def test_a_rollback_never_returns_to_the_version_just_left(script):
    with pytest.raises(MiniserveError, match=r"no earlier version.*--to"):
        rolled_back(record_of(play(script)), None)


def test_a_version_is_not_marked_if_the_rollback_that_left_it_failed():
    world = play("raises b back:1 c")
    assert marks(world) == {}
    assert code_of(rolled_back(record_of(world), None)) == "b"


def test_a_rollback_ends_a_canary_of_the_same_code():
    world = play("a b")
    options = DeployOptions(canary=CanaryConfig.parse({"steps": [10]}))
    changed = deployment(code="b").with_version(restarts=1)
    world.controller.apply([AppSpec(name="app", deployments=[changed], deploy_options=options)])
    world.controller.apply([rolled_back(record_of(world), None)])
    assert record_of(world).spec.deployments == [deployment(code="b")]
    assert marks(world) == {3: 4}


def test_the_history_shows_each_outcome_commit_and_message_as_plain_text(shared):
    source = "@serve.deployment\ndef say():\n    return {!r}\n\napp = say.bind()"
    shared.deploy(source.format("one"))
    shared.deploy(source.format("two"), "--message", "[red]new\x1b[2J\nranker")
    shared.cli("rollback")
    assert shared.admin("/api/serve/applications/default/rollback", "POST", {}).status == 409

    first, second, third = shared.cli("rollback", "--history").stdout.splitlines()
    assert first.endswith("succeeded")
    assert second.endswith(r"rolled back by hand  [red]new\x1b[2J ranker")
    assert third.endswith("(rollback to 1)")
    left = shared.app()["deploys"][1]
    assert (left["outcome"], left["message"]) == ("succeeded", "")
    assert left["description"] == "[red]new\x1b[2J\nranker"
