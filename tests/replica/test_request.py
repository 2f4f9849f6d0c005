"""A plain handler's request reads exactly as Starlette's does."""

import asyncio
import itertools
import json
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from starlette import requests

from miniserve.replica.request import HandlerRequest

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-le"])
written = st.builds(lambda value, name: json.dumps(value).encode(name), values, encodings)
numbers = st.from_regex(r"-?[0-9]{1,25}(\.[0-9]{0,25})?([eE][-+]?[0-9]{0,3})?", fullmatch=True)
pieces = [*'[]{},:"\\ \t\n\x00-+.01eé', "NaN", "Infinity", "null", "\\ud800", "\\u00e9", '"a"']
jumbled = st.lists(st.sampled_from(pieces), max_size=8).map("".join)


def whole(body):
    return {"type": "http.request", "body": body, "more_body": False}


def request_of(kind, body):
    messages = [whole(body)]

    async def receive():
        return messages.pop() if messages else {"type": "http.disconnect"}

    return kind({"type": "http", "headers": []}, receive)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@settings(max_examples=400)
@given(written | (numbers | jumbled).map(str.encode))
@example(b'{"id": 1180591620717411303425, "id2": -0, "a": 1, "a": -0.0}')
@example(b"[" * 300 + b"]" * 300)
@example(b'"\xff"')
@example(b"")
def test_json_gives_the_same_value_or_the_same_error(run, body):
    def outcome(kind):
        try:
            return repr(run(request_of(kind, body).json()))
        except ValueError as error:
            return type(error), str(error)

    assert outcome(HandlerRequest) == outcome(requests.Request)


READS = {
    "body": lambda request: request.body(),
    "json": lambda request: request.json(),
    "stream": lambda request: anext(request.stream()),
    "receive": lambda request: request.receive(),
    "is_disconnected": lambda request: request.is_disconnected(),
}


@pytest.mark.parametrize("first", READS)
def test_reads_in_any_order_give_the_same(run, first):
    async def outcomes(kind, names):
        request, found = request_of(kind, b"[1]"), []
        for name in names:
            try:
                found.append(await READS[name](request))
            except (RuntimeError, requests.ClientDisconnect) as error:
                found.append(type(error))
        return found

    for names in itertools.product([first], READS, READS):
        assert run(outcomes(HandlerRequest, names)) == run(outcomes(requests.Request, names)), names


@pytest.mark.parametrize(
    "declared",
    [None, b"4194304", b"0" * 5000 + b"4194304", b"5000000", b"1"],
    ids=["absent", "exact", "leading zeros", "too long", "too short"],
)
def test_a_body_in_pieces_is_held_once_and_a_client_that_leaves_raises(run, declared):
    def request_with(last):
        messages = [{"type": "http.request", "more_body": True}] * 64

        async def receive():
            return messages.pop() | {"body": bytes(2**16)} if messages else last

        headers = [(b"content-length", declared)] if declared else []
        return HandlerRequest({"type": "http", "headers": headers}, receive)

    async def peak_and_size():
        tracemalloc.start()
        size = len(await request_with(whole(b"")).body())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, size

    peak, size = run(peak_and_size())
    assert size == 2**22 and peak < 1.5 * size
    with pytest.raises(requests.ClientDisconnect):
        run(request_with({"type": "http.disconnect"}).body())
