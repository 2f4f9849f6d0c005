"""What a router and a replica do with frames from another release."""

import asyncio
import contextlib

import pytest
import sniffio

from miniserve import _context
from miniserve.routing import payloads
from miniserve.wire import auth, frames, link
from tests.routing.in_process import TOKEN, Deployment, replica, until

UNKNOWN = 99


@pytest.fixture(autouse=True)
def as_in_a_replica(monkeypatch):
    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # See wire/event_loop.py.
    context = _context.ReplicaContext("app", "Model", _context.ReplicaID("r1"))
    monkeypatch.setattr(_context, "replica", context)


async def echo_meta(exchange):
    return payloads.pack(dict(exchange.meta))


def start(call_id, meta=frames.NO_META):
    return frames.make_method_start(call_id, "id", "", "", "f", False, payloads.pack({}), (), meta)


@contextlib.asynccontextmanager
async def link_to(slots):
    """A bare link to the replica, and the frames about calls that arrive on it."""
    received = []

    def on_frames(batch):
        received.extend(frame for frame in batch if frame[frames.KIND] != frames.MODELS)

    async with await asyncio.get_running_loop().create_server(slots.accept, "127.0.0.1") as server:
        address = server.sockets[0].getsockname()
        opened = await link.connect(address, auth.Credentials(TOKEN), on_frames, lambda: None)
        try:
            yield opened, received
        finally:
            opened.abort()


async def test_meta_travels_from_the_call_to_the_exchange():
    async with Deployment() as deployment:
        await deployment.add(replica(echo_meta).accept)
        assert await deployment.call({"colour": "red"}) == {"colour": "red"}
        assert await deployment.call() == {}


@pytest.mark.parametrize(
    ("frame", "meta"),
    [(start(1, {"a": 1})[:-1], {}), ((*start(1, {"a": 1}), "a later field"), {"a": 1})],
    ids=["older", "newer"],
)
async def test_a_start_frame_may_lack_meta_or_have_more_fields(frame, meta):
    async with link_to(replica(echo_meta)) as (router, received):
        router.send(frame)
        await until(lambda: received)
    assert payloads.unpack(frames.read_outcome(received[0])) == meta


async def test_a_replica_fails_a_call_of_an_unknown_kind_and_keeps_the_link(caplog):
    async with link_to(replica(echo_meta)) as (router, received):
        for frame in [(UNKNOWN, frames.NO_CALL), (UNKNOWN, 1), start(2)]:
            router.send(frame)
        await until(lambda: len(received) == 2)
    assert [frame[:2] for frame in received] == [(frames.FAILED, 1), (frames.END, 2)]
    assert "kind 99" in frames.read_outcome(received[0])[0] and "kind 99" in caplog.text


async def test_an_unknown_kind_fails_a_running_call_once_its_handler_has_ended():
    began, cancelled, may_end = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def stubborn(exchange):
        began.set()
        with contextlib.suppress(asyncio.CancelledError):
            await may_end.wait()
        cancelled.set()
        await asyncio.wait_for(may_end.wait(), 10)
        return payloads.pack("too late")

    slots = replica(stubborn)
    async with link_to(slots) as (router, received):
        router.send(start(1))
        await until(began.is_set)
        router.send((UNKNOWN, 1))
        await until(cancelled.is_set)
        assert slots.running == 1 and not received
        may_end.set()
        await until(lambda: received)
        assert slots.running == 0 and router.is_open
    assert [frame[:2] for frame in received] == [(frames.FAILED, 1)]
    assert "kind 99" in frames.read_outcome(received[0])[0]


async def test_a_router_fails_and_cancels_a_call_that_gets_an_unknown_kind(caplog):
    async def newer(exchange):
        if exchange.meta:
            exchange.send((UNKNOWN + 1, frames.NO_CALL))
            exchange.send((UNKNOWN, exchange.call_id))
            await asyncio.Event().wait()
        return payloads.pack("answered")

    async with Deployment() as deployment, asyncio.timeout(10):
        await deployment.add(replica(newer).accept)
        with pytest.raises(frames.FrameError, match="Replica r1 sent a frame of kind 99"):
            await deployment.call({"newer": True})
        assert await deployment.call() == "answered"  # The only slot is free again.
    assert "kind 100" in caplog.text
