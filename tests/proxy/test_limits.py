"""Each limit of the proxy, and how it is started: TLS, IPv6, several proxies, the access log."""

import asyncio
import contextlib
import json
import resource
import select
import socket
import ssl
import sys
import time

import psutil
import pytest
import trustme
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.harness import Instance, stays, wait_until
from tests.support.raw_http import APP, Wire, ask, chunk, head, post, proxy_of

LIMITS = {
    "max_header_bytes": 1000,
    "max_body_bytes": 200_000,
    "max_connections": 20,
    "max_queued_bytes": 100_000,
    "read_timeout_s": 1,
    "keep_alive_timeout_s": 2,
    "trusted_proxies": ["127.0.0.1", "10.0.0.0/8"],
}
CHUNKED = "Transfer-Encoding: chunked"
on_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs prlimit or Linux's port sharing"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("limits")) as made:
        made.start("--http-options", json.dumps(LIMITS), "--access-log", "access.log")
        # By default, starts that fail for a tenth of a second would roll a scale back.
        options = "max_ongoing_requests=1, max_constructor_retry_count=20"
        made.deploy(APP.replace("max_ongoing_requests=100", options))
        yield made


def access_log(server):
    return [json.loads(line) for line in (server.folder / "access.log").read_text().splitlines()]


def logged(server, path):
    return wait_until(lambda: [line for line in access_log(server) if line["path"] == path])


def is_readable(wire, timeout_s=0):
    return bool(select.select([wire.sock], [], [], timeout_s)[0])


def head_of_size(size):
    return head("/", "X: " + "x" * (size - len(head("/", "X: "))))


def test_headers_at_the_limit_pass_and_one_byte_more_is_431(server):
    with Wire(server.port, head_of_size(1000) * 5 + head_of_size(1001)) as wire:
        assert [wire.reply().status for _ in range(5)] == [200] * 5
        reply = wire.reply()
    assert (reply.status, "max_header_bytes is 1000" in reply.text) == (431, True)


@pytest.mark.parametrize(
    "start", [b"GET /", head("/")[:-2] + b"X: ", head("/", CHUNKED, method="POST") + b"0\r\nX: "]
)
def test_a_target_header_or_trailer_that_never_ends_is_431(server, start):
    assert ask(server.port, start + b"x" * 1_000_000).status == 431


def test_a_body_past_the_limit_is_413_before_it_is_sent(server):
    assert ask(server.port, post("/", bytes(200_000))).json()["size"] == 200_000
    with Wire(server.port, head("/", "Content-Length: 200001", "Expect: 100-continue")) as wire:
        text = wire.rest()
    assert text.startswith(b"HTTP/1.1 413") and b"max_body_bytes is 200000" in text


def test_413_reaches_a_client_that_sends_everything_first(server):
    assert ask(server.port, post("/", bytes(10_000_000))).status == 413
    chunks = head("/", CHUNKED, method="POST") + chunk(bytes(50_000)) * 200 + chunk(b"")
    assert ask(server.port, chunks).status == 413
    assert ask(server.port, head("/")).status == 200  # The only slot is free again.


def test_the_body_limit_holds_for_a_websocket_message(server):
    url = f"ws://127.0.0.1:{server.port}/?large"
    with connect(url, proxy=None) as client, pytest.raises(ConnectionClosed) as closed:
        client.send(bytes(200_001))
        client.recv(30)
    assert closed.value.rcvd.code == 1009


def test_dripped_headers_and_a_stalled_body_are_408(server):
    starts = [head("/")[:-2], post("/", b"abc")[:-1], head("/", CHUNKED, method="POST")]
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(server.port, start)) for start in starts]
        while not is_readable(wires[0], 0.1):
            wires[0].send(b"x")
        assert time.monotonic() - began >= 1
        for reply in [wire.reply() for wire in wires]:
            assert (reply.status, "read_timeout_s is 1" in reply.text) == (408, True)


