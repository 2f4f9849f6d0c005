"""Real queues, connections and slots, joined by links whose frames the test delays."""

import asyncio
import contextlib
import random
from collections import Counter, deque
from unittest.mock import patch

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from miniserve.config.priority import NORMAL
from miniserve.exceptions import ReplicaDiedError
from miniserve.replica import slots as slots_module
from miniserve.routing import payloads, replica_connection
from miniserve.routing.call import Call
from miniserve.routing.router import Router
from miniserve.wire import frames, reconnect, slot_protocol
from miniserve.wire.auth import Credentials
from miniserve.wire.event_loop import run
from miniserve.wire.link import Link
from miniserve.wire.messages import Endpoint, Route
from tests.routing.in_process import KEY, TOKEN, Deployment, replica, until
from tests.routing.test_frames import link_to, start

ENDPOINT = Endpoint(replica_id="r", node_id="here", socket="", host="", port=0)


class DelayedLink:
    """One end of a link. What it sends waits in `in_transit` until the test delivers it."""

    def __init__(self, on_frames, on_close, handshake=None, on_open=None):
        self.on_frames = on_frames
        self.on_close = on_close
        self.on_open = on_open
        self.in_transit = deque()
        self.unwritten = []
        self.is_open = True
        self.can_share_memory = False
        self.other = None

    def send(self, frame):
        self.in_transit.append(frame)

    def send_promptly(self, frame, at_once):
        self.send(frame)

    def flush(self):
        pass

    def abort(self):
        pass

    def deliver(self, count):
        batch = [self.in_transit.popleft() for _ in range(min(count, len(self.in_transit)))]
        if batch and self.other.is_open:
            self.other.on_frames(batch)


class NamedCall(Call):
    def __init__(self, name):
        self.name = name
        self.outcomes = []

    def first_frame(self):
        return frames.make_method_start(self.id, self.name, "", "", "f", False, (), (), {})

    def receive(self, frame):
        raise AssertionError(frame)

    def finish(self, kind, result):
        self.outcomes.append(kind)

    def fail(self, error):
        self.outcomes.append(type(error))


class OfferTimer:
    def __init__(self, timers, callback):
        self.timers = timers
        self.callback = callback
        timers.append(self)

    def cancel(self):
        if self in self.timers:
            self.timers.remove(self)


class World(contextlib.ExitStack):
    """Routers that share one replica. An illegal transition raises out of the step."""

    def __init__(self, routers, limit):
        super().__init__()
        self.limit = limit
        self.links = []
        self.timers = []
        self.calls = []
        self.runs = Counter()
        self.running = []
        self.enter_context(patch.object(slots_module, "Link", DelayedLink))
        self.enter_context(patch.object(slots_module, "_call_later", self.call_later))
        self.enter_context(patch.object(replica_connection, "connect", self.connect))
        self.enter_context(patch.object(reconnect, "_PAUSE_AFTER_DISCONNECT_S", 0))
        self.slots = replica(self.handle, limit)
        self.queues = [Router("", Credentials(TOKEN), "here").queue(KEY) for _ in range(routers)]
        for queue in self.queues:
            queue.update(Route(key=KEY, seq=1, replicas=[ENDPOINT], max_ongoing_requests=limit))
            self.callback(queue.close)

    def call_later(self, delay_s, callback):
        if delay_s == 0:
            return asyncio.get_running_loop().call_soon(callback)
        return OfferTimer(self.timers, callback)

    async def connect(self, address, credentials, on_frames, on_close):
        near, far = DelayedLink(on_frames, on_close), self.slots.accept()
        near.other, far.other = far, near
        self.links += [near, far]
        far.on_open()
        return near

    async def handle(self, exchange):
        self.runs[exchange.start.request_id] += 1
        may_end = asyncio.Event()
        self.running.append(may_end)
        with contextlib.suppress(asyncio.CancelledError):
            await may_end.wait()
        self.running.remove(may_end)

    def submit(self, index):
        call = NamedCall(f"{index}-{len(self.calls)}")
        self.calls.append(call)
        self.queues[index].submit(call)
        return call

    async def step(self, action, rng):
        busy = [link for link in self.links if link.in_transit]
        before = self.slots.running
        if action == "submit":
            self.submit(rng.randrange(len(self.queues)))
        elif action == "deliver" and busy:
            rng.choice(busy).deliver(rng.choice([1, 1, 1, 3]))
        elif action == "end" and self.running:
            rng.choice(self.running).set()
        elif action == "end all":
            for may_end in self.running:
                may_end.set()
        elif action == "expire" and self.timers:
            self.timers.pop(0).callback()
        elif action == "cancel" and self.calls:
            rng.choice(self.calls).cancel()
        elif action == "limit":
            self.limit = rng.randint(1, 4)
            self.slots.set_limit(self.limit)
        elif action == "cut" and self.links:
            self.cut(rng.choice(self.links), rng)
        for _ in range(4):
            await asyncio.sleep(0)
        # Calls that began under a higher limit run on, but no call begins above the limit.
        assert len(self.running) <= max(self.limit, before)
        assert len(self.running) == self.slots.running

    def cut(self, link, rng):
        for end in (link, link.other):
            end.unwritten = list(end.in_transit)[rng.randint(0, len(end.in_transit)) :]
            end.is_open = False
            self.links.remove(end)
            end.on_close()

    def is_quiet(self):
        return not self.running and not any(link.in_transit for link in self.links)

    async def run_until(self, condition, rng):
        """Deliver frames and end calls. No offer expires."""
        for _ in range(5000):
            await self.step(rng.choice(["deliver", "deliver", "end"]), rng)
            if condition():
                return
        raise AssertionError("the routers make no progress")


