import asyncio
import json
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pydantic
import pytest

import miniserve as serve
from miniserve import schema
from miniserve.exceptions import (
    BackPressureError,
    DeploymentUnavailableError,
    RayServeException,
    ReplicaDiedError,
    RequestCancelledError,
)
from miniserve.handle import DeploymentHandle, DeploymentResponseGenerator
from miniserve.routing import payloads
from miniserve.wire import shared_memory
from miniserve.wire.link import WritableAttachment
from tests.support.harness import stays, wait_until

CALLS = """
    import contextvars, sys, threading
    import pydantic

    STEP = contextvars.ContextVar("step")

    class Shortfall(ValueError):
        def __init__(self, have, need):
            super().__init__(f"have {have}, need {need}")
            self.need = need

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    class Point(pydantic.BaseModel):
        x: int

    def holding_a_lock():
        error = KeyError("locked")
        error.lock = threading.Lock()
        return error

    ERRORS = {
        "own": lambda: Shortfall(1, 2),
        "os": lambda: open("/no/such/file"),
        "pydantic": lambda: Point(x="one"),
        "group": lambda: ExceptionGroup("both", [KeyError(1), ValueError(2)]),
        "locked": holding_a_lock,
        "unprintable": Unprintable,
        "exit": lambda: sys.exit(3),
        "stop": StopIteration,
        "cancelled": asyncio.CancelledError,
    }

    @serve.deployment(max_ongoing_requests=1, max_queued_requests=2)
    class Leaf:
        async def __call__(self, value):
            return value * 2

        def fail(self, kind):
            raise ERRORS[kind]()

        async def hold(self, name):
            record(name, "began")
            try:
                await gate(name)
            except asyncio.CancelledError:
                record(name, "cancelled")
                raise
            return name

    @serve.deployment(max_ongoing_requests=8)
    class Root:
        async def __init__(self, parts):
            self.leaf = parts["leaves"][0]
            self.warm = await self.leaf.remote(21)
            self.context = serve.get_replica_context()

        def __call__(self, *args, **kwargs):
            return args, kwargs

        def echo(self, value):
            return value

        def shutdown(self):
            return "the deployment's own"

        async def nested(self, method, *args):
            return await getattr(self.leaf, method).remote(*args)

        def nested_in_a_thread(self, method, *args):
            return getattr(self.leaf, method).remote(*args).result()

        async def blocks_the_loop(self):
            return self.leaf.remote(1).result()

        async def through(self, handle, value):
            return await handle.remote(value)

        async def by_name(self, value):
            return await serve.get_deployment_handle("Leaf").remote(value)

        def describe(self):
            one = self.context
            is_self = one.servable_object is self
            return self.warm, one.app_name, one.deployment, one.replica_tag, is_self

        def absent(self):
            return self.context.get_deployment_actor

        def lock(self):
            return threading.Lock()

        def count(self, n):
            yield from range(n)

        def where(self):
            token = STEP.set("set")
            for _ in range(20):
                yield threading.get_ident(), STEP.get()
            STEP.reset(token)

        def threads(self):
            return sum(one.name.startswith("stream") for one in threading.enumerate())

        async def count_then_fail(self, n):
            for i in range(n):
                yield i
            raise Shortfall(n, n + 1)

        async def relay(self, n):
            async for item in serve.get_app_handle("calls").options(stream=True).count.remote(n):
                yield -item

        def endless(self, name):
            try:
                while True:
                    record(name, "made")
                    yield bytes(100_000)
            finally:
                record(name, "closed")

    app = Root.bind({"leaves": [Leaf.bind()]})
"""


@pytest.fixture(scope="module")
def calls(deploy):
    return deploy("calls", CALLS)


@pytest.fixture
def root(calls, handle_of):
    return handle_of("calls")


@pytest.fixture
def leaf(root):
    return serve.get_deployment_handle("Leaf", "calls")


def test_a_call_takes_any_arguments_and_its_result_can_be_read_again(root):
    response = root.remote(1, "b", self_=3, args=[4])
    assert response.result() == response.result() == ((1, "b"), {"self_": 3, "args": [4]})
    assert root.__call__.remote().result() == ((), {})
    assert root.options(method_name="echo").options(stream=False).remote(5).result() == 5
    assert (root.deployment_name, root.app_name) == ("Root", "calls")
    assert response.request_id != root.remote().request_id


def test_a_handle_has_ray_serves_attributes(root):
    handle = serve.get_app_handle("calls")
    assert handle.is_initialized is False
    assert (handle.deployment_id.name, handle.deployment_id.app_name) == ("Root", "calls")
    assert {handle.deployment_id} == {root.deployment_id}
    assert handle.handle_id != root.handle_id

    pickled = pickle.dumps(handle)
    assert handle.remote().result() == ((), {})
    assert handle.is_initialized is True
    assert handle.handle_id == handle.echo.handle_id == handle.options(stream=True).handle_id
    assert pickle.dumps(handle) == pickled
    assert pickle.loads(pickled) == handle
    assert pickle.loads(pickled).is_initialized is False


