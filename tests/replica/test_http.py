import contextlib
import dataclasses
import datetime
import decimal
import enum
import hashlib
import http.client
import ipaddress
import json
import random
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from urllib.parse import quote

import numpy as np
import pydantic
import pytest
from fastapi.encoders import jsonable_encoder
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from miniserve.replica.encoding import encode
from tests.support.harness import stays, wait_until

# One replica with one slot, so a request that is answered shows that the slot was free.
NARROW = """
    import hashlib
    from starlette.exceptions import HTTPException
    from starlette.responses import Response, StreamingResponse

    @serve.deployment(max_ongoing_requests=1)
    class Narrow:
        def __call__(self, request):
            return getattr(self, request.url.path.split("/")[2])(request, **request.query_params)

        def pid(self, request):
            return os.getpid()

        def value(self, request, of):
            return eval(of)

        async def hold(self, request, name):
            record(name, "began")
            try:
                await gate(name)
            except asyncio.CancelledError:
                record(name, "cancelled")
                raise
            record(name, "ended")

        async def read(self, request):
            return len(await request.body())

        def outlast(self, request):
            wait_for_gate("outlast")
            record("order", "thread ended")
            raise OSError("too late for anyone")

        def after(self, request):
            record("order", "next began")

        async def quiet(self, request):
            try:
                yield "first"
                await asyncio.sleep(600)
            finally:
                await asyncio.sleep(0)
                record("quiet")

        async def flood(self, request):
            for i in range(1500):
                record("flood")
                yield b"%0100000d" % i

        async def swallow(self, request):
            await gate("swallow")
            digest = hashlib.sha256()
            async for chunk in request.stream():
                digest.update(chunk)
            return digest.hexdigest()

        async def broken(self, request):
            yield "first"
            raise OSError

        def refuse(self, request):
            raise HTTPException(401, "Who?", {"www-authenticate": "Basic"})

    app = Narrow.bind()
"""


@pytest.fixture(scope="module", autouse=True)
def narrow(deploy):
    return deploy("narrow", NARROW)


@contextlib.contextmanager
def sent(shared, line, *headers, body=b""):
    """A connection on which a request has been written."""
    with socket.create_connection(("127.0.0.1", shared.port), 30) as client:
        client.sendall(
            "\r\n".join([f"{line} HTTP/1.1", "host: a", *headers, "\r\n"]).encode() + body
        )
        yield client


def response_on(client):
    (response := http.client.HTTPResponse(client)).begin()
    return response


def load(shared, app="narrow"):
    found = shared.deployment(app=app)
    return found["running"], found["queued"]


def test_requests_whose_clients_left_while_waiting_never_run(shared):
    with sent(shared, "GET /narrow/hold?name=waiting") as first:
        wait_until(lambda: shared.records("waiting"))
        with contextlib.ExitStack() as clients:
            for _ in range(10):
                clients.enter_context(sent(shared, "GET /narrow/hold?name=waiting"))
            wait_until(lambda: load(shared) == (1, 10))
        wait_until(lambda: load(shared) == (1, 0))
        with sent(shared, "GET /narrow/hold?name=waiting") as last:
            shared.open_gate("waiting")
            assert response_on(first).status == response_on(last).status == 200
    assert shared.records("waiting") == ["began", "ended"] * 2


def test_clients_that_leave_at_the_first_moment_leak_no_slot(shared):
    pid, pauses = shared.get("/narrow/pid").json(), random.Random(0)
    for i in range(300):
        length = (4, 5, 4, 500_000)[
            i % 4
        ]  # Whole, short and held by the proxy, short and streamed.
        with sent(shared, "POST /narrow/read", f"content-length: {length}", body=b"abcd"):
            time.sleep(pauses.uniform(0, 0.005))
    assert shared.get("/narrow/pid").json() == pid
    wait_until(lambda: load(shared) == (0, 0), 5)


def test_a_client_that_leaves_cancels_its_handler_unless_it_opted_out(shared):
    with sent(shared, "GET /narrow/hold?name=left"):
        wait_until(lambda: shared.records("left"))
    wait_until(lambda: shared.records("left") == ["began", "cancelled"])
    with sent(shared, "GET /narrow/hold?name=kept", "x-request-disconnect-disabled: ?1"):
        wait_until(lambda: shared.records("kept"))
    stays(lambda: shared.records("kept") == ["began"], 0.2)
    shared.open_gate("kept")
    wait_until(lambda: shared.records("kept") == ["began", "ended"])


