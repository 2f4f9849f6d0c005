import contextlib
import http.client
import json
import os

import pytest
from websockets.sync.client import connect

from tests.support.harness import ROOT

JSON = {"content-type": "application/json"}


def serve_example(shared, name):
    flags = "--name", name, "--route-prefix", f"/{name}"
    shared.cli("deploy", ROOT / "examples" / f"{name}.py", *flags, timeout_s=600)


def test_the_pipeline_example(shared):
    serve_example(shared, "pipeline")
    reply = shared.post("/pipeline", {"text": "A good, good film. Not dull!"})
    assert reply.json() == {"score": 3, "commonest": ["good"]}


def test_the_fastapi_example(shared):
    serve_example(shared, "fastapi_app")
    length = {"value": 2, "unit": "km"}
    assert shared.post("/fastapi_app/convert", length, headers=JSON).json()["value"] == 2000
    assert shared.post("/fastapi_app/convert?to=ell", length, headers=JSON).status == 404
    assert "/fastapi_app/openapi.json" in shared.get("/fastapi_app/docs").text
    with connect(f"ws://127.0.0.1:{shared.port}/fastapi_app/live", proxy=None) as socket:
        socket.send(json.dumps(length))
        assert json.loads(socket.recv()) == {"value": 2000, "unit": "m"}


needs_model = pytest.mark.skipif(
    os.environ.get("MINISERVE_TEST_MODELS") != "1",
    reason="downloads a model: set MINISERVE_TEST_MODELS=1",
)


@needs_model
@pytest.mark.timeout(700)
def test_the_sentiment_example_wakes_from_the_template_of_its_model(shared):
    serve_example(shared, "sentiment")
    reply = shared.post("/sentiment", {"text": "Slow and wrong."}, timeout_s=600)
    assert reply.json()["label"] == "NEGATIVE"
    assert shared.deployment(app="sentiment")["warm_start"]["last_start"] == "model"


@needs_model
@pytest.mark.timeout(700)
def test_the_generation_example_streams_tokens(shared):
    serve_example(shared, "generate")
    prompt = {"prompt": "Monday, Tuesday, Wednesday, Thursday,", "max_tokens": 5}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", shared.port, 60)) as client:
        client.request("POST", "/generate", json.dumps(prompt))
        pieces = [*iter(client.getresponse().read1, b"")]
    assert len(pieces) >= 5 and pieces[0] == b" Friday" and b" Saturday" in pieces
    # The cache of keys and values must give what a fresh pass over the same text does.
    longer = {"prompt": prompt["prompt"] + b"".join(pieces[:2]).decode(), "max_tokens": 3}
    assert shared.post("/generate", longer).body == b"".join(pieces[2:])