WEIGHTS = {"deliver": 30, "submit": 8, "end": 8, "expire": 1, "cancel": 1, "limit": 1, "cut": 0.3}
WEIGHTS["end all"] = 3
ENDINGS = ["finish", "replace the replica", "cancel everything"]


@seed(1)
@settings(max_examples=80, deadline=None, database=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 2**32), st.sampled_from(ENDINGS))
def test_any_order_of_frames_keeps_the_limit_and_runs_each_call_at_most_once(
    routers, limit, order, ending
):
    async def scenario():
        rng = random.Random(order)
        with World(routers, limit) as world:
            for action in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=300):
                await world.step(action, rng)
            if ending == "replace the replica":
                await replace_the_replica(world, rng)
            elif ending == "cancel everything":
                for call in world.calls:
                    call.cancel()
            await world.run_until(world.is_quiet, rng)

            assert not world.timers, "a slot is still reserved"
            for queue in world.queues:
                assert queue.pool.with_room and queue.pool.candidates[0].in_flight == 0
            for call in world.calls:
                assert call.queue is None and world.runs[call.name] <= 1
                if not call.is_cancelled and call.outcomes != [ReplicaDiedError]:
                    assert call.outcomes == [frames.END] and world.runs[call.name] == 1

    run(scenario())


async def replace_the_replica(world, rng):
    while world.running:
        await world.step("end", rng)
    world.slots.stop_accepting()
    await world.run_until(world.is_quiet, rng)
    world.slots = replica(world.handle, world.limit)
    successor = ENDPOINT.model_copy(update={"replica_id": "successor"})
    for queue in world.queues:
        queue.update(Route(key=KEY, seq=2, replicas=[successor]))


@seed(1)
@settings(max_examples=15, deadline=None, database=None)
@given(st.integers(1, 3), st.integers(0, 2**32))
def test_routers_take_turns_and_one_with_a_single_call_does_not_starve(limit, order):
    async def scenario():
        rng = random.Random(order)
        with World(4, limit) as world:
            for _ in range(100):
                for router in range(3):
                    world.submit(router)
            await world.run_until(lambda: len(world.runs) >= 45, rng)
            shares = Counter(name.partition("-")[0] for name in world.runs)
            assert len(shares) == 3 and min(shares.values()) >= 8, shares

            lone = world.submit(3)
            await world.run_until(lambda: lone.outcomes, rng)
            assert lone.outcomes == [frames.END] and len(world.runs) < 85

    run(scenario())


def test_freed_slots_are_offered_in_the_order_in_which_routers_were_first_refused():
    sent = []
    allocator = slot_protocol.SlotAllocator(1, lambda _, callback: OfferTimer([], callback))
    sides = {
        name: slot_protocol.ReplicaSide(lambda frame, name=name: sent.append((name, frame)))
        for name in "abc"
    }
    admitted = [allocator.on_start(sides[name], 1) for name in "abcab"]
    allocator.on_call_ended()
    for name in "bc":
        allocator.on_decline(sides[name])
    assert admitted == [True, False, False, False, False]
    assert [name for name, frame in sent if frame[frames.KIND] == frames.OFFER] == ["b", "c", "a"]


