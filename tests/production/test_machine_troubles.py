"""The machine's ordinary troubles end nothing."""

import contextlib
import json
import math
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import FREE_PORTS, MINISERVE, Instance, is_alive, wait_until
from tests.support.nodes import controller_of, fork_server_of, messages_of, proxy_of, where

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or os.environ.get("MINISERVE_TEST_NAMESPACES") != "1",
    reason="uses namespaces: needs root and MINISERVE_TEST_NAMESPACES=1",
)

READS_ITS_FOLDER = """
    @serve.deployment
    def reader():
        return pathlib.Path("data/weights.txt").read_text()

    app = reader.bind()
"""


def folder_of(head):
    return Path(json.loads((head.home / "instance.json").read_text())["socket"]).parent


def size_of(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.lstat().st_size
    return total


def deploy_working_dir(head, *more):
    head.write("project/service.py", READS_ITS_FOLDER)
    head.write("project/data/weights.txt", "42")
    return head.cli("deploy", "service:app", "--working-dir", "project", *more)


# The command's output.


@pytest.mark.parametrize("command", [["start"], ["run", "main:app"]], ids=["start", "run"])
@pytest.mark.parametrize("output", ["full disk", "closed pipe", "unread pipe", "closed"])
def test_trouble_with_the_output_ends_nothing(instance, command, output):
    instance.write("main.py", where(1))
    reader, writer = os.pipe()
    if output == "closed pipe":
        os.close(reader)
    elif output == "unread pipe":
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
    target = {"full disk": "/dev/full", "closed": "&-"}.get(output, "&9")
    if target == "/dev/full" and not os.path.exists(target):
        pytest.skip("this system has no /dev/full")
    shell = ["bash", "-c", f'exec 9>&{writer}; exec "$@" >{target} 2>{target}', "-", *MINISERVE]
    launcher = instance.spawn(*command, *FREE_PORTS, program=shell, pass_fds=[writer])
    os.close(writer)
    wait_until(lambda: (instance.home / "instance.json").exists())
    instance.cli("deploy", "main:app")
    instance.cli("scale", "where", 2)
    assert len(instance.pids()) == 2
    if output == "closed" and sys.platform == "linux":  # No socket has taken their numbers.
        assert {os.readlink(f"/proc/{launcher.pid}/fd/{fd}") for fd in (1, 2)} == {os.devnull}
    launcher.terminate()
    assert launcher.wait(30) == 0
    if output != "closed pipe":
        os.close(reader)


# Cleaners of temporary files.


def remove_files(folder):
    for path in folder.rglob("*"):
        if not path.is_dir():
            path.unlink()


def remove_one_file(folder):
    next(folder.rglob("weights.txt")).unlink()


@pytest.mark.parametrize("clean", [shutil.rmtree, remove_files, remove_one_file])
def test_replicas_start_after_the_temporary_folder_is_cleaned(started, clean):
    deploy_working_dir(started)
    clean(folder_of(started))
    started.cli("restart", "default")
    assert started.get().text == "42"


def test_a_foreground_run_survives_the_loss_of_its_folder_with_its_store(instance):
    instance.write("project/service.py", READS_ITS_FOLDER)
    instance.write("project/data/weights.txt", "42")
    head = instance.run("service:app", "--working-dir", "project")
    pids, folder = head.pids(), folder_of(head)
    remove_files(folder)
    wait_until(lambda: all((folder / name).exists() for name in ["state.db", str(pids[0])]))
    wait_until(lambda: head.get().text == "42")

    proxy, controller = proxy_of(head), controller_of(head)
    os.kill(controller, signal.SIGKILL)
    os.kill(proxy, signal.SIGKILL)
    wait_until(lambda: proxy_of(head) not in (None, proxy))
    assert head.pids() == pids
    assert head.get().text == "42"


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_systemd_tmpfiles_leaves_the_temporary_folder_alone(short_folder, instance):
    temporary = short_folder
    head = instance.start(env={"TMPDIR": str(temporary)})
    assert folder_of(head).parent == temporary
    deploy_working_dir(head)
    (temporary / "other").touch()
    rule = f"d {temporary} - - - 0\n"
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
    assert not (temporary / "other").exists()
    assert list(folder_of(head).rglob("weights.txt"))


# The disk.


@needs_namespaces
def test_the_head_restarts_on_a_full_disk_and_says_so_when_it_cannot(instance):
    """The script runs in a mount namespace, so the small disk goes with it."""
    instance.write("main.py", where(1))
    script = f"""
        import subprocess, sys
        from tests.support.harness import Instance, wait_until

        disk = HERE / "disk"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)

        def fill():
            with open(disk / "filler", "ab", buffering=0) as file:
                try:
                    while file.write(bytes(4096)):
                        pass
                except OSError:
                    pass

        with Instance(pathlib.Path({str(instance.folder)!r})) as head:
            head.home = disk / "home"
            head.env["MINISERVE_HOME"] = str(head.home)
            head.start().deploy({where(1)!r})
            for _ in range(2):
                head.launcher.terminate()
                head.launcher.wait()
                fill()
                if (head.home / "reserve").exists():
                    head.start()
                    print("served", head.get().status)
            print(head.cli("start", "--port", 0, "--admin-port", 0, code=1).stderr)
            (disk / "filler").unlink()
            print("served", head.start().get().status)
    """
    path = instance.write("full_disk.py", script)
    root = Path(__file__).parents[2]
    ended = subprocess.run(
        ["unshare", "--mount", sys.executable, path],
        env=instance.env | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
    )
    assert ended.stdout.count("served 200") == 2, ended.stdout + ended.stderr
    assert "isk is full" in ended.stdout and "unharmed" in ended.stdout
    assert "Move it away" not in ended.stdout


def test_the_code_of_old_deploys_and_of_deleted_apps_leaves_the_disk(started):
    megabyte = 2**20
    for _ in range(7):
        (started.folder / "project").mkdir(exist_ok=True)
        (started.folder / "project/large.bin").write_bytes(os.urandom(9 * megabyte))
        deploy_working_dir(started)
    wait_until(lambda: size_of(folder_of(started)) < 10 * megabyte)
    started.cli("rollback", "default", "--to", 1)
    assert started.get().text == "42"

    started.cli("delete", "default")
    wait_until(lambda: size_of(folder_of(started)) < megabyte)
    wait_until(lambda: size_of(started.home) < 16 * megabyte)


# Backups.


def assert_restores(tmp_path_factory, file):
    with Instance(tmp_path_factory.mktemp("restored")) as other:
        other.home.mkdir()
        shutil.copy(file, other.home / "state.db")
        assert other.start().get().text == "42"


def test_a_copy_of_the_store_after_a_clean_shutdown_is_whole(started, tmp_path_factory):
    deploy_working_dir(started)
    started.cli("shutdown", "-y")
    assert_restores(tmp_path_factory, started.home / "state.db")


def test_a_backup_of_a_running_or_a_killed_instance_restores_it(started, tmp_path_factory):
    deploy_working_dir(started)
    started.cli("backup", "running.db", "--address", f"127.0.0.1:{started.admin_port}")
    processes = started.processes()
    os.kill(processes[1], signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, processes)))
    started.cli("backup", ".")
    for name in ("running.db", "state.db"):
        assert (started.folder / name).stat().st_mode & 0o077 == 0
        assert_restores(tmp_path_factory, started.folder / name)


