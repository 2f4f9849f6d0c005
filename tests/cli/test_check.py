"""`deploy --check`: a command decides whether a new version gets any requests."""

import shlex
import signal
import sys

import pytest

from tests.cli.releases import App
from tests.support.harness import is_alive, wait_until

# It prints what the preview answers, and fails if that is "wrong".
ASK = """
import os, sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
answer = opener.open(os.environ["MINISERVE_PREVIEW_URL"] + "/a/path?a=1").read().decode()
print(os.environ["MINISERVE_PREVIEW_APP"], "answers", answer)
sys.exit(3 if answer == "wrong" else 0)
"""
CHECK = shlex.join([sys.executable, "-c", ASK])


def hanging_check(app):
    """A command whose child hangs, and a function that returns that child's pid once it runs."""
    command = f"sleep 100 & echo $! > {app.name}-child.record; wait"
    return command, lambda: int(wait_until(lambda: app.instance.records(f"{app.name}-child"))[0])


def test_a_check_sees_the_new_version_and_lets_it_go_on(app):
    assert f"{app.name} answers one" in app.deploy("one", "--check", CHECK).stdout
    checked = app.deploy("two", "--check", CHECK)
    assert checked.stdout.count(f"{app.name} answers two") == 1
    assert checked.stdout.count("is ready for its check") == 1
    assert app.answers() == {"two"}

    app.deploy("three", "--check", CHECK, "--canary", "50")
    assert app.answers() == {"two", "three"}


@pytest.mark.parametrize(
    ("command", "error"),
    [(CHECK, "exited with 3"), ("./no-such-check", "could not start"), ("kill $$", "signal 15")],
    ids=["wrong answer", "no such command", "killed"],
)
def test_a_failed_check_leaves_the_old_version_with_every_request(app, command, error):
    app.deploy("one")
    with app.instance.traffic(clients=1, path=f"/{app.name}", pause_s=0.01) as traffic:
        failed = app.deploy("wrong", "--check", command, code=1)
        wait_until(lambda: app.status["status"] == "RUNNING")
    assert error in failed.stderr
    assert {outcome.text for outcome in traffic.outcomes} == {"one"}
    assert app.outcome == "rolled_back"
    assert error in app.status["message"]


def test_a_first_deploy_fails_with_its_check(app):
    app.deploy("wrong", "--check", CHECK, code=1)
    wait_until(lambda: app.status["status"] == "DEPLOY_FAILED")


def test_a_check_that_hangs_is_killed_with_its_children(app):
    app.deploy("one")
    command, child_pid = hanging_check(app)
    failed = app.deploy("two", "--check", command, "--check-timeout", "0.5", code=1)
    assert "did not end within 0.5 s (--check-timeout)" in failed.stderr
    wait_until(lambda: not is_alive(child_pid()))
    wait_until(lambda: app.outcome == "rolled_back")
    assert app.answers() == {"one"}


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name)
def test_an_interrupt_kills_the_check_and_aborts_the_deploy(app, interrupt):
    app.deploy("one")
    app.write("two")
    command, child_pid = hanging_check(app)
    deploying = app.instance.spawn(*app.deploy_arguments, "--check", command)
    pid = child_pid()
    deploying.send_signal(interrupt)
    assert deploying.wait(30) == 1
    assert "the check was interrupted" in deploying.output()
    wait_until(lambda: not is_alive(pid))
    wait_until(lambda: app.outcome == "rolled_back")
    assert app.answers() == {"one"}


def test_several_applications_go_on_only_if_every_check_passes(app):
    other = App(app.instance, f"{app.name}b")
    config = app.write_config([app.entry(), other.entry()])

    def deploy(answer, other_answer, code=0):
        app.write(answer)
        other.write(other_answer)
        return app.cli("deploy", config, "--check", CHECK, code=code)

    assert deploy("one", "one").stdout.count("the check passed") == 2
    assert f"application {other.name} exited with 3" in deploy("two", "wrong", code=1).stderr
    wait_until(lambda: app.status["status"] == other.status["status"] == "RUNNING")
    assert app.answers() == other.answers() == {"one"}

    partly = deploy("two", "one")
    assert partly.stdout.count("the check passed") == 1
    assert f"{other.name} has no new version that waits for a check" in partly.stderr
    assert app.answers() == {"two"}


def test_a_check_without_http_is_refused_before_anything_changes(app):
    app.write("one")
    config = app.write_config([app.entry(route_prefix=None)])
    assert "(--check) needs HTTP" in app.cli("deploy", config, "--check", "true", code=2).stderr
    assert app.name not in app.instance.status()["applications"]