async def test_shutting_a_handle_down_leaves_other_handles_and_its_deployment_alone(root):
    handle = serve.get_app_handle("calls")
    assert handle.shutdown() is None
    assert await handle.shutdown_async() is None
    assert await root.shutdown.remote() == "the deployment's own"


def test_a_response_says_whether_it_was_cancelled(root):
    for response in (root.remote(), root.options(stream=True).count.remote(3)):
        assert response.cancelled() is False
        response.cancel()
        assert response.cancelled() is True


def test_the_status_has_the_types_of_the_schema(root, shared):
    app = serve.status().applications["calls"]
    assert app.status is schema.ApplicationStatus.RUNNING
    assert app.deployments["Root"].status is schema.DeploymentStatus.HEALTHY
    assert app.deployments["Root"].replica_states == {schema.ReplicaState.RUNNING: 1}

    details = schema.ServeInstanceDetails(**shared.status())
    deployment = details.applications["calls"].deployments["Root"]
    assert deployment.deployment_config.max_ongoing_requests == 8
    assert [replica.pid for replica in deployment.replicas] == shared.pids("Root", "calls")
    assert json.loads(details.model_dump_json())["applications"]["calls"]["status"] == "RUNNING"


async def test_a_response_is_awaited_on_any_loop_but_never_blocks_one(root):
    response = root.echo.remote(7)
    assert await asyncio.gather(response, response, root.echo.remote(8)) == [7, 7, 8]
    with pytest.raises(RuntimeError, match="await response"):
        response.result()
    with pytest.raises(RuntimeError, match="async for"):
        next(root.options(stream=True).count.remote(1))
    with pytest.raises(RuntimeError, match="would block the running event loop"):
        await root.blocks_the_loop.remote()


def test_many_threads_share_a_handle(root):
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda i: root.echo.remote(i).result(), range(500))) == [
            *range(500)
        ]


def test_a_replica_knows_itself_and_reaches_others_from_its_constructor_on(shared, root):
    (replica,) = shared.replicas("Root", "calls")
    assert root.describe.remote().result() == (42, "calls", "Root", replica["replica_id"], True)
    with pytest.raises(AttributeError, match="miniserve has no 'get_deployment_actor'"):
        root.absent.remote().result()


def test_a_handler_that_finds_its_callee_by_name_needs_the_controller_only_once(shared, root):
    assert root.by_name.remote(4).result() == 8
    controller = shared.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGSTOP)
    try:
        assert root.by_name.remote(5).result(timeout_s=10) == 10
    finally:
        os.kill(controller, signal.SIGCONT)


def test_responses_and_handles_are_arguments(root, leaf):
    doubled = leaf.remote(leaf.remote(1))
    assert root.remote(doubled, again=doubled).result() == ((4,), {"again": 4})
    assert root.through.remote(leaf, 5).result() == 10
    assert root.echo.remote(leaf).result().remote(6).result() == 12
    with pytest.raises(ValueError, match="have 1, need 2"):
        root.echo.remote(leaf.fail.remote("own")).result()


def test_a_pickled_handle_works_in_another_process(shared, leaf):
    ended = shared.script(f"""
        import pickle
        print(pickle.loads({pickle.dumps(leaf)!r}).remote(4).result())
        print(serve.get_app_handle("calls").echo.remote("there").result())
    """)
    assert (ended.stdout.split(), ended.stderr) == (["8", "there"], "")


@pytest.mark.parametrize("via", ["nested", "nested_in_a_thread"])
def test_an_exception_keeps_its_type_fields_and_remote_traceback(calls, root, via):
    with pytest.raises(calls.Shortfall) as raised:
        getattr(root, via).remote("fail", "own").result()
    error = raised.value
    assert type(error.cause) is calls.Shortfall and error.args[0] is error.cause
    assert error.need == 2 and str(error.cause) == "have 1, need 2"
    assert str(error).count("raise ERRORS[kind]()") == 1 and f"in {via}" in str(error)
    assert "miniserve/replica" not in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("kind", "expected", "text"),
    [
        ("os", FileNotFoundError, "/no/such/file"),
        ("pydantic", pydantic.ValidationError, "valid integer"),
        ("group", ExceptionGroup, "both"),
        ("locked", KeyError, "locked"),
        ("unprintable", RayServeException, "Unprintable"),
        ("exit", RayServeException, "SystemExit"),
        ("stop", RuntimeError, "StopIteration"),
        ("cancelled", RayServeException, "CancelledError"),
    ],
)
def test_an_awkward_exception_reaches_the_caller_and_frees_the_slot(leaf, kind, expected, text):
    with pytest.raises(expected, match=text):
        leaf.fail.remote(kind).result(timeout_s=30)
    assert leaf.remote(1).result(timeout_s=30) == 2


