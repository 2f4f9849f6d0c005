"""Stacks and timings of each way in which a handler can wait."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from tests.support.harness import Instance, wait_until

APP = """
    import ctypes
    from starlette.responses import StreamingResponse

    @serve.deployment(max_ongoing_requests=1)
    class Single:
        async def __call__(self):
            await asyncio.sleep(0.3)

    @serve.deployment(max_ongoing_requests=20)
    class Waiter:
        def __init__(self, single):
            self.single = single

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=30)
        async def batched(self, gates):
            await gate(gates[0])  # in a batch
            return gates

        async def chunks(self):
            yield "first"
            await gate("never")  # in a stream

        async def __call__(self, request):
            match request.url.path:
                case "/task":
                    await asyncio.Event().wait()  # in a task
                case "/thread":
                    await asyncio.to_thread(wait_for_gate, "thread")
                case "/stream":
                    return StreamingResponse(self.chunks())
                case "/batch":
                    await self.batched(request.query_params["gate"])
                case "/gil":
                    record("gil")
                    ctypes.PyDLL(None).sleep(4)
                case "/twice":
                    await asyncio.gather(self.single.remote(), self.single.remote())

    app = Waiter.bind(Single.bind())
"""


@pytest.fixture(scope="module")
def waiter(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("waiter")) as instance:
        yield instance.serve(APP, "--access-log", "access.jsonl", "--access-log-inner")


@contextlib.contextmanager
def sent(instance, path, request_id):
    with socket.create_connection(("127.0.0.1", instance.port)) as connection:
        head = f"GET {path} HTTP/1.1\r\nhost: a\r\nx-request-id: {request_id}\r\n\r\n"
        connection.sendall(head.encode())
        yield connection


def stacks_with(instance, *texts):
    def read():
        (replica,) = instance.admin("/api/serve/stacks?deployment=Waiter").json()
        return all(text in replica["stacks"] for text in texts) and replica["stacks"]

    return wait_until(read)


def steps_of(instance, request_id):
    path = f"/api/serve/slowest?request={request_id}"
    return wait_until(lambda: instance.admin(path).json())[0]["steps"]


def test_waiting_calls_are_told_from_running_ones(waiter):
    waiter.get("/twice", headers={"x-request-id": "twice"})
    outer, first, second = steps_of(waiter, "twice")
    assert min(first["run_s"], second["run_s"]) >= 0.29
    assert second["wait_s"] >= 0.25 > first["wait_s"] - second["wait_s"]
    assert outer["own_s"] <= outer["run_s"] - 0.58


def test_tasks_with_the_same_stack_are_listed_together(waiter):
    with sent(waiter, "/task", "one"), sent(waiter, "/task", "two"):
        stacks = stacks_with(waiter, "the task of request one", "the task of request two")
    assert stacks.count("# in a task") == 1


def test_a_thread_is_named_by_its_request(waiter):
    with sent(waiter, "/thread", "threaded"):
        assert "in wait_for_gate" in stacks_with(waiter, "the thread of request threaded")
        waiter.open_gate("thread")


def test_a_stream_is_followed_into_its_generator(waiter):
    with sent(waiter, "/stream", "streamed"):
        assert "request streamed" in stacks_with(waiter, "# in a stream")


def test_a_batch_names_its_requests_and_is_a_step_of_each(waiter):
    with sent(waiter, "/batch?gate=b", "left"), sent(waiter, "/batch?gate=b", "right") as last:
        stacks = stacks_with(waiter, "# in a batch")
        assert "requests left right" in stacks or "requests right left" in stacks
        waiter.open_gate("b")
        assert last.recv(100).startswith(b"HTTP/1.1 200")

    def logged():
        lines = (waiter.folder / "access.jsonl").read_text().splitlines()
        entries = [entry for entry in map(json.loads, lines) if entry["request_id"] == "right"]
        return len(entries) == 2 and entries

    batch, request = sorted(wait_until(logged), key=lambda entry: "kind" not in entry)
    assert (batch["kind"], batch["name"], batch["batch_size"]) == ("batch", "Waiter.batched", 2)
    assert batch["deployment"] == request["deployment"] == "Waiter"
    assert request["timestamp"] - 0.05 < batch["timestamp"]


def test_threads_are_shown_while_native_code_holds_the_gil(waiter):
    with sent(waiter, "/gil", "native") as connection:
        wait_until(lambda: waiter.records("gil"))
        stacks = stacks_with(waiter, "Native code holds the GIL")
        assert "main.py" in stacks
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_a_replica_gives_its_stacks_only_for_the_token(waiter):
    folder = Path(json.loads((waiter.home / "instance.json").read_text())["socket"]).parent

    def answer_to(token):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(folder / f"{waiter.pids()[0]}.stacks"))
            connection.sendall(token.encode())
            return connection.recv(100)

    assert not answer_to("x" * len(waiter.token))
    assert answer_to(waiter.token)
