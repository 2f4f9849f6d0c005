"""What the controller does with the ejections that routers report, in the fake world."""

from miniserve.wire import messages
from tests.support.world import World, deployment

KEY = ("app", "Model")


def start(count=4):
    world = World(head={"CPU": 99})
    world.deploy(deployment(num_replicas=count))
    world.settle()
    return world


def report(world, replica_ids, cause="errors"):
    """Have the router list these ejections in every report from here on."""
    ejections = [
        messages.Ejection(key=KEY, replica_id=replica_id, cause=cause, figures="it is unwell")
        for replica_id in replica_ids
    ]
    router = world.router

    def send(message):
        if isinstance(message, messages.RouterReport):
            message.ejections = [
                ejection for ejection in ejections if ejection.replica_id in router.members(KEY)
            ]
        type(router).send(router, message)

    router.send = send
    router.send(messages.RouterReport(acked=router.acked))
    world.turn()


def ejected(world):
    return [replica.replica_id for replica in world.find().ejections]


def events(world):
    return [event.message for event in world.controller.cluster.events if event.kind == "health"]


def test_a_failing_replica_is_shown_and_then_replaced_with_no_crash():
    world = start()
    oldest = world.router.members(KEY)[0]
    report(world, [oldest])
    assert ejected(world) == [oldest]
    world.run_until(lambda: oldest not in world.router.members(KEY), seconds=3)
    world.settle()
    assert not ejected(world)
    assert world.find().record.crashes == 0
    assert events(world) == [
        f"{oldest} is ejected from routing: it is unwell",
        f"{oldest} is being replaced: It has been ejected from routing for 2 s.",
    ]


def test_a_slow_replica_has_time_to_return():
    world = start()
    oldest = world.router.members(KEY)[0]
    report(world, [oldest], "slow")
    world.run(20)
    report(world, [])
    world.run(60)
    assert oldest in world.router.members(KEY)
    assert events(world)[-1] == f"{oldest} is back in routing"
    report(world, [oldest], "slow")
    world.run_until(lambda: oldest not in world.router.members(KEY), seconds=31)


def test_at_most_half_count_as_ejected_whatever_routers_say():
    world = start(5)
    members = world.router.members(KEY)
    report(world, members)
    assert ejected(world) == members[:2]


def test_a_fault_that_follows_the_oldest_replica_does_not_churn_the_deployment():
    world = start()
    for _ in range(120):
        report(world, world.router.members(KEY)[:1])
        world.run(1)
    assert world.find().replicas.starts == 4 + 4


def test_the_ejections_of_a_router_end_with_its_link():
    world = start()
    report(world, world.router.members(KEY)[:1])
    world.hang_up(world.router)
    world.step()
    assert not ejected(world)
