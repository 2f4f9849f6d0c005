"""OpenAI's own client against llama.cpp and `transformers serve`, with a real model."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import language_model
from tests.support.harness import ROOT, wait_until

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("MINISERVE_TEST_MODELS") != "1",
        reason="downloads a model: needs MINISERVE_TEST_MODELS=1, transformers and llama-server",
    ),
    pytest.mark.timeout(400),
]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Write a very long story about a lighthouse."}]


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    assert shutil.which("llama-server"), "put conda-forge's llama.cpp on PATH"
    return str(language_model.write_gguf(tmp_path_factory.mktemp("model") / "smol.gguf"))


def client_of(instance, key="none"):
    from openai import OpenAI

    return OpenAI(base_url=f"{instance.url}/v1", api_key=key, max_retries=0, timeout=200)


def ask(client, model):
    answer = client.chat.completions.create(
        model=model, messages=QUESTION, max_tokens=12, temperature=0
    )
    return answer.choices[0].message.content


def stream(client, model):
    chunks = client.chat.completions.create(
        model=model, messages=QUESTION, max_tokens=12, temperature=0, stream=True
    )
    return [one.choices[0].delta.content or "" for one in chunks if one.choices]


def write_config(instance, models, **more):
    app = {"import_path": "miniserve.llm:build_openai_app", "args": {"llm_configs": models}, **more}
    return instance.write("serve.yaml", json.dumps({"applications": [app]}))


def test_two_engines_chat_stream_and_cancel_in_room_for_one(instance, gguf_file):
    from openai import AuthenticationError

    on_demand = {
        "autoscaling_config": {"min_replicas": 0},
        "ray_actor_options": {"resources": {"card": 1}},
        "max_ongoing_requests": 1,
    }
    sources = {"llama.cpp": gguf_file, "transformers": str(language_model.download())}
    models = [
        {
            "model_loading_config": {"model_id": engine, "model_source": source},
            "llm_engine": engine,
            "deployment_config": on_demand,
        }
        for engine, source in sources.items()
    ]
    instance.write("keys.txt", "sk-test")
    instance.run(
        write_config(instance, models, api_keys_file="keys.txt"), "--resources", '{"card": 1}'
    )
    with pytest.raises(AuthenticationError):
        ask(client_of(instance), "llama.cpp")
    client = client_of(instance, "sk-test")
    assert [one.id for one in client.models.list()] == list(sources)
    assert instance.status()["nodes"]["head"]["replicas"] == 1

    for model in [*sources, "llama.cpp"]:
        assert "Paris" in ask(client, model)
        pieces = stream(client, model)
        assert len(pieces) > 3
        assert "Paris" in "".join(pieces)
        assert instance.status()["nodes"]["head"]["replicas"] == 2

        # The one slot would be taken for minutes if the engine went on.
        endless = {"ignore_eos": True, "max_tokens": 8000}
        if model == "transformers":
            endless = {"generation_config": '{"min_new_tokens": 8000}', "max_tokens": 8000}
        with client.chat.completions.create(
            model=model, messages=STORY, stream=True, extra_body=endless
        ) as chunks:
            next(chunks)
            next(chunks)
        assert "Paris" in ask(client.with_options(timeout=30), model)


def test_an_update_of_an_engine_fails_no_request(instance, gguf_file):
    def config(context):
        loading = {"model_id": "smol", "model_source": gguf_file}
        flags = {"max_model_len": context, "threads": 1}
        return write_config(instance, [{"model_loading_config": loading, "engine_kwargs": flags}])

    instance.run(config(512))
    before = instance.pids("LLMServer:smol")
    answers, stop = [], threading.Event()

    def keep_asking():
        client = client_of(instance)
        while not stop.is_set():
            answers.append("".join(stream(client, "smol")))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            wait_until(lambda: answers)
            instance.cli("deploy", config(1024))
            count = len(answers)
            wait_until(lambda: len(answers) > count + 4)
        finally:
            stop.set()
    for done in clients:
        done.result()
    assert all("Paris" in answer for answer in answers)
    assert instance.pids("LLMServer:smol") != before


def test_the_example_streams_an_answer(instance):
    language_model.download()
    instance.run(ROOT / "examples/chat.yaml")
    assert "Paris" in "".join(stream(client_of(instance), "smol"))
