"""An earlier request never undoes a later one, and a later one never waits for a build."""

import json
import sys

import pytest

from miniserve.controller.admin.change_order import KEPT_CHANGES, Change, ChangeOrder
from miniserve.exceptions import MiniserveError
from tests.support.apps import App
from tests.support.harness import fetch, wait_until

APPS = "/api/serve/applications/"

SLOW_BUILD = """
record("APP-importing")
wait_for_gate("APP-go")

@serve.deployment
class Model:
    def __call__(self):
        return "slow"

app = Model.bind()
"""


def start_slow_deploy(app, *command):
    app.write(SLOW_BUILD)
    process = app.instance.spawn(*(command or app.deploy_command))
    wait_until(lambda: app.records("importing"))
    return process


def assert_overtaken(process, app, kind):
    assert process.wait(30) == 1, process.output()
    assert f"application {app.name}: a later {kind} overtook" in process.output()
    app.open_gate("go")


def finish(process, app):
    app.open_gate("go")
    assert process.wait(30) == 0, process.output()
    assert app.answer() == "slow"


def names(instance):
    return set(instance.status()["applications"])


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("scale", "deployments/Model/scale", {"num_replicas": 2}),
        ("restart", "restart", {}),
        ("rollback", "rollback", {"to": 1}),
    ],
)
def test_a_later_change_cancels_a_deploy_whose_build_hangs(app, shared, kind, path, body):
    app.deploy_model("v1")
    slow = start_slow_deploy(app)
    assert shared.admin(f"{APPS}{app.name}/{path}", "POST", body).status == 200
    assert_overtaken(slow, app, kind)
    app.wait_until_running()
    assert app.answer() == "v1"


def test_a_deleted_application_does_not_come_back(app, shared):
    app.deploy_model("v1")
    slow = start_slow_deploy(app)
    shared.cli("delete", app.name)
    assert_overtaken(slow, app, "delete")
    assert not names(shared)


def test_delete_cancels_a_first_deploy(app, shared):
    slow = start_slow_deploy(app)
    shared.script(f"serve.delete({app.name!r})")
    assert_overtaken(slow, app, "delete")
    assert shared.admin(APPS + app.name, "DELETE").status == 404


def test_serve_run_cancels_an_earlier_deploy(app, shared):
    slow = start_slow_deploy(app)
    shared.script(f"""
        later = serve.deployment(lambda: "later").bind()
        serve.run(later, name="{app.name}", route_prefix="/{app.name}")
        serve.delete("")
    """)
    assert_overtaken(slow, app, "serve.run")
    assert app.answer() == "later"


def test_a_later_pruning_deploy_cancels_a_first_deploy(app, shared):
    slow = start_slow_deploy(app)
    assert shared.admin(APPS, "PUT", {"applications": []}).status == 200
    assert_overtaken(slow, app, "pruning deploy")
    assert not names(shared)


async def test_a_later_put_does_not_cancel_a_serve_run_that_it_would_not_prune():
    order = ChangeOrder()
    with order.pending(Change.requested("serve.run", ["a"], 1, is_imperative=True)) as pending:
        order.record(Change.requested("pruning deploy", [], prunes=True, spares_imperative=True))
        assert pending.refusal is None
        order.record(Change.requested("pruning deploy", [], prunes=True))
        assert "overtook" in pending.refusal


def test_deleting_all_applications_cancels_a_first_deploy(started):
    app = App(started)
    slow = start_slow_deploy(app)
    started.script("serve.shutdown()")
    assert_overtaken(slow, app, "delete of all applications")


def test_a_slow_deploy_prunes_only_what_was_not_changed_later(new_app, shared):
    app, scaled, untouched = new_app(), new_app(), new_app()
    scaled.deploy_model("v1")
    untouched.deploy_model("v1")
    slow = start_slow_deploy(app, *app.deploy_command, "--prune")
    shared.cli("scale", f"{scaled.name}/Model", 2)
    finish(slow, app)
    assert names(shared) == {app.name, scaled.name}
    assert f"{scaled.name} was changed by a later request" in slow.output()


def test_a_dry_run_or_a_refused_change_cancels_nothing(app, shared):
    app.deploy_model("v1")
    slow = start_slow_deploy(app)
    assert shared.admin(f"{APPS}{app.name}/rollback", "POST").status == 409
    app.deploy_model("v2", "--dry-run", "--prune")
    app.write("raise ValueError")
    app.deploy(code=1)
    finish(slow, app)


def test_a_slow_deploy_keeps_the_http_options_of_a_later_one(app, shared):
    entry = {"name": app.name, "route_prefix": f"/{app.name}", "import_path": app.name}
    config = {"applications": [entry], "http_options": {"request_timeout_s": 50}}
    slow = start_slow_deploy(app, "deploy", shared.write("slow.json", json.dumps(config)))
    later = {"applications": [], "http_options": {"request_timeout_s": 70}}
    assert shared.admin("/api/serve/deploy", "POST", {"config": later}).status == 200
    finish(slow, app)
    assert shared.status()["http_options"]["request_timeout_s"] == 70
    assert "a later deploy set http_options" in slow.output()


GATED_UPLOAD = """
from miniserve.cli.inputs.submission import read_submission
from miniserve.instance.client import Client

upload = Client.upload

def gated_upload(client, data):
    record("APP-uploading")
    wait_for_gate("APP-go")
    return upload(client, data)

Client.upload = gated_upload
read_submission("APP", [], None, name="APP").deploy(Client.require())
"""


def start_slow_upload(app):
    script = app.instance.write("upload.py", GATED_UPLOAD.replace("APP", app.name))
    process = app.instance.spawn(script, program=[sys.executable])
    wait_until(lambda: app.records("uploading"))
    return process


def test_a_change_during_a_deploy_s_upload_is_the_later_one(app, shared):
    app.deploy_model("v1")
    slow = start_slow_upload(app)
    shared.cli("delete", app.name)
    app.open_gate("go")
    assert_overtaken(slow, app, "delete")
    assert not names(shared)


def test_a_delete_that_finds_nothing_cancels_a_first_deploy_that_is_uploading(app, shared):
    app.write(SLOW_BUILD)
    slow = start_slow_upload(app)
    assert shared.admin(APPS + app.name, "DELETE").status == 404
    app.open_gate("go")
    assert_overtaken(slow, app, "delete")
    assert not names(shared)

    app.deploy_model("v1")
    assert app.answer() == "v1"


@pytest.mark.parametrize("elapsed", ["soon", "-1", "nan", "inf"])
def test_an_elapsed_time_that_is_no_duration_is_refused(shared, elapsed):
    headers = {"authorization": f"Bearer {shared.token}", "miniserve-elapsed-s": elapsed}
    reply = fetch(shared.admin_port, "/api/serve/run", "POST", {"applications": []}, headers)
    assert reply.status == 400 and "miniserve-elapsed-s" in reply.text


def test_a_deploy_older_than_the_kept_changes_is_refused():
    order = ChangeOrder()
    for number in range(KEPT_CHANGES + 1):
        order.record(Change("delete", frozenset({f"app{number}"}), requested_at=1 + number))
    oldest = Change("deploy", frozenset({"app0"}), requested_at=0)
    with pytest.raises(MiniserveError, match=f"over {KEPT_CHANGES}"), order.pending(oldest):
        pass
