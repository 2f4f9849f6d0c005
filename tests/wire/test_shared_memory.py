"""Attachments in shared memory, on real sockets."""

import asyncio
import contextlib
import os
import random
import socket
import struct

import msgpack
import pytest

from miniserve.wire import shared_memory
from miniserve.wire.link import Attachment, Link, WritableAttachment
from miniserve.wire.shared_memory import BLOCK_BYTES, SEGMENT_BYTES
from tests.routing.in_process import until

pytestmark = pytest.mark.skipif(not shared_memory.IS_AVAILABLE, reason="needs memfd_create")


def segments():
    """How many mappings and descriptors of segments this process has."""
    with open("/proc/self/maps") as maps:
        count = maps.read().count("miniserve-link")
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            count += "miniserve-link" in os.readlink(f"/proc/self/fd/{descriptor}")
    return count


class CountingLink(Link):
    socket_bytes = 0

    def data_received(self, data):
        self.socket_bytes += len(data)
        super().data_received(data)


class Pair:
    async def __aenter__(self):
        self.received = []
        self.segments_before = segments()
        self.sender = Link(lambda frames: None, lambda: None)
        self.receiver = CountingLink(self.received.extend, lambda: None)
        for link, sock in zip((self.sender, self.receiver), socket.socketpair(), strict=True):
            await asyncio.get_running_loop().create_unix_connection(
                lambda link=link: link, sock=sock
            )
        self.sender.share_memory()
        return self

    async def __aexit__(self, *error):
        self.sender.abort()
        await until(lambda: not self.receiver.is_open)
        assert segments() == self.segments_before

    async def used_socket(self, data):
        """Send the bytes, check that they arrive, and say whether the socket carried them."""
        before = self.receiver.socket_bytes
        self.sender.send((Attachment(data),))
        await until(lambda: self.received)
        assert self.received.pop() == (data,)
        return self.receiver.socket_bytes - before >= len(data)

    async def wait_until_shared(self):
        async with asyncio.timeout(10):
            while await self.used_socket(bytes(50_000)):
                pass


async def test_attachments_of_any_size_arrive_whole_and_in_order():
    rng = random.Random(1)
    sizes = [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 3_000_001]
    async with Pair() as pair:
        await pair.wait_until_shared()
        before = pair.receiver.socket_bytes
        for _ in range(20):
            sent = [(rng.randbytes(rng.choice(sizes)), rng.randbytes(70_000)) for _ in range(8)]
            for plain, writable in sent:
                pair.sender.send((Attachment(plain), WritableAttachment(memoryview(writable))))
            await until(lambda: len(pair.received) == 8)
            assert pair.received == sent
            assert {tuple(map(type, frame)) for frame in pair.received} == {(bytes, bytearray)}
            pair.received.clear()
        assert pair.receiver.socket_bytes - before < 50_000


async def test_what_does_not_fit_goes_through_the_socket_and_keeps_its_place():
    async with Pair() as pair:
        await pair.wait_until_shared()
        before = pair.receiver.socket_bytes
        large = SEGMENT_BYTES * 2 // 3
        sent = [(b"a" * large,), (b"b" * large,), (b"c" * 100_000,)]
        for (data,) in sent:
            pair.sender.send((Attachment(data),))
        await until(lambda: len(pair.received) == 3)
        is_whole = pair.received == sent
        assert is_whole
        assert large < pair.receiver.socket_bytes - before < large + 50_000


async def test_an_idle_segment_is_given_back_and_offered_again_when_needed(monkeypatch):
    monkeypatch.setattr(shared_memory, "IDLE_S", 0.2)
    async with Pair() as pair:
        for _ in range(2):
            await pair.wait_until_shared()
            await until(lambda: segments() == pair.segments_before)


async def test_light_traffic_does_not_keep_the_memory_of_a_burst(monkeypatch):
    monkeypatch.setattr(shared_memory, "IDLE_S", 0.3)
    async with Pair() as pair:
        while await pair.used_socket(bytes(SEGMENT_BYTES // 2)):
            await pair.wait_until_shared()
        async with asyncio.timeout(10):
            while not await pair.used_socket(bytes(50_000)):
                pass


@pytest.mark.parametrize("answers_at_once", [False, True])
async def test_what_a_peer_sent_before_it_exited_is_delivered(answers_at_once):
    def on_frames(frames):
        pair.received.extend(frames)
        if answers_at_once:
            pair.receiver.send_promptly(("This write fails.",), at_once=True)

    async with Pair() as pair:
        await pair.wait_until_shared()
        pair.receiver._on_frames = on_frames
        pair.receiver.transport.pause_reading()
        pair.sender.send_promptly((Attachment(bytes(4_000_000)),), at_once=True)
        pair.sender.send(("last",))
        pair.sender.close()
        await until(lambda: not pair.sender.is_open)
        pair.receiver.transport.resume_reading()
        await until(lambda: not pair.receiver.is_open)
        assert [len(value) for (value,) in pair.received] == [4_000_000, 4]


def forbidden(*arguments):
    raise PermissionError


@pytest.mark.parametrize(
    ("name", "replacement"),
    [("memfd_create", forbidden), ("ftruncate", forbidden), ("getpid", os.getppid)],
    ids=["no memfd", "a limit on file sizes", "another PID namespace"],
)
async def test_the_socket_is_used_if_memory_cannot_be_shared(monkeypatch, name, replacement):
    async with Pair() as pair:
        monkeypatch.setattr(os, name, replacement)
        assert all([await pair.used_socket(bytes(100_000)) for _ in range(5)])
        await until(lambda: segments() == pair.segments_before)


@pytest.mark.parametrize("note", [[], 5, [shared_memory.ACCEPT], [shared_memory.BLOCKS, [0], 9, 0]])
async def test_a_bad_note_closes_the_link(note, caplog):
    async with Pair() as pair:
        packed = msgpack.packb(note)
        pair.sender.transport.write(struct.pack(">BQ", 4, len(packed)) + packed)
        await until(lambda: not pair.receiver.is_open)
    assert "a bad note about shared memory" in caplog.text