def test_misuse_is_a_clear_error_in_the_caller(root, leaf):
    streaming = root.options(stream=True)
    for misuse, kind, text in [
        (lambda: root.echo.remote(threading.Lock()), TypeError, "Root.echo cannot be serialised"),
        (lambda: root.lock.remote().result(), TypeError, "result of lock cannot be serialised"),
        (lambda: leaf.hodl.remote().result(), RayServeException, "no method 'hodl'.*fail, hold"),
        (lambda: root.echo.remote().result(), TypeError, "missing 1 required"),
        (lambda: root.echo.remote([leaf.remote(1)]), TypeError, "await it first"),
        (lambda: root.echo.remote(streaming.count.remote(1)), TypeError, "Generator cannot be"),
        (lambda: root.count.remote(1).result(), TypeError, "stream=True"),
        (lambda: next(streaming.echo.remote(1)), TypeError, "not a generator"),
        (lambda: streaming.count.remote(1).result(), TypeError, "iterate over it"),
        (lambda: root.echo(1), TypeError, r"handle.echo.remote\(...\)"),
        (lambda: root.dispatch("echo"), TypeError, "miniserve has no 'dispatch'"),
        (lambda: root.options(session_id=1), TypeError, "session_id must be a string"),
        (lambda: serve.get_app_handle("cals"), RayServeException, "Did you mean 'calls'"),
        (lambda: serve.get_deployment_handle("Lea", "calls"), KeyError, "Did you mean 'Leaf'"),
        (lambda: serve.get_deployment_handle("Leaf"), RayServeException, "needs app_name"),
        (serve.get_replica_context, RayServeException, "only inside a deployment"),
        (
            lambda: DeploymentHandle("Gone", "calls").remote().result(timeout_s=30),
            DeploymentUnavailableError,
            "Gone",
        ),
    ]:
        with pytest.raises(kind, match=text):
            misuse()


async def test_both_kinds_of_generator_stream_to_both_kinds_of_reader(calls, root):
    streaming = root.options(stream=True)
    assert isinstance(streaming.count.remote(0), DeploymentResponseGenerator)
    assert await asyncio.to_thread(list, streaming.count.remote(300)) == [*range(300)]
    assert [item async for item in streaming.relay.remote(3)] == [0, -1, -2]
    seen = []
    with pytest.raises(calls.Shortfall):
        async for item in streaming.count_then_fail.remote(50_000):  # Several windows of credit.
            seen.append(item)
    assert seen == [*range(50_000)]


def test_a_plain_generator_keeps_its_thread_and_context_until_it_ends(root):
    for stream in [root.options(stream=True).where.remote() for _ in range(6)]:
        assert [value for _, value in set(stream)] == ["set"]
    wait_until(lambda: root.threads.remote().result() == 0, 5)


@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_an_unread_stream_pauses_and_is_closed_with_its_reader(shared, root, how):
    stream = root.options(stream=True).endless.remote(how)
    next(stream)
    stays(lambda: len(shared.records(how)) < 30, 0.3)
    if how == "cancelled":
        stream.cancel()
        with pytest.raises(RequestCancelledError):
            next(stream)
    del stream
    wait_until(lambda: shared.records(how)[-1] == "closed")
    wait_until(lambda: root.threads.remote().result() == 0, 5)


def test_a_timeout_leaves_the_call_running(shared, leaf):
    response = leaf.hold.remote("slow")
    with pytest.raises(TimeoutError):
        response.result(timeout_s=0.05)
    shared.open_gate("slow")
    assert response.result() == "slow"


@pytest.mark.parametrize("via", ["nested", "nested_in_a_thread"])
def test_cancelling_reaches_the_nested_call(shared, root, via):
    response = getattr(root, via).remote("hold", via)
    wait_until(lambda: shared.records(via))
    response.cancel()
    with pytest.raises(RequestCancelledError):
        response.result()
    wait_until(lambda: shared.records(via) == ["began", "cancelled"])
    assert "RequestCancelledError" not in shared.launcher.output()


async def test_cancelling_the_task_that_awaits_cancels_the_call(shared, leaf):
    task = asyncio.ensure_future(leaf.hold.remote("task"))
    await asyncio.sleep(0)  # The task must have begun, and `to_thread` does not always yield.
    await asyncio.to_thread(wait_until, lambda: shared.records("task"))
    task.cancel()
    await asyncio.to_thread(wait_until, lambda: shared.records("task") == ["began", "cancelled"])


