"""The two state machines: their tables are sound, and the controller can take every row.

The random orders of `test_any_order.py` never meet about a third of the rows, such as a failed
health check in the moment that a replica resumes. So each row has a directed order here. It runs in
the same world, which checks the same promises at each step and must converge afterwards.
"""

from functools import partial
from typing import get_args

import pytest

from miniserve.controller.records import Phase, ReplicaState
from miniserve.controller.rollout import lifecycle, phases
from miniserve.controller.rollout.lifecycle import GONE, ReplicaEvent
from miniserve.controller.rollout.phases import AppEvent
from tests.support.fake_peers import Worker
from tests.support.world import DEADLINE_S, World, deployment


class RecordingTable(dict):
    """A table of transitions that remembers which rows were looked up."""

    def __init__(self, rows):
        super().__init__(rows)
        self.taken = []

    def __getitem__(self, row):
        self.taken.append(row)
        return super().__getitem__(row)


def record_rows(monkeypatch, machine):
    table = RecordingTable(machine.TRANSITIONS)
    monkeypatch.setattr(machine, "TRANSITIONS", table)
    return table.taken


def row_name(row):
    return f"{row[0]}-{row[1].name}"


def reachable(table, start):
    states = {start}
    for _ in table:
        states |= {after for (before, _), after in table.items() if before in states}
    return states


def test_a_replica_can_reach_every_state_and_can_end_from_each():
    states = set(get_args(ReplicaState))
    assert reachable(lifecycle.TRANSITIONS, "unplaced") == states | {GONE}
    assert all(GONE in reachable(lifecycle.TRANSITIONS, state) for state in states)


def test_a_running_replica_is_not_told_to_stop_until_the_routers_have_dropped_it():
    assert lifecycle.next_state("running", ReplicaEvent.STOP) == "leaving"
    with pytest.raises(RuntimeError, match="STOP is illegal for a replica that is leaving"):
        lifecycle.next_state("leaving", ReplicaEvent.STOP)


@pytest.mark.parametrize("phase", get_args(Phase))
def test_an_application_can_be_deployed_or_deleted_in_any_phase(phase):
    assert phases.next_phase(phase, AppEvent.DEPLOY) == "deploying"
    assert phases.next_phase(phase, AppEvent.DELETE) == "deleting"


@pytest.mark.parametrize("phase", ["failed", "deleting"])
@pytest.mark.parametrize(
    "event", [AppEvent.FINISH, AppEvent.ROLL_BACK, AppEvent.FAIL, AppEvent.ROLLBACK_STALLED]
)
def test_only_a_user_takes_an_application_out_of_failed_or_deleting(phase, event):
    with pytest.raises(RuntimeError, match=f"{event.name} is illegal .* that is {phase}"):
        phases.next_phase(phase, event)


@pytest.mark.parametrize(
    ("machine", "row"),
    [(lifecycle, ("starting", ReplicaEvent.READY)), (phases, ("deploying", AppEvent.FINISH))],
)
def test_an_illegal_transition_fails_its_application(monkeypatch, machine, row):
    world = World(head={})
    world.allows_exceptions = True
    monkeypatch.delitem(machine.TRANSITIONS, row)
    world.deploy(deployment())
    world.run(3)
    assert world.phase() == "failed"
    assert f"{row[1].name} is illegal" in world.controller.apps["app"].record.message
    assert not world.processes()


# A replica's rows. The subject is the second replica of two, which only fits on node b.

LIFE = [
    ("unplaced", ReplicaEvent.PLACED),
    ("starting", ReplicaEvent.READY),
    ("running", ReplicaEvent.STOP),
    ("leaving", ReplicaEvent.UNROUTED),
    ("draining", ReplicaEvent.RESUME),
]


def scale(world, count):
    world.deploy(deployment(num_replicas=count, ray_actor_options={"num_cpus": 1}))


