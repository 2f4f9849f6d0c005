import asyncio
import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import websockets

import miniserve as serve
from miniserve.exceptions import ConfigError
from tests.support.harness import Instance, is_alive, stays, wait_until

FAKE = [sys.executable, str(Path(__file__).with_name("fake_engine.py")), "{port}"]


def app_of(command, options=""):
    return f"app = serve.command({command!r}, name='Engine', {options}).bind()"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("served")) as instance:
        yield instance.serve(app_of([*FAKE, "$(one); two"]), "--route-prefix", "/engine")


@contextlib.contextmanager
def opened(instance, path):
    with socket.create_connection(("127.0.0.1", instance.port)) as connection:
        connection.sendall(f"GET {path} HTTP/1.1\r\nhost: a\r\n\r\n".encode())
        yield connection


def read_until(connection, text):
    received = b""
    while text not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece


def test_a_request_reaches_the_engine_as_it_was_sent_below_the_prefix(served):
    headers = {"x-mine": "1", "connection": "x-hop", "x-hop": "1", "x-forwarded-for": "forged"}
    reply = served.get(
        "/engine/a%2Fb/../c?x=%20&y", method="PUT", body="hé".encode(), headers=headers
    )
    seen = reply.json()
    assert (seen["method"], seen["target"], seen["size"]) == ("PUT", "/a%2Fb/../c?x=%20&y", 3)
    assert seen["name"] == "$(one); two"
    assert {"x-hop", "content-type", "user-agent"}.isdisjoint(seen["headers"])
    assert seen["headers"]["x-forwarded-for"] == "127.0.0.1"
    assert (seen["headers"]["x-mine"], seen["headers"]["x-forwarded-prefix"]) == ("1", "/engine")
    assert reply.headers.get_all("set-cookie") == ["a=1", "b=2"]
    assert len(reply.headers.get_all("date")) == 1
    assert served.get("/engine").json()["target"] == "/"
    assert served.get("/engine/?status=418").status == 418
    assert served.get("/engine/", method="HEAD").status == 200
    assert served.post("/engine/", bytes(20_000_000)).json()["size"] == 20_000_000


def test_its_output_is_in_the_logs(served):
    assert "has loaded its weights" in served.cli("logs", "Engine").stdout


def test_a_stream_is_passed_on_at_once_and_ends_upstream_when_its_client_leaves(served):
    with opened(served, "/engine/?until=never") as connection:
        read_until(connection, b"first")
    wait_until(lambda: served.records("closed") == ["never"])


def test_a_client_that_does_not_read_holds_the_engine_back(served):
    with opened(served, "/engine/flood"):
        wait_until(lambda: served.records("flooded"))
        stays(lambda: len(served.records("flooded")) < 60, 1.5)


async def test_a_websocket_passes_messages_and_close_codes_both_ways(served):
    url = f"ws://127.0.0.1:{served.port}/engine"
    async with websockets.connect(f"{url}/socket", subprotocols=["chat"], max_size=None) as client:
        assert client.subprotocol == "chat"
        for message in ("é", bytes(3_000_000)):
            await client.send(message)
            assert await client.recv() == message
        await client.close(4002)
    await asyncio.to_thread(wait_until, lambda: served.records("socket") == ["4002"])

    async with websockets.connect(f"{url}/socket") as client:
        await client.send("bye")
        await client.wait_closed()
        assert (client.close_code, client.close_reason) == (4001, "asked to")
    with pytest.raises(websockets.InvalidStatus, match="401"):
        await websockets.connect(f"{url}/?status=401")


def test_another_deployment_calls_it_through_a_handle(started):
    started.open_gate("open")
    printed = started.script(f"""
        @serve.deployment
        class Caller:
            def __init__(self, engine):
                self.engine = engine

            async def __call__(self):
                response = await self.engine.request.remote("POST", "/a", json=[1])
                pieces = self.engine.options(stream=True).stream.remote("GET", "/?until=open")
                return response.status_code, response.json()["body"], [one async for one in pieces]

        print(serve.run(Caller.bind(serve.command({[*FAKE, "x"]!r}).bind())).remote().result())
    """).stdout
    assert "(200, '[1]', [b'data: " in printed
    assert "[DONE]" in printed


def test_its_death_is_the_replicas_and_a_killed_replica_takes_it_along(instance):
    instance.serve(app_of([*FAKE, "x"]))
    (replica,) = instance.pids()
    os.kill(instance.get().json()["pid"], signal.SIGKILL)
    (successor,) = wait_until(lambda: set(instance.pids()) - {replica})
    assert "was killed by signal 9" in instance.cli("logs").stdout

    engine = instance.get().json()["pid"]
    os.kill(successor, signal.SIGKILL)
    wait_until(lambda: not is_alive(engine))


def test_it_gets_sigterm_only_after_the_drain(instance):
    instance.serve(app_of([*FAKE, "x"]))
    with opened(instance, "/?until=end") as connection:
        read_until(connection, b"first")
        instance.launcher.terminate()
        stays(lambda: not instance.records("terminated"), 1)
        instance.open_gate("end")
        read_until(connection, b"[DONE]")
    assert instance.launcher.wait(30) == 0
    assert instance.records("terminated") == ["x"]


@pytest.mark.parametrize(
    ("command", "causes"),
    [
        (["no-such-engine", "{port}"], ["'no-such-engine' cannot be run: No such file"]),
        (
            [sys.executable, "-c", "print('loading'); exit('out of memory')", "{port}"],
            ["exited with code 1 while starting", "loading", "out of memory"],
        ),
        ([*FAKE, "x"], ["was not healthy within", "GET /health on port", "loaded its weights"]),
    ],
    ids=["missing", "exits", "never-healthy"],
)
def test_an_engine_that_cannot_start_says_why(started, command, causes):
    started.open_gate("sick")
    done = started.deploy(app_of(command, "progress_deadline_s=10"), code=1)
    for cause in causes:
        assert cause in done.stderr


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("engine --port {port}", {}, "takes a list"),
        ([], {}, "takes a list"),
        (["engine"], {}, 'needs "{port}"'),
        (["engine", "{port}"], {"health_path": "health"}, "should begin with '/'"),
        (["engine", "{port}"], {"warm_start": "model"}, "is not forked"),
    ],
)
def test_a_wrong_command_is_refused_at_once(command, options, cause):
    with pytest.raises(ConfigError, match=cause):
        serve.command(command, **options)
