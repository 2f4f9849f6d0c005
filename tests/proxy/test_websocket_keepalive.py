"""The proxy pings each WebSocket, and drops a client that is gone but not one that is slow."""

import json
import struct
import threading

import pytest

from tests.proxy.test_websockets import (
    BINARY,
    CLOSE,
    PING,
    PONG,
    TEXT,
    frame,
    opened,
    read_frame,
)
from tests.support.harness import Instance, stays, wait_until
from tests.support.raw_http import APP

OPTIONS = {"ws_ping_interval_s": 0.1, "ws_ping_timeout_s": 1}
PAST_THE_TIMEOUT_S = 1.5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("keepalive")) as instance:
        instance.start("--http-options", json.dumps(OPTIONS)).deploy(APP)
        yield instance


def read_past_pings(wire):
    while True:
        opcode, data = read_frame(wire)
        if opcode != PING:
            return opcode, data


def test_an_idle_client_stays_while_it_answers_pings_and_is_then_dropped(server):
    with opened(server, "/?idle") as wire:
        wire.send(frame(PONG, b"\xff" * 8))  # Nobody asked for this one.
        for _ in range(15):
            opcode, data = read_frame(wire)
            assert opcode == PING
            wire.send(frame(PONG, data))
        assert read_past_pings(wire) == (CLOSE, struct.pack(">H", 1011) + b"keepalive ping timeout")
        assert wire.rest() == b""
        wait_until(lambda: server.records("idle") == ["0 1011 keepalive ping timeout"])


def test_a_client_that_does_not_read_a_flood_is_not_dropped(server):
    with opened(server, "/flood?flood") as wire:
        stays(lambda: len(server.records("flood")) < 1000, PAST_THE_TIMEOUT_S)
        for number in range(1000):
            assert read_past_pings(wire) == (BINARY, b"%04d" % number * 25_000)


def test_a_client_whose_ping_waits_behind_messages_in_the_socket_is_not_dropped(server):
    with opened(server, "/?behind", early=frame(TEXT, b"first")) as wire:
        assert read_past_pings(wire) == (TEXT, b"first")
        wire.send(frame(BINARY, bytes(500_000)))
        stays(lambda: not server.records("behind"), PAST_THE_TIMEOUT_S)
        assert read_past_pings(wire) == (BINARY, bytes(500_000))
        # The pong confirms that the backlog is read, so the next deadline is the usual one.
        wire.send(frame(PONG, read_frame(wire)[1]))
        wait_until(lambda: server.records("behind"), 15)


def test_a_client_whose_pong_waits_behind_messages_that_the_app_has_not_read_is_not_dropped(server):
    sent = []

    def send():
        for number in range(300):
            wire.send(frame(BINARY, bytes(100_000)))
            sent.append(number)
        wire.send(frame(CLOSE, struct.pack(">H", 1000)))

    with opened(server, "/deaf?deaf") as wire:
        sender = threading.Thread(target=send)
        sender.start()
        stays(lambda: len(sent) < 300, PAST_THE_TIMEOUT_S)
        server.open_gate("deaf")
        sender.join()
        wait_until(lambda: server.records("deaf") == ["300 1000"])