def cause(world, state, event):
    worker = world.workers.get("b")
    match event:
        case ReplicaEvent.PLACED:
            worker = world.workers["b"] = Worker("b", {"CPU": 1})
            world.exchange(worker)
            world.step()
            world.exchange(worker)
        case ReplicaEvent.NODE_SILENT:
            for _ in range(4):
                world.now += 1
                world.controller.cluster.now = world.now
                world.controller.membership.check_nodes(awake_since=0)
        case ReplicaEvent.STILL_STARTING:
            world.exchange(worker)
        case ReplicaEvent.READY if state == "missing":
            worker.advance(*worker.processes.values())
            world.exchange(worker)
        case ReplicaEvent.READY:
            world.exchange(worker)
            worker.advance(*worker.processes.values())
            world.exchange(worker)
        case ReplicaEvent.STOP if state == "draining":
            world.hang_up(worker)
            world.exchange(worker)
        case ReplicaEvent.STOP:
            scale(world, 1)
        case ReplicaEvent.UNROUTED:
            world.exchange(world.router)
        case ReplicaEvent.RESUME:
            scale(world, 2)
        case ReplicaEvent.WORKER_STOPS:
            worker.update(*worker.processes.values(), state="unhealthy", error="It is sick.")
            world.exchange(worker, down=0)
        case ReplicaEvent.EXITED:
            worker.end(*worker.processes.values(), "The process was killed by signal 9.")
            world.exchange(worker, down=0)
    world.step()


@pytest.mark.parametrize("row", list(lifecycle.TRANSITIONS), ids=row_name)
def test_a_replica_can_take_every_row(monkeypatch, row):
    world = World(head={"CPU": 1})
    scale(world, 1)
    world.settle()
    scale(world, 2)
    life = LIFE
    if row[0] == "missing":
        life = [LIFE[0], ("starting", ReplicaEvent.NODE_SILENT)]
    for state, event in life:
        if state == row[0]:
            break
        cause(world, state, event)
    taken = record_rows(monkeypatch, lifecycle)
    cause(world, *row)
    assert taken[0] == row
    world.settle()


# An application's rows.


def deploy(code, world):
    world.deploy(deployment(code=code, num_replicas=2))


def delete(world):
    world.controller.apply([], ["app"])


def crash_replicas(world):
    for worker, process in world.processes("ready"):
        worker.end(process, "The process was killed by signal 9.")
    world.turn()


def raise_in_controller(world):
    world.allows_exceptions = True
    with world.controller.apps["app"].containment.guard(can_roll_back=False):
        raise RuntimeError("injected")
    world.step()


def wait_for_rollback(world):
    world.run_until(lambda: world.phase() == "rolling_back")


def stall(world):
    world.workers["head"].is_cut_off = True
    world.run(DEADLINE_S + 2)
    world.workers["head"].is_cut_off = False


GOOD, BETTER, BAD = (partial(deploy, code) for code in ("good", "good 2", "raises"))
SETTLE = World.settle
UPDATED = [GOOD, SETTLE, BETTER, SETTLE]
ROLLING_BACK = [*UPDATED, crash_replicas]
ORDERS = {
    ("deploying", AppEvent.DEPLOY): [GOOD, BETTER],
    ("deploying", AppEvent.DELETE): [GOOD, delete],
    ("deploying", AppEvent.FINISH): [GOOD, SETTLE],
    ("deploying", AppEvent.ROLL_BACK): [GOOD, SETTLE, BAD, SETTLE],
    ("deploying", AppEvent.FAIL): [BAD, SETTLE],
    ("running", AppEvent.DEPLOY): [GOOD, SETTLE, BETTER],
    ("running", AppEvent.DELETE): [GOOD, SETTLE, delete],
    ("running", AppEvent.ROLL_BACK): ROLLING_BACK,
    ("running", AppEvent.FAIL): [GOOD, SETTLE, raise_in_controller, GOOD],
    ("rolling_back", AppEvent.DEPLOY): [*ROLLING_BACK, BETTER],
    ("rolling_back", AppEvent.DELETE): [*ROLLING_BACK, delete],
    ("rolling_back", AppEvent.FINISH): [*ROLLING_BACK, SETTLE],
    ("rolling_back", AppEvent.ROLLBACK_STALLED): [*ROLLING_BACK, stall],
    ("rolling_back", AppEvent.ROLL_BACK): [*UPDATED, BAD, wait_for_rollback, crash_replicas],
    ("rolling_back", AppEvent.FAIL): [*ROLLING_BACK, raise_in_controller, GOOD],
    ("failed", AppEvent.DEPLOY): [BAD, SETTLE, GOOD],
    ("failed", AppEvent.DELETE): [BAD, SETTLE, delete],
    ("deleting", AppEvent.DEPLOY): [GOOD, SETTLE, delete, BETTER],
    ("deleting", AppEvent.DELETE): [GOOD, SETTLE, delete, delete],
}


@pytest.mark.parametrize("row", list(phases.TRANSITIONS), ids=row_name)
def test_an_application_can_take_every_row(monkeypatch, row):
    world = World(head={})
    taken = record_rows(monkeypatch, phases)
    for action in ORDERS[row]:
        action(world)
    assert row in taken
    world.settle()
