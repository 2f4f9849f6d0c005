"""How a router divides calls between a deployment and its canary."""

import pytest
import sniffio

from miniserve import _context
from miniserve.exceptions import BackPressureError, DeploymentUnavailableError
from miniserve.handle import DeploymentHandle
from miniserve.routing import current
from miniserve.routing.canary import OwnSide
from miniserve.wire.messages import NO_CANARY
from tests.routing.canary_rig import CANARY_ID, CANARY_KEY, Rig, split
from tests.routing.in_process import KEY, until

APP, NAME = KEY
HANDLE = DeploymentHandle(NAME, APP)
IN_CANARY = {APP: (CANARY_ID, False)}
IN_STABLE = {APP: (NO_CANARY, False)}


@pytest.fixture(autouse=True)
def as_in_a_replica(monkeypatch):
    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # See wire/event_loop.py.
    monkeypatch.setattr(current, "_router", None)


async def start_canary(rig, share, own_side=None, **canary_route):
    """Return the replicas "old" and "new". The router has no route until its first call."""
    current.use(rig.router(own_side))
    old = await rig.replica("old")
    new = await rig.replica("new")
    await rig.publish(CANARY_KEY, new, **canary_route)
    await rig.publish(KEY, old, canary=split(share))
    return old, new


def call(pins=None, request_id=""):
    """Call from within a request that has these pins, or else as a script does."""
    token = _context.request.set(_context.RequestContext(request_id, pins=pins))
    response = HANDLE.remote()
    _context.request.reset(token)
    return response


async def answers(responses):
    return [await response for response in responses]


def reported(rig, key, field):
    return [getattr(load, field) for each in rig.reports for load in each.loads if load.key == key]


@pytest.mark.parametrize("is_route_known", [False, True])
async def test_calls_from_outside_are_divided_by_the_share(is_route_known):
    async with Rig() as rig:
        old, new = await start_canary(rig, 0.25)
        if is_route_known:
            await answers([call(IN_CANARY), call(IN_STABLE)])
        names = await answers([call(request_id="the same") for _ in range(1000)])
        assert 165 < names.count("new") < 335  # Six standard deviations.
        assert all(pins == IN_CANARY for pins in new.pins)
        assert all(pins == IN_STABLE for pins in old.pins)


async def test_each_side_reports_its_load_under_its_own_key():
    async with Rig() as rig:
        await start_canary(rig, 0)
        await answers([call(IN_CANARY), call(IN_CANARY), call()])
        await until(lambda: sum(reported(rig, CANARY_KEY, "completed")) == 2)
        await until(lambda: sum(reported(rig, KEY, "completed")) == 1)
        await until(lambda: not rig.reports[-1].loads)


@pytest.mark.parametrize(
    ("share", "own_side", "pins", "expected"),
    [
        (0, None, IN_CANARY, "new"),
        (1, None, IN_STABLE, "old"),
        (1, None, {APP: (CANARY_ID - 1, False)}, "old"),
        (1, OwnSide(APP, NO_CANARY), None, "old"),
        (1, OwnSide(APP, CANARY_ID - 1), {}, "old"),
        (0, OwnSide(APP, CANARY_ID), None, "new"),
        (0, OwnSide(APP, NO_CANARY), IN_CANARY, "new"),
        (1, OwnSide("other", NO_CANARY), {"other": (NO_CANARY, False)}, "new"),
        (0, OwnSide("other", CANARY_ID), {"other": (CANARY_ID, False)}, "old"),
    ],
)
async def test_a_pin_comes_before_the_callers_own_side_and_the_share(
    share, own_side, pins, expected
):
    async with Rig() as rig:
        await start_canary(rig, share, own_side)
        assert await call(pins) == expected


async def test_a_request_that_calls_another_application_again_stays_on_one_side():
    async with Rig() as rig:
        await start_canary(rig, 0.5, OwnSide("other", NO_CANARY))
        sides = set()
        for _ in range(40):
            pins = {}
            sides.add(frozenset(await answers([call(pins) for _ in range(3)])))
        assert sides == {frozenset({"old"}), frozenset({"new"})}


async def test_a_response_that_is_an_argument_keeps_the_next_call_on_its_side():
    async with Rig() as rig:
        await start_canary(rig, 0.5)
        pairs = set()
        for _ in range(40):
            first = HANDLE.remote()
            second = HANDLE.remote(first)
            pairs.add((await first, await second))
        assert pairs == {("old", "old"), ("new", "new")}


async def test_a_shared_deployment_gets_the_pin_and_has_no_second_route():
    async with Rig() as rig:
        current.use(rig.router())
        shared = await rig.replica("shared")
        await rig.publish(KEY, shared, canary=split(1, has_replicas=False))
        assert await call() == "shared"
        assert shared.pins == [IN_CANARY]
        assert rig.subscribed == {KEY}


async def close_canary(rig, old, new):
    await rig.publish(CANARY_KEY, new, is_closing=True, max_ongoing_requests=1)


async def withdraw_canary(rig, old, new):
    await rig.withdraw(CANARY_KEY)


