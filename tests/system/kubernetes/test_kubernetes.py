"""The printed manifests on a real Kubernetes. As root:

tests/system/kubernetes/cluster.sh install /tmp/miniserve-kubernetes
MINISERVE_TEST_KUBERNETES=1 pytest tests/system/kubernetes

MINISERVE_KUBERNETES_TOOLS names another folder for the programs.
"""

import base64
import ctypes
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.system.kubernetes import images

TOOLS = Path(os.environ.get("MINISERVE_KUBERNETES_TOOLS", "/tmp/miniserve-kubernetes"))
SCRIPT = Path(__file__).with_name("cluster.sh")

pytestmark = [
    pytest.mark.skipif(
        os.geteuid() != 0 or os.environ.get("MINISERVE_TEST_KUBERNETES") != "1",
        reason="starts a Kubernetes: needs root and MINISERVE_TEST_KUBERNETES=1",
    ),
    pytest.mark.timeout(480),
]

CLUSTER = f"""\
provider: kubernetes
namespace: serving
image: {images.MINISERVE}
image_pull_policy: Never
idle_timeout_s: 5
node_types:
  small: {{resources: {{CPU: 0.25}}, max_nodes: 3}}
"""

APP = """\
import asyncio
import socket

import miniserve as serve


@serve.deployment(
    ray_actor_options={"num_cpus": 0.25},
    autoscaling_config={
        "max_replicas": 3,
        "target_ongoing_requests": 1,
        "upscale_delay_s": 1,
        "downscale_delay_s": 5,
    },
)
class Pod:
    async def __call__(self, request):
        await asyncio.sleep(0.2)
        return socket.gethostname()


app = Pod.bind()
"""


