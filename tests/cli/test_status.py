"""`status`, `events` and `logs`, and the help of every command."""

import contextlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest
from typer import Typer
from typer.main import get_command

from miniserve import cli
from miniserve.wire.messages import ReadLogs
from miniserve.worker.logs import NodeLogs
from tests.support.harness import FREE_PORTS, MINISERVE, is_alive, wait_until

SHOP = """
import logging
log = logging.getLogger("ray.serve")

@serve.deployment(logging_config={"encoding": "JSON"})
class Stock:
    def __call__(self, word):
        log.info("stock saw %s", word, extra={"shelf": 7})

@serve.deployment(num_replicas=2, max_ongoing_requests=1)
class Front:
    def __init__(self, stock):
        self.stock = stock
        print("front is up")

    async def __call__(self, request):
        word = request.query_params.get("say", "")
        log.info("front saw %s", word)
        if word == "hold":
            await gate("hold")
        await self.stock.remote(word)

app = Front.bind(Stock.bind())
"""
OTHER = """
@serve.deployment(name="[red]Odd")
def odd():
    print("odd was asked")

app = odd.bind()
"""
COMMANDS = [name for panel in cli._COMMANDS.values() for name in panel]


@pytest.fixture(scope="module")
def shop(shared):
    shared.deploy(SHOP, "--name", "shop", module="shop")
    shared.deploy(OTHER, "--name", "other", "--route-prefix", "/other", module="other")
    return shared


def logged(instance, text, *arguments):
    def found():
        lines = json.loads(instance.cli("logs", "--json", *arguments).stdout)
        return lines if any(text in line["text"] for line in lines) else None

    return wait_until(found)


@contextlib.contextmanager
def following(instance, *arguments):
    process = instance.spawn(*arguments)
    yield process.output
    process.send_signal(signal.SIGINT)
    process.wait(30)
    assert "Traceback" not in process.output()


def test_status_shows_replicas_load_and_the_reason(shop):
    with shop.traffic(5, "/?say=hold"):
        wait_until(lambda: shop.deployment("Front", "shop")["queued"] == 3)
        busy = shop.cli("status").stdout
        shop.open_gate("hold")
        wait_until(lambda: shop.deployment("Front", "shop")["recent"]["rps"])
        flowing = shop.cli("status").stdout
    version = shop.app("shop")["version"]
    assert re.search(rf"^shop  RUNNING  version \w+  {shop.url}/$", busy, re.MULTILINE)
    assert re.search(r"DEPLOYMENT +STATUS +READY +RUNNING +QUEUED +REQ/S +ERR/S +P50 +P99", busy)
    assert re.search(
        rf"Front +HEALTHY +2/2 +2 +3 .*\n +replicas: 2 running on {version}\n"
        r" +why: num_replicas is 2\n",
        busy,
    )
    assert re.search(r"head +ALIVE +4 ", busy)
    assert "[red]Odd" in busy
    rate = re.search(
        r"Front +HEALTHY +2/2 +\d +\d +([\d.,]+) +0.0 +[\d.]+ m?s +[\d.]+ m?s", flowing
    )
    assert rate[1] != "0.0"


