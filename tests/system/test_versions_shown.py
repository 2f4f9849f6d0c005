"""The status table and the metrics name one version id, and compare versions during an update."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from miniserve.cli.output.canary_note import describe_canary
from miniserve.controller.totals import KEPT_VERSIONS, Totals
from miniserve.wire.messages import DeploymentLoad, RevisionLoad
from tests.support.harness import wait_until

APP = """
@serve.deployment
class Model:
    def __init__(self):
        wait_for_gate("{0}")

    def __call__(self):
        return "{0}"

app = Model.bind()
"""


def deploy(instance, word, *arguments):
    instance.deploy(APP.format(word), *arguments)
    return instance.app()["version"]


def value(instance, name, **labels):
    families = text_string_to_metric_families(instance.admin("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"miniserve_{name}" and labels.items() <= sample.labels.items()
    )


def ids_in(text):
    return set(re.findall(r"\b[0-9a-f]{10}\b", text))


def test_a_rollout_shows_old_and_new_under_the_applications_ids(instance):
    instance.open_gate("one")
    old = deploy(instance.start(), "one")
    assert ids_in(instance.cli("status").stdout) == {old}
    new = deploy(instance, "two", "--no-wait")
    table = instance.cli("status").stdout
    assert re.search(rf"old {old} +1 .*\n +new {new} +0 ", table), table
    assert f"now: 0 of 1 ready on {new}" in table
    assert ids_in(table + instance.cli("events").stdout) == {old, new}


@pytest.mark.parametrize("ending", ["rollback", "promote"])
def test_a_canary_is_counted_by_version_and_stays_in_the_totals(instance, ending):
    instance.open_gate("one")
    instance.open_gate("two")
    old = deploy(instance.start(), "one")
    new = deploy(instance, "two", "--canary", 50)
    answers = [instance.get().text for _ in range(60)]
    expected = {old: answers.count("one"), new: answers.count("two")}

    def by_version(name):
        return {version: value(instance, name, version=version) for version in (old, new)}

    wait_until(lambda: by_version("version_requests_total") == expected)
    assert by_version("version_service_seconds_count") == expected
    assert by_version("version_replicas") == {old: 1, new: 1}
    assert value(instance, "replicas", state="RUNNING") == 2
    table = instance.cli("status").stdout
    assert f"canary: {new} gets 50% of the requests" in table
    assert "it holds until `miniserve promote default`" in table
    assert re.search(rf"old {old} +1 .* ms\n +new {new} +1 .* ms\n", table), table
    assert ids_in(table) == {old, new}

    instance.cli(ending)
    wait_until(lambda: instance.deployment()["canary"] is None)
    assert by_version("version_requests_total") == expected
    assert value(instance, "requests_total") == 60
    assert value(instance, "request_duration_seconds_count") == 60
    assert value(instance, "replica_starts_total") == 2


def test_the_access_log_has_the_id_of_the_version_that_answered(instance):
    instance.open_gate("one")
    instance.open_gate("two")
    log = instance.folder / "access.jsonl"
    ids = {"one": deploy(instance.start("--access-log", log), "one")}
    ids["two"] = deploy(instance, "two", "--canary", 50)
    answers = [instance.get().text for _ in range(30)]
    instance.cli("promote")
    answers.append(instance.get().text)
    wait_until(lambda: log.exists() and log.read_text().count("\n") == len(answers))
    logged = [json.loads(line)["version"] for line in log.read_text().splitlines()]
    assert logged == [ids[answer] for answer in answers]


def test_only_the_most_recently_used_versions_keep_their_series():
    totals = Totals()
    for number in range(20):
        parts = [RevisionLoad(version=name, statuses={"200": 1}) for name in ("stable", "canary")]
        load = DeploymentLoad(key=("app", "Model"), revisions=parts)
        totals.add(load, {"stable": "first", "canary": str(number)})
    assert len(totals.by_version) == KEPT_VERSIONS
    assert totals.by_version["first"].statuses == {"200": 20}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"stage": "starting"}, "v2 is starting"),
        ({"stage": "preview"}, "if the check passes"),
        ({}, "(step 1 of 2)\nnext: 50% in 9 s"),
        ({"step": 1}, "next: it is promoted in 9 s"),
        ({"step": 1, "next_step_in_s": None}, "next: 50% when its replicas are ready"),
        ({"stage": "promoting"}, "is being promoted, and gets 5%"),
    ],
)
def test_the_status_says_what_a_canary_does_next(changes, said):
    canary = {"stage": "serving", "percent": 5.0, "steps": [5, 50], "step": 0}
    canary |= {"next_step_in_s": 9.2, "step_duration_s": 60}
    assert said in describe_canary("app", {"version": "v2", "canary": canary | changes})
