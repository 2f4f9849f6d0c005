"""Unlike uvicorn, miniserve cancels a handler whose client has left. That and ASGI's disconnect."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import stays, wait_until

# One slot, so a request that is answered shows that the slot was free.
SOURCE = """
    from starlette.background import BackgroundTask
    from starlette.responses import Response, StreamingResponse

    tasks = []

    async def listen(request, name):
        while (await request.receive())["type"] != "http.disconnect":
            pass
        record(name, "told")

    @serve.deployment
    async def callee(name):
        try:
            record(name, "ready")
            await asyncio.sleep(600)
        finally:
            record(name, "callee cancelled")

    @serve.deployment(max_ongoing_requests=1)
    class Narrow:
        def __init__(self, callee):
            self.callee = callee

        async def __call__(self, request):
            name = request.url.path.rpartition("/")[2]
            return await getattr(self, name)(request, name)

        async def free(self, request, name):
            return "free"

        async def ignores(self, request, name):
            tasks.append(asyncio.create_task(listen(request, name)))
            await self.callee.remote(name)

        async def spins(self, request, name):
            record(name, "ready")
            while True:
                await request.receive()

        async def floods(self, request, name):
            async def chunks():
                record(name, "ready")
                while True:
                    yield b"more"

            tasks.append(asyncio.create_task(listen(request, name)))
            return chunks()

        async def returns(self, request, name):
            tasks.append(asyncio.create_task(listen(request, name)))
            await asyncio.sleep(0)
            return {}

        async def uploads(self, request, name):
            record(name, "ready")
            await request.body()

        async def echoes(self, request, name):
            return StreamingResponse(request.stream())

        async def cut(self, request, name):
            async def chunks():
                try:
                    record(name, "ready")
                    yield "one"
                    await asyncio.sleep(600)
                finally:
                    await asyncio.sleep(0.01)
                    record(name, "cleaned up")

            return StreamingResponse(chunks(), background=BackgroundTask(self.after, name))

        async def listens(self, request, name):
            # As sse-starlette's response does, this stops its stream itself.
            async def stream(send):
                await send({"type": "http.response.start", "status": 200})
                record(name, "ready")
                await asyncio.sleep(600)

            class Listening(Response):
                async def __call__(_, scope, receive, send):
                    sender = asyncio.create_task(stream(send))
                    await listen(request, name)
                    sender.cancel()
                    await self.after(name)

            return Listening()

        async def after(self, name):
            record(name, "background began")
            await gate(name)
            record(name, "background ended")

    app = Narrow.bind(callee.bind())
"""


@pytest.fixture(scope="module", autouse=True)
def narrow(shared):
    shared.deploy(SOURCE)


def visit_and_leave(shared, name, declared_bytes=0):
    head = f"POST /{name} HTTP/1.1\r\nhost: a\r\ncontent-length: {declared_bytes}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", shared.port), 30) as client:
        client.sendall(head.encode())
        wait_until(lambda: "ready" in shared.records(name))


def test_a_handler_that_ignores_the_disconnect_is_cancelled_with_its_calls(shared):
    visit_and_leave(shared, "ignores")
    wait_until(lambda: shared.records("ignores") == ["ready", "told", "callee cancelled"])
    assert shared.get("/free").text == "free"


@pytest.mark.parametrize("name", ["spins", "floods"])
def test_a_loop_that_ignores_the_disconnect_does_not_block_the_replica(shared, name):
    visit_and_leave(shared, name)
    assert shared.get("/free").text == "free"


def test_a_task_that_still_waits_in_receive_is_told_when_the_handler_returns(shared):
    assert shared.get("/returns").json() == {}
    wait_until(lambda: shared.records("returns") == ["told"])


def test_an_upload_that_its_client_abandons_is_no_error_of_the_handler(shared):
    visit_and_leave(shared, "uploads", declared_bytes=900_000)
    assert shared.get("/free").text == "free"
    stays(lambda: "The handler raised" not in shared.launcher.output(), 0.2)


def test_a_streamed_response_can_read_the_requests_body(shared):
    body = bytes(range(250)) * 1000
    assert shared.post("/echoes", body).body == body


@pytest.mark.parametrize(("name", "first"), [("cut", "cleaned up"), ("listens", "told")])
def test_a_cut_streams_background_task_holds_its_slot_until_it_ends(shared, name, first):
    visit_and_leave(shared, name)
    wait_until(lambda: "background began" in shared.records(name))
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(shared.get, "/free")
        try:
            stays(lambda: not reply.done(), 1.3)  # Longer than the grace period.
        finally:
            shared.open_gate(name)
    assert reply.result().text == "free"
    assert shared.records(name) == ["ready", first, "background began", "background ended"]
