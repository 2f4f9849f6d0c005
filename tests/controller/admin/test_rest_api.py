"""The admin API, as a program without the command line uses it."""

import concurrent.futures
import re
import stat

import pytest
from fastapi.openapi.models import OpenAPI

from miniserve.controller.admin.body import MAX_BODY_BYTES
from tests.support.harness import ROOT, fetch, wait_until

APPS = "/api/serve/applications/"


def entry(app, **more):
    return {"name": app.name, "route_prefix": f"/{app.name}", "import_path": app.name} | more


def test_put_answers_before_it_runs_and_replaces_the_whole_set(shared, new_app):
    first, second = new_app(), new_app()
    first.write_model("first", constructor='wait_for_gate("APP-go")')
    second.write_model("second")
    reply = shared.admin(APPS, "PUT", {"applications": [entry(first)]})
    assert (reply.status, reply.body) == (200, b"")
    status = first.status()
    assert (status["status"], status["source"]) == ("DEPLOYING", "declarative")
    assert status["deployed_app_config"] == entry(first)
    first.open_gate("go")
    assert first.answer() == "first"

    shared.admin(APPS, "PUT", {"applications": [entry(second)]})
    wait_until(lambda: list(shared.status()["applications"]) == [second.name])
    assert second.answer() == "second"


def test_put_leaves_an_application_from_serve_run_unless_it_takes_its_name(shared, app):
    shared.script(f"serve.run(serve.deployment(lambda: 'script').bind(), name='{app.name}')")
    assert shared.admin(APPS, "PUT", {"applications": []}).status == 200
    assert (app.status()["status"], shared.get().text) == ("RUNNING", "script")

    app.write_model("config")
    shared.admin(APPS, "PUT", {"applications": [entry(app)]})
    app.wait_until_running()
    assert app.answer() == "config"
    shared.admin(APPS, "PUT", {"applications": []})
    wait_until(lambda: not shared.status()["applications"])


def test_scale_restart_rollback_events_and_delete_take_any_name(app, shared):
    name, url = "team/a b?", f"{APPS}team%2Fa%20b%3F"

    def change(path, body):
        reply = shared.admin(path, "POST", body)
        assert reply.status == 200, reply.text
        wait_until(lambda: shared.app(name)["status"] == "RUNNING")
        return reply.json()["applications"][name]

    for version in ("v1", "v2"):
        app.write_model(version)
        change("/api/serve/deploy", {"config": {"applications": [entry(app, name=name)]}})
    scaled = change(f"{url}/deployments/Model/scale", {"num_replicas": 2})
    assert (scaled["deploy"], scaled["changes"][0]["action"]) == (3, "update")
    pids = shared.pids(app=name)
    assert change(f"{url}/restart", None)["changes"][0]["action"] == "restart"
    assert len({*pids, *shared.pids(app=name)}) == 4
    change(f"{url}/rollback", {})
    assert app.answer() == "v1"
    events = shared.admin("/api/serve/events?app=team%2Fa%20b%3F").json()
    assert (1, 2) in [(event["old"], event["new"]) for event in events]
    assert shared.admin(url, "DELETE").status == 200
    wait_until(lambda: name not in shared.status()["applications"])


def test_an_earlier_request_with_a_slow_import_does_not_undo_a_later_one(app, shared):
    app.write("""
        record("APP-importing")
        wait_for_gate("APP-go")
        app = serve.deployment(lambda: "earlier").bind()
    """)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(shared.admin, APPS, "PUT", {"applications": [entry(app)]})
        wait_until(lambda: app.records("importing"))
        app.deploy_model("later")
        app.open_gate("go")
        assert slow.result().status == 409
    assert app.answer() == "later" and app.outcomes() == ["succeeded"]


def spec(*deployments):
    return {"applications": [{"name": "a", "deployments": deployments}]}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("PUT", APPS, "{", 400, "not valid JSON"),
        ("PUT", APPS, b"\xff", 400, "not valid JSON"),
        ("PUT", APPS, "", 400, "'applications' is required"),
        ("PUT", APPS, "[]", 400, "mapping"),
        ("PUT", APPS, '{"applications": [], "applications": []}', 400, "given twice"),
        ("PUT", APPS, '{"applications": [], "config_id": "\\ud800"}', 400, "not valid JSON"),
        pytest.param("PUT", APPS, "[" * 10**5, 400, "nested", id="deep"),
        ("PUT", APPS, {"aplications": []}, 400, "Did you mean 'applications'?"),
        ("PUT", APPS, {"applications": [{"import_path": "absent:app"}]}, 400, "no module 'absent'"),
        ("PUT", APPS, {"applications": [{"import_path": ""}]}, 400, "module:attribute"),
        ("PUT", APPS, {"applications": [{"import_path": "a\0:b"}]}, 400, "no module"),
        ("POST", "/api/serve/run", spec(), 400, "at least 1"),
        ("POST", "/api/serve/run", spec({"name": "A", "callees": ["B"]}), 400, "after its callees"),
        ("POST", APPS + "a/restart", {}, 404, "no application 'a'"),
        ("POST", APPS + "a/deployments/A/scale", {}, 400, "give either"),
        ("POST", APPS + "a/deployments/A/scale", {"num_replicas": True}, 400, "a number"),
        ("DELETE", APPS + "a", None, 404, "no application 'a'"),
    ],
)
def test_a_wrong_request_is_refused_in_words(shared, method, path, body, status, words):
    reply = shared.admin(path, method, body)
    assert reply.status == status and words in reply.text
    assert shared.status()["applications"] == {}


def test_a_body_past_the_limit_is_refused_unread(shared):
    headers = {"authorization": f"Bearer {shared.token}", "content-length": str(MAX_BODY_BYTES + 1)}
    assert fetch(shared.admin_port, APPS, "PUT", headers=headers).status == 413


def operations(shared):
    document = shared.admin("/openapi.json").json()
    return {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def test_every_route_about_the_instance_needs_the_token_that_only_its_owner_can_read(shared):
    for (method, path), operation in operations(shared).items():
        assert operation["security"] or not path.startswith("/api/")
        for headers in ({}, {"authorization": "Bearer wrong"}):
            target = re.sub("[{}]", "", path.replace("{module}", "api.js"))
            reply = fetch(shared.admin_port, target, method, headers=headers)
            assert reply.status == (401 if operation["security"] else 200), (method, path)
    for name in ("token", "state.db"):
        assert stat.S_IMODE((shared.home / name).stat().st_mode) == 0o600


def test_the_openapi_document_is_valid_and_the_manual_lists_its_routes(shared):
    reply = shared.admin("/openapi.json")
    OpenAPI.model_validate(reply.json())
    schemas = reply.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', reply.text)) <= set(schemas)
    share = schemas["DeploymentConfig"]["properties"]["rolling_update_percentage"]
    assert (share["default"], share["exclusiveMinimum"], share["maximum"]) == (0.2, 0, 1)
    assert not re.search(r'"(ge|gt|le)":', reply.text), "these are not JSON Schema's keywords"

    found = operations(shared)
    assert len({one["operationId"] for one in found.values()}) == len(found)
    manual = (ROOT / "docs/rest-api.md").read_text()
    assert set(re.findall(r"`(GET|PUT|POST|DELETE) (/\S*)`", manual)) == set(found)
    assert "ray_version" in shared.admin("/api/ray/version").json()
