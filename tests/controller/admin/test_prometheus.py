"""/metrics on the admin port."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import ROOT, fetch, wait_until

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool (Debian's package prometheus)",
)

MODEL = """
from miniserve import metrics

@serve.deployment(num_replicas=2)
class Model:
    def __init__(self):
        self.words = metrics.Counter("words", tag_keys=("word",))
        self.size = metrics.Gauge("cache_entries", "Entries in the cache.")
        self.size.set(3)

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.001)
    async def infer(self, items):
        return items

    async def __call__(self, request):
        if request.url.path.endswith("/fail"):
            raise ValueError("asked to")
        self.words.inc(tags={"word": 'a "quoted"\\\\ line\\n'})
        await asyncio.sleep(0.03)
        return await self.infer(1)

app = Model.bind()
"""
CLASHING = """
from miniserve import metrics

@serve.deployment
class Clash:
    def __init__(self):
        metrics.Histogram("cache_entries", boundaries=[1]).observe(1)
        metrics.Gauge("words_total").set(1)
        metrics.Counter("words", "Words.", ("language",)).inc(tags={"language": "fr"})

app = Clash.bind()
"""


def serve(instance, name, source=MODEL):
    instance.deploy(source, "--name", name, "--route-prefix", f"/{name}", module=name)


def values(instance, name, /, **labels):
    families = text_string_to_metric_families(instance.admin("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return [sample.value for sample in samples if labels.items() <= sample.labels.items()]


def test_metrics_need_the_token(shared):
    assert fetch(shared.admin_port, "/metrics").status == 401
    assert values(shared, "miniserve_nodes") == [1]


def test_requests_are_counted_by_status_and_paths_add_no_series(shared):
    def ours(name, **labels):
        return values(shared, name, application="count", **labels)

    serve(shared, "count")
    for number in range(20):
        assert shared.get(f"/count/path-{number}").status == 200
        assert shared.get(f"/nowhere/path-{number}").status == 404
    assert shared.get("/count/fail").status == 500
    wait_until(lambda: ours("miniserve_requests_total") == [20, 1])
    assert ours("miniserve_requests_total", status="500") == ours("miniserve_errors_total") == [1]
    assert "path-" not in shared.admin("/metrics").text
    assert ours("miniserve_request_duration_seconds_bucket", le="0.025")[0] <= 1
    assert ours("miniserve_request_duration_seconds_bucket", le="30.0") == [21]
    assert ours("miniserve_request_duration_seconds_sum")[0] > 20 * 0.025
    assert ours("miniserve_queue_wait_seconds_count") == [21]
    assert ours("miniserve_replicas", state="RUNNING") == ours("miniserve_target_replicas") == [2]
    assert ours("miniserve_replica_starts_total") == [2]
    wait_until(lambda: sum(ours("miniserve_batch_size_sum")) == 20)


def test_load_is_split_into_running_and_queued(shared):
    source = """
        @serve.deployment(max_ongoing_requests=1)
        async def held():
            await gate("held")

        app = held.bind()
    """
    serve(shared, "held", source)
    with shared.traffic(3, "/held"):
        try:
            wait_until(
                lambda: values(shared, "miniserve_requests_queued", application="held") == [2]
            )
            assert values(shared, "miniserve_requests_running", application="held") == [1]
        finally:
            shared.open_gate("held")


def test_a_users_counter_outlives_its_replica_and_a_gauge_does_not(shared):
    serve(shared, "last")
    for _ in range(5):
        shared.get("/last")
    before = set(shared.pids(app="last"))
    shared.cli("restart", "last")
    wait_until(lambda: not before & {one["pid"] for one in shared.replicas(app="last", state=None)})
    shared.get("/last")
    wait_until(lambda: sum(values(shared, "words_total", application="last")) == 6)
    wait_until(lambda: values(shared, "cache_entries", application="last") == [3, 3])


def test_a_new_controller_gets_the_metrics_of_replicas_that_have_nothing_new(instance):
    instance.serve(MODEL)
    instance.get("/")
    wait_until(lambda: values(instance, "words_total") == [1])
    os.kill(old := instance.status()["controller_info"]["pid"], signal.SIGKILL)
    wait_until(lambda: instance.status()["controller_info"]["pid"] != old)
    wait_until(lambda: values(instance, "words_total") == [1])
    wait_until(lambda: values(instance, "cache_entries") == [3, 3])


def test_of_two_types_with_one_name_one_is_left_out_and_reported(shared):
    serve(shared, "first")
    shared.get("/first")
    wait_until(lambda: values(shared, "words_total", application="first"))
    serve(shared, "clash", CLASHING)
    wait_until(lambda: values(shared, "miniserve_metric_clashes", name="cache_entries"))
    assert values(shared, "miniserve_metric_clashes", name="words_total") == [1]
    assert values(shared, "words_total", application="clash", language="fr") == [1]
    typed = re.findall(r"^# TYPE (\S+)", shared.admin("/metrics").text, re.MULTILINE)
    assert len(typed) == len(set(typed))


@needs_prometheus
def test_prometheus_counts_what_the_load_generator_sent(shared, tmp_path):
    serve(shared, "scraped")
    manual = Path(ROOT, "docs/operations.md").read_text()
    config = re.search(r"```yaml\n(scrape_configs:.*?)```", manual, re.DOTALL)[1]
    config = config.replace("8265", str(shared.admin_port)).replace("5s", "1s")
    (tmp_path / "config.yml").write_text(re.sub(r"/\S+(?=/token)", str(shared.home), config))
    server = shared.spawn(
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        "--web.listen-address=127.0.0.1:0",
        program=["prometheus"],
    )
    load = shared.cli("load", f"{shared.url}/scraped", "--rate", 50, "--duration", 2, "--json")
    sent = json.loads(load.stdout)["requests"]
    assert sent > 50
    wait_until(lambda: "ready to receive" in server.output())
    port = int(re.search(r'"Listening on" .*address=127.0.0.1:(\d+)', server.output())[1])

    def query(text):
        with contextlib.suppress(IndexError):
            answer = fetch(port, f"/api/v1/query?{urlencode({'query': text})}").json()
            return float(answer["data"]["result"][0]["value"][1])

    for name in ("miniserve_requests", "words"):
        total = f'sum({name}_total{{application="scraped"}})'
        wait_until(lambda total=total: query(total) == sent, 60, 0.2)
    assert query("up") == 1
    server.terminate()

    page = shared.admin("/metrics").text
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=page, capture_output=True, text=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