def test_a_thread_that_outlasts_its_timeout_keeps_its_slot_and_is_logged(shared):
    assert shared.get("/narrow/outlast", headers={"x-request-timeout-seconds": "1"}).status == 408
    with sent(shared, "GET /narrow/after") as second:
        wait_until(lambda: load(shared) == (1, 1))
        shared.open_gate("outlast")
        assert response_on(second).status == 200
    assert shared.records("order") == ["thread ended", "next began"]
    wait_until(lambda: "OSError: too late for anyone" in shared.launcher.output())


def test_overload_is_refused_at_once_and_never_reaches_the_handler(shared, deploy):
    deploy(
        "overload",
        """
        @serve.deployment(max_ongoing_requests=2, max_queued_requests=4)
        async def slow():
            record("overload")
            await gate("overload")

        app = slow.bind()
        """,
    )
    with ThreadPoolExecutor(20) as threads:
        replies = [threads.submit(shared.get, "/overload") for _ in range(20)]
        try:
            wait_until(lambda: sum(reply.done() for reply in replies) == 14)
        finally:
            shared.open_gate("overload")
    assert sorted(reply.result().status for reply in replies) == [200] * 6 + [503] * 14
    assert len(shared.records("overload")) == 6
    assert shared.get("/overload").status == 200


def test_a_quiet_stream_is_cleaned_up_when_its_client_leaves(shared):
    with sent(shared, "GET /narrow/quiet") as client, response_on(client) as response:
        assert response.read(5) == b"first"
    wait_until(lambda: shared.records("quiet"), 5)
    assert shared.get("/narrow/pid").status == 200


def test_a_stalled_reader_pauses_the_generator_and_loses_nothing(shared):
    with sent(shared, "GET /narrow/flood") as client, response_on(client) as response:
        assert response.read(100_000) == b"0" * 100_000
        stays(lambda: len(shared.records("flood")) < 300, 1)  # 30 MB, most of it the kernel's.
        for i in range(1, 1500):
            assert response.read(100_000) == b"%0100000d" % i
        assert response.read() == b""


def test_a_handler_that_does_not_read_pauses_the_upload_and_loses_nothing(shared):
    body, taken = memoryview(bytes(range(250)) * 400_000), 0
    with sent(shared, "PUT /narrow/swallow", f"content-length: {len(body)}") as client:
        client.settimeout(0.5)
        with pytest.raises(TimeoutError):
            while taken < len(body):
                taken += client.send(body[taken:])
        shared.open_gate("swallow")
        client.settimeout(30)
        client.sendall(body[taken:])
        assert response_on(client).read().decode() == hashlib.sha256(body).hexdigest()
    assert taken < 30e6


def test_a_stream_that_fails_midway_does_not_look_complete(shared):
    with pytest.raises(http.client.IncompleteRead):
        shared.get("/narrow/broken")


TEXT = "text/plain; charset=utf-8"


@pytest.mark.parametrize(
    ("value", "status", "kind", "body"),
    [
        ("'é'", 200, TEXT, "é".encode()),
        ("None", 200, TEXT, b""),
        ("b'raw'", 200, "application/octet-stream", b"raw"),
        ("{'a': [1, float('nan')]}", 200, "application/json", b'{"a":[1,null]}'),
        ("'x' * 999_999", 200, TEXT, b"x" * 999_999),
        ("(word for word in 'ab')", 200, TEXT, b"ab"),
        ("iter([{'a': 1}, [2]])", 200, "application/x-ndjson", b'{"a":1}\n[2]\n'),
        ("iter([])", 200, TEXT, b""),
        ("Response('<p>', 201, media_type='a/b')", 201, "a/b", b"<p>"),
        ("StreamingResponse(iter('ab'), media_type='a/b')", 200, "a/b", b"ab"),
        ("request.headers['x-request-id']", 200, TEXT, b"mine"),
        ("request.method + request.scope['root_path']", 200, TEXT, b"PATCH/narrow"),
        ("object()", 500, TEXT, b"Internal Server Error"),
        ("self.refuse(request)", 401, "application/json", b'{"detail":"Who?"}'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_return_value_becomes_a_response(shared, value, status, kind, body):
    path = f"/narrow/value?of={quote(value)}"
    reply = shared.get(path, method="PATCH", headers={"x-request-id": "mine"})
    assert (reply.status, reply.headers["content-type"], reply.body) == (status, kind, body)


def test_a_plain_handler_refuses_a_websocket(shared):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{shared.port}/narrow/pid", proxy=None)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Box:
    size: set[int]


class Account(pydantic.BaseModel):
    user_name: str = pydantic.Field(alias="userName")
    since: datetime.date


class Frame:
    """What the encoder uses of a pandas DataFrame."""

    columns = ("a",)

    def to_dict(self, orient):
        return {"records": [{"a": np.int64(1)}]}[orient]


@pytest.mark.parametrize(
    "value",
    [
        Account(userName="a", since="2020-01-02"),
        [Box({1}), Colour.RED, frozenset("a"), (1, 2), {1: True}, b"text", 10**30],
        [datetime.datetime(2020, 1, 2, 3, 4, 5), datetime.timedelta(seconds=1.5)],
        [uuid.UUID(int=1), decimal.Decimal("1.5"), PurePosixPath("/a")],
        [ipaddress.ip_address("10.0.0.1"), pydantic.AnyUrl("a://b"), pydantic.SecretStr("key")],
    ],
)
def test_json_is_what_fastapis_encoder_gives(value):
    assert json.loads(encode(value)[1]) == json.loads(json.dumps(jsonable_encoder(value)))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.arange(4).reshape(2, 2).T, "[[0,2],[1,3]]"),
        ([np.float32(0.5), np.bool_(True), np.array(3), np.array(["a"])], '[0.5,true,3,["a"]]'),
        ({np.int64(1): np.array([np.inf])}, '{"1":[null]}'),
        (Frame(), '[{"a":1}]'),
        ([KeyError(), ValueError("bad")], '["","bad"]'),
    ],
)
def test_arrays_frames_and_exceptions_become_json(value, text):
    assert encode(value)[1].decode() == text


