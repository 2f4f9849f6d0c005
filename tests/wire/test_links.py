"""The link's handshake and decoder, fed bytes directly."""

import asyncio
import itertools
import os
import struct
import subprocess
import sys
import tracemalloc

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.wire import auth
from miniserve.wire.channel import Channel
from miniserve.wire.link import MAX_FRAME_BYTES, Attachment, Link, WritableAttachment
from miniserve.wire.messages import Message


class Transport:
    def __init__(self):
        self.written = bytearray()
        self.write = self.written.extend
        self.closed = False

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def get_extra_info(self, name):
        return None

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True

    abort = close


@pytest.fixture(scope="module")
def in_loop():
    """Calls a function with a loop running."""

    async def call(function):
        return function()

    with asyncio.Runner() as runner:
        yield lambda function: runner.run(call(function))


def attached(link):
    link.connection_made(Transport())
    return link


def new_link(frames, handshake=None):
    return attached(Link(frames.extend, lambda: None, handshake))


def feed(link, data, cuts=()):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    for start, end in itertools.pairwise(edges):
        if not link.transport.closed:
            link.data_received(bytes(data[start:end]))


def record(data, kind=1):
    return struct.pack(">BQ", kind, len(data)) + data


cuts = st.lists(st.integers(0, 10**6), max_size=8)
atoms = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.binary() | st.text()
values = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=6)
fields = st.tuples(values, st.booleans())
batches = st.lists(st.lists(st.lists(fields, max_size=3), max_size=3), max_size=3)


def encoded(batches):
    """The bytes on the wire, and the frames that they hold."""
    sender, sent = new_link([]), []
    for batch in batches:
        for frame in batch:
            sent.append(tuple(value for value, _ in frame))
            sender.send(tuple(Attachment(v) if big and type(v) is bytes else v for v, big in frame))
        sender.flush()
    return sender.transport.written, sent


@given(batches, cuts)
def test_frames_arrive_as_sent_wherever_the_bytes_are_cut(in_loop, batches, cuts):
    data, sent = in_loop(lambda: encoded(batches))
    received = []
    in_loop(lambda: feed(new_link(received), data, cuts))
    assert received == sent


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4), st.binary(), cuts)
def test_damaged_bytes_give_frames_or_a_closed_link_and_never_an_exception(
    in_loop, damage, noise, cuts
):
    frames = [[[(1, False), (b"blob", True), (("é", None, -5), False)], [(b"x" * 40, False)]]] * 2
    data = in_loop(lambda: encoded(frames))[0] + record(noise) + noise
    for place, byte in damage:
        data[place % len(data)] = byte
    received = []
    in_loop(lambda: feed(new_link(received), data, cuts))
    assert all(type(frame) is tuple for frame in received)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (struct.pack(">BQ", 1, MAX_FRAME_BYTES + 1), "MINISERVE_MAX_FRAME_BYTES is"),
        (record(b"", kind=9), "a record of kind 9"),
        (record(b""), "not frames"),
        (record(msgpack.packb([])), "not frames"),
        (record(msgpack.packb({})), "not frames"),
        (record(msgpack.packb([1, 2])), "not frames"),
        (record(msgpack.packb([[msgpack.ExtType(0, b"")]])), "not frames"),
        (record(b"\x91" * 100_000), "not frames"),
        (record(b"\xdd\xff\xff\xff\xff"), "not frames"),
    ],
    ids=[
        "oversize",
        "kind",
        "empty",
        "no frames",
        "a map",
        "no tuples",
        "missing blob",
        "deep",
        "long",
    ],
)
def test_a_bad_record_closes_the_link_and_says_why(in_loop, caplog, data, words):
    received = []
    link = in_loop(lambda: new_link(received))
    feed(link, data + record(msgpack.packb([[1]])))
    assert link.transport.closed and not received and words in caplog.text


@pytest.mark.parametrize("value", [2**64, object()])
def test_a_frame_that_cannot_be_encoded_closes_the_link_so_that_no_call_hangs(in_loop, value):
    link = in_loop(lambda: new_link([]))
    link.send((value,))
    link.flush()
    assert link.transport.closed


