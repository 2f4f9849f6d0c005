"""The embedding example, with its real model."""

import json
import os

import pytest

from tests.support.harness import ROOT, wait_until

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("MINISERVE_TEST_MODELS"),
        reason="downloads a model: set MINISERVE_TEST_MODELS=1, and install the examples extra",
    ),
    pytest.mark.timeout(600),
]

SENTENCES = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Bond yields rose."]


def test_the_model_answers_scales_from_and_to_zero_and_updates_under_load(instance):
    source = instance.folder / "embed.py"
    source.write_text((ROOT / "examples/embed.py").read_text())
    instance.run("embed:app")
    assert instance.replicas(state=None) == []

    reply = instance.post("/", {"texts": SENTENCES}, timeout_s=500)
    cat, kitten, bonds = reply.json()["embeddings"]
    assert len(cat) == 384
    assert similarity(cat, kitten) > 0.5 > 0.2 > similarity(cat, bonds)
    assert instance.post("/", {"text": 1}).status == 422

    load = instance.spawn("load", instance.url, "--concurrency", 32, "--duration", 200, "--json")
    wait_until(lambda: len(instance.replicas()) >= 3, 90)
    before = instance.app()["version"]
    source.write_text(source.read_text().replace("Hello, world.", "Hello again."))
    instance.cli("deploy", "embed:app", timeout_s=150)
    assert instance.app()["version"] != before
    assert load.poll() is None
    load.send_signal(2)
    load.wait(60)
    report, _ = json.JSONDecoder().raw_decode(load.output(), load.output().index("{"))
    assert report["errors"] == 0
    assert report["statuses"] == {"200": report["requests"]}
    wait_until(lambda: instance.replicas(state=None) == [], 60)


def similarity(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))
