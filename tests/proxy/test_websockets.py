"""WebSockets through the proxy: by a client library, and frame by frame."""

import struct
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.harness import wait_until
from tests.support.raw_http import APP, Wire, ask, head, proxy_of

OFFER = "Connection: keep-alive, Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Version: 13"
KEY = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="  # The example of RFC 6455.
CONTINUED, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10


@pytest.fixture(scope="module")
def server(shared):
    shared.deploy(APP)
    return shared


def client(server, target="/?any", **how):
    url = f"ws://127.0.0.1:{server.port}{target}"
    return connect(url, proxy=None, max_size=None, open_timeout=30, **how)


def frame(opcode, data=b"", fin=True, size=None):
    """Masked with zeros."""
    size = len(data) if size is None else size
    length = bytes([0x80 | size]) if size < 126 else struct.pack(">BQ", 0xFF, size)
    return bytes([fin << 7 | opcode]) + length + bytes(4) + data


def read_frame(wire):
    first, size = wire.file.read(2)
    if size > 125:
        size = int.from_bytes(wire.file.read(2 if size == 126 else 8))
    return first & 15, wire.file.read(size)


def opened(server, target="/?any", early=b""):
    wire = Wire(server.port, head(target, *OFFER, KEY) + early)
    reply = wire.reply()
    assert reply.headers["sec-websocket-accept"] == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="
    return wire


def test_text_and_bytes_of_any_size_are_echoed(server):
    with client(server, subprotocols=["a", "b"]) as socket:
        assert (socket.subprotocol, socket.response.headers["x-note"]) == ("b", "ws")
        for message in ("", "héllo ☃", b"", b"\xff\0", "é" * 3_000_000, bytes(5_000_000)):
            socket.send(message)
            assert socket.recv(30) == message


def test_fragments_are_joined_and_a_ping_between_them_is_answered(server):
    with opened(server) as wire:
        wire.send(frame(TEXT, b"a\xc3", fin=False) + frame(PING, b"hi"))
        assert read_frame(wire) == (PONG, b"hi")
        wire.send(frame(CONTINUED, fin=False) + frame(CONTINUED, b"\xa9"))
        assert read_frame(wire) == (TEXT, "aé".encode())


def test_a_message_sent_with_the_handshake_is_not_lost(server):
    with opened(server, early=frame(TEXT, b"soon")) as wire:
        assert read_frame(wire) == (TEXT, b"soon")


def test_the_app_gets_the_last_messages_and_the_clients_close_code(server):
    with opened(server, "/deaf?coded") as wire:
        wire.send(frame(TEXT, b"a") * 3 + frame(CLOSE, struct.pack(">H", 4001) + b"bye"))
        assert read_frame(wire)[0] == CLOSE
        assert wire.rest() == b""
    server.open_gate("coded")
    wait_until(lambda: server.records("coded") == ["3 4001 bye"])


def test_a_dropped_connection_is_1006_to_the_app(server):
    with opened(server, "/?dropped"):
        pass
    wait_until(lambda: server.records("dropped") == ["0 1006"])


@pytest.mark.parametrize(
    ("message", "code", "reason"),
    [
        ("close 4002 done", 4002, "done"),
        ("close 4002 " + "é" * 100, 4002, "é" * 61),
        ("close 99 invalid", 1011, ""),
        ("return", 1000, ""),
        ("raise", 1011, ""),
    ],
    ids=["coded", "long reason", "invalid code", "return", "raise"],
)
def test_the_client_gets_the_apps_close_code(server, message, code, reason):
    with client(server) as socket, pytest.raises(ConnectionClosed) as closed:
        socket.send(message)
        socket.recv(30)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (code, reason)


@pytest.mark.parametrize(
    ("path", "status", "body"),
    [("/refuse", 403, b""), ("/deny", 401, b"who?"), ("/split", 500, b"Internal Server Error")],
)
def test_a_denial_is_an_http_response(server, path, status, body):
    with pytest.raises(InvalidStatus) as denied:
        client(server, path)
    response = denied.value.response
    assert (response.status_code, response.body) == (status, body)
    assert "x-split" not in response.headers


@pytest.mark.parametrize(
    "headers",
    [OFFER, (*OFFER, "Sec-WebSocket-Key: short"), (*OFFER[:2], KEY, "Sec-WebSocket-Version: 8")],
)
def test_a_malformed_handshake_is_400(server, headers):
    assert ask(server.port, head("/", *headers)).status == 400


@pytest.mark.parametrize(
    ("name", "data", "code"),
    [
        ("unmasked", b"\x81\x01a", 1002),
        ("orphan", frame(CONTINUED, b"a"), 1002),
        ("opcode", frame(3), 1002),
        ("encoding", frame(TEXT, b"\xff") + frame(TEXT, b"after"), 1007),
        ("oversize", frame(BINARY, size=2**24 + 1), 1009),
        ("fragments", frame(BINARY, bytes(200), False) + frame(CONTINUED, size=2**24), 1009),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_oversize_message_closes_with_its_code(server, name, data, code):
    with opened(server, f"/?{name}") as wire:
        wire.send(data)
        opcode, payload = read_frame(wire)
    assert (opcode, int.from_bytes(payload[:2])) == (CLOSE, code)
    assert wait_until(lambda: server.records(name))[0].startswith(f"0 {code}")


def settled(count):
    """Its value once it has stopped rising."""
    seen = [0]
    wait_until(lambda: seen.append(count()) or 0 < seen[-1] == seen[-2], interval_s=0.5)
    return seen[-1]


def test_a_client_that_does_not_read_pauses_the_app(server):
    with opened(server, "/flood?flood") as wire:
        assert settled(lambda: len(server.records("flood"))) < 500
        for number in range(1000):
            assert read_frame(wire) == (BINARY, b"%04d" % number * 25_000)


def test_an_app_that_does_not_read_pauses_the_client(server):
    sent = []

    def send():
        for number in range(1000):
            wire.send(frame(BINARY, bytes(100_000)))
            sent.append(number)
        wire.send(frame(CLOSE, struct.pack(">H", 1000)))

    with opened(server, "/deaf?deaf") as wire:
        (sender := threading.Thread(target=send)).start()
        assert settled(lambda: len(sent)) < 500
        server.open_gate("deaf")
        sender.join()
        wait_until(lambda: server.records("deaf") == ["1000 1000"])


def test_pongs_do_not_pile_up_for_a_client_that_does_not_read(server):
    proxy = proxy_of(server)
    with opened(server, "/flood?pings") as wire:
        settled(lambda: len(server.records("pings")))
        wire.send(frame(PING, b"early") * 1000 + frame(PING, b"last"))
        settled(lambda: sum(proxy.cpu_times()))
        pongs = []
        while b"last" not in pongs:
            opcode, data = read_frame(wire)
            pongs += [data] * (opcode == PONG)
    assert len(pongs) < 1000
