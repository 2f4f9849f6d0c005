"""`miniserve run --reload`."""

import signal

from tests.support.harness import FREE_PORTS, wait_until

SOURCE = """
from words import WORD

@serve.deployment
class Model:
    def __init__(self):
        record("starts", WORD)
        assert WORD != "raises", "cannot start"
        time.sleep(600 * (WORD == "hangs"))

    def __call__(self):
        return WORD

app = Model.bind()
"""


def test_each_save_deploys_and_the_last_good_version_outlasts_the_bad_ones(instance):
    instance.write("main.py", SOURCE)
    instance.write("words.py", "WORD = (")
    run = instance.spawn("run", "main:app", "--reload", *FREE_PORTS)
    wait_until(lambda: "Nothing is serving" in run.output() or run.poll() is not None)
    assert "SyntaxError" in run.output() and run.poll() is None

    instance.write("words.py", "WORD = 'first'")
    wait_until(lambda: "Serving default at" in run.output())
    instance.port = instance.status()["http_options"]["port"]
    with instance.traffic(2, pause_s=0.02) as traffic:
        instance.write("words.py", "WORD = ]")
        wait_until(lambda: "The last good version keeps serving" in run.output())
        instance.write("words.py", "WORD = 'raises'")
        wait_until(lambda: "rolled back to" in run.output())
        instance.write("words.py", "WORD = 'hangs'")
        wait_until(lambda: "hangs" in instance.records("starts"))
        instance.write("words.py", "WORD = 'second'")
        wait_until(lambda: traffic.outcomes[-1].text == "second")
    assert not traffic.failures
    assert {outcome.text for outcome in traffic.outcomes} == {"first", "second"}
    run.send_signal(signal.SIGINT)
    assert run.wait(30) == 0


def test_a_saved_config_adds_and_removes_apps_in_an_instance_that_was_joined(started):
    def save(*names):
        apps = (f"- {{name: {name}, route_prefix: /{name}, import_path: main}}" for name in names)
        started.write("serve.yaml", "\n".join(["applications:", *apps]))

    started.write("main.py", SOURCE)
    started.write("words.py", "WORD = 'word'")
    started.cli("deploy", "main:app", "--name", "theirs")
    save("one")
    run = started.spawn("run", "serve.yaml", "--reload")
    wait_until(lambda: "Serving one" in run.output())
    save("two", "two")
    wait_until(lambda: "serve.yaml:3: " in run.output())
    save("two")
    wait_until(lambda: "Serving two" in run.output())
    wait_until(lambda: set(started.status()["applications"]) == {"theirs", "two"})
    run.send_signal(signal.SIGTERM)
    assert run.wait(30) == 0
    assert list(started.status()["applications"]) == ["theirs"]
