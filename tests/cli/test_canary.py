"""`deploy --canary`, `promote`, `--verify` and `--message`, also from a config or Python."""

import subprocess

import pytest

from tests.cli.releases import App
from tests.support.harness import stays, wait_until

STABLE_AND_CANARY = {"one", "two"}


def test_a_canary_holds_its_share_until_it_is_promoted(app):
    app.deploy("one")
    deployed = app.deploy("two", "--canary", "50")
    assert "is a canary with 50% of the requests" in deployed.stdout
    assert f"miniserve promote {app.name}" in deployed.stdout
    assert app.answers() == STABLE_AND_CANARY

    assert "its canary goes on" in app.deploy("two").stdout
    assert app.status["canary"]["percent"] == 50
    assert "is a canary with 25% of the requests" in app.deploy("two", "--canary", "25").stdout

    refused = app.cli("restart", app.name, code=1)
    assert f"`miniserve promote {app.name}` or `miniserve rollback {app.name}`" in refused.stderr

    app.cli("scale", f"{app.name}/Model", 2)
    assert len(app.instance.replicas(app=app.name)) == 2
    assert app.status["canary"]["percent"] == 25

    assert "is running at" in app.cli("promote", app.name).stdout
    assert app.answers() == {"two"}
    assert "no canary" in app.cli("promote", app.name, code=1).stderr


def test_timed_steps_are_followed_to_the_end(app):
    app.deploy("one")
    deployed = app.deploy("two", "--canary", "5,25%", "--step-duration", "0.3")
    for words in ("gets 5% of the requests", "gets 25% of the requests", "is running at"):
        assert words in deployed.stdout
    assert app.answers() == {"two"}


def test_scale_does_not_wait_for_the_steps_of_a_canary(app):
    app.deploy("one")
    app.deploy("two", "--canary", "5,25", "--step-duration", "600", "--no-wait")
    app.cli("scale", f"{app.name}/Model", 2)
    assert len(app.instance.replicas(app=app.name)) == 2
    assert app.status["canary"]["step"] == 0


def test_a_canary_with_nothing_to_compare_is_ignored_with_a_warning(app):
    first = app.deploy("one", "--canary", "10")
    assert "the canary is ignored, because no earlier version is serving" in first.stderr
    moved = app.deploy("one", "--canary", "10", "--route-prefix", f"/{app.name}-moved")
    assert "there is nothing to compare" in moved.stderr
    assert app.status["canary"] is None


def test_each_application_of_a_config_has_its_own_canary_and_flags_replace_it(app):
    other = App(app.instance, f"{app.name}b")

    def deploy(answer, steps, *flags):
        app.write(answer)
        other.write(answer)
        config = app.write_config([app.entry(canary={"steps": steps}), other.entry()])
        return app.cli("deploy", config, *flags)

    deploy("one", [20])
    assert deploy("one", [30]).stdout.count("nothing changed") == 2
    deploy("two", [30])
    assert app.status["canary"]["percent"] == 30
    assert other.answers() == {"two"}
    deploy("three", [30], "--canary", "40")
    assert [one.status["canary"]["percent"] for one in (app, other)] == [40, 40]


def test_the_rest_api_starts_and_promotes_a_canary(started):
    app = App(started, "rest")
    app.deploy("one")
    app.write("two")
    config = {"applications": [app.entry(canary={"steps": [50]})]}
    assert started.admin("/api/serve/applications/", "PUT", config).status == 200
    wait_until(lambda: app.answers() == STABLE_AND_CANARY)

    promote = "/api/serve/applications/rest/promote"
    assert started.admin(promote, "POST").json()["applications"]["rest"]["deploy"] == 2
    wait_until(lambda: app.outcome == "succeeded")
    assert app.answers() == {"two"}
    assert started.admin(promote, "POST").status == 409


def test_serve_run_returns_while_its_canary_holds(app):
    ran = app.instance.script(f"""
        @serve.deployment
        class Model:
            def __init__(self, answer):
                self.answer = answer

            def __call__(self, request):
                return self.answer

        where = dict(name="{app.name}", route_prefix="/{app.name}")
        serve.run(Model.bind("one"), **where)
        serve.run(Model.bind("two"), **where, canary=50, message="a better model")
        for wrong in ([50, 5], True, "many", dict(step=5)):
            try:
                serve.run(Model.bind("three"), **where, canary=wrong)
            except serve.exceptions.ConfigError as error:
                print(error)
    """)
    assert f"miniserve promote {app.name}" in ran.stderr
    assert ran.stdout.count("serve.run: canary: ") == 4
    assert app.answers() == STABLE_AND_CANARY
    assert app.status["deploys"][-1]["description"] == "a better model"