BODIES = """
    import pydantic
    from starlette.requests import Request

    class Order(pydantic.BaseModel):
        count: pydantic.PositiveInt

    @serve.deployment
    def alone(order: "Order"):
        record("order taken")
        return order.count

    @serve.deployment
    class Both:
        async def __call__(self, request: "Request", order: "Order", unused: int = 0):
            return order.count if request.method == "POST" else None

    @serve.deployment
    class Batched:
        @serve.batch
        async def __call__(self, orders: "list[Order]"):
            return [order.count for order in orders]

    apps = {"alone": alone.bind(), "both": Both.bind(), "batched": Batched.bind()}
    serve.run_many([serve.RunTarget(app, name, f"/{name}") for name, app in apps.items()])
"""


def test_a_pydantic_parameter_gets_the_validated_body_or_the_client_gets_422(shared):
    shared.script(BODIES)
    for path in ("/alone", "/both", "/batched"):
        assert shared.post(path, {"count": "3"}).json() == 3
        reply = shared.post(path, {"count": 0})
        assert (reply.status, reply.json()["detail"][0]["loc"]) == (422, ["body", "count"])
        for body in (b"", b"{", b"\xff", b"[]"):
            assert shared.post(path, body).status == 422
    assert len(shared.records("order taken")) == 1


def test_an_answer_does_not_wait_for_the_handlers_that_block_the_loop_after_it(shared, deploy):
    source = """
        @serve.deployment
        async def blocks(request):
            record("blocking", name := request.query_params["name"])
            time.sleep(0.01)
            wait_for_gate(name)

        app = blocks.bind()
    """
    deploy("blocks", source)
    with ThreadPoolExecutor(3) as clients:
        try:
            replies = {"a": clients.submit(shared.get, "/blocks?name=a")}
            wait_until(lambda: shared.records("blocking"))
            replies |= {name: clients.submit(shared.get, f"/blocks?name={name}") for name in "bc"}
            wait_until(lambda: shared.deployment(app="blocks")["running"] == 3)
            shared.open_gate("a")  # The other two are now read together.
            second = wait_until(lambda: shared.records("blocking")[1:])[0]
            shared.open_gate(second)
            assert replies[second].result(20).status == 200
        finally:
            for name in "abc":
                shared.open_gate(name)


def test_a_cancelled_batch_holds_back_the_next_until_its_thread_has_ended(shared, deploy):
    source = """
        def infer(names):
            record("batches", f"{names[0]} began")
            wait_for_gate("batches")
            record("batches", f"{names[0]} ended")
            return names

        @serve.deployment
        @serve.batch(max_batch_size=1)
        async def model(requests):
            return await asyncio.to_thread(infer, [one.query_params["name"] for one in requests])

        app = model.bind()
    """
    deploy("batches", source)
    with ThreadPoolExecutor() as clients:
        try:
            with socket.create_connection(("127.0.0.1", shared.port)) as leaver:
                leaver.sendall(b"GET /batches?name=a HTTP/1.1\r\nHost: x\r\n\r\n")
                wait_until(lambda: shared.records("batches"))
                wait_until(lambda: shared.deployment(app="batches")["running"] == 1)
            wait_until(lambda: shared.deployment(app="batches")["running"] == 0)
            reply = clients.submit(shared.get, "/batches?name=b")
            wait_until(lambda: shared.deployment(app="batches")["running"] == 1)
        finally:
            shared.open_gate("batches")
        assert reply.result().text == "b"
    assert shared.records("batches") == ["a began", "a ended", "b began", "b ended"]
