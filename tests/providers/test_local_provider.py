"""`miniserve start --cluster` with worker processes on this machine."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

CLUSTER = """\
idle_timeout_s: 1
node_types:
  small: {resources: {CPU: 1}, max_nodes: 2}
"""

APP = """\
import miniserve as serve


@serve.deployment(num_replicas=2)
def hello():
    return "hello"


app = hello.bind()
"""


def miniserve(*arguments, check=True):
    command = [sys.executable, "-m", "miniserve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def status():
    return json.loads(miniserve("status", "--json", check=False) or "{}")


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def nodes_in_use():
    app = status().get("applications", {}).get("default")
    replicas = app["deployments"]["hello"]["replicas"] if app else []
    return {replica["node_id"] for replica in replicas if replica["state"] == "RUNNING"}


def workers():
    """The worker processes under this test's MINISERVE_HOME, by node id."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ids = [word[10:] for word in process.cmdline() if word.startswith("--node-id=")]
            if ids and process.environ().get("MINISERVE_HOME") == os.environ["MINISERVE_HOME"]:
                found.setdefault(ids[0], process)
    return found


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINISERVE_HOME", str(tmp_path / "home"))
    (tmp_path / "cluster.yaml").write_text(CLUSTER)
    (tmp_path / "hello.py").write_text(APP)
    command = [sys.executable, "-m", "miniserve", "start", "--port=0", "--admin-port=0"]
    with subprocess.Popen([*command, "--cluster=cluster.yaml", '--resources={"CPU": 0}']) as head:
        try:
            until(status)
            miniserve("deploy", "hello:app")
            assert nodes_in_use() == set(workers()) == {"small-1", "small-2"}
            yield head
        finally:
            head.kill()


def test_workers_outlive_the_controller_which_still_removes_them_when_idle(head):
    before, controller = workers(), status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGKILL)
    until(lambda: status().get("controller_info", {}).get("pid") not in (None, controller))
    until(lambda: nodes_in_use() == set(before))
    assert workers() == before
    miniserve("delete", "default")
    until(lambda: not workers())


def test_scaling_down_empties_and_removes_the_node_of_the_newest_replica(head):
    oldest, _ = status()["applications"]["default"]["deployments"]["hello"]["replicas"]
    miniserve("scale", "hello", "1")
    until(lambda: set(workers()) == {oldest["node_id"]})
    assert nodes_in_use() == {oldest["node_id"]}


def test_a_killed_worker_is_replaced_and_a_killed_head_leaves_none(head):
    workers()["small-1"].kill()
    until(lambda: nodes_in_use() == {"small-2", "small-3"})
    head.kill()
    until(lambda: not workers())
