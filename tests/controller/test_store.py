"""What a lasting instance keeps, whatever ends it."""

import contextlib
import os
import signal
import sqlite3
from pathlib import Path

import pytest

from miniserve.controller.records import AppRecord
from miniserve.controller.store import FORMAT, Store, StoreError
from miniserve.spec import AppSpec, DeploymentSpec, Source
from tests.support.apps import App
from tests.support.harness import FREE_PORTS, is_alive, wait_until

FIXTURES = Path(__file__).parent


def kill_everything(instance):
    pids = instance.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another's end and tidies.
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_until(lambda: not any(map(is_alive, pids)))


def test_an_acknowledged_change_survives_a_kill_and_start_restores_it(started):
    app, deleted = App(started), App(started)
    deleted.deploy_model("deleted")
    app.write_model("v1", num_replicas=2)
    config = {"applications": [{"name": app.name, "import_path": app.name}]}
    assert started.admin("/api/serve/applications/", "PUT", config).status == 200
    kill_everything(started)
    app.write("this is not Python")
    started.start()
    app.wait_until_running()
    assert started.get().text == "v1" and len(app.pids()) == 2
    assert list(started.status()["applications"]) == [app.name]

    # An update that is cut off goes on, and still knows its way back.
    app.deploy_model("v2", "--no-wait", constructor='wait_for_gate("APP-go"); 1 / 0')
    kill_everything(started)
    app.open_gate("go")
    started.start()
    wait_until(lambda: app.outcomes() == ["succeeded", "rolled_back"])
    app.wait_until_running()
    assert started.get().text == "v1"


@pytest.mark.parametrize("how", ["REST", "serve.shutdown"])
def test_the_shutdown_command_keeps_the_apps_and_the_api_removes_them(started, how):
    app = App(started)
    app.deploy_model("v1")
    started.cli("scale", "Model", 2)
    started.cli("shutdown", "-y")
    assert started.launcher.wait(30) == 0
    started.start()
    app.wait_until_running()
    assert app.answer() == "v1" and len(app.pids()) == 2
    if how == "REST":
        assert started.admin("/api/serve/applications/", "DELETE").status == 200
    else:
        started.script("serve.shutdown()")
    assert started.launcher.wait(30) == 0
    assert started.start().status()["applications"] == {}


def test_a_newer_store_is_refused_untouched(instance):
    instance.home.mkdir()
    live = instance.folder / "state.db"
    with contextlib.closing(sqlite3.connect(live)) as db:
        db.executescript(
            f"PRAGMA journal_mode = WAL; CREATE TABLE new (a); PRAGMA user_version = {FORMAT + 1}"
        )
        # As a kill leaves it: the latest changes are only in the log.
        files = {name: (live.parent / name).read_bytes() for name in ("state.db", "state.db-wal")}
    for name, data in files.items():
        (instance.home / name).write_bytes(data)
    said = instance.cli("start", *FREE_PORTS, code=1).stderr
    assert f"has format {FORMAT + 1}" in said and "Traceback" not in said
    assert {name: (instance.home / name).read_bytes() for name in files} == files


def test_a_damaged_store_is_named_and_left_alone(instance):
    instance.home.mkdir()
    (file := instance.home / "state.db").write_text("not a database" * 100)
    said = instance.cli("start", *FREE_PORTS, code=1).stderr
    assert str(file) in said and "Move it away" in said and "Traceback" not in said
    assert file.read_text() == "not a database" * 100


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_store_of_every_format_so_far_is_restored(instance, number):
    instance.home.mkdir()
    with contextlib.closing(sqlite3.connect(instance.home / "state.db")) as db:
        db.executescript((FIXTURES / f"store-format-{number}.sql").read_text())
    instance.start()
    wait_until(lambda: instance.app("greet")["status"] == "RUNNING")
    assert instance.get("/greet").text == "Hello, world! (second)"
    assert len(instance.pids("Greeter", "greet")) == 2
    assert instance.status()["http_options"]["request_timeout_s"] == 30
    outcomes = [deploy["outcome"] for deploy in instance.app("greet")["deploys"]]
    assert outcomes == ["succeeded", "succeeded", "rolled_back"]
    instance.cli("rollback")
    assert instance.get("/greet").text == "Hello, world! (first)"


def test_a_record_that_cannot_be_encoded_is_refused_with_its_cause():
    source = Source(folder=os.fsdecode(b"/caf\xe9"))
    spec = AppSpec(name="app", deployments=[DeploymentSpec(name="Model", source=source)])
    store = Store(":memory:")
    with pytest.raises(StoreError, match=r"cannot write .*surrogates not allowed"):
        store.write_now([AppRecord(spec=spec)])
    assert not store.load(AppRecord)
