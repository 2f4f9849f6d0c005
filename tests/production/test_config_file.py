"""`miniserve start --config`, `/-/readyz`, and what systemd is told."""

import configparser
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess

import pytest

from tests.support.harness import FREE_PORTS, MINISERVE, ROOT, fetch, stays, wait_until
from tests.support.nodes import controller_of, join, messages_of, paused, where, worker_of

APP = """
    @serve.deployment
    class Model:
        def __init__(self):
            wait_for_gate("construct")

        def check(self):
            pass

    @serve.deployment
    class Front:
        def __init__(self, model, answer):
            self.model = model
            self.answer = answer

        async def __call__(self):
            await self.model.check.remote()
            return self.answer + os.environ.get("NOTIFY_SOCKET", "")

    def build(args):
        return Front.bind(Model.bind(), args["answer"])
"""


def config(**answers):
    lines = ["applications:"]
    for name, answer in answers.items():
        entry = f"name: {name}, route_prefix: /{name}, import_path: 'main:build'"
        lines.append(f"  - {{{entry}, args: {{answer: {answer}}}}}")
    return "\n".join(lines) + "\n"


@pytest.fixture
def project(instance):
    instance.write("main.py", APP)
    instance.write("serve.yaml", config(a="one"))
    return instance


@pytest.fixture
def head(project):
    project.open_gate("construct")
    project.start("--config", "serve.yaml")
    wait_until(lambda: "Serving a at" in project.launcher.output())
    return project


def ready(head, query=""):
    return head.get(f"/-/readyz{query}").status == 200


def test_changes_to_the_file_are_rolled_out_and_fail_no_request(head):
    head.deploy(where(1), "--name", "by-hand", "--route-prefix", "/by-hand", module="other")
    with head.traffic(2, "/a", pause_s=0.01) as traffic:
        head.write("serve.yaml", config(a="two", b="three"))
        wait_until(lambda: head.get("/a").text == "two" and head.get("/b").text == "three")
    assert not traffic.failures

    # Kubernetes updates a ConfigMap by replacing a link.
    (head.folder / "link").symlink_to(head.write("next.yaml", config(b="three")))
    (head.folder / "link").replace(head.folder / "serve.yaml")
    wait_until(lambda: set(head.status()["applications"]) == {"b", "by-hand"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("applications: [{import_path: 'main:build', nmae: a}]", "serve.yaml:1: "),
        ("applications: [{import_path: 'missing:app'}]", "missing"),
        ("", "serve.yaml"),
        (None, "cannot read the file"),
    ],
)
def test_a_bad_file_changes_nothing_and_is_reported_until_it_is_mended(head, text, cause):
    if text is None:
        (head.folder / "serve.yaml").unlink()
    else:
        head.write("serve.yaml", text)
    assert cause in wait_until(lambda: head.status()["config_file"]["error"])
    assert "is not applied" in head.cli("status").stdout
    assert "was not applied, so nothing has changed" in messages_of(head)
    assert head.get("/a").text == "one" and ready(head)

    head.write("serve.yaml", config(a="two"))
    wait_until(lambda: head.get("/a").text == "two")
    assert head.status()["config_file"]["error"] is None


def test_a_new_controller_keeps_a_change_by_hand_and_a_new_instance_applies_the_file(head):
    head.cli("scale", "Front", 2)
    os.kill(controller := controller_of(head), signal.SIGKILL)
    wait_until(lambda: controller_of(head) != controller)
    stays(lambda: head.deployment(app="a")["target_num_replicas"] == 2, 1.5)

    head.cli("shutdown", "-y")
    head.write("serve.yaml", config(b="two"))
    head.start("--config", "serve.yaml")
    wait_until(lambda: set(head.status()["applications"]) == {"b"} and ready(head))


