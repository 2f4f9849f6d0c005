"""Each of four troubles is found in `status`, and one more command explains it."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.troubled import STUCK_REQUEST, line_of, troubled


@pytest.fixture(scope="module")
def instance(shared):
    with troubled(shared):
        yield shared


def notes_below(status, deployment):
    """The lines of `miniserve status` between the deployment's row and the next."""
    return re.search(rf"^  {deployment} .*\n((?:    .*\n)*)", status, re.MULTILINE)[1]


def test_the_status_points_at_each_trouble_and_at_nothing_else(instance):
    status = instance.cli("status").stdout
    assert "KeyError: 'currency'" in notes_below(status, "Prices")
    assert "running in Ranker" in notes_below(status, "Ranker")
    assert "running in Ranker" in notes_below(status, "Search")
    assert "has grown steadily" in notes_below(status, "Thumbnails")
    assert STUCK_REQUEST in notes_below(status, "Transcoder")
    for healthy in ("Shop", "Stock"):
        assert not re.search("slow|hanging|growing|fail", notes_below(status, healthy))


def test_errors_name_the_line_that_raised(instance):
    printed = instance.cli("errors").stdout
    assert re.search(r"shop/Prices  \d+ × KeyError: 'currency'", printed)
    assert f"at shop.py:{line_of(instance, 'shop', 'The failure')} in __call__" in printed
    assert "No handler has raised since" in instance.cli("errors", "search").stdout


def test_the_slowest_requests_show_where_their_time_went(instance):
    request, *_ = json.loads(instance.cli("slowest", "search", "--json").stdout)
    search, ranker = request["steps"]
    assert (search["deployment"], search["name"], search["depth"]) == ("Search", "GET /search", 0)
    assert (ranker["deployment"], ranker["status"], ranker["depth"]) == ("Ranker", 200, 1)
    assert ranker["replica_id"] == instance.replicas("Ranker", "search")[0]["replica_id"]
    assert 1.19 < ranker["own_s"] <= request["latency_s"]
    assert search["own_s"] == pytest.approx(search["run_s"] - ranker["wait_s"] - ranker["run_s"])
    assert re.search(r"\n    Ranker __call__ +Ranker-", instance.cli("slowest", "Ranker").stdout)


def test_stacks_show_the_line_and_the_request_although_the_loop_is_blocked(instance):
    replica_id = instance.replicas("Transcoder", "media")[0]["replica_id"]
    for name in ("Transcoder", "media/Transcoder", replica_id):
        printed = instance.cli("stacks", name).stdout
        assert f"the event loop, which is held by request {STUCK_REQUEST}" in printed
        assert f'media.py", line {line_of(instance, "media", "It blocks")}' in printed
        assert "miniserve/replica" not in printed
    assert "It is idle" in instance.cli("stacks", "Stock").stdout


def test_each_replicas_usage_is_in_the_status_and_the_metrics(instance):
    (stuck,) = instance.replicas("Transcoder", "media")
    (leaking,) = instance.replicas("Thumbnails", "media")
    assert stuck["running"] == 1
    assert stuck["oldest_request_s"] >= 5
    assert leaking["memory_bytes"] > stuck["memory_bytes"] + 30 * 2**20
    assert 0 <= stuck["cpu"] < 1
    table = instance.cli("status", "--replicas").stdout
    assert len(re.findall(r"-\d+ +RUNNING +head +\d+ +[\d,]+ MiB +\d+%", table)) == 8

    families = text_string_to_metric_families(instance.admin("/metrics").text)
    values = {
        (sample.name.removeprefix("miniserve_replica_"), sample.labels.get("replica")): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["requests_running", stuck["replica_id"]] == 1
    assert values["oldest_request_seconds", stuck["replica_id"]] >= 5
    assert values["memory_bytes", leaking["replica_id"]] > 30 * 2**20
    assert ("cpu_cores", leaking["replica_id"]) in values


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("stacks", "Stock-999"), "no replica 'Stock-999' is running"),
        (("stacks", "Stok"), "Stok"),
        (("errors", "shop/Ranker"), "there is no deployment 'Ranker'"),
        (("slowest", "--request", "nosuch"), "request 'nosuch' is not among"),
        (("logs", "--request", "nosuch"), "no kept log line has the request id 'nosuch'"),
    ],
)
def test_an_unknown_name_is_refused_by_name(instance, command, cause):
    assert cause in instance.cli(*command, code=1).stderr
