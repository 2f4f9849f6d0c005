"""A planned stop fails no request."""

import http.client
import os
import signal

import pytest

from tests.support.harness import fetch, is_alive, stays, wait_until
from tests.support.nodes import (
    controller_of,
    join,
    messages_of,
    nodes_of,
    proxy_of,
    signal_all,
    terminate_everything,
    where,
)

COMPOSED = """
    @serve.deployment(ray_actor_options={{"num_cpus": {cpus}}})
    class Model:
        def __call__(self):
            return "answer"

        def __del__(self):
            record("deleted", "Model")

    @serve.deployment(ray_actor_options={{"num_cpus": {cpus}}})
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            if "hold" in request.query_params:
                record("held")
                await gate("release")
            return await self.model.remote()

        def __del__(self):
            record("deleted", "Front")

    app = Front.bind(Model.bind())
"""
CALLS_OTHER_APP = """
    @serve.deployment(ray_actor_options={{"num_cpus": {cpus}}})
    async def caller(request):
        record("held")
        await gate("release")
        return await serve.get_app_handle("other").remote()

    app = caller.bind()
"""
OTHER_APP = """
    @serve.deployment({options})
    def other():
        return "answer"

    app = other.bind()
"""


def hold(background, head, port=None):
    reply = background(fetch, port or head.port, "/?hold")
    wait_until(lambda: head.records("held"))
    return reply


def is_draining(port):
    try:
        return fetch(port, "/-/healthz").status == 503
    except ConnectionError:
        return True


def release_after(head, reply, seconds):
    stays(lambda: not reply.done(), seconds)
    head.open_gate("release")
    assert reply.result(30).status == 200, reply.result().text


@pytest.mark.parametrize("command", ["start", "run"])
def test_sigterm_to_every_process_drains_in_order(instance, background, command):
    if command == "run":
        instance.serve(COMPOSED.format(cpus=0))
    else:
        instance.start().deploy(COMPOSED.format(cpus=0))
    reply = hold(background, instance)
    terminate_everything(instance.launcher)
    instance.launcher.terminate()  # As a wrapper would, which has got the signal too.
    release_after(instance, reply, 1)
    assert instance.launcher.wait(30) == 0
    assert instance.records("deleted") == ["Front", "Model"]


def test_sigterm_to_every_process_of_every_node_drains_in_order(empty_head, background):
    worker = join(empty_head, "b", CPU=2)
    empty_head.deploy(COMPOSED.format(cpus=1))
    reply = hold(background, empty_head)
    terminate_everything(empty_head.launcher, worker)
    release_after(empty_head, reply, 1)
    assert [empty_head.launcher.wait(30), worker.wait(30)] == [0, 0]
    assert empty_head.records("deleted") == ["Front", "Model"]


def test_a_process_that_alone_gets_sigterm_is_replaced_and_fails_no_request(started, background):
    started.deploy(COMPOSED.format(cpus=0))
    reply = hold(background, started)
    replica, proxy, controller = started.pids()[0], proxy_of(started), controller_of(started)
    signal_all([replica, proxy, controller], signal.SIGTERM)
    wait_until(lambda: controller_of(started) != controller)
    wait_until(lambda: started.pids() not in ([], [replica]))
    wait_until(lambda: len(started.status()["proxies"]["head"]["pids"]) == 2)
    assert started.get().text == "answer"
    release_after(started, reply, 0)
    wait_until(lambda: not is_alive(replica) and not is_alive(proxy))
    assert started.records("deleted") == ["Front"]
    wait_until(lambda: "The proxy got SIGTERM" in messages_of(started))


def test_a_replicas_own_children_still_end_on_sigterm(instance):
    instance.serve("""
        import multiprocessing, subprocess

        @serve.deployment
        def children():
            forks = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
                     for _ in range(10)]
            for fork in forks:
                fork.start()
                fork.terminate()
                fork.join(10)
            program = subprocess.Popen(["sleep", "60"])
            program.terminate()
            return sorted({program.wait(10), *(fork.exitcode for fork in forks)})

        app = children.bind()
    """)
    assert instance.get().json() == [-signal.SIGTERM]


