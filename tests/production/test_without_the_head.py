"""A node serves with what it has, and a node that pauses keeps its replicas."""

import os
import signal

import pytest

from tests.support.harness import family, fetch, is_alive, wait_until
from tests.support.nodes import (
    controller_of,
    join,
    messages_of,
    nodes_of,
    paused,
    proxy_of,
    where,
    worker_of,
)

HANDLES = """
    @serve.deployment(ray_actor_options={"num_cpus": 1})
    def model():
        return "answer"

    @serve.deployment(ray_actor_options={"num_cpus": 1})
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            match request.url.path:
                case "/bound":
                    return await self.model.remote()
                case "/app":
                    return await serve.get_app_handle("default").inner.remote()
                case "/deployment":
                    return await serve.get_deployment_handle("model").remote()
                case "/status":
                    return serve.status().applications["default"].status
            try:
                serve.get_app_handle("defualt")
            except serve.exceptions.MiniserveError as error:
                return str(error)

        def inner(self):
            return "answer"

    app = Front.bind(model.bind())
"""


def assert_every_handle_works(port):
    for path in ("/bound", "/app", "/deployment"):
        assert fetch(port, path, timeout_s=10).text == "answer"
    assert "Did you mean 'default'?" in fetch(port, "/unknown", timeout_s=10).text


def kill_head(head):
    processes = head.processes()
    head.launcher.kill()
    wait_until(lambda: not any(map(is_alive, processes)))


def test_handles_are_first_used_and_a_proxy_restarts_after_the_head_has_died(empty_head):
    worker = join(empty_head, "b", CPU=4)
    empty_head.deploy(HANDLES)
    empty_head.cli("restart", "default")
    proxy = proxy_of(empty_head, "b")
    kill_head(empty_head)
    assert_every_handle_works(worker.port)

    os.kill(proxy, signal.SIGKILL)
    wait_until(lambda: not is_alive(proxy))
    assert_every_handle_works(worker.port)
    assert fetch(worker.port, "/-/readyz").status == 200


def test_handles_are_first_used_while_the_controller_is_paused(started):
    started.deploy(HANDLES)
    with paused(controller_of(started)):
        assert_every_handle_works(started.port)


def test_a_handler_finds_an_app_that_is_deployed_later_and_not_one_that_is_deleted(started):
    started.deploy("""
        @serve.deployment
        def names():
            try:
                return serve.get_app_handle("late").deployment_name
            except serve.exceptions.MiniserveError:
                return "none"

        app = names.bind()
    """)
    assert started.get().text == "none"
    started.deploy(where(1), "--name", "late", "--route-prefix", "/late", module="late")
    assert started.get().text == "where"
    started.cli("delete", "late")
    wait_until(lambda: started.get().text == "none")


def test_a_node_that_joins_by_a_name_that_the_head_does_not_know_can_ask_it(empty_head):
    # The resolver reads this as 127.0.0.1. To the head it is a name, as that of a Service is.
    join(empty_head, "b", "--address", f"0x7f000001:{empty_head.admin_port}", CPU=2)
    empty_head.deploy(HANDLES)
    assert empty_head.get("/status").text == "RUNNING"


@pytest.mark.parametrize("host", ["::", "0.0.0.0"])
def test_a_node_that_joins_over_ipv4_reaches_the_replicas_of_a_head_on_every_address(
    instance, host
):
    head = instance.start("--host", host)
    head.deploy(where(1))
    worker = join(head, "b")
    assert fetch(worker.port, timeout_s=10).json()["pid"] == head.pids()[0]


@pytest.mark.parametrize("has_other_room", [False, True])
def test_a_worker_that_pauses_keeps_its_replicas_and_their_requests(
    empty_head, background, has_other_room
):
    worker = join(empty_head, "b", CPU=1)
    empty_head.deploy(where(1, num_cpus=1))
    (first,) = empty_head.pids()
    if has_other_room:
        join(empty_head, "c", CPU=1)
    held = background(empty_head.get, "/?hold")
    wait_until(lambda: empty_head.records("held"))
    with empty_head.traffic(2, pause_s=0.02) as traffic:
        with paused(worker_of(worker)):
            wait_until(lambda: "node b is silent" in messages_of(empty_head))
            if has_other_room:
                wait_until(lambda: nodes_of(empty_head) == ["c"])
                wait_until(lambda: empty_head.get().json()["pid"] != first)
            traffic.wait_for_more(100)
        wait_until(lambda: [one["pid"] for one in empty_head.replicas(state=None)] == [first])
        wait_until(lambda: empty_head.pids() == [first])
    assert not traffic.failures
    empty_head.open_gate("release")
    assert held.result(30).json()["pid"] == first


def test_a_node_that_has_died_is_given_up_before_its_grace_ends(instance):
    head = instance.start("--resources", '{"CPU": 0}', "--node-grace", 600)
    worker = join(head, "b", CPU=1)
    head.deploy(where(1, num_cpus=1))
    os.kill(family(worker.pid)[1], signal.SIGKILL)
    wait_until(lambda: "node b is gone, with 1 replicas: it has died" in messages_of(head))


def test_a_remote_replica_that_is_too_busy_to_read_is_not_lost(empty_head, background):
    join(empty_head, "b", CPU=1)
    empty_head.deploy("""
        @serve.deployment(ray_actor_options={"num_cpus": 1}, max_ongoing_requests=300)
        async def busy(request):
            if "hold" in request.query_params:
                record("held")
                time.sleep(26)
            return len(await request.body())

        app = busy.bind()
    """)
    held = background(empty_head.post, "/?hold")
    wait_until(lambda: empty_head.records("held"))
    # A request's head and the start of its body are sent without credit, and so fill the socket.
    connections = [empty_head.connect() for _ in range(250)]
    for connection in connections:
        connection.sendall(b"POST / HTTP/1.1\r\ncontent-length: 60000\r\n\r\n" + bytes(60000))
    assert held.result(60).status == 200
    for connection in connections:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
