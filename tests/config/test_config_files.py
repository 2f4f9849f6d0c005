"""Deploying from YAML, and the commands that change what runs."""

import json
import sys
import time

import pytest

from tests.support.harness import is_alive, wait_until

BUILDER = """
import pydantic

@serve.deployment(num_replicas=2)
class Greeter:
    def __init__(self, greeting):
        self.greeting = greeting

    def __call__(self):
        return self.greeting + os.environ.get("MARK", "")

class Args(pydantic.BaseModel):
    greeting: str
    times: int = 1

def build(args: Args):
    return Greeter.bind(args.greeting * args.times)
"""

TWO_APPS = """\
x-small: &small
  name: Greeter
  num_replicas: 1
applications:
  - name: en
    route_prefix: /en
    import_path: greet:build
    args: {greeting: hi, times: 2}
    deployments:
      - <<: *small
        max_ongoing_requests: 3
  - name: fr
    route_prefix: /fr
    import_path: greet.build
    args: {greeting: salut}
    runtime_env:
      env_vars: {MARK: "!secret"}
"""


@pytest.fixture
def two_apps(shared, new_app):
    shared.write("greet.py", BUILDER)
    saved_on_windows = TWO_APPS.replace("\n", "\r\n").encode("utf-8-sig")
    (shared.folder / "two.yaml").write_bytes(saved_on_windows)
    shared.cli("deploy", "two.yaml")
    return shared


def snapshot(instance):
    apps = instance.status()["applications"]
    return {name: (instance.pids(app=name), app["deploys"]) for name, app in apps.items()}


def test_a_file_gives_args_overrides_and_env_vars_and_config_writes_it_back(two_apps):
    assert two_apps.get("/en").text == "hihi" and two_apps.get("/fr").text == "salut!secret"
    assert len(two_apps.pids(app="en")) == 1 and len(two_apps.pids(app="fr")) == 2
    assert "!secret" not in json.dumps([two_apps.status(), two_apps.events()])

    two_apps.cli("scale", "fr/Greeter", "--min", 1, "--max", 3)
    before = snapshot(two_apps)
    two_apps.write("back.yaml", two_apps.cli("config").stdout)
    assert two_apps.cli("deploy", "back.yaml").stdout.count("nothing changed") == 2
    assert snapshot(two_apps) == before
    assert "/en" not in two_apps.cli("config", "--name", "fr").stdout


CAP = "max_ongoing_requests: 3"
WRONG = [
    (CAP, "autoscaling_config: {max_ongoing_requests: 3}", 11, "It belongs on a deployment"),
    (CAP, "num_replica: 3", 11, "'num_replica'. Did you mean 'num_replicas'?"),
    (CAP, "rolling_update_percentage: 20", 11, "20% is written 0.2"),
    (CAP, "rolling_update_percentage: 20%", 11, "20% is written 0.2"),
    (CAP, "name: Greter", 11, "no deployment 'Greter'. Did you mean 'Greeter'?"),
    (CAP, "user_config: 3", 11, "needs a class with a `reconfigure`"),
    ("route_prefix: /fr", "name: de", 13, "'name'"),
    ("route_prefix: /fr", "route_prefix: /en", 13, "two applications have the route_prefix '/en'"),
    ("name: fr", "name: de", 13, "'/fr' belongs to application fr"),
    ("greet.build", "great:build", 14, "there is no module 'great'"),
    ("greet.build", "greet:biuld", 14, "Did you mean 'build'?"),
    ("{greeting: salut}", "{greting: salut}", 14, "greeting: Field required"),
    ('env_vars: {MARK: "!secret"}', "working_dir: nowhere", 16, "there is no folder"),
]


def test_a_wrong_file_is_refused_whole_with_its_line_and_nothing_changes(two_apps):
    before = snapshot(two_apps)
    for old, new, line, words in WRONG:
        # The first application changes too, and must not be deployed by itself.
        two_apps.write("wrong.yaml", TWO_APPS.replace("times: 2", "times: 3").replace(old, new))
        said = two_apps.cli("deploy", "wrong.yaml", code=2).stderr
        assert f"wrong.yaml:{line}: " in said and words in said, new
    assert snapshot(two_apps) == before


def test_deploying_one_of_two_leaves_the_other_unless_pruned(two_apps):
    before = snapshot(two_apps)
    two_apps.write("one.yaml", TWO_APPS.partition("  - name: fr")[0].replace("hi,", "ho,"))
    said = two_apps.cli("deploy", "one.yaml", "--dry-run", "--prune").stdout
    assert said.splitlines() == ["en: would restart Greeter (args)", "fr: would be deleted"]
    assert snapshot(two_apps) == before

    two_apps.cli("deploy", "one.yaml")
    assert two_apps.get("/en").text == "hoho" and two_apps.get("/fr").status == 200
    assert snapshot(two_apps)["fr"] == before["fr"]
    two_apps.cli("deploy", "one.yaml", "--prune")
    assert list(snapshot(two_apps)) == ["en"] and not any(map(is_alive, before["fr"][0]))
    assert two_apps.get("/fr").status == 404


def test_what_build_writes_deploys_as_the_code_does(shared, new_app):
    shared.write("greet.py", BUILDER)
    shared.cli("deploy", "greet:build", "greeting=yo", "times=2", "--name", "app1")
    shared.cli("build", "greet:build", "greeting=yo", "times=2", "-o", "built.yaml")
    assert "num_replicas: 2" in (shared.folder / "built.yaml").read_text()
    assert "nothing changed" in shared.cli("deploy", "built.yaml").stdout
    assert shared.get("/").text == "yoyo"


