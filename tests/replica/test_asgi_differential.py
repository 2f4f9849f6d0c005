"""The same ASGI programs under uvicorn and under miniserve: what the app sees, and the client.

`test_disconnects.py` has the cases in which the two differ by design.
"""

import contextlib
import http.client
import json
import socket
import sys
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.harness import Instance, fetch, wait_until

PROGRAMS = Path(__file__).with_name("asgi_programs.py")
HANDSHAKE = (
    "connection: upgrade",
    "upgrade: websocket",
    "sec-websocket-version: 13",
    "sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==",
)
UVICORN = """
import socket, sys, uvicorn
config = uvicorn.Config("asgi_programs:asgi", root_path="/gate", access_log=False)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


class Server:
    def __init__(self, port):
        self.port = port

    def notes(self, name, count=0):
        """The app's notes of this name, once there are at least `count`."""
        wait_until(lambda: len(fetch(self.port, f"/notes?{name}").json()) >= count)
        return fetch(self.port, f"/notes?{name}").json()

    def wait_for(self, name, note):
        wait_until(lambda: note in self.notes(name))

    def open_gate(self, name):
        fetch(self.port, f"/open?{name}")

    @contextlib.contextmanager
    def request(self, line, *headers, body=b""):
        with socket.create_connection(("127.0.0.1", self.port), 30) as client:
            head = "\r\n".join([line, "host: a", *headers, "\r\n"])
            client.sendall(head.encode("latin-1") + body)
            yield client

    def socket(self, target, **how):
        return connect(f"ws://127.0.0.1:{self.port}{target}", proxy=None, open_timeout=30, **how)


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """Runs a scenario against each server. Asserts that the results are equal, and returns one."""
    with (
        Instance(tmp_path_factory.mktemp("asgi")) as instance,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        (instance.folder / PROGRAMS.name).write_text(PROGRAMS.read_text())
        fd = listener.fileno()
        instance.spawn("-c", UVICORN, fd, program=[sys.executable], pass_fds=[fd])
        instance.start("--http-options", json.dumps({"root_path": "/gate"}))
        instance.cli("deploy", "asgi_programs:app")

        def compare(scenario):
            expected = scenario(Server(listener.getsockname()[1]))
            assert scenario(Server(instance.port)) == expected
            return expected

        yield compare


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    try:
        return response.status, response.read()
    except http.client.IncompleteRead as error:
        return response.status, error.partial, "incomplete"


def converse(server, target, **how):
    """All that a client sees of a WebSocket on which it sends nothing."""
    try:
        with server.socket(target, **how) as client:
            seen = [client.subprotocol, client.response.headers.get("x-why")]
            while True:
                seen.append(client.recv(30))
    except InvalidStatus as error:
        response = error.response
        return response.status_code, response.headers.get("x-why"), bytes(response.body)
    except ConnectionClosed as error:
        return [*seen, error.rcvd.code, error.rcvd.reason]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("plain", "GET /raw/describe?plain HTTP/1.1"),
        ("old", "DELETE /raw/describe?old HTTP/1.0"),
        ("a=%20&b=?", "GET /raw/%C3%A9%20%2F%FF//../;x/describe?a=%20&b=? HTTP/1.1"),
        ("absolute", "GET http://b/raw/describe?absolute HTTP/1.1"),
    ],
)
def test_a_requests_scope(compare, name, line):
    def scenario(server):
        with server.request(line, "X-Own: é ", "x-own: 2", "X-Own-Empty:") as client:
            return read_response(client), server.notes(name, 3)

    _, notes = compare(scenario)
    assert notes[0]["state"] == "{'pool': 'open'}"


def test_a_websockets_scope_and_the_lifespans(compare):
    def scenario(server):
        how = {"subprotocols": ["a", "b"], "additional_headers": {"x-own": "1"}}
        seen = converse(server, "/raw/%C3%A9/describe?socket", **how)
        return seen, server.notes("socket", 3), server.notes("lifespan", 1)

    assert compare(scenario)[0] == ["b", "ok", 1000, ""]