def test_a_slow_body_that_keeps_coming_is_served(server):
    with Wire(server.port, head("/", "Content-Length: 30", method="POST")) as wire:
        for _ in range(30):
            assert not is_readable(wire, 0.05)
            wire.send(b"x")
        assert wire.reply().json()["size"] == 30


def test_waiting_on_the_server_is_never_the_clients_timeout(server):
    upload = post("/", bytes(150_000))
    with Wire(server.port, head("/held?patient") + upload[:100]) as pipelined:
        wait_until(lambda: server.records("patient"))
        pipelined.send(upload[100:])
        expecting = head("/", "Content-Length: 1", "Expect: 100-continue", method="POST")
        with Wire(server.port, expecting) as queued:
            stays(lambda: not is_readable(pipelined) and not is_readable(queued), 2.5)
            server.open_gate("patient")
            assert queued.file.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
            assert queued.ask(b"x").status == 200
        assert [pipelined.reply().status for _ in range(2)] == [200, 200]


def test_an_idle_connection_is_closed_and_the_first_after_a_quiet_spell_is_served(server):
    began = time.monotonic()
    with Wire(server.port, post("/", b"x")) as wire:
        assert wire.reply().status == 200
        wire.send(b"\r\n")  # Old clients send this after a body. It is not a slow request.
        assert wire.rest() == b""
    assert time.monotonic() - began >= 2
    time.sleep(2.5)  # With no connection the proxy's clock stands still, past both timeouts.
    with Wire(server.port) as wire:
        assert not is_readable(wire, 0.3)
        assert wire.ask(head("/")).status == 200


def test_a_client_that_stops_reading_is_dropped_and_frees_its_slot(server):
    with Wire(server.port, head("/big?100000000")):
        assert logged(server, "/big?100000000")[0]["status"] == 499
        assert ask(server.port, head("/")).status == 200


def test_connections_past_the_limit_get_503_and_take_nobodys_place(server):
    with contextlib.ExitStack() as stack:
        replies = {}
        while 503 not in replies.values():
            wire = stack.enter_context(Wire(server.port, head("/-/healthz")))
            replies[wire] = (reply := wire.reply()).status
            assert len(replies) < 100
        assert "max_connections is 20" in reply.text and reply.headers["retry-after"] == "1"
        last_served = [*replies][-2]
        last_served.half_close()
        assert last_served.rest() == b""
        assert ask(server.port, head("/")).status == 200


def test_a_queue_past_its_bytes_refuses_the_rest(server):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Wire(server.port, head("/held?bytes")))
        wait_until(lambda: server.records("bytes"))
        wires = [stack.enter_context(Wire(server.port, post("/", bytes(60_000)))) for _ in range(4)]
        wait_until(lambda: sum(map(is_readable, wires)) == 2)
        server.open_gate("bytes")
        replies = sorted((wire.reply() for wire in [first, *wires]), key=lambda one: one.status)
    assert [reply.status for reply in replies] == [200, 200, 200, 503, 503]
    assert "max_queued_bytes is 100000" in replies[-1].text


@pytest.mark.parametrize(
    ("hops", "client"),
    [
        (["192.0.2.1"], "192.0.2.1"),
        (["10.9.9.9, 192.0.2.1, 10.0.0.1"], "192.0.2.1"),
        (["192.0.2.9", "192.0.2.1:4711,10.0.0.1"], "192.0.2.1"),
        (["[2001:db8::1]:4711"], "2001:db8::1"),
        (["192.0.2.9, <script>"], "127.0.0.1"),
    ],
)
def test_the_client_is_the_last_hop_that_is_not_a_trusted_proxy(server, hops, client):
    headers = [f"X-Forwarded-For: {hop}" for hop in hops]
    seen = ask(server.port, head("/", "X-Forwarded-Proto: https", *headers)).json()
    assert (seen["client"][0], seen["scheme"]) == (client, "https")


