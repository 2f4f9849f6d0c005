"""After an upgrade, deploying unchanged code restarts nothing."""

import contextlib
import shutil
import sqlite3

from tests.released import release
from tests.support.harness import wait_until

RUN = "import library; serve.run(library.app, name='run', route_prefix='/run')"
DEPLOY = ("deploy", "library:app", "--name", "deployed", "--route-prefix", "/deployed")
APPS = ("run", "deployed")
RELEASED_PICKLES = {
    "25e5e769f38f1e1bc441b67b57d0c9e3cbfcf41e342662e75d618566cf0ba99b",  # Greeter
    "7e32fe8f9093a720f498cae1401336c9fa027a82f54f9867ce9209770713b42b",  # Front
}


def test_an_importable_class_with_a_handle_argument_keeps_its_pickle(started):
    shutil.copy(release.PROGRAMS / "library.py", started.folder)
    started.script("import library; serve.run(library.app, name='library')")
    with contextlib.closing(sqlite3.connect(started.home / "state.db")) as db:
        names = {name for (name,) in db.execute("SELECT name FROM blobs")}
    assert names >= RELEASED_PICKLES


def versions(instance):
    return {app: instance.app(app)["version"] for app in APPS}


def replica_pids(instance):
    return {(app, name): instance.pids(name, app) for app in APPS for name in ("Front", "Greeter")}


def test_unchanged_code_keeps_its_replicas_after_an_upgrade(instance, released):
    shutil.copy(release.PROGRAMS / "library.py", instance.folder)
    old = release.environment(released, instance.folder)
    instance.start(env=old)
    assert release.runs_from(instance.status()["nodes"]["head"]["pid"], released)
    instance.cli(*DEPLOY, env=old)
    assert str(released) in instance.script(f"{RUN}; print(serve.__file__)", env=old).stdout
    released_versions = versions(instance)
    instance.cli("shutdown", "-y", env=old)
    assert instance.launcher.wait(30) == 0

    instance.start()
    assert not release.runs_from(instance.status()["nodes"]["head"]["pid"], released)
    wait_until(lambda: all(instance.app(app)["status"] == "RUNNING" for app in APPS))
    pids = replica_pids(instance)
    assert all(pids.values())
    assert "nothing changed" in instance.cli(*DEPLOY).stdout
    instance.script(RUN)
    assert versions(instance) == released_versions
    assert replica_pids(instance) == pids
    for app in APPS:
        assert len(instance.app(app)["deploys"]) == 1
        assert instance.get(f"/{app}").text == "Hello, world"
