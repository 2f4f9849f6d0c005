"""Nodes that fall silent or are told to end, and a wall clock that is stepped."""

import pytest

from miniserve.controller.core import Controller
from miniserve.wire import messages
from tests.controller.test_known_orders import ONE_CPU, ready, serving
from tests.support.fake_peers import Worker
from tests.support.world import deployment


def on_node_b(**options):
    """One replica on node b, and room for another on node c."""
    world = serving(deployment(**ONE_CPU, **options), head={}, b={"CPU": 1})
    world.workers["c"] = Worker("c", {"CPU": 1})
    world.run(1)
    return world


def states(world):
    return sorted((replica.node_id, replica.state) for replica in world.find().replicas)


@pytest.mark.parametrize("is_controller_restarted", [False, True])
@pytest.mark.parametrize(("silent_s", "is_adopted"), [(5, True), (15, True), (30, False)])
def test_a_silent_nodes_replica_is_replaced_and_then_adopted_within_the_grace(
    silent_s, is_adopted, is_controller_restarted
):
    world = on_node_b()
    original = ready(world)
    world.workers["b"].is_cut_off = True
    world.run(5)
    assert states(world) == [("b", "missing"), ("c", "running")]
    assert original[0] not in ready(world)
    if is_controller_restarted:
        world.restart_controller()
    world.run(silent_s - 5)
    world.workers["b"].is_cut_off = False
    world.settle()
    assert (ready(world) == original) == is_adopted


def test_a_replica_that_was_starting_is_adopted_too():
    world = on_node_b()
    world.deploy(deployment(code="hangs", progress_deadline_s=600, **ONE_CPU))
    world.run(1)
    (starting,) = world.workers["c"].processes
    world.workers["c"].is_cut_off = True
    world.run(5)
    world.workers["c"].is_cut_off = False
    world.run(2)
    assert world.workers["c"].processes[starting].report.state == "starting"
    assert ("c", "starting") in states(world)


def test_an_update_does_not_wait_for_a_silent_node_and_its_old_replica_never_serves_again():
    world = on_node_b()
    (old,) = ready(world)
    world.workers["b"].is_cut_off = True
    world.run(4)
    world.workers["d"] = Worker("d", {"CPU": 1})
    world.deploy(deployment(code="good 2", **ONE_CPU))
    world.run(4)
    assert world.phase() == "running"
    world.workers["b"].is_cut_off = False
    for _ in range(10):
        world.turn()
        assert old not in ready(world)
    world.settle()


@pytest.mark.parametrize(
    ("drain_timeout_s", "graceful_s", "evicted_after_s"),
    [(120, 20, 100), (600, 20, 580), (120, 300, 60)],
)
def test_a_leaving_replica_waits_for_its_successor_while_the_node_has_time(
    drain_timeout_s, graceful_s, evicted_after_s
):
    world = on_node_b(graceful_shutdown_timeout_s=graceful_s, progress_deadline_s=1000)
    world.controller.cluster.nodes["b"].record.drain_timeout_s = drain_timeout_s
    world.workers["c"].advance = lambda process: None  # The constructor does not end.
    (old,) = ready(world)
    world.workers["b"].send(messages.NodeLeaving())
    world.run(evicted_after_s - 2)
    assert ready(world) == [old]
    world.run(5)
    assert ready(world) == []


@pytest.mark.parametrize("is_same_instance", [True, False])
@pytest.mark.parametrize("step_s", [-30, -86_400])
def test_a_clock_that_steps_back_stores_no_negative_time_and_holds_nothing_up(
    step_s, is_same_instance
):
    world = restarted_during_a_start(step_s, is_same_instance)
    world.run(3)
    assert world.phase() == "running"
    assert 0 <= world.find().record.startup_s < 5


def test_a_clock_that_steps_forward_fails_no_start():
    world = restarted_during_a_start(86_400, is_same_instance=True)
    world.run(3)
    assert world.phase() == "running"
    assert not [one for one in world.controller.cluster.events if one.kind == "health"]
    assert world.find().record.startup_s < 5


def restarted_during_a_start(step_s, is_same_instance):
    world = serving(deployment(num_replicas="auto"))
    world.deploy(deployment(code="good 2", num_replicas="auto"))
    world.exchange(world.workers["head"])
    assert world.processes("starting")
    world.now += step_s
    world.router.caught_up_at += step_s
    if not is_same_instance:
        world.settings.folder = "another"
    world.controller = Controller(world.settings, world.store, world.now, clock_offset_s=step_s)
    for peer in world.peers:
        peer.wire = None
    world.turn()
    return world