def test_objects_that_cannot_be_pickled_are_no_obstacle(app):
    app.write("""
        import threading
        from fastapi import FastAPI

        lock = threading.Lock()
        web = FastAPI()
        web.state.lock = threading.Lock()

        @serve.deployment(num_replicas=2, max_ongoing_requests=1)
        @serve.ingress(web)
        class Locked:
            @web.get("/pid")
            def pid(self):
                with lock, web.state.lock:
                    time.sleep(0.02)
                    return os.getpid()

        app = Locked.bind()
    """)
    app.deploy()
    with app.instance.traffic(4, f"/{app.name}/pid") as traffic:
        wait_until(lambda: {one.text for one in traffic.outcomes[:]} >= set(map(str, app.pids())))
    assert len(app.pids()) == 2 and not traffic.failures


def test_scale_restart_and_delete_do_what_they_say_and_name_what_exists(app, shared):
    app.deploy_model("v1")
    (first,) = app.pids()
    assert "num_replicas unset → 3" in shared.cli("scale", "Model", 3).stdout
    assert len(app.pids()) == 3 and app.pids()[0] == first
    shared.cli("scale", "Model", "--max", 5)
    bounds = app.deployment()["deployment_config"]["autoscaling_config"]
    assert (bounds["min_replicas"], bounds["max_replicas"]) == (3, 5)

    app.write_model("v2")
    before = app.pids()
    with app.traffic() as traffic:
        shared.cli("restart")
    assert len(app.pids()) == 3 and not set(before) & set(app.pids()) and not traffic.failures
    assert app.answer() == "v1"

    for command, code, words in [
        (["scale", "Modle", 2], 1, f"There are: {app.name}/Model"),
        (["scale", "Model"], 2, "either a COUNT"),
        (["scale", "Model", 0], 2, "minimum of 0"),
        (["scale", "Model", "--min", 9], 2, "min_replicas (9) is above max_replicas (5)"),
        (["restart", "--deployment", "Modle"], 1, "Did you mean 'Model'?"),
        (["delete", "other"], 1, app.name),
    ]:
        assert words in shared.cli(*command, code=code).stderr
    pids = app.pids()
    shared.cli("delete", app.name)
    assert not shared.status()["applications"] and not any(map(is_alive, pids))


def test_logging_config_comes_from_the_nearest_level_that_has_one(app, shared):
    app.write_model("v1")
    override = {"name": "Model"}
    entry = {"name": app.name, "import_path": app.name, "deployments": [override]}
    whole = {"applications": [entry]}
    for place, level in ((whole, "DEBUG"), (entry, "WARNING"), (override, "ERROR")):
        place["logging_config"] = {"log_level": level}
        assert shared.admin("/api/serve/applications/", "PUT", whole).status == 200
        app.wait_until_running()
        assert app.deployment()["deployment_config"]["logging_config"]["log_level"] == level
    assert app.records("starts") == ["v1"]


def test_a_new_prefix_moves_the_app_in_place(app, shared):
    app.deploy_model("v1")
    pids = app.pids()
    app.deploy_file(route_prefix="/moved")
    assert shared.get("/moved").text == "v1" and shared.get(f"/{app.name}").status == 404
    assert app.pids() == pids


def test_a_prefix_is_not_given_away_while_a_rollback_may_need_it(new_app):
    first, second = new_app(), new_app()
    second.write_model("second")
    first.deploy_model("v1")
    first.write_model("v2")
    first.deploy_file(route_prefix="/moved")
    assert "can be rolled back" in second.deploy_file(route_prefix=f"/{first.name}", code=2).stderr


def test_options_for_the_start_of_an_instance_are_ignored_aloud(shared):
    file = shared.write(
        "late.yaml",
        """
        proxy_location: HeadOnly
        http_options: {host: 127.0.0.1, port: 1, keep_alive_timeout_s: 7}
        applications: []
        """,
    )
    ended = shared.cli("deploy", file, "--dry-run")
    assert [line.split()[1] for line in ended.stderr.splitlines()] == ["proxy_location", "port"]
    assert "would update in place (keep_alive_timeout_s 90.0 → 7.0)" in ended.stdout
    assert shared.status()["http_options"]["keep_alive_timeout_s"] == 90


@pytest.mark.parametrize("route", ["code", "file", "flag", "file, later"])
def test_a_request_timeout_is_the_same_by_every_route(instance, route):
    instance.write(
        "main.py",
        """
        @serve.deployment(graceful_shutdown_timeout_s=0)
        async def slow():
            await asyncio.sleep(60)

        app = slow.bind()
        """,
    )
    config = {
        "http_options": {"request_timeout_s": 0.5},
        "applications": [{"import_path": "main:app"}],
    }
    instance.write("serve.json", json.dumps(config))
    if route == "code":
        script = """
            import main
            serve.start(http_options={"port": 0, "request_timeout_s": 0.5})
            serve.run(main.app)
            record("serving")
            time.sleep(120)
        """
        instance.spawn(instance.write("script.py", script), program=[sys.executable])
        wait_until(lambda: instance.records("serving"))
        instance.port = instance.status()["http_options"]["port"]
    elif route == "file":
        instance.run("serve.json")
    elif route == "flag":
        instance.run("main:app", "--request-timeout", 0.5)
    else:
        instance.start("--request-timeout", 30).cli("deploy", "serve.json")
    began = time.monotonic()
    assert instance.get().status == 408
    assert 0.45 < time.monotonic() - began < 5
    assert instance.status()["http_options"]["request_timeout_s"] == 0.5
