"""HTTP/1.1 at the proxy, byte by byte."""

import asyncio
import gc
import hashlib
import http.client
import random
import threading

import pytest
import uvloop

from miniserve.instance.settings import NodeSettings
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.http1 import Connection
from miniserve.proxy.http1_response import Http1Response
from miniserve.proxy.request import Request
from miniserve.proxy.state import ProxyState
from tests.support.harness import wait_until
from tests.support.raw_http import APP, Wire, ask, chunk, head, post

CHUNKED = "Transfer-Encoding: chunked"
EXPECT = "Expect: 100-continue"
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"


@pytest.fixture(scope="module")
def server(shared):
    shared.deploy(APP)
    return shared


@pytest.fixture
def wire(server):
    with Wire(server.port) as made:
        yield made


def md5(data):
    return hashlib.md5(data).hexdigest()


def test_one_connection_serves_many_requests_with_distinct_ids(wire):
    replies = [wire.ask(head(f"/?{number}")) for number in range(20)]
    assert [reply.json()["query"] for reply in replies] == [str(number) for number in range(20)]
    assert len({reply.headers["x-request-id"] for reply in replies}) == 20
    assert all(reply.headers["date"].endswith(" GMT") for reply in replies)


@pytest.mark.parametrize("target", ["/", "/chunks"])
def test_connection_close_ends_it_and_what_follows_is_not_run(wire, target):
    reply = wire.ask(head(target, "Connection: close") + head("/"))
    assert (reply.status, reply.headers["connection"]) == (200, "close")
    assert wire.rest() == b""


def test_pipelined_requests_are_answered_in_order(server, wire):
    later = [head("/chunks"), head("/-/healthz"), post("/", bytes(200_000)), head("/204")]
    wire.send(head("/held?pipe") + b"".join(later[:2]))
    wait_until(lambda: server.records("pipe"))
    server.open_gate("pipe")
    wire.send(b"".join(later[2:]))
    assert [wire.reply().body for _ in range(3)] == [b"last", b"0,1,2,", b"success"]
    assert wire.reply().json()["size"] == 200_000
    assert wire.reply().status == 204


@pytest.mark.parametrize("request_", [head("/-/healthz"), post("/-/healthz", b"x", *H2C)])
def test_a_long_pipeline_is_answered_in_full(wire, request_):
    sender = threading.Thread(target=wire.send, args=(request_ * 1500,))
    sender.start()
    assert all(wire.reply().body == b"success" for _ in range(1500))
    sender.join()


def test_a_malformed_request_is_refused_only_after_those_before_it(wire):
    wire.send(head("/chunks") + b"nonsense\r\n\r\n")
    assert [wire.reply().status for _ in range(2)] == [200, 400]
    assert wire.rest() == b""


def test_chunked_body_arrives_whole_and_trailers_reach_no_request(wire):
    body = b"3;note=1\r\nabc\r\n" + chunk(bytes(100_000)) + b"0\r\nX-Trailer: 1\r\n\r\n"
    first = wire.ask(head("/", CHUNKED, method="POST") + body + head("/")).json()
    assert first["md5"] == md5(b"abc" + bytes(100_000))
    assert "x-trailer" not in dict(first["headers"] + wire.reply().json()["headers"])


@pytest.mark.parametrize("size", [0, 1, 2**15 + 1, 2**16, 2**16 + 1, 2**21 + 1, 9_000_000])
def test_a_body_of_any_size_arrives_intact(wire, size):
    body = random.Random(size).randbytes(size)
    assert wire.ask(post("/", body)).json()["md5"] == md5(body)


def test_a_response_can_stream_while_its_request_does(wire):
    wire.send(head("/duplex", CHUNKED, method="POST"))
    response = wire.begin()
    for word in (b"one", b"two"):
        wire.send(chunk(word))
        assert response.read(3) == word
    wire.send(chunk(b""))
    assert response.read() == b""


def test_each_piece_of_a_stream_is_its_own_chunk(wire):
    wire.send(head("/chunks?1000", "Connection: close"))
    chunks = b"".join(chunk(b"%d," % number) for number in range(1000)) + chunk(b"")
    assert wire.rest().partition(b"\r\n\r\n")[2] == chunks


def test_continue_is_sent_when_the_app_reads(wire):
    wire.send(head("/", "Content-Length: 3", EXPECT, method="POST"))
    assert wire.file.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert wire.ask(b"abc").json()["size"] == 3
    assert wire.ask(post("/", b"unasked", EXPECT)).json()["size"] == 7


def test_an_answer_in_place_of_continue_closes_the_connection(wire):
    wire.send(head("/early", "Content-Length: 3", EXPECT, method="POST"))
    text = wire.rest()
    assert text.startswith(b"HTTP/1.1 403") and b"connection: close" in text


