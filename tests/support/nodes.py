"""Joining nodes, and finding and signalling their processes."""

import contextlib
import json
import os
import signal

import psutil

from tests.support.harness import family, wait_until

WHERE = """
    @serve.deployment(num_replicas={count}, ray_actor_options={reserved}, {more})
    async def where(request):
        if "hold" in request.query_params:
            record("held")
            await gate("release")
        names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"
        return {{"pid": os.getpid(), **{{name: os.environ.get(name) for name in names}}}}

    app = where.bind()
"""


def where(count, more="", **reserved):
    return WHERE.format(count=count, reserved=reserved, more=more)


def worker_command(head, node_id, *more):
    address = f"127.0.0.1:{head.admin_port}"
    return "worker", "--address", address, "--node-id", node_id, "--port", 0, *more


def join(head, node_id, *more, **resources):
    """The worker has a home of its own, so all that it knows of the head is the token."""
    env = {"MINISERVE_HOME": str(head.home.parent / node_id), "MINISERVE_TOKEN": head.token}
    command = worker_command(head, node_id, "--resources", json.dumps(resources), *more)
    worker = head.spawn(*command, env=env)
    wait_until(lambda: "has joined" in worker.output() or worker.poll() is not None)
    assert worker.poll() is None, worker.output()
    worker.port = int(worker.output().strip().rpartition(":")[2])
    return worker


def nodes_of(head):
    return [replica["node_id"] for replica in head.replicas()]


def worker_of(launcher):
    (worker,) = psutil.Process(launcher.pid).children()
    return worker.pid


def fork_server_of(launcher):
    (server,) = psutil.Process(worker_of(launcher)).children()
    return server.pid


def controller_of(head):
    return head.status()["controller_info"]["pid"]


def proxy_of(head, node="head"):
    return head.status()["proxies"][node]["pid"]


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def terminate_everything(*launchers):
    """As systemd does by default. The children get the signal first, which is the harder order."""
    signal_all([pid for one in launchers for pid in reversed(family(one.pid))], signal.SIGTERM)


@contextlib.contextmanager
def paused(*pids):
    signal_all(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_all(pids, signal.SIGCONT)


def messages_of(head):
    head.status()  # Waits for a controller that is being restarted.
    return "\n".join(event["message"] for event in head.events())