def test_reload_uses_no_canary_and_keeps_a_version_that_fails_requests(app):
    app.deploy("one")
    app.write("two")
    config = app.write_config([app.entry(canary={"steps": [10]})])
    running = app.instance.spawn("run", config, "--reload")
    wait_until(lambda: "The admin API" in running.output())
    assert app.answers() == {"two"}

    app.write(None)
    wait_until(lambda: app.instance.get(f"/{app.name}").status == 500)
    with app.instance.traffic(clients=2, path=f"/{app.name}", pause_s=0.01):
        stays(lambda: app.outcome != "rolled_back", seconds=1.5)
    running.terminate()
    running.wait(30)


def test_verify_returns_when_the_rollback_window_has_ended(app):
    app.deploy("one")
    verified = app.deploy("two", "--verify", window_s=1)
    assert "waiting for the rollback window to end" in verified.stdout
    assert not app.status["is_watched"]


def test_verify_fails_if_the_version_is_rolled_back_for_its_errors(app):
    app.deploy("one")
    with app.instance.traffic(clients=2, path=f"/{app.name}", pause_s=0.01) as traffic:
        traffic.wait_for_more(100)
        failed = app.deploy(None, "--verify", code=1)
    assert "rolled back" in failed.stderr
    assert app.answers() == {"one"}


@pytest.mark.parametrize(("decision", "code"), [("promote", 0), ("rollback", 1)])
def test_verify_waits_for_the_decision_about_a_canary(app, decision, code):
    app.deploy("one")
    app.write("two", window_s=0.5)
    verifying = app.instance.spawn(*app.deploy_arguments, "--canary", "10", "--verify")
    wait_until(lambda: "is a canary" in verifying.output())
    app.cli(decision, app.name)
    assert verifying.wait(30) == code, verifying.output()


@pytest.mark.parametrize("change", ["rollback", "deploy"])
def test_verify_fails_if_the_version_is_left_before_its_verdict(app, change):
    app.deploy("one")
    app.write("two")
    verifying = app.instance.spawn(*app.deploy_arguments, "--verify")
    wait_until(lambda: "waiting for the rollback window" in verifying.output())
    if change == "rollback":
        app.cli("rollback", app.name)
        cause = "it was rolled back by hand"
    else:
        app.deploy("three")
        cause = "a later deploy replaced this one"
    assert verifying.wait(30) == 1
    assert cause in verifying.output()


def test_the_output_names_errors_as_a_cause_of_rollback_only_where_they_are_one(app):
    app.deploy("one")
    assert "rolled back if it fails clearly more requests" in app.deploy("two").stdout
    assert "rolled back if two of its replicas fail" in app.cli("rollback", app.name).stdout
    entry = app.entry(deployments=[{"name": "Model", "rollback_on_errors": False}])
    deployed = app.cli("deploy", app.write_config([entry]))
    assert "rolled back if two of its replicas fail" in deployed.stdout


def test_the_history_has_the_message_and_the_git_commit(app):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=app.folder, text=True).strip()

    app.write("one")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Add the model")
    commit = git("rev-parse", "--short", "HEAD")
    app.deploy("one", "--message", "the first model")
    app.deploy("two")
    app.write("three")
    app.cli(*app.deploy_arguments, env={"PATH": ""})

    deploys = app.status["deploys"]
    assert deploys[0]["description"] == "the first model"
    assert [deploy["git_commit"] for deploy in deploys] == [commit, f"{commit}-dirty", None]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--canary", "0"], "--canary should be percentages above 0 and at most 100"),
        (["--canary", "5,101"], "--canary should be percentages above 0 and at most 100"),
        (["--canary", "25,5"], "--canary should rise"),
        (["--canary", "nan"], "--canary should be a finite number"),
        (["--canary", "5,,6"], "--canary should be a percentage"),
        (["--canary", "5", "--step-duration", "0"], "--step-duration should be greater than 0"),
        (["--step-duration", "60"], "--step-duration needs --canary"),
        (["--check", " "], "--check should be a command"),
        (["--check", "true", "--check-timeout", "nan"], "--check-timeout should be above 0"),
        (["--check-timeout", "5"], "--check-timeout needs --check"),
        (["--check", "true", "--no-wait"], "--check has to wait"),
        (["--verify", "--no-wait"], "--verify has to wait"),
        (["--message", "x" * 501], "--message should have at most 500 characters"),
    ],
)
def test_a_bad_flag_is_named_before_any_instance_is_needed(instance, flags, error):
    assert error in instance.cli("deploy", "main:app", *flags, code=2).stderr