COMPOSED = """\
import asyncio

import library
import miniserve as serve

assert library.VERSION == {version}, "this code has reached a pod with another image"


@serve.deployment(ray_actor_options={{"num_cpus": 0.25}})
class Model:
    def reconfigure(self, config):
        self.word = config["word"]

    async def __call__(self):
        await asyncio.sleep(0.05)
        return f"{{self.word}} {version}"


@serve.deployment(ray_actor_options={{"num_cpus": 0.25}})
class Front:
    def __init__(self, model):
        self.model = model
        assert "default" in serve.status().applications

    async def __call__(self):
        assert serve.get_app_handle("default").deployment_name == "Front"
        return await self.model.remote()


app = Front.bind(Model.bind())
"""
# Each image has its own code, and an installed library that only that code works with.
APP_IMAGES = {
    f"localhost/app:{version}": {
        "app/main.py": COMPOSED.format(version=version),
        "usr/local/lib/python{}.{}/site-packages/library.py".format(*sys.version_info): (
            f"VERSION = {version}"
        ),
    }
    for version in (1, 2)
}
SERVE = """\
applications:
  - import_path: main:app
    deployments: [{{name: Model, user_config: {{word: {word}}}}}]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def kubectl(*arguments, **options):
    return run(TOOLS / "bin/kubectl", "--namespace=serving", *arguments, **options)


def miniserve(*arguments):
    return run(sys.executable, "-m", "miniserve", *arguments)


def run_anyway(*arguments):
    """The output of a command that may fail, as while the head restarts."""
    command = [sys.executable, "-m", "miniserve", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=180).stdout


def until(condition, what, timeout_s=120):
    start = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() - start < timeout_s, f"timed out waiting until {what}"
        time.sleep(0.5)
    print(f"{time.monotonic() - start:5.1f} s until {what}")
    return value


def pods(component):
    """Whether each is ready, by name."""
    label = f"app.kubernetes.io/component={component}"
    return {
        pod["metadata"]["name"]: any(
            state["type"] == "Ready" and state["status"] == "True"
            for state in pod["status"].get("conditions", [])
        )
        for pod in json.loads(kubectl("get", "pods", "-l", label, "-o", "json"))["items"]
    }


def service_ip(name):
    return kubectl("get", "service", name, "-o", "jsonpath={.spec.clusterIP}")


def log_in(monkeypatch):
    """Take the token from the Secret, and return the flag by which commands reach the head."""
    token = kubectl("get", "secret", "miniserve", "-o", "jsonpath={.data.token}")
    monkeypatch.setenv("MINISERVE_TOKEN", base64.b64decode(token).decode())
    return f"--address={service_ip('miniserve-head')}:8265"


def ask(host):
    """The pod that answered, or else what went wrong."""
    with closing(http.client.HTTPConnection(host, 8000, timeout=60)) as connection:
        return ask_on(connection)


def ask_on(connection):
    try:
        connection.request("GET", "/")
        response = connection.getresponse()
        body = response.read().decode()
        return body if response.status == 200 else f"failed: {response.status} {body}"
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        return f"failed: {error!r}"


@contextmanager
def load(host):
    """Half of the clients keep their connections open."""
    answers, stop = [], threading.Event()

    def client(keeps_connection):
        with closing(http.client.HTTPConnection(host, 8000, timeout=60)) as connection:
            while not stop.wait(0.01):
                answers.append(ask_on(connection) if keeps_connection else ask(host))

    clients = [threading.Thread(target=client, args=[number % 2]) for number in range(8)]
    for thread in clients:
        thread.start()
    try:
        yield answers
    finally:
        stop.set()
        for thread in clients:
            thread.join()


@contextmanager
def network(namespace):
    """Move this thread, and so the threads and processes that it starts, into a namespace."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as ours, open(namespace) as theirs:
        enter(theirs)
        try:
            yield
        finally:
            enter(ours)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    assert (TOOLS / "bin/kubelet").exists(), f"first run: {SCRIPT} install {TOOLS}"
    work, archives = tmp_path / "cluster", images.build(TOOLS, tmp_path, APP_IMAGES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(work / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(work / "cache"))
    monkeypatch.setenv("MINISERVE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    command = [SCRIPT, "run", TOOLS, work, *archives]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() == b"ready\n"
        for archive in archives:
            archive.unlink()
        with network(work / "net"):
            kubectl("create", "namespace", "serving")
            kubectl(
                "label", "namespace", "serving", "pod-security.kubernetes.io/enforce=restricted"
            )
            yield
            # pytest shows these if the test failed.
            print(kubectl("get", "pods,events"))
            for log in sorted(work.glob("private/var/log/pods/*/*/*.log")):
                print(f"--- {log.parent.parent.name}\n{log.read_text()[-8000:]}")
        script.stdin.close()
        script.wait()
    assert script.returncode == 0
    assert [path.name for path in work.iterdir()] == ["logs"]


def test_the_manifests_scale_with_load_and_outlive_deleted_pods(cluster, monkeypatch):
    Path("cluster.yaml").write_text(CLUSTER)
    Path("app").mkdir()
    Path("app/pod.py").write_text(APP)
    manifests = miniserve("manifests", "cluster.yaml")
    kubectl("apply", "-f", "-", input=manifests)
    until(lambda: pods("head") == {"miniserve-head-0": True}, "the head is ready")
    assert pods("worker") == {}
    with pytest.raises(AssertionError, match="forbidden"):
        kubectl("get", "secrets", "--as=system:serviceaccount:serving:miniserve-head")

    address, front = log_in(monkeypatch), service_ip("miniserve")
    miniserve("deploy", "app/pod.py:app", address)
    assert [ask(front)] == list(pods("worker"))

    def replicas():
        app = json.loads(miniserve("status", "--json", address))["applications"]["default"]
        found = app["deployments"]["Pod"]["replicas"]
        return {replica["replica_id"] for replica in found if replica["state"] == "RUNNING"}

    with load(front) as answers:

        def three_serve():
            workers = pods("worker")
            return len(workers) == 3 and set(answers[-30:]) == set(workers) and workers

        deleted = min(until(three_serve, "load has added two pods"))
        kubectl("delete", "pod", deleted)
        workers = until(three_serve, "the deleted pod is replaced")
        assert deleted not in workers

        before = replicas()
        kubectl("delete", "pod", "miniserve-head-0")
        until(lambda: pods("head") == {"miniserve-head-0": True}, "the head is back")
        until(lambda: replicas() == before, "the head has found the same replicas")
        assert pods("worker").keys() == workers.keys()
    assert not Counter(answer for answer in answers if answer.startswith("failed"))

    until(lambda: len(pods("worker")) == 1, "the idle pods have gone")
    assert [ask(front)] == list(pods("worker"))

    kubectl("delete", "-f", "-", input=manifests)
    # A worker that waited for the head to return would take a minute.
    until(lambda: not pods("worker"), "the workers have gone with the manifests", timeout_s=50)


def test_kubectl_apply_alone_deploys_and_updates_an_app_and_fails_no_request(cluster, monkeypatch):
    def apply(word, version, more=""):
        Path("cluster.yaml").write_text(CLUSTER + more)
        Path("serve.yaml").write_text(SERVE.format(word=word))
        command = ["manifests", "cluster.yaml", "--config=serve.yaml"]
        kubectl("apply", "-f", "-", input=miniserve(*command, f"--image=localhost/app:{version}"))

    def worker_images():
        selector = "--selector=app.kubernetes.io/component=worker"
        return kubectl("get", "pods", selector, "-o", "jsonpath={..spec..image}").split()

    apply("hello", 1)
    front = service_ip("miniserve")
    until(lambda: list(pods("worker").values()) == [True, True], "both deployments serve")
    until(lambda: ask(front) == "hello 1", "the Service reaches them")
    with load(front) as answers:
        apply("bye", 1)
        until(lambda: set(answers[-30:]) == {"bye 1"}, "the new config serves")
        apply("bye", 2)
        until(lambda: set(answers[-30:]) == {"bye 2"}, "the new image serves")
        until(lambda: worker_images() == ["localhost/app:2"] * 2, "the old pods have gone")

        until(lambda: all((pods("head") | pods("worker")).values()), "every pod is ready")
        evicted = min(pods("worker"))
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
        path = f"/api/v1/namespaces/serving/pods/{evicted}/eviction"
        kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
        until(lambda: evicted not in pods("worker"), "the budget has let a pod be evicted")
    assert not Counter(answer for answer in answers if answer.startswith("failed"))
    print(f"{len(answers)} requests")

    address = log_in(monkeypatch)
    events = miniserve("events", address)
    print(events)
    assert "failed to start" not in events
    # One at a time. The second may instead be removed as idle, once its replica has been updated.
    first, *others = re.findall(r"draining node (\S+) it is outdated", events)
    for second in others:
        assert events.index(f"removing node {first}") < events.index(f"draining node {second}")

    apply("bye", 2, "  big: {resources: {CPU: 64}, min_nodes: 1, max_nodes: 1}\n")
    until(lambda: "Insufficient cpu" in run_anyway("status", address), "a pending pod says why")