def test_a_full_queue_refuses_and_a_cancelled_call_leaves_it_without_running(shared, leaf):
    first = leaf.hold.remote("first")
    wait_until(lambda: shared.records("first"))
    dropped, kept, refused = leaf.hold.remote("never"), leaf.remote(1), leaf.remote(2)
    with pytest.raises(BackPressureError) as raised:
        refused.result()
    assert "max_queued_requests is 2" in raised.value.message
    dropped.cancel()
    shared.open_gate("first")
    assert (first.result(), kept.result(), leaf.remote(3).result()) == ("first", 2, 6)
    assert shared.records("never") == []


def test_large_arrays_travel_outside_the_pickle_and_arrive_writable(root, leaf):
    array = np.arange(2_000_000, dtype=np.float32).reshape(1000, -1)
    pickled, blob = payloads.pack({"x": array})
    assert len(pickled) < 1000 and type(blob) is WritableAttachment
    assert len(blob.data) == array.nbytes
    received = bytearray(blob.data)
    assert np.shares_memory(payloads.unpack((pickled, received))["x"], np.frombuffer(received))

    for sent in (array, array.T, array[::2, ::3], array[:1, :3], array[:0]):
        back = root.echo.remote(leaf.remote(sent)).result()
        assert np.array_equal(back, sent * 2) and back.flags.writeable
    response = root.echo.remote(array)
    array[:] = 0  # The call has the values of the moment at which it was made.
    assert response.result()[-1, -1] == 1_999_999


@pytest.mark.parametrize("length", [10_000, 9_000_000], ids=["shared memory", "socket"])
def test_a_handler_may_reuse_the_array_that_it_returned(deploy, handle_of, length):
    name = f"reusing{length}"
    source = f"""
        import numpy as np

        @serve.deployment
        class Reusing:
            def __init__(self):
                self.output = np.zeros({length})
                self.all_have_come = asyncio.Barrier(3)

            async def __call__(self, number):
                await self.all_have_come.wait()
                self.output[:] = number
                return self.output

        app = Reusing.bind()
        """
    deploy(name, source)
    handle = handle_of(name)
    for _ in range(3):  # The first large result is what sets up the shared memory.
        responses = [handle.remote(number) for number in range(3)]
        for number, response in enumerate(responses):
            assert (response.result() == number).all()


@pytest.mark.skipif(not shared_memory.IS_AVAILABLE, reason="needs memfd_create")
def test_large_values_go_through_shared_memory_which_a_killed_replica_does_not_leak(
    deploy, handle_of
):
    def mapped_segments(pid):
        """The inode of each, by whether the process writes to it."""
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        fields = [line.split() for line in lines if "miniserve-link" in line]
        return {(each[4], "w" in each[1]) for each in fields}

    deploy(
        "sharing",
        """
        @serve.deployment
        def sharing(value):
            return os.getpid(), value

        app = sharing.bind()
        """,
    )
    handle = handle_of("sharing")
    received = []
    for number in range(4):
        pid, array = handle.remote(np.full(500_000, number)).result()
        received.append(array)
    assert [set(array) for array in received] == [{0}, {1}, {2}, {3}]
    ours = {(inode, not is_written) for inode, is_written in mapped_segments(pid)}
    assert len(ours) == 2 and ours <= mapped_segments("self")

    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: ours.isdisjoint(mapped_segments("self")))


def test_a_call_that_a_dying_replica_held_fails_and_the_next_finds_its_successor(
    shared,
    deploy,
    handle_of,
):
    deploy(
        "mortal",
        """
        @serve.deployment
        def mortal(dies):
            record("mortal")
            return os._exit(1) if dies else os.getpid()

        app = mortal.bind()
        """,
    )
    handle = handle_of("mortal")
    before = handle.remote(False).result()
    with pytest.raises(ReplicaDiedError):
        handle.remote(True).result()
    assert handle.remote(False).result() != before
    assert len(shared.records("mortal")) == 3


def test_a_dead_callers_calls_stop_counting_as_load(shared, deploy):
    deploy(
        "held",
        """
        scaling = dict(max_replicas=4, target_ongoing_requests=2)
        scaling |= dict(upscale_delay_s=0.2, downscale_delay_s=1)

        @serve.deployment(autoscaling_config=scaling)
        async def held():
            await asyncio.sleep(600)

        app = held.bind()
        """,
    )
    code = "import miniserve as s; h = s.get_app_handle('held'); "
    code += "[one.result() for one in [h.remote() for _ in range(8)]]"
    caller = shared.spawn("-c", code, program=[sys.executable])
    wait_until(lambda: len(shared.replicas(app="held")) == 4)
    caller.kill()
    wait_until(lambda: len(shared.replicas(app="held", state=None)) == 1, 15)