names = st.sampled_from(sorted(Message.kinds))
bodies = st.sampled_from(["{}", "[]", '{"ref": "x"}', '{"key": [1]}', "[" * 5000]) | values


@settings(max_examples=300)
@given(st.tuples(names | values, bodies) | st.lists(values, max_size=4))
def test_any_frame_is_a_message_or_is_skipped_or_closes_the_channel(in_loop, frame):
    received = []
    link = in_loop(lambda: attached(Channel(lambda _, one: received.append(one)).protocol()))
    feed(link, record(msgpack.packb([frame])))
    is_known = bool(frame) and frame[0] in Message.kinds
    assert [type(one).__name__ for one in received] == [*frame[:1]] * (
        is_known and not link.transport.closed
    )


def shake(client, server):
    for _ in range(3):
        for source, sink in ((client, server), (server, client)):
            data = bytes(source.transport.written)
            source.transport.written.clear()
            feed(sink, data, range(len(data)))


def test_the_token_opens_a_link_and_is_never_sent(in_loop):
    received, heard = [], bytearray()
    client = in_loop(lambda: new_link([], auth.as_client("the token")))
    server = in_loop(lambda: new_link(received, auth.as_server("the token")))
    receive = server.data_received
    server.data_received = lambda data: (heard.extend(data), receive(data))
    client.send((1, "early"))
    shake(client, server)
    assert received == [(1, "early")] and b"the token" not in heard

    replayed = in_loop(lambda: new_link(received, auth.as_server("the token")))
    feed(replayed, heard)
    assert not replayed.is_open and len(received) == 1


@given(st.booleans(), st.lists(st.binary(min_size=1, max_size=80), max_size=6))
def test_nothing_opens_a_link_without_the_token_even_after_its_refusal(in_loop, greets, pieces):
    received = []
    server = in_loop(lambda: new_link(received, auth.as_server("the token")))
    greeting = [next(auth.as_client("another"))[0]] * greets
    for piece in [*greeting, *pieces, bytes(64), *[record(msgpack.packb([[1] * 40]))] * 3]:
        server.data_received(piece)  # As TLS may, although the transport is closing.
    assert server.transport.closed and not server.is_open and not received


@pytest.mark.parametrize("text", ["2GB", "1000"])
def test_a_bad_frame_limit_is_named(text):
    env = os.environ | {"MINISERVE_MAX_FRAME_BYTES": text}
    command = [sys.executable, "-c", "import miniserve.wire.link"]
    ended = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"MINISERVE_MAX_FRAME_BYTES is '{text}'" in ended.stderr


def test_a_call_waits_for_company_unless_it_is_to_go_at_once(in_loop):
    def written(at_once):
        link = new_link([])
        link.send((1,))
        link.send_promptly((2,), at_once)
        return bytes(link.transport.written)

    assert in_loop(lambda: written(at_once=True)) == record(msgpack.packb([[1], [2]]))
    assert in_loop(lambda: written(at_once=False)) == b""


@given(cuts)
def test_a_blob_arrives_as_bytes_and_a_buffer_as_writable(in_loop, cuts):
    def carried():
        sender, received = new_link([]), []
        sender.send_promptly(
            (Attachment(b"fixed"), WritableAttachment(b"open"), WritableAttachment(b"")),
            at_once=True,
        )
        feed(new_link(received), sender.transport.written, cuts)
        return repr(received)

    assert in_loop(carried) == "[(b'fixed', bytearray(b'open'), bytearray(b''))]"


def test_a_huge_buffer_arrives_whole_and_is_not_held_twice(in_loop):
    data, received = os.urandom(2**22), []
    wire = record(data, kind=2) + record(msgpack.packb([[msgpack.ExtType(0, b"")]]))
    link = in_loop(lambda: new_link(received))
    tracemalloc.start()
    feed(link, wire, range(0, len(wire), 2000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert received == [(data,)] and peak < 1.5 * len(data)