@pytest.mark.parametrize(
    ("method", "target", "status", "length"),
    [
        ("HEAD", "/big?10", 200, "10"),
        ("HEAD", "/big?3000000", 200, "3000000"),
        ("HEAD", "/chunks", 200, None),
        ("HEAD", "/-/healthz", 200, "7"),
        ("GET", "/204", 204, None),
        ("GET", "/204?body", 204, None),
        ("GET", "/304?body", 304, None),
    ],
)
def test_head_204_and_304_have_no_body(wire, method, target, status, length):
    reply = wire.ask(head(target, method=method), method)
    assert (reply.status, reply.headers["content-length"]) == (status, length)
    assert "transfer-encoding" not in reply.headers
    assert wire.ask(head("/-/healthz")).body == b"success"


def test_head_does_not_leave_an_endless_stream_running(server, wire):
    assert wire.ask(head("/quiet?endless", method="HEAD"), "HEAD").status == 200
    wait_until(lambda: "cancelled" in server.records("endless"))


@pytest.mark.parametrize("name", ["after204", "after200"])
def test_a_client_that_leaves_with_its_answer_does_not_cancel_background_work(server, name):
    assert ask(server.port, head(f"/{name}?{name}")).status == int(name[-3:])
    # An endless stream that began later has been cut, so this one's time has passed too.
    with Wire(server.port, head(f"/quiet?clock{name}", method="HEAD")):
        wait_until(lambda: "cancelled" in server.records(f"clock{name}"))
    server.open_gate(name)
    wait_until(lambda: server.records(name) == ["background"])


def test_http_1_0_closes_unless_asked_and_never_gets_chunks(server, wire):
    kept = wire.ask(head("/", "Connection: keep-alive", version="1.0"))
    assert (kept.headers["connection"], kept.json()["http_version"]) == ("keep-alive", "1.0")
    stream = wire.ask(head("/chunks", "Connection: keep-alive", version="1.0"))
    assert (stream.body, stream.headers["transfer-encoding"]) == (b"0,1,2,", None)
    with Wire(server.port, b"GET /-/healthz HTTP/1.0\r\n\r\n") as plain:
        assert plain.rest().endswith(b"\r\n\r\nsuccess")


def test_a_half_closed_client_gets_its_answer(server, wire):
    wire.send(head("/held?half"))
    wire.half_close()
    assert wire.file.peek(1)[:1] == b"H"  # It has been probed.
    server.open_gate("half")
    assert wire.reply().body == b"last"
    assert wire.rest() == b""


def test_a_half_closed_client_gets_the_rest_of_its_stream(server, wire):
    wire.send(head("/quiet?halfway"))
    response = wire.begin()
    assert wire.file.read(11) == chunk(b"first,")
    wire.half_close()
    assert wire.file.peek(1)[:1] == b"0"  # It has been probed.
    server.open_gate("halfway")
    assert response.read() == b"last"
    assert wire.rest() == b""


def test_a_half_closed_pipeline_is_answered_in_full(wire):
    wire.send(head("/chunks") * 3)
    wire.half_close()
    assert [wire.reply().body for _ in range(3)] == [b"0,1,2,"] * 3
    assert wire.rest() == b""


@pytest.mark.parametrize("name", ["held", "quiet"])
def test_a_client_that_leaves_cancels_its_handler(server, name):
    with Wire(server.port, head(f"/{name}?left{name}")) as wire:
        wait_until(lambda: server.records(f"left{name}"))
        if name == "quiet":
            assert wire.begin().read(6) == b"first,"
    wait_until(lambda: server.records(f"left{name}") == ["began", "cancelled"])


def test_a_request_may_ask_to_outlive_its_client_but_not_its_timeout(server):
    outlive = "x-request-disconnect-disabled: ?1"
    for gate, headers in (("stay", ()), ("timed", ("x-request-timeout-seconds: 2",))):
        with Wire(server.port, head(f"/held?{gate}", outlive, *headers)):
            wait_until(lambda gate=gate: server.records(gate))
    wait_until(lambda: server.records("timed") == ["began", "cancelled"])
    server.open_gate("stay")
    wait_until(lambda: server.records("stay") == ["began", "ended"])


@pytest.mark.parametrize(
    "request_",
    [post("/", b"abc", *H2C), head("/", CHUNKED, *H2C, method="POST") + chunk(b"abc") + chunk(b"")],
)
def test_a_declined_upgrade_keeps_its_body_and_its_connection(wire, request_):
    assert wire.ask(request_).json()["md5"] == md5(b"abc")
    assert wire.ask(head("/-/healthz")).body == b"success"