def test_json_status_loads_no_more_than_it_needs(shop):
    ended = shop.cli("status", "--json", "--name", "other", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert list(json.loads(ended.stdout)["applications"]) == ["other"]
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in imported
    assert "rich" not in imported
    whole = shop.cli("status", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert list(json.loads(whole.stdout)["applications"]) == ["shop", "other"]
    assert not re.search(r"\| +(typer|rich)$", whole.stderr, re.MULTILINE)


def test_a_piped_watch_repeats_with_no_colour_or_animation(shop):
    with following(shop, "status", "--watch", "--name", "shop") as output:
        wait_until(lambda: output().count("shop  RUNNING") >= 2)
    assert "\x1b" not in output()
    assert "Odd" not in output()


def test_in_a_terminal_a_watch_is_coloured_and_redraws_in_place(shop):
    ours, theirs = pty.openpty()
    env = {key: value for key, value in shop.env.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([*MINISERVE, "status", "--watch"], stdout=theirs, env=env) as watch:
        os.close(theirs)
        seen = b""
        try:
            while seen.count(b"[red]Odd") < 3:
                seen += os.read(ours, 2**16)
        finally:
            watch.kill()
    os.close(ours)
    assert b"\x1b[32mHEALTHY" in seen
    assert b"\x1b[1A" in seen


def test_events_list_decisions_and_follow_new_ones(shop):
    with following(shop, "events", "shop", "--follow", "--json") as output:
        wait_until(lambda: "is running" in output())
        shop.cli("scale", "Stock", 2)
        os.kill(shop.pids("Stock", "shop")[0], signal.SIGKILL)
        wait_until(lambda: "died" in output())
        shop.cli("scale", "Stock", 1)
    followed = [json.loads(line) for line in output().splitlines()]
    assert {event["kind"] for event in followed} == {"deploy", "scale", "health"}
    assert {event["app"] for event in followed} == {"shop"}
    assert json.loads(shop.cli("events", "--app", "shop", "--json").stdout)[: len(followed)] == (
        followed
    )
    listed = shop.cli("events", "Stock").stdout
    assert re.search(r"\d\d:\d\d:\d\d  scale   shop/Stock: 1 → 2: ", listed)
    assert "deploying" not in listed


def test_logs_carry_the_request_id_across_a_handle_call_as_text_and_json(shop):
    shop.get("/?say=traced", headers={"x-request-id": "trace-me"})
    logged(shop, "INFO trace-me front saw traced", "Front")
    [line] = logged(shop, "stock saw traced", "--deployment", "Stock", "--tail", 1)
    assert json.loads(line["text"]) | {"asctime": ""} == {
        "asctime": "",
        "levelname": "INFO",
        "application": "shop",
        "deployment": "Stock",
        "replica": line["process"],
        "request_id": "trace-me",
        "route": "/",
        "message": "stock saw traced",
        "shelf": 7,
    }


def test_a_clients_text_cannot_forge_a_line_or_drive_the_terminal(shop):
    shop.get("/?say=%1B]0;owned%07%0AERROR+forged")
    logged(shop, "ERROR forged", "Front")
    printed = shop.cli("logs", "Front").stdout
    assert r"front saw \x1b]0;owned\x07" in printed
    assert re.search(r"Front-\d+    ERROR forged$", printed, re.MULTILINE)


def test_logs_are_chosen_by_application_and_outlive_their_replica(shop):
    [replica] = shop.replicas(app="other")
    shop.get("/other")
    assert {line["app"] for line in logged(shop, "odd was asked", "other")} == {"other"}
    os.kill(replica["pid"], signal.SIGKILL)
    wait_until(lambda: not is_alive(replica["pid"]))
    wait_until(lambda: shop.pids(app="other") not in ([], [replica["pid"]]))
    printed = shop.cli("logs", replica["replica_id"]).stdout
    assert f"{replica['replica_id']}  odd was asked" in printed


def test_a_replica_s_id_selects_the_events_of_its_deployment_even_after_its_death(shop):
    def deployments_in_events(name):
        return {
            event["deployment"] for event in json.loads(shop.cli("events", name, "--json").stdout)
        }

    replica = shop.replicas("Front", "shop")[0]
    os.kill(replica["pid"], signal.SIGKILL)
    wait_until(lambda: replica["pid"] not in shop.pids("Front", "shop"))
    survivor = shop.replicas("Front", "shop")[0]
    assert deployments_in_events(replica["replica_id"]) == {"Front"}
    assert deployments_in_events(survivor["replica_id"]) == {"Front"}


def test_the_id_of_a_replica_that_died_without_output_is_still_recognised(instance):
    instance.start()
    instance.deploy("""
        @serve.deployment
        def silent(): ...

        app = silent.bind()
    """)
    [dead] = instance.replicas()
    os.kill(dead["pid"], signal.SIGKILL)
    wait_until(lambda: instance.pids() not in ([], [dead["pid"]]))
    [successor] = instance.replicas()

    assert "died" in instance.cli("events", dead["replica_id"]).stdout
    refusal = instance.cli("logs", dead["replica_id"], code=1).stderr
    assert f"has left output. Now there are: {successor['replica_id']}." in refusal


def test_an_error_in_a_flag_does_not_refer_to_a_config_that_the_user_never_wrote(shop):
    ended = shop.cli("deploy", "other:app", "--route-prefix", "no-slash", code=2)
    assert ended.stderr.startswith("Error: route_prefix ")


def test_following_two_nodes_through_rotations_gives_each_line_once(instance):
    rotation = {"MINISERVE_LOG_ROTATE_BYTES": "4000"}
    instance.start(env=rotation)
    far = {"MINISERVE_TOKEN": instance.token, "MINISERVE_HOME": str(instance.folder.parent / "b")}
    address = instance.status()["address"]
    instance.spawn(
        "worker", "--address", address, "--node-id", "b", "--port", 0, env=far | rotation
    )
    wait_until(lambda: "b" in instance.status()["nodes"])
    source = """
        import threading

        @serve.deployment(num_replicas=2, max_replicas_per_node=1)
        class Talker:
            def __init__(self):
                threading.Thread(target=self.talk, daemon=True).start()

            def talk(self):
                for turn in range(6):
                    wait_for_gate(turn)
                    for number in range(turn * 50, turn * 50 + 50):
                        print(f"line {number}".ljust(40, "."))

        app = Talker.bind()
    """
    instance.deploy(source)
    with following(instance, "logs", "Talker", "--follow", "--json") as output:
        for turn in range(6):
            instance.open_gate(turn)
            wait_until(lambda last=turn * 50 + 49: output().count(f"line {last}.") == 2)
    lines = [json.loads(line) for line in output().splitlines()]
    for node in ("head", "b"):
        said = [line["text"].rstrip(".") for line in lines if line["node_id"] == node]
        assert said == [f"line {number}" for number in range(300)]
    files = list(instance.home.rglob("*Talker*.log*"))
    assert any(file.name.endswith(".log.1") for file in files)
    assert sum(file.read_text().count("\n") for file in files) < 200


def test_a_rotation_size_that_is_no_number_is_refused(instance):
    ended = instance.cli("start", *FREE_PORTS, code=2, env={"MINISERVE_LOG_ROTATE_BYTES": "10MB"})
    assert "MINISERVE_LOG_ROTATE_BYTES is '10MB'" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_torn_line_hides_no_other(tmp_path):
    logs = NodeLogs(tmp_path, echoes=False)
    output = logs.for_process("A-1", "app", "A")
    output.write("before")
    with output.path.open("ab") as file:
        file.write(b"\0\xff\n")
    output.write("after")
    for after in (0, 1):
        assert [line["text"] for line in logs.read(ReadLogs(after=after))] == ["before", "after"]


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("status --name shpo", ["shop", "other"]),
        ("events --app shpo", ["shop", "other"]),
        ("events shpo", ["shop", "Front"]),
        ("logs --app shop --deployment Frnt", ["Front", "Stock"]),
        ("logs --replica Front-999", ["Stock-"]),
    ],
)
def test_an_unknown_name_lists_those_that_exist(shop, command, names):
    ended = shop.cli(*command.split(), code=1)
    assert not ended.stdout
    assert all(name in ended.stderr for name in [command.split()[-1], *names]), ended.stderr


@pytest.mark.parametrize("command", ["status", "events", "logs", "dashboard"])
def test_with_no_instance_a_command_says_how_to_start_one(instance, command):
    ended = instance.cli(command, code=1)
    assert not ended.stdout
    assert re.search("no miniserve instance is running .* `miniserve start`", ended.stderr)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example_that_the_command_accepts(command, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    with pytest.raises(SystemExit, match="0"):
        cli._dispatch([command, "--help"])
    example = re.search(rf"Example: miniserve {command}\b([^|\n]*)", capsys.readouterr().out)
    app = Typer()
    app.command()(getattr(sys.modules[f"miniserve.cli.{command}"], command))
    get_command(app).make_context(command, shlex.split(example[1]))


@pytest.mark.parametrize("command", ["load", "simulate", "scale", "run", "delete"])
def test_a_missing_argument_is_named_without_a_traceback(instance, command):
    ended = instance.cli(command, code=2)
    assert "Missing argument" in ended.stderr