def test_the_access_log_has_a_line_of_plain_text_for_each_request(server):
    ask(server.port, post('/204?"{}\\', b"", 'X-Request-Id: a\x85\x9b2J"}'))
    (line,) = logged(server, '/204?"{}\\')
    assert (line["method"], line["status"], line["app"]) == ("POST", 204, "default")
    assert line["request_id"] == 'a\x85\x9b2J"}'
    assert line["latency_s"] >= line["duration_s"] > 0
    assert abs(line["timestamp"] - time.time()) < 60
    assert (server.folder / "access.log").read_bytes().isascii()


@contextlib.contextmanager
def limited(process, kind, soft):
    before = process.rlimit(kind)
    process.rlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        process.rlimit(kind, before)


@on_linux
def test_a_full_disk_loses_whole_access_log_lines_and_no_request(server):
    proxy = proxy_of(server)
    ask(server.port, head("/before"))
    logged(server, "/before")
    with limited(proxy, resource.RLIMIT_FSIZE, (server.folder / "access.log").stat().st_size + 20):
        assert ask(server.port, head("/lost")).status == 200
        wait_until(lambda: "Cannot write the access log" in server.launcher.output())
    ask(server.port, head("/after"))
    logged(server, "/after")
    assert [line["path"] for line in access_log(server)[-2:]] == ["/before", "/after"]
    assert proxy_of(server) == proxy


@on_linux
def test_running_out_of_descriptors_is_logged_and_passes(server):
    proxy = proxy_of(server)
    with limited(proxy, resource.RLIMIT_NOFILE, 3):
        wire = Wire(server.port, head("/"))
        wait_until(lambda: "Cannot accept connections" in server.launcher.output())
    with wire:
        assert wire.reply().status == 200
    assert proxy_of(server) == proxy


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_ipv6_is_served_and_an_untrusted_peer_cannot_forward(instance):
    trusted = '{"trusted_proxies": ["127.0.0.1"]}'
    instance.start("--host", "::1", "--admin-host", "127.0.0.1", "--http-options", trusted)
    instance.deploy(APP)
    seen = ask(instance.port, head("/", "X-Forwarded-For: 192.0.2.1"), host="::1").json()
    assert seen["client"][0] == "::1"


def certified(instance):
    """The options for HTTPS, and a client's context that trusts them."""
    authority, pem = trustme.CA(), str(instance.folder / "server.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(tls := ssl.create_default_context())
    return {"ssl_certfile": pem, "ssl_keyfile": pem}, tls


def test_https_without_keep_alive_closes_after_a_response_and_drops_the_silent(instance):
    options, tls = certified(instance)
    options |= {"keep_alive_timeout_s": 0, "read_timeout_s": 1}
    port = instance.start("--http-options", json.dumps(options)).port
    with Wire(port) as no_handshake, Wire(port, tls=tls) as silent, Wire(port, tls=tls) as asking:
        assert asking.ask(head("/-/routes")).headers["connection"] == "close"
        assert asking.is_refused() and silent.is_refused() and no_handshake.is_refused()
        # They have not answered the proxy's close, so it still has them in mind.
        with Wire(port, head("/")[:-2], tls=tls) as slow:
            assert slow.reply().status == 408
    assert "Traceback" not in instance.launcher.output()


def test_https_serves_requests_uploads_refusals_and_websockets(instance):
    options, tls = certified(instance)
    options["max_body_bytes"] = 5_000_000
    instance.start("--http-options", json.dumps(options)).deploy(APP)
    port = instance.port

    with Wire(port, head("/")) as plain:
        assert b"HTTP" not in plain.rest()
    with Wire(port, tls=tls) as wire:
        seen = wire.ask(post("/", bytes(5_000_000))).json()
        assert (seen["scheme"], seen["size"]) == ("https", 5_000_000)
        assert wire.ask(head("/big?20000000", "Connection: close")).body == bytes(20_000_000)
    assert ask(port, post("/", bytes(30_000_000)), tls=tls).status == 413
    with Wire(port, head("/held?left"), tls=tls):
        wait_until(lambda: instance.records("left"))
    wait_until(lambda: instance.records("left") == ["began", "cancelled"])

    # The threaded client reads and writes one TLS socket from two threads, and now and then hangs.
    async def echo():
        async with connect_async(f"wss://localhost:{port}/?tls", ssl=tls, proxy=None) as client:
            await client.send("hello")
            return await client.recv(), client.response.headers["x-note"]

    assert asyncio.run(echo()) == ("hello", "wss")
    assert "Traceback" not in instance.launcher.output()


@on_linux
def test_several_proxies_share_the_port_the_log_and_a_replicas_limit(instance):
    app = APP.replace("max_ongoing_requests=100", "max_ongoing_requests=2")
    instance.start("--proxies", 3, "--access-log", "access.log").deploy(app)

    def holders():
        return [
            pid
            for pid in instance.processes()
            for one in psutil.Process(pid).net_connections("tcp")
            if one.laddr.port == instance.port and one.status == psutil.CONN_ESTABLISHED
        ]

    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(instance.port, head("/held?many"))) for _ in range(60)]
        wait_until(lambda: len(holders()) == 60 and len(instance.records("many")) >= 2)
        assert (len(set(holders())), len(instance.records("many"))) == (3, 2)
        instance.open_gate("many")
        ids = {wire.reply().headers["x-request-id"] for wire in wires}
    wait_until(lambda: len(access_log(instance)) == 60)
    assert sorted(line["request_id"] for line in access_log(instance)) == sorted(ids)