def test_a_backup_that_cannot_be_made_names_the_cause_and_keeps_the_last_one(instance):
    earlier = instance.write("last.db", "earlier")
    assert "it has no store" in instance.cli("backup", "last.db", code=1).stderr
    instance.start()
    assert "No such file" in instance.cli("backup", "missing/last.db", code=1).stderr
    assert "the store itself" in instance.cli("backup", instance.home, code=2).stderr
    refused = instance.cli("backup", "last.db", env={"MINISERVE_TOKEN": "wrong"}, code=1)
    assert "token" in refused.stderr
    assert [path.name for path in instance.folder.iterdir()] == ["last.db"]
    assert earlier.read_text() == "earlier"


# The rest.


def test_a_negative_duration_that_an_earlier_release_stored_is_forgotten(started):
    started.deploy("""
        @serve.deployment(num_replicas="auto")
        def scaled():
            return "answer"

        app = scaled.bind()
    """)
    started.cli("shutdown", "-y")
    with contextlib.closing(sqlite3.connect(started.home / "state.db")) as db, db:
        negative = "json_set(json, '$.startup_s', -29.5)"
        db.execute(f"UPDATE records SET json = {negative} WHERE kind = 'deployment'")
    assert started.start().get().text == "answer"
    assert 0 < started.deployment()["warm_start"]["cold_startup_s"] < 29


