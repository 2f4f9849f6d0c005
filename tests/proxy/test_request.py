"""The request object, driven by a protocol that is not HTTP/1.1. The replica is a real one."""

import asyncio
import contextlib
import hashlib
import json

import pytest

from miniserve.instance.settings import NodeSettings
from miniserve.proxy.client_side import RequestRefusedError
from miniserve.proxy.request import Request
from miniserve.proxy.state import ProxyState
from miniserve.wire.frames import WINDOW_BYTES
from tests.support.raw_http import APP


class RecordingSide:
    """A `ClientSide` with no socket and no framing. It records what it is asked to do."""

    def __init__(self):
        self.has_sent_head = False
        self.calls = []
        self.status = None
        self.body = b""
        self.congested = False
        self.unsendable_status = None

    def send_response(self, status, headers, body, request_id):
        self._begin("send_response", status, request_id)
        self.body = body

    def send_head(self, status, headers, request_id):
        self._begin("send_head", status, request_id)
        return True

    def _begin(self, call, status, request_id):
        if status == self.unsendable_status:
            raise ValueError("this protocol has no such status")
        self.calls.append(call)
        self.has_sent_head = True
        self.status = status
        self.request_id = request_id

    def send_body(self, data, has_more):
        self.calls.append("send_body")
        self.body += data
        return has_more

    def abort(self):
        self.calls.append("abort")

    def end(self):
        self.calls.append("end")

    def want_body(self):
        self.calls.append("want_body")

    def is_congested(self):
        return self.congested


@pytest.fixture(scope="module")
def server(shared):
    shared.deploy(APP)
    return shared


@pytest.fixture
async def proxy(server, tmp_path):
    settings = NodeSettings(
        home=str(server.home),
        join=("127.0.0.1", server.admin_port),
        token=server.token,
        access_log=str(tmp_path / "access.jsonl"),
    )
    state = ProxyState(settings)
    routing = asyncio.create_task(state.router.run())
    await until(lambda: state.prefixes)
    yield state
    routing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await routing


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def new_request(proxy, target, *headers):
    origin = ("https", ("192.0.2.1", 1), None)
    return Request(proxy, RecordingSide(), b"POST", target, "2", list(headers), origin)


def start(proxy, target, *headers, body=b""):
    request = new_request(proxy, target, *headers)
    request.admit(len(body), must_stream=False)
    request.add_body(body)
    request.end_body()
    request.start_if_ready()
    return request


async def answer_to(request):
    await until(lambda: request.is_answered)
    return request.client_side


async def test_a_whole_request_reaches_the_app_and_gets_a_whole_response(proxy):
    side = await answer_to(start(proxy, b"/a?b", (b"x-request-id", b"mine"), body=b"abc"))
    assert side.calls == ["send_response", "end"]
    assert (side.status, side.request_id) == (200, b"mine")
    seen = json.loads(side.body)
    assert (seen["path"], seen["query"], seen["size"]) == ("/a", "b", 3)
    assert (seen["http_version"], seen["scheme"]) == ("2", "https")


async def test_the_headers_of_http_1_1_mean_nothing_to_a_request(proxy):
    headers = [(b"transfer-encoding", b"gzip"), (b"expect", b"100-continue")]
    side = await answer_to(start(proxy, b"/", *headers, (b"host", b"a"), (b"host", b"b")))
    assert (side.status, side.calls) == (200, ["send_response", "end"])


async def test_a_streamed_response_arrives_as_pieces_with_no_framing(proxy):
    side = await answer_to(start(proxy, b"/chunks"))
    assert side.calls == ["send_head", *["send_body"] * 4, "end"]
    assert side.body == b"0,1,2,"


async def test_a_built_in_path_is_answered_at_once(proxy):
    side = start(proxy, b"/-/routes").client_side
    assert side.calls == ["send_response", "end"]
    assert json.loads(side.body) == {"/": "default"}


async def test_a_streamed_body_waits_for_the_replicas_credit(proxy):
    request = new_request(proxy, b"/")
    request.admit(0, must_stream=True)
    request.start_if_ready()
    piece = bytes(2**16)
    count = 2 * WINDOW_BYTES // len(piece)
    for _ in range(count):
        request.add_body(piece)
    assert request.is_buffer_full()

    await until(lambda: not request.is_buffer_full())
    assert "want_body" in request.client_side.calls
    request.end_body()
    side = await answer_to(request)
    assert json.loads(side.body)["md5"] == hashlib.md5(piece * count).hexdigest()


async def test_a_congested_client_holds_back_the_replica(proxy):
    size = 4 * WINDOW_BYTES
    request = start(proxy, b"/big?%d" % size)
    side = request.client_side
    side.congested = True
    await until(lambda: len(side.body) >= WINDOW_BYTES // 2)
    for _ in range(20):  # Each round trip would carry any credit there, and more of the body back.
        await answer_to(start(proxy, b"/"))
    assert len(side.body) < 2 * WINDOW_BYTES

    side.congested = False
    request.grant_credit()
    await answer_to(request)
    assert len(side.body) == size


async def test_a_body_past_the_limit_is_refused(proxy):
    proxy.options = proxy.options.model_copy(update={"max_body_bytes": 5})
    with pytest.raises(RequestRefusedError) as declared:
        new_request(proxy, b"/").admit(6, must_stream=False)
    assert declared.value.status == 413

    request = new_request(proxy, b"/")
    request.admit(0, must_stream=True)
    request.start_if_ready()
    request.add_body(b"12345")
    with pytest.raises(RequestRefusedError) as streamed:
        request.add_body(b"6")
    request.refuse(streamed.value)
    assert request.client_side.status == 413


async def test_a_timeout_is_408(proxy):
    request = start(proxy, b"/held?side-timeout", (b"x-request-timeout-seconds", b"0.05"))
    side = await answer_to(request)
    assert (side.status, side.calls) == (408, ["send_response", "end"])


async def test_a_stream_that_fails_midway_is_aborted(server, proxy):
    server.open_gate("side-broken")
    side = await answer_to(start(proxy, b"/broken?side-broken"))
    assert side.calls == ["send_head", "send_body", "abort", "end"]


async def test_a_response_that_the_protocol_cannot_send_becomes_500(proxy):
    request = start(proxy, b"/status?418")
    request.client_side.unsendable_status = 418
    side = await answer_to(request)
    assert (side.status, side.calls) == (500, ["send_response", "end"])


async def test_a_disconnect_cancels_the_handler_and_is_logged_as_499(server, proxy, tmp_path):
    request = start(proxy, b"/held?side-left", (b"x-request-id", b"left"))
    await until(lambda: server.records("side-left"))
    request.on_disconnect()
    await until(lambda: server.records("side-left") == ["began", "cancelled"])
    assert request.client_side.calls == []

    proxy.access_log.flush()
    entry = json.loads((tmp_path / "access.jsonl").read_text())
    assert (entry["status"], entry["request_id"], entry["app"]) == (499, "left", "default")