@pytest.mark.parametrize(
    ("program", "note_count"),
    [
        ("receive_after_response", 4),
        ("wait_during_response", 3),
        ("body_first", 3),
        ("start_twice", 3),
        ("body_after_end", 4),
        ("wrong_types", 6),
        ("no_response", 1),
        ("unfinished", 2),
        ("raises_early", 1),
        ("raises_late", 2),
        ("raises_after_end", 2),
    ],
)
def test_the_order_of_http_messages_and_its_misuse(compare, program, note_count):
    def scenario(server):
        with server.request(f"GET /raw/{program}?{program} HTTP/1.1") as client:
            return read_response(client), server.notes(program, note_count)

    compare(scenario)


@pytest.mark.parametrize(
    ("path", "note_count"),
    [
        ("raw/left_before_response", 7),
        ("raw/left_in_stream", 7),
        ("api/race", 2),
        ("wrapped/race", 2),
        ("api/answers_late", 2),
        ("wrapped/answers_late", 2),
    ],
)
def test_an_app_that_waits_in_receive_learns_that_its_client_has_left(compare, path, note_count):
    def scenario(server):
        with server.request(f"GET /{path}?{path} HTTP/1.1"):
            server.wait_for(path, "ready")
        return server.notes(path, note_count)

    compare(scenario)


@pytest.mark.parametrize("path", ["raw/left_in_upload", "api/upload", "wrapped/upload"])
def test_a_client_leaves_in_its_upload(compare, path):
    def scenario(server):
        line = f"POST /{path}?{path} HTTP/1.1"
        with server.request(line, "content-length: 900000", body=bytes(1000)):
            server.wait_for(path, "ready")
        return server.notes(path, 3 if path.startswith("raw") else 2)

    compare(scenario)


@pytest.mark.parametrize(
    "path",
    [
        *(f"api/{route}" for route in ("whole", "large", "file", "quiet", "flood", "poll")),
        *(f"wrapped/{route}" for route in ("whole", "large", "file", "quiet", "flood")),
    ],
)
def test_a_background_task_runs_to_its_end_after_the_client_has_left(compare, path):
    def scenario(server):
        with server.request(f"GET /{path}?{path} HTTP/1.1") as client:
            server.wait_for(path, "ready")
            if path != "api/poll":
                assert client.recv(100).startswith(b"HTTP/1.1 200")
        server.wait_for(path, "background began")
        server.open_gate(path)
        server.wait_for(path, "background ended")
        return server.notes(path)

    compare(scenario)


@pytest.mark.parametrize(
    ("program", "note_count"),
    [
        ("socket_misuse", 9),
        ("socket_refused", 3),
        ("socket_denied", 5),
        ("socket_ignored", 1),
        ("socket_closed_by_app", 6),
    ],
)
def test_a_websocket_that_the_app_ends(compare, program, note_count):
    def scenario(server):
        return converse(server, f"/raw/{program}?{program}"), server.notes(program, note_count)

    compare(scenario)


def test_a_websocket_that_the_client_closes(compare):
    def scenario(server):
        with server.socket("/raw/socket_closed_by_client?closes") as client:
            assert client.ping().wait(30)
            client.send("last")
            client.close(4002, "bye")
        return server.notes("closes", 5)

    assert compare(scenario)[-2:] == [["websocket.disconnect", 4002, "bye"], "OSError"]


def test_a_client_leaves_before_its_websocket_is_accepted(compare):
    def scenario(server):
        with server.request("GET /raw/socket_left_in_handshake?early HTTP/1.1", *HANDSHAKE):
            server.wait_for("early", "ready")
        return server.notes("early", 4)

    assert compare(scenario)[-2:] == [["websocket.disconnect", 1006, None], "OSError"]


@pytest.mark.parametrize("name", ["listening", "deaf", "returned"])
def test_a_broadcast_to_a_closed_websocket_raises_websocket_disconnect(compare, name):
    def scenario(server):
        with server.request(f"GET /api/room?{name} HTTP/1.1", *HANDSHAKE):
            server.wait_for(name, "ready")
        reply = fetch(server.port, "/api/broadcast")
        server.open_gate(name)
        return reply.status, reply.text

    assert compare(scenario) == (200, "1006")
