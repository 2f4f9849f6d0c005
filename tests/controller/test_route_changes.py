"""Routes travel as changes, and a pass does not visit the replicas that need nothing."""

from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.controller.rollout.grouping import Grouping
from miniserve.policy.ranks import Allocator, Numbers, close_gaps
from miniserve.routing.route_cache import RouteCache
from miniserve.wire import messages
from miniserve.wire.channel import decode, encode
from miniserve.worker.route_mirror import RouteMirror
from tests.support.world import World, deployment

KEY = ("app", "Model")


class Recorder:
    """A channel whose messages are encoded and decoded, as on a link."""

    def __init__(self):
        self.received = []

    def send(self, message):
        self.received.append(decode(encode(message)))


def running(count):
    world = World(head={})
    world.deploy(deployment(num_replicas=count))
    world.settle()
    world.run(10)
    return world


def subscribe(world, **hello):
    router = Recorder()
    world.controller.receive(router, messages.RouterHello(**hello))
    world.controller.receive(router, messages.Subscribe(key=KEY))
    return router


def replace_one(world):
    worker, process = world.processes("ready")[3]
    replica_id = process.report.replica_id
    del worker.processes[replica_id]
    worker.send(messages.ReplicaReport(replica_id=replica_id, state="exited"))
    world.run(10)
    world.settle()
    return replica_id


def test_a_router_is_sent_only_the_replicas_that_changed():
    world = running(50)
    router = subscribe(world, reads_route_changes=True)
    world.step()
    lost_id = replace_one(world)

    route, *changes = router.received
    edits = [edit for change in changes for edit in change.edits]
    assert route.replicas[3].replica_id == lost_id
    assert [position for position, _ in edits] == [3, 49]
    for change in changes:
        assert change.route.replicas == []
        route = change.apply_to(route)
    assert route.replicas == world.router.routes[KEY].replicas


def test_an_older_router_is_sent_whole_routes():
    world = running(5)
    router = subscribe(world)
    world.step()
    replace_one(world)
    assert [len(route.replicas) for route in router.received] == [5, 4, 5]


def test_a_change_during_a_subscription_is_sent_whole():
    world = running(5)
    router = subscribe(world, reads_route_changes=True)
    replace_one(world)
    assert isinstance(router.received[0], messages.Route)


def test_a_nodes_copy_follows_a_deployment_that_retires_and_returns(tmp_path):
    world = running(5)
    worker = Recorder()
    world.controller.cluster.routers.add_mirror(worker, reads_route_changes=True)
    world.deploy(deployment("Other"))
    world.turn()
    world.deploy(deployment(num_replicas=5))
    world.settle()
    replace_one(world)

    mirror = RouteMirror(tmp_path)
    for message in worker.received:
        if isinstance(message, messages.RouteChange):
            mirror.apply(message)
        else:
            mirror.update(message)
    assert any(isinstance(message, messages.RouteChange) for message in worker.received)
    assert RouteCache(str(tmp_path)).route(KEY).replicas == world.router.routes[KEY].replicas


def test_replacing_a_replica_visits_no_other(monkeypatch):
    world = running(50)
    world.step = world.controller.step  # The world's own checks visit every replica.
    old_ids = {replica.id for replica in world.find().replicas}
    visited_ids = set()
    is_steady = Grouping.is_steady

    def visit(grouping, replica):
        visited_ids.add(replica.id)
        return is_steady(grouping, replica)

    monkeypatch.setattr(Grouping, "is_steady", visit)
    replace_one(world)
    assert len(visited_ids) == 1
    assert visited_ids.isdisjoint(old_ids)


NUMBER = st.integers(0, 2)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.builds(Numbers, st.sampled_from("ab"), NUMBER, NUMBER, NUMBER), max_size=4))
def test_the_allocator_knows_whether_ranks_have_gaps(held):
    allocator = Allocator()
    for numbers in held:
        allocator.hold(numbers)
    while held:
        assert allocator.has_gaps() == (close_gaps(held) != held)
        allocator.release(held.pop())
    assert allocator.lowest_free("a") == ("a", 0, 0, 0)