@on_linux
def test_a_full_disk_refuses_changes_and_loses_logs_and_then_passes(server):
    pids, scale = server.processes(), "/api/serve/applications/default/deployments/Edge/scale"
    controller = psutil.Process(server.status()["controller_info"]["pid"])
    with limited(controller, resource.RLIMIT_FSIZE, 1):
        assert server.admin(scale, "POST", {"num_replicas": 2}).status == 507
        assert server.deployment()["target_num_replicas"] == 1
    with limited(psutil.Process(pids[1]), resource.RLIMIT_FSIZE, 1):  # The worker.
        assert [server.get(path).status for path in ("/raise?unlogged", "/")] == [500, 200]
        stays(lambda: server.processes() == pids, 0.5)
    server.get("/raise?again")
    wait_until(lambda: "/raiseagain" in server.admin("/api/serve/logs").text)
    assert server.admin(scale, "POST", {"num_replicas": 1}).status == 200
    assert server.processes() == pids


@on_linux
def test_a_node_that_has_no_descriptors_left_to_sample_cpu_with_stays_up(server):
    pids = server.processes()
    with limited(psutil.Process(pids[1]), resource.RLIMIT_NOFILE, 3):  # The worker.
        stays(lambda: server.get().status == 200, 1.2)  # It samples CPU twice a second.
    assert server.processes() == pids


@on_linux
def test_a_node_that_has_no_descriptors_left_serves_on_and_recovers(server):
    pids, scale = server.processes(), "/api/serve/applications/default/deployments/Edge/scale"
    with limited(psutil.Process(pids[1]), resource.RLIMIT_NOFILE, 3):  # The worker.
        assert server.admin(scale, "POST", {"num_replicas": 2}).status == 200
        wait_until(lambda: "Too many open files" in json.dumps([server.status(), server.events()]))
        assert server.get().status == 200
    wait_until(lambda: len(server.replicas()) == 2)
    controller = psutil.Process(server.status()["controller_info"]["pid"])
    with limited(controller, resource.RLIMIT_NOFILE, 3), Wire(server.admin_port, head("/")):
        stays(lambda: server.get().status == 200, 0.5)
    assert server.admin(scale, "POST", {"num_replicas": 1}).status == 200
    wait_until(lambda: len(server.replicas(state=None)) == 1)
    assert server.processes() == pids