def test_a_config_with_many_apps_imports_a_few_at_a_time(started):
    started.write(
        "main.py",
        """
        record("imports", 1)
        time.sleep(0.2)
        record("imports", -1)

        @serve.deployment(autoscaling_config={"min_replicas": 0})
        def idle():
            pass

        app = idle.bind()
        """,
    )
    apps = [
        {"name": f"a{n}", "route_prefix": f"/{n}", "import_path": "main:app"} for n in range(12)
    ]
    started.write("serve.json", json.dumps({"applications": apps}))
    started.cli("deploy", "serve.json")
    changes = list(map(int, started.records("imports")))
    assert len(changes) == 24
    assert 2 <= max(sum(changes[:count]) for count in range(24)) <= 4


def test_values_that_are_not_finite_are_shown_as_metrics(started):
    started.deploy("""
        from miniserve import metrics

        @serve.deployment
        def odd():
            gauge = metrics.Gauge("odd", "A lone \\ud800", tag_keys=("kind",))
            for kind in ("nan", "inf", "-inf"):
                gauge.set(float(kind), {"kind": kind})
            metrics.Counter("endless").inc(float("inf"))
            metrics.Histogram("spread", boundaries=[1]).observe(float("nan"))

        app = odd.bind()
    """)

    def scrape():
        reply = started.admin("/metrics")
        assert reply.status == 200
        families = text_string_to_metric_families(reply.text)
        samples = [sample for family in families for sample in family.samples]
        return {(one.name, one.labels.get("kind")): one.value for one in samples}

    assert started.get().status == 200
    values = wait_until(lambda: (found := scrape()) and ("spread_sum", None) in found and found)
    assert math.isnan(values["odd", "nan"]) and math.isnan(values["spread_sum", None])
    assert (values["odd", "inf"], values["odd", "-inf"]) == (math.inf, -math.inf)
    started.cli("delete", "default")
    assert scrape()["endless_total", None] == math.inf


@needs_namespaces
def test_as_the_first_process_of_a_container_the_launcher_leaves_no_zombies(instance):
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *MINISERVE]
    instance.write(
        "main.py",
        """
        @serve.deployment
        def orphans():
            os.system("setsid sleep 0.01 &")

        app = orphans.bind()
        """,
    )
    head = instance.run("main:app", program=container)
    (launcher,) = psutil.Process(head.launcher.pid).children()
    for _ in range(5):
        assert head.get().status == 200
    os.kill(fork_server_of(launcher), signal.SIGKILL)  # Its children become the launcher's.
    wait_until(lambda: "The fork server died" in messages_of(head))
    wait_until(lambda: all(map(is_alive, head.processes())))
    launcher.terminate()
    assert head.launcher.wait(30) == 0


def test_a_timeout_can_be_answered_with_504_and_still_counts_as_one(instance):
    options = {"request_timeout_s": 0.2, "request_timeout_status": 504}
    head = instance.start("--http-options", json.dumps(options), "--access-log", "access.log")
    head.deploy(where(1))
    reply = head.get("/?hold")
    assert (reply.status, reply.text) == (504, "The request timed out after 0.2 s.")
    wait_until(lambda: '"status":504' in (head.folder / "access.log").read_text())
    wait_until(lambda: 'status="504"} 1.0' in head.admin("/metrics").text)
    refused = head.cli("start", "--http-options", '{"request_timeout_status": 500}', code=2)
    assert "408 or 504" in refused.stderr