async def stop_naming_canary(rig, old, new):
    await rig.publish(KEY, old, max_queued_requests=0)


@pytest.mark.parametrize("end", [close_canary, withdraw_canary, stop_naming_canary])
async def test_calls_that_wait_for_an_ended_canary_move_in_order_and_lose_their_pin(end):
    async with Rig() as rig:
        old, new = await start_canary(rig, 1, max_ongoing_requests=1)
        new.gate.clear()
        running = call()
        await until(lambda: new.starts)
        waiting = [call(request_id=name) for name in "abc"]
        await end(rig, old, new)
        new.gate.set()
        assert await answers([running, *waiting]) == ["new", "old", "old", "old"]
        assert [start.request_id for start in old.starts] == ["a", "b", "c"]
        assert old.pins == [{}, {}, {}]
        assert await call(IN_CANARY) == "old"


async def test_a_call_that_a_closed_canary_refuses_moves_to_the_main_queue():
    async with Rig() as rig:
        _, new = await start_canary(rig, 1)
        assert await call() == "new"
        new.slots.set_limit(0)
        refused = call()
        # Applied directly, so that the route closes while the refusal is on its way.
        current.router().queue(KEY).update(rig.routes[KEY].model_copy(update={"canary": None}))
        assert await refused == "old"


async def test_a_moved_call_can_be_cancelled():
    async with Rig() as rig:
        old, _ = await start_canary(rig, 1)
        assert await call() == "new"
        await rig.publish(CANARY_KEY)
        await rig.publish(KEY, canary=split(1))
        cancelled = call()
        kept = call(request_id="kept")
        await rig.withdraw(CANARY_KEY)
        cancelled.cancel()
        await rig.publish(KEY, old)
        assert await kept == "old"
        assert [start.request_id for start in old.starts] == ["kept"]


async def test_a_full_canary_queue_is_named_like_its_deployment():
    async with Rig() as rig:
        await start_canary(rig, 1)
        assert await call() == "new"
        await rig.publish(CANARY_KEY, max_queued_requests=0)
        with pytest.raises(BackPressureError, match="The queue of Model is full"):
            await call()


async def test_a_nested_call_of_a_preview_never_reaches_the_stable_replicas():
    async with Rig() as rig:
        old, _ = await start_canary(rig, 0)
        in_preview = {APP: (CANARY_ID, True)}
        assert await call(in_preview) == "new"
        await rig.publish(CANARY_KEY)
        waiting = call(in_preview)
        await rig.withdraw(CANARY_KEY)
        for response in (waiting, call(in_preview)):
            with pytest.raises(DeploymentUnavailableError, match="The preview of Model is not"):
                await response
        assert not old.starts


async def test_no_call_is_drawn_into_a_canary_whose_route_is_unknown():
    async with Rig() as rig:
        current.use(rig.router())
        old = await rig.replica("old")
        await rig.publish(KEY, old)
        assert await call() == "old"
        await rig.publish(KEY, old, canary=split(1))
        assert await call() == "old"


async def test_a_canary_without_replicas_is_drawn_only_while_the_controller_can_start_one():
    async with Rig() as rig:
        _, new = await start_canary(rig, 1)
        await answers([call(IN_CANARY), call(IN_STABLE)])
        await rig.publish(CANARY_KEY)
        waking = call()
        await until(lambda: 1 in reported(rig, CANARY_KEY, "queued"))
        await rig.publish(CANARY_KEY, new)
        assert await waking == "new"

        await rig.publish(CANARY_KEY)
        rig.go_down()
        await until(lambda: not current.router().is_connected)
        assert await call() == "old"


@pytest.mark.parametrize("is_draining", [False, True])
async def test_a_running_call_outlives_a_promotion_and_counts_under_the_main_key(
    is_draining, monkeypatch
):
    monkeypatch.setattr("miniserve.routing.queue._LAST_FRAMES_GRACE_S", 0)
    async with Rig() as rig:
        _, new = await start_canary(rig, 1)
        new.gate.clear()
        running = call()
        await until(lambda: new.starts)
        if is_draining:
            await rig.publish(KEY, draining=["new"])
        else:
            await rig.publish(KEY, new)
        await rig.withdraw(CANARY_KEY)
        await until(lambda: [load.key for load in rig.reports[-1].loads] == [KEY])
        assert rig.reports[-1].loads[0].running == 1
        new.gate.set()
        assert await running == "new"
        await until(lambda: not rig.reports[-1].loads)


async def test_a_withdrawn_canary_keeps_no_link_and_the_next_canary_works():
    async with Rig() as rig:
        old, _ = await start_canary(rig, 1)
        assert await call() == "new"
        link = current.router()._queues[CANARY_KEY].pool.candidates[0].link
        await rig.publish(KEY, old)
        await rig.withdraw(CANARY_KEY)
        await until(lambda: not link.is_open)
        assert await call() == "old"
        assert old.pins == [{}]

        await rig.publish(CANARY_KEY, await rig.replica("newer"))
        await rig.publish(KEY, old, canary=split(1, CANARY_ID + 1))
        assert await answers([call(), call(IN_CANARY)]) == ["newer", "old"]