SMUGGLED = head("/held?smuggled")


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["Content-Length: 5", CHUNKED], b"0\r\n\r\n"),
        ([CHUNKED, "Content-Length: 5"], b"0\r\n\r\n"),
        (["Content-Length: 0", "Content-Length: 5"], b""),
        (["Content-Length: 0, 0"], b""),
        (["Content-Length: +0"], b""),
        (["Content-Length: -1"], b""),
        (["Content-Length: 0x0"], b""),
        (["Content-Length:"], b""),
        ([f"Content-Length: {2**64}"], b""),
        (["Content-Length : 0"], b""),
        (["Transfer-Encoding: gzip, chunked"], b"0\r\n\r\n"),
        (["Transfer-Encoding: identity"], b""),
        (["Transfer-Encoding:", "Content-Length: 0"], b""),
        ([CHUNKED, CHUNKED], b"0\r\n\r\n"),
        (["Transfer-Encoding:", " chunked"], b"0\r\n\r\n"),
        (["X: a\nContent-Length: 0"], b""),
        (["X: a\0b"], b""),
        (["Host: second"], b""),
        ([CHUNKED], b"1\nx\r\n0\r\n\r\n"),
        ([CHUNKED], b"1\r\nxy\r\n0\r\n\r\n"),
        ([CHUNKED], b"1;a\nb\r\nx\r\n0\r\n\r\n"),
        ([CHUNKED], b"f" * 17 + b"\r\n"),
        ([*H2C, "Content-Length: 5", CHUNKED], b"0\r\n\r\n"),
    ],
)
def test_ambiguous_framing_is_refused_and_nothing_after_it_is_read(wire, headers, body):
    assert wire.ask(head("/", *headers, method="POST") + body + SMUGGLED).status == 400
    assert wire.rest() == b""


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (head("/", CHUNKED, method="POST", version="1.0") + chunk(b""), 400),
        (head("/", version="2.0"), 505),
        (head("test:443", method="CONNECT"), 405),
        (head("/", "x-request-timeout-seconds: soon"), 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
    ],
)
def test_what_is_not_served_is_refused_with_its_status(wire, request_, status):
    assert wire.ask(request_).status == status
    assert wire.rest() == b""


@pytest.mark.parametrize("target", ["http://test/a%20b?c=d", "/a%20b?c=d#e"])
def test_a_target_is_reduced_to_its_path_and_query(wire, target):
    seen = wire.ask(head(target)).json()
    assert (seen["path"], seen["query"]) == ("/a b", "c=d")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (b"x-a", b"b\r\nset-cookie: c"),
        (b"x-a", b"b\nset-cookie: c"),
        (b"x-a", b"b\rset-cookie: c"),
        (b"x-a", b"b\0"),
        (b"x-a: b\r\nset-cookie", b"c"),
        (b"", b"set-cookie"),
    ],
)
def test_a_line_break_in_a_header_cannot_split_the_response(wire, name, value):
    wire.send(head(f"/header?{name.hex()}={value.hex()}", "Connection: close"))
    text = wire.rest()
    assert text.startswith(b"HTTP/1.1 500") and b"cookie" not in text


def test_a_handler_cannot_change_the_framing(wire):
    reply = wire.ask(head(f"/header?{b'Transfer-Encoding'.hex()}={b'chunked'.hex()}"))
    assert (reply.body, reply.headers["transfer-encoding"]) == (b"set", None)
    assert [wire.ask(head(f"/status?{code}")).status for code in (100, 1000)] == [500, 500]


@pytest.mark.parametrize(
    ("name", "version"), [("short", "1.1"), ("long", "1.1"), ("broken", "1.1"), ("broken", "1.0")]
)
def test_a_response_that_goes_wrong_midway_never_looks_complete(server, wire, name, version):
    wire.send(head(f"/{name}?{name}{version}", version=version))
    response = wire.begin()
    server.open_gate(name + version)
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()


def test_an_early_answer_survives_the_rest_of_the_upload(wire):
    assert wire.ask(post("/early", bytes(20_000_000))).status == 403
    assert wire.ask(head("/-/healthz")).body == b"success"
    assert wire.ask(post("/early", bytes(20_000_000), "Connection: close")).status == 403


def test_an_early_answer_arrives_before_the_upload_ends(wire):
    assert wire.ask(post("/early", bytes(1_000_000))[:100_000]).status == 403


def test_forwarded_headers_are_not_believed_by_default(wire):
    seen = wire.ask(head("/", "X-Forwarded-For: 192.0.2.1", "X-Forwarded-Proto: https")).json()
    assert (seen["client"], seen["scheme"]) == (list(wire.sock.getsockname()), "http")


def test_no_record_of_a_request_outlives_it(server):
    """The proxy's parts run in this process, where their objects can be counted."""

    def send(port):
        with Wire(port) as wire:
            for target in ["/", "/chunks", "/204", "/raise", "/-/healthz"] * 20:
                wire.ask(head(target, "x-request-timeout-seconds: 600"))
            wire.ask(post("/early", bytes(1_000_000)))
            wire.ask(b"nonsense\r\n\r\n")
        with Wire(port, head("/quiet?counted") + head("/")[:20]) as wire:
            wire.begin()
            assert "Request" in alive()
        wait_until(lambda: not alive(), interval_s=0.2)

    def alive():
        gc.collect()
        counted = (Connection, Request, Http1Response)
        return {type(item).__name__ for item in gc.get_objects() if type(item) in counted}

    async def serve():
        head_node = "127.0.0.1", server.admin_port
        proxy = ProxyState(NodeSettings(home=str(server.home), join=head_node, token=server.token))
        connections = ConnectionSet(proxy)
        routing = asyncio.create_task(proxy.router.run())
        listening = asyncio.get_running_loop().create_server(
            lambda: Connection(proxy, connections), "127.0.0.1", 0
        )
        async with await listening as listener:
            await asyncio.to_thread(send, listener.sockets[0].getsockname()[1])
        routing.cancel()

    uvloop.run(serve())