def test_a_first_start_with_a_bad_file_ends_with_the_cause(project):
    start = ["start", *FREE_PORTS, "--config", "serve.yaml"]
    project.write("serve.yaml", "applications:\n  - import_path: main:build\n    nmae: a\n")
    assert "serve.yaml:3: " in project.cli(*start, code=2).stderr
    project.write("serve.yaml", "applications:\n  - import_path: missing:app\n")
    for flags in ([], ["--detach"]):
        assert "missing" in project.cli(*start, *flags, code=1).stderr
        assert "no miniserve instance" in project.cli("status", code=1).stderr


def test_a_proxy_is_ready_only_while_all_its_apps_can_serve(project):
    head = project.start("--config", "serve.yaml")
    assert not ready(head)
    wait_until(lambda: "a" in head.status()["applications"] and head.pids(app="a"))
    assert head.get("/-/readyz").text == "These applications cannot serve: a."  # Its callee starts.
    assert head.get("/-/healthz").status == 200 and not ready(head, "?once")
    head.open_gate("construct")
    wait_until(lambda: ready(head))

    head.close_gate("construct")
    head.write("serve.yaml", config(a="one", b="two"))
    wait_until(lambda: not ready(head))
    assert ready(head, "?once") and ready(head, "?app=a")
    assert not ready(head, "?app=b") and not ready(head, "?app=unknown")
    head.open_gate("construct")
    wait_until(lambda: ready(head))


def test_an_app_at_zero_is_ready_only_while_the_head_can_wake_it(started):
    worker = join(started, "b")
    started.deploy("""
        @serve.deployment(autoscaling_config={"min_replicas": 0})
        def asleep():
            pass

        app = asleep.bind()
    """)
    wait_until(lambda: fetch(worker.port, "/-/readyz").status == 200)
    started.launcher.kill()
    wait_until(lambda: fetch(worker.port, "/-/readyz").status == 503)
    assert fetch(worker.port, "/-/healthz").status == 200


def test_systemd_hears_of_readiness_liveness_and_the_stop(project, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("n") / "notify")
    systemd = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    systemd.bind(path)

    def hear(seconds):
        """The next state, or None after that much silence."""
        systemd.settimeout(seconds)
        try:
            return systemd.recv(4096).decode().split("\n")[0]
        except TimeoutError:
            return None

    with systemd:
        env = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "400000"}
        head = project.start("--config", "serve.yaml", env=env)
        assert {hear(30) for _ in range(15)} == {"WATCHDOG=1"}
        head.open_gate("construct")
        wait_until(lambda: hear(30) == "READY=1")
        assert head.get("/a").text == "one"  # The replica has not inherited the socket.
        with paused(worker_of(head.launcher)):
            wait_until(lambda: hear(1) is None)
        assert hear(30) == "WATCHDOG=1"
        head.launcher.terminate()
        wait_until(lambda: hear(30) == "STOPPING=1")
        assert head.launcher.wait(30) == 0


@pytest.mark.parametrize("name", ["miniserve.service", "miniserve-worker.service"])
def test_a_shipped_unit_has_only_real_flags_and_systemd_accepts_it(instance, name):
    text = (ROOT / "deploy/systemd" / name).read_text()
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read_string(text)
    program, command, *words = shlex.split(unit["Service"]["ExecStart"])
    usage = instance.cli(command, "--help", env={"COLUMNS": "200"}).stdout
    assert all(word in usage for word in words if word.startswith("--"))
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    path = instance.write(name, text.replace(program, MINISERVE[0]))
    checked = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_the_command_of_the_example_dockerfile_serves_its_folder(instance):
    shutil.copytree(ROOT / "examples/docker", instance.folder, dirs_exist_ok=True)
    last_line = (instance.folder / "Dockerfile").read_text().splitlines()[-1]
    _, *arguments = json.loads(last_line.removeprefix("CMD "))
    head = instance.start(*arguments, "--host", "127.0.0.1")
    wait_until(lambda: ready(head))
    assert head.get("/greet?name=Ada").json() == "Hello, Ada!"