class FullReplica:
    """An allocator whose four slots hold calls of router a. Its timers fire when told."""

    def __init__(self):
        self.timers = []
        self.offers = []
        self.allocator = slot_protocol.SlotAllocator(
            4, lambda _, callback: OfferTimer(self.timers, callback)
        )
        self.a, self.b = self.side("a"), self.side("b")
        assert self.start(self.a, 4) == 4

    def side(self, name):
        def send(frame):
            if frame[frames.KIND] == frames.OFFER:
                self.offers.append((name, frames.read_offer(frame)[-1]))

        return slot_protocol.ReplicaSide(send)

    def start(self, side, count):
        return sum(self.allocator.on_start(side, 1) for _ in range(count))

    def end(self, count):
        for _ in range(count):
            self.allocator.on_call_ended()


def test_slots_that_become_free_together_go_into_one_offer():
    full = FullReplica()
    full.allocator.on_want(full.b, NORMAL, 10)
    full.end(3)
    assert full.offers == []
    full.timers.pop().callback()
    assert full.offers == [("b", 3)]
    assert full.start(full.a, 1) == 0
    assert full.start(full.b, 4) == 3


def test_a_call_does_not_take_a_slot_that_is_about_to_be_offered():
    full = FullReplica()
    full.allocator.on_want(full.b, NORMAL, 10)
    full.end(2)
    assert full.start(full.a, 1) == 0
    assert full.offers == [("b", 2)]


def test_the_unused_slots_of_an_offer_go_to_the_next_router():
    full = FullReplica()
    full.allocator.on_want(full.b, NORMAL, 10)
    full.allocator.on_want(full.a, NORMAL, 10)
    full.end(4)
    assert full.start(full.b, 1) == 1
    full.allocator.on_decline(full.b)
    assert full.offers == [("b", 4), ("a", 3)]


def test_a_router_that_is_refused_later_does_not_keep_the_number_of_its_last_want():
    full = FullReplica()
    full.allocator.on_want(full.b, NORMAL, 10)
    full.end(4)
    assert full.start(full.b, 5) == 4
    full.end(4)
    assert full.offers == [("b", 4), ("b", 1)]


@pytest.mark.parametrize("want", [(frames.WANT, 0), (frames.WANT, 0, NORMAL)], ids=str)
def test_an_older_router_is_offered_one_slot_at_a_time(want):
    full = FullReplica()
    full.allocator.on_want(full.b, *frames.read_want(want))
    full.end(4)
    assert full.offers == [("b", 1)]
    assert full.start(full.a, 4) == 3


async def test_a_slot_that_was_offered_to_a_silent_router_goes_to_the_next():
    may_end = asyncio.Event()

    async def answer(exchange):
        await asyncio.wait_for(may_end.wait(), 10)
        return payloads.pack("answered")

    slots = replica(answer)
    async with link_to(slots) as (silent, received), Deployment() as deployment:
        silent.send(start(1))
        silent.send(start(2))
        await until(lambda: received)
        may_end.set()
        await until(lambda: frames.make_offer(False) in received)
        await deployment.add(slots.accept)
        assert await asyncio.wait_for(deployment.call(), 10) == "answered"


@pytest.mark.parametrize("illegal", [(), (frames.METHOD, 2), start(1), (frames.CREDIT, 1)], ids=str)
def test_an_illegal_frame_closes_only_its_link_and_leaks_no_slot(illegal):
    async def answer(exchange):
        if not exchange.meta:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(10)
        return payloads.pack("answered")

    async def scenario():
        slots = replica(answer, limit=2)
        async with link_to(slots) as (faulty, _), Deployment() as deployment:
            await deployment.add(slots.accept)
            faulty.send(start(1))
            await until(lambda: slots.running)
            faulty.send(illegal)
            await until(lambda: not faulty.is_open and not slots.running)
            assert await deployment.call({"quick": True}) == "answered"

    run(scenario())


def test_a_router_outlives_a_replica_that_offers_a_slot_after_bye(caplog):
    async def answer(exchange):
        return payloads.pack("answered")

    def accept_and_misbehave():
        def on_frames(received):
            link.send(frames.make_bye())
            link.send(frames.make_offer(True))

        link = Link(on_frames, lambda: None, slots_module.as_server(TOKEN))
        return link

    async def scenario():
        async with Deployment() as deployment:
            await deployment.add(accept_and_misbehave)
            response = deployment.call()
            await deployment.add(replica(answer).accept)
            assert await asyncio.wait_for(response, 10) == "answered"

    run(scenario())
    assert "RECEIVE_OFFER is not allowed in the state DISMISSED" in caplog.text


def test_an_illegal_event_changes_no_state():
    side = slot_protocol.RouterSide()
    with pytest.raises(slot_protocol.IllegalTransitionError):
        side.answer_offer(queued=1, is_uncontended=False)
    assert side.state is slot_protocol.RouterState.CONNECTING
