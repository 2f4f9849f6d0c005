"""Deployments that may scale to zero share room that cannot hold them all."""

import pytest

from miniserve.policy.turns import Holder, choose_stops
from tests.support.harness import stays, wait_until

MODEL = """
    @serve.deployment(
        ray_actor_options={{"resources": {{"card": 1}}}},
        autoscaling_config={{"min_replicas": {low}, "downscale_delay_s": 600}},
    )
    class Model:
        def __init__(self):
            record("started", "{name}")

        async def __call__(self):
            await asyncio.sleep(0.05)
            return "{name}"

    app = Model.bind()
"""


def deploy(instance, name, low=0):
    source = MODEL.format(name=name, low=low)
    instance.deploy(source, "--name", name, "--route-prefix", f"/{name}", module=name)


def loaded(instance, names):
    return [name for name in names if instance.replicas(app=name)]


def test_the_deployment_that_has_been_idle_longest_gives_up_its_room(instance):
    instance.start("--resources", '{"card": 3}')
    deploy(instance, "kept", low=1)
    for name in "abc":
        deploy(instance, name)
    instance.get("/a")
    instance.get("/b")
    stays(lambda: loaded(instance, "abc") == ["a", "b"], 1)
    instance.get("/a")
    assert instance.get("/c").text == "c"
    assert loaded(instance, ["kept", *"abc"]) == ["kept", "a", "c"]
    assert "it is idle, and c/Model needs its room" in instance.cli("events", "b").stdout
    stays(lambda: instance.deployment(app="b")["target_num_replicas"] == 0, 1)


def test_busy_deployments_take_long_turns_in_order_and_fail_no_request(instance):
    instance.start("--resources", '{"card": 1}')
    for name in "abc":
        deploy(instance, name)
    with (
        instance.traffic(2, "/a") as a,
        instance.traffic(2, "/b") as b,
        instance.traffic(2, "/c") as c,
    ):
        wait_until(lambda: len(instance.records("started")) >= 4, 60)
        turns = instance.records("started")[:4]
    assert sorted(turns[:3]) == ["a", "b", "c"]
    assert turns[3] == turns[0]
    for traffic in (a, b, c):
        assert not traffic.failures
        assert len(traffic.outcomes) > 20


def test_an_update_of_a_deployment_at_zero_gets_room_for_its_trial(instance):
    instance.start("--resources", '{"card": 1}')
    for name in "ab":
        deploy(instance, name)
    instance.get("/a")
    instance.cli("restart", "b")
    assert instance.records("started") == ["a", "b"]


@pytest.mark.parametrize(
    ("holders", "needed", "stops"),
    [
        ([Holder(1, 5, 9, 1), Holder(1, 8, 9, 1)], 1, {1: 1}),
        ([Holder(1, 5, 9, 1), Holder(1, 8, 9, 1)], 2, {0: 1, 1: 1}),
        ([Holder(3, 5, 9, 1)], 1, {0: 3}),
        ([Holder(1, 0, 900, 1), Holder(1, 1, 2, 1)], 1, {1: 1}),
        ([Holder(3, 0, 900, 1)], 1, {0: 1}),
        ([Holder(1, 0, 200, 60)], 1, {}),
        ([Holder(1, 0.1, 2, 0.1)], 1, {}),
        ([Holder(1, 5, 9, 1)], 2, {}),
    ],
)
def test_as_little_is_stopped_as_makes_room(holders, needed, stops):
    assert choose_stops(holders, lambda chosen: sum(chosen.values()) >= needed) == stops