@pytest.mark.parametrize("options", ["", "autoscaling_config={'min_replicas': 0}"])
def test_a_request_may_call_another_app_while_the_instance_drains(started, background, options):
    started.deploy(
        OTHER_APP.format(options=options), "--name", "other", "--route-prefix", "/o", module="other"
    )
    started.deploy(CALLS_OTHER_APP.format(cpus=0))
    reply = hold(background, started)
    started.launcher.terminate()
    wait_until(lambda: is_draining(started.port))
    release_after(started, reply, 1)
    assert reply.result().text == "answer"
    assert started.launcher.wait(30) == 0


def test_a_node_without_a_successor_stops_callees_last(empty_head, background):
    worker = join(empty_head, "b", CPU=2)
    other = OTHER_APP.format(options="ray_actor_options={'num_cpus': 1}")
    empty_head.deploy(other, "--name", "other", "--route-prefix", "/o", module="other")
    empty_head.deploy(CALLS_OTHER_APP.format(cpus=1))
    reply = hold(background, empty_head)
    worker.terminate()
    release_after(empty_head, reply, 1.5)
    assert worker.wait(30) == 0


def test_a_node_that_has_lost_the_head_stops_callees_last(empty_head, background):
    worker = join(empty_head, "b", CPU=2)
    empty_head.deploy(COMPOSED.format(cpus=1))
    reply = hold(background, empty_head, worker.port)
    empty_head.launcher.kill()
    worker.terminate()
    release_after(empty_head, reply, 4)
    assert worker.wait(30) == 0
    assert empty_head.records("deleted") == ["Front", "Model"]


def test_a_leaving_proxy_finishes_a_long_request_to_another_node(started, background):
    started.deploy(where(1))
    worker = join(started, "b")
    reply = hold(background, started, worker.port)
    worker.terminate()
    release_after(started, reply, 12)
    assert worker.wait(30) == 0


def test_a_leaving_proxy_gives_up_at_the_deployments_timeout_and_says_so(started, background):
    started.deploy(where(1, "graceful_shutdown_timeout_s=1"))
    worker = join(started, "b")
    reply = hold(background, started, worker.port)
    worker.terminate()
    assert worker.wait(15) == 0
    assert reply.result().status == 502
    assert "The proxy has stopped" in reply.result().text


def test_a_draining_proxy_tells_a_client_to_close_its_connection(started):
    started.deploy(where(1))
    worker = join(started, "b")
    connection = http.client.HTTPConnection("127.0.0.1", worker.port)
    connection.request("GET", "/")
    connection.getresponse().read()
    worker.terminate()

    def is_told_to_close():
        connection.request("GET", "/")
        response = connection.getresponse()
        assert (response.status, bool(response.read())) == (200, True)
        return response.will_close

    wait_until(is_told_to_close, interval_s=0.1)


def test_an_idle_node_is_not_removed_under_its_proxys_request(instance, background):
    instance.write(
        "cluster.yaml",
        "idle_timeout_s: 1\nnode_types: {small: {resources: {CPU: 1}, max_nodes: 1}}",
    )
    head = instance.start("--cluster", "cluster.yaml", "--resources", '{"CPU": 1}')
    head.deploy(where(1, "graceful_shutdown_timeout_s=1"))
    head.deploy(where(1), "--name", "other", "--route-prefix", "/o", module="other")
    reply = hold(background, head, head.status()["proxies"]["small-1"]["port"])
    head.cli("delete", "other")
    wait_until(lambda: head.status()["nodes"]["small-1"]["status"] == "DRAINING")
    release_after(head, reply, 3)
    wait_until(lambda: "small-1" not in head.status()["nodes"])


def test_a_replica_serves_until_its_slow_successor_is_ready(empty_head):
    leaving = join(empty_head, "b", CPU=1)
    empty_head.open_gate("construct")
    empty_head.deploy("""
        @serve.deployment(ray_actor_options={"num_cpus": 1})
        class Slow:
            def __init__(self):
                wait_for_gate("construct")

            def __call__(self):
                return os.getpid()

        app = Slow.bind()
    """)
    join(empty_head, "c", CPU=1)
    empty_head.close_gate("construct")
    (old,) = empty_head.pids()
    os.kill(leaving.pid, signal.SIGTERM)
    stays(lambda: empty_head.get().json() == old, 2)
    empty_head.open_gate("construct")
    assert leaving.wait(30) == 0
    assert nodes_of(empty_head) == ["c"]
