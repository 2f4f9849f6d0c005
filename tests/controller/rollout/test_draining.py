"""Replicas that leave while they are in use."""

import contextlib
import sys
import time

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.harness import is_alive, wait_until

WORK = """
@serve.deployment(num_replicas=4, max_ongoing_requests=10)
class Work:
    async def __call__(self, request):
        return await self.work(request.headers["x-request-id"])

    async def work(self, call_id):
        record("APP-calls", call_id)
        await asyncio.sleep(0.05)
        return call_id

app = Work.bind()
"""

CALLER = """
import itertools, sys

async def call(client):
    handle = serve.get_app_handle(sys.argv[1])
    for number in itertools.takewhile(lambda _: not is_open("stop"), range(10_000)):
        record("answers", await handle.work.remote(f"{client}-{number}"))

async def main():
    await asyncio.gather(*map(call, range(10)))

asyncio.run(main())
"""

ECHO = """
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute

async def echo(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)

@serve.deployment(graceful_shutdown_timeout_s=LIMIT)
@serve.ingress(Starlette(routes=[WebSocketRoute("/echo", echo)]))
class Echo:
    pass

app = Echo.bind()
"""


def test_going_from_four_replicas_to_one_and_back_runs_every_call_once(app, shared):
    app.write(WORK)
    app.deploy()
    caller = shared.spawn(shared.write("caller.py", CALLER), app.name, program=[sys.executable])
    wait_until(lambda: shared.records("answers") or caller.poll() is not None)
    scale = f"/api/serve/applications/{app.name}/deployments/Work/scale"
    with shared.traffic(10, f"/{app.name}") as traffic:
        for count in [1, 4] * 10:
            assert shared.admin(scale, "POST", {"num_replicas": count}).status == 200
            wait_until(lambda count=count: len(app.replicas(None)) == len(app.pids()) == count)
            traffic.wait_for_more()
        shared.open_gate("stop")
    assert caller.wait(30) == 0, caller.output()
    assert not traffic.failures
    answered = [outcome.request_id for outcome in traffic.outcomes] + shared.records("answers")
    assert sorted(app.records("calls")) == sorted(answered)


@contextlib.contextmanager
def socket_on_a_retired_replica(app, limit_s):
    app.write(ECHO.replace("LIMIT", str(limit_s)))
    app.deploy()
    (pid,) = app.pids()
    with connect(f"ws://127.0.0.1:{app.instance.port}/{app.name}/echo", proxy=None) as socket:
        socket.send("first")
        assert socket.recv(10) == "first"
        app.instance.cli("restart", app.name)
        yield socket
    wait_until(lambda: not is_alive(pid), 10)


def test_a_websocket_outlives_the_request_timeout_and_holds_its_retired_replica(app, shared):
    timeout = {"http_options": {"request_timeout_s": 1}, "applications": []}
    assert shared.admin("/api/serve/deploy", "POST", {"config": timeout}).status == 200
    with socket_on_a_retired_replica(app, limit_s=60) as socket:
        for number in range(10):
            time.sleep(0.2)
            socket.send(str(number))
            assert socket.recv(10) == str(number)
        assert len(app.replicas("STOPPING")) == 1


def test_a_websocket_still_open_at_the_drain_limit_gets_a_close_frame(app):
    with socket_on_a_retired_replica(app, limit_s=1) as socket:
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(20)
        assert closed.value.rcvd.code == 1012
