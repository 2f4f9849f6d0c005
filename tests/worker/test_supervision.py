"""Any of an instance's own processes can be killed."""

import contextlib
import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.harness import Instance, is_alive, is_linked, stays, wait_until

APP = """
    @serve.deployment(num_replicas=3)
    class Model:
        def __init__(self):
            record("started", os.getpid())
            count = len((HERE / "started.record").read_text().split())
            while is_open(f"hold-{count}"):
                time.sleep(0.01)

        async def __call__(self, request):
            if "stick" in request.query_params:
                record("stuck")
                time.sleep(600)
            return "up"

    app = Model.bind()
"""
RESTART = "/api/serve/applications/default/restart"


@pytest.fixture(scope="module")
def module_instance(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("supervised")) as made:
        yield made.serve(APP)


@pytest.fixture
def serving(module_instance):
    wait_until(lambda: is_whole(module_instance) and proxy_pid(module_instance))
    return module_instance


def lasting_facts(instance, state="RUNNING"):
    """The replicas, without the measurements that change from moment to moment."""
    measured = ("memory_bytes", "cpu", "running", "oldest_request_s")
    return [replica | dict.fromkeys(measured) for replica in instance.replicas(state=state)]


def is_whole(instance):
    app = instance.status()["applications"].get("default")
    states = [one["state"] for one in app["deployments"]["Model"]["replicas"]] if app else []
    return states == ["RUNNING"] * 3 and app["status"] == "RUNNING"


def controller_pid(instance):
    return instance.status()["controller_info"]["pid"]


def proxy_pid(instance):
    return instance.status()["proxies"]["head"]["pid"]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def facts(instance):
    return json.loads((instance.home / "instance.json").read_text())


def fork_server_pid(instance):
    (child,) = psutil.Process(facts(instance)["pid"]).children()
    return child.pid


def test_a_new_controller_adopts_the_replicas_and_no_request_notices(serving):
    before, starts = lasting_facts(serving), serving.records("started")
    with serving.traffic(2, pause_s=0.04) as traffic:
        # With the fork server paused the controller stays away, and requests must not need it.
        controller, fork_server = controller_pid(serving), fork_server_pid(serving)
        os.kill(fork_server, signal.SIGSTOP)
        try:
            kill(controller)
            traffic.wait_for_more(20)
        finally:
            os.kill(fork_server, signal.SIGCONT)
        wait_until(lambda: is_whole(serving))
        traffic.wait_for_more(20)
    assert traffic.failures == []
    assert controller_pid(serving) != controller
    assert lasting_facts(serving) == before
    assert serving.records("started") == starts


def test_an_update_resumes_where_its_controller_was_killed(serving):
    old, starts = lasting_facts(serving), len(serving.records("started"))
    serving.open_gate(second := f"hold-{starts + 2}")
    with serving.traffic(2, pause_s=0.02) as traffic:
        assert serving.admin(RESTART, "POST", {}).status == 200
        wait_until(lambda: len(serving.records("started")) == starts + 2)
        wait_until(lambda: not serving.replicas(state="STOPPING"))
        wait_until(lambda: all(one["pid"] for one in serving.replicas(state=None)))
        midway = lasting_facts(serving, state=None)
        assert midway[:2] == old[:2]
        kill(controller_pid(serving))
        wait_until(lambda: lasting_facts(serving, state=None) == midway)
        assert serving.app()["status"] == "DEPLOYING"
        serving.close_gate(second)
        wait_until(lambda: is_whole(serving))
    assert traffic.failures == []
    assert [str(pid) for pid in serving.pids()] == serving.records("started")[starts:]
    assert serving.app()["deploys"][-1]["outcome"] == "succeeded"


def test_connections_wait_for_a_killed_proxys_successor(serving):
    proxy, fork_server, replicas = proxy_pid(serving), fork_server_pid(serving), serving.pids()
    os.kill(fork_server, signal.SIGSTOP)
    try:
        kill(proxy)
        clients = [socket.create_connection(("127.0.0.1", serving.port), 30) for _ in range(20)]
        for client in clients:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
    finally:
        os.kill(fork_server, signal.SIGCONT)
    for client in clients:
        with client, client.makefile("rb") as stream:
            assert stream.readline().split()[1] == b"200"
    assert serving.pids() == replicas


def test_a_paused_controller_keeps_its_replicas_and_traffic_flows(serving):
    controller, before = controller_pid(serving), lasting_facts(serving)
    os.kill(controller, signal.SIGSTOP)
    try:
        stays(lambda: serving.get().text == "up", 3.5, 0.1)
    finally:
        os.kill(controller, signal.SIGCONT)
    stays(lambda: lasting_facts(serving) == before, 0.6)


def test_a_killed_fork_server_is_replaced_with_all_its_children(serving):
    for _ in range(2):  # Its successor is started in another way, and must do as well.
        fork_server = fork_server_pid(serving)
        children = [child.pid for child in psutil.Process(fork_server).children()]
        kill(fork_server)
        wait_until(lambda gone=children: not any(map(is_alive, gone)), 5)
        assert serving.get().text == "up"
        wait_until(lambda: is_whole(serving))
        assert len(serving.processes()) == 8
    sockets = {
        one.name for one in Path(facts(serving)["socket"]).parent.iterdir() if one.is_socket()
    }
    of_replicas = {f"{pid}{suffix}" for pid in serving.pids() for suffix in ("", ".stacks")}
    assert sockets == {"controller", *of_replicas}


@pytest.mark.parametrize("victim", ["launcher", "worker", "worker's group"])
def test_a_killed_instance_leaves_nothing_even_of_a_stuck_replica(instance, victim):
    instance.serve(APP)
    with socket.create_connection(("127.0.0.1", instance.port)) as client:
        client.sendall(b"GET /?stick HTTP/1.0\r\n\r\n")
        wait_until(lambda: instance.records("stuck"))
    pids, worker = instance.processes(), facts(instance)["pid"]
    folder = Path(facts(instance)["socket"]).parent
    chosen = {"launcher": instance.launcher.pid, "worker": worker, "worker's group": -worker}
    os.kill(chosen[victim], signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), 10)
    assert not folder.exists()
    # A process shows as ended a moment before its last thread lets go of its sockets.
    wait_until(lambda: is_free(instance.port), 2)


def test_run_keeps_reporting_through_any_number_of_controller_deaths(instance):
    instance.serve("app = serve.deployment(lambda: 'up', name='Up').bind()")
    for _ in range(8):
        controller = instance.status()["controller_info"]["pid"]
        wait_until(lambda pid=controller: is_linked(instance.launcher.pid, pid))
        os.kill(controller, signal.SIGKILL)
        wait_until(lambda pid=controller: not is_alive(pid))
    instance.cli("scale", "Up", 2)
    wait_until(lambda: "1 → 2" in instance.launcher.output())
    instance.launcher.terminate()
    assert instance.launcher.wait(30) == 0
