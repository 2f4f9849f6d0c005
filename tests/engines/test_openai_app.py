"""The OpenAI endpoint, in front of engines that say what they were sent."""

import json
import subprocess
import sys

import pytest

from miniserve.exceptions import ConfigError
from miniserve.llm import LLMConfig, build_llm_deployment, build_openai_app
from miniserve.llm.bodies import Body
from miniserve.llm.commands import plan_launch
from tests.engines.test_command import FAKE, read_until
from tests.support.harness import Instance, wait_until

CHAT = "/v1/chat/completions"
FORM = (
    b'--X\r\nContent-Disposition: form-data; name="file"; filename="model"\r\n\r\n'
    b'name="model"\r\n\r\norg/one.1\r\n'
    b'--X\r\nContent-Disposition: form-data; name="model"\r\n\r\ntwo\r\n--X--\r\n'
)
FORM_TYPE = "multipart/form-data; boundary=X"


def model(model_id, **options):
    return {"model_loading_config": {"model_id": model_id}, **options}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    limits = {"max_ongoing_requests": 1, "max_queued_requests": 1}
    asleep = {"autoscaling_config": {"min_replicas": 0}}
    models = [
        model("org/one.1", command=[*FAKE, "one"], deployment_config={"num_replicas": 3}),
        model("two", command=[*FAKE, "two"], deployment_config=limits),
        model("broken", command=["no-such-engine", "{port}"], deployment_config=asleep),
    ]
    app = {"import_path": "ray.serve.llm:build_openai_app", "args": {"llm_configs": models}}
    with Instance(tmp_path_factory.mktemp("served")) as instance:
        yield instance.run(instance.write("serve.yaml", json.dumps({"applications": [app]})))


def test_it_lists_the_models_without_waking_any(served):
    listed = served.get("/v1/models").json()
    assert [one["id"] for one in listed["data"]] == ["org/one.1", "two", "broken"]
    assert served.get("/v1/models/org/one.1").json() == listed["data"][0]
    assert served.deployment("LLMServer:broken")["target_num_replicas"] == 0
    assert len(served.replicas("LLMServer:org--one_1")) == 3


@pytest.mark.parametrize("path", [CHAT, "/v1/responses?a=1", "/v1/new_route", "/tokenize"])
def test_a_body_reaches_its_models_engine_unchanged(served, path):
    body = '{ "x":1.50, "model" :"two"}'
    seen = served.post(path, body, headers={"authorization": "Bearer secret"}).json()
    assert (seen["name"], seen["target"], seen["body"]) == ("two", path, body)
    assert "authorization" not in seen["headers"]


def test_a_form_goes_by_its_model_field(served):
    seen = served.post("/v1/audio/transcriptions", FORM, headers={"content-type": FORM_TYPE}).json()
    assert (seen["name"], seen["body"].encode()) == ("two", FORM)
    assert Body(FORM, FORM_TYPE).with_model("2") == FORM.replace(b"two", b"2")


@pytest.mark.parametrize(
    "path",
    [
        "/sleep",
        "/collective_rpc",
        "/slots/0",
        "/v1/load_lora_adapter",
        "/v1/models/load",
        "/v1/../sleep",
        "/v1/%2e%2e/sleep",
        "/v1/chat%2F..%2F..%2Fsleep",
        "/v1//sleep",
    ],
)
def test_no_admin_route_is_forwarded(served, path):
    before = served.records("seen")
    assert served.post(path, {"model": "two"}).json()["error"]["code"] == "unknown_route"
    assert served.records("seen") == before


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, {"model": "gpt"}, 404, "no model 'gpt'. The models are: org/one.1, two, broken."),
        (CHAT, {}, 400, "names no `model`"),
        (CHAT, {"model": ["two"]}, 400, "should be a string"),
        (CHAT, "model=two", 400, "not valid JSON"),
        (CHAT, [], 400, "should be a JSON object"),
        (f"{CHAT}?status=422", {"model": "two"}, 422, "too long"),
        (CHAT, {"model": "broken"}, 503, "broken is unavailable"),
    ],
)
def test_errors_have_openais_shape(served, path, body, status, message):
    reply = served.post(path, body)
    assert reply.status == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in reply.json()["error"]["message"]


def test_requests_queue_for_the_engine_and_a_client_that_leaves_frees_it(served):
    head = f"POST {CHAT}?until=never HTTP/1.1\r\nhost: a\r\ncontent-length: 15\r\n\r\n"
    with served.connect() as running, served.connect() as queued:
        running.sendall(head.encode() + b'{"model":"two"}')
        read_until(running, b"first")
        queued.sendall(head.encode() + b'{"model":"two"}')
        wait_until(lambda: served.deployment("LLMServer:two")["queued"] == 1)
        refused = served.post(CHAT, {"model": "two"})
        assert (refused.status, refused.json()["error"]["code"]) == (503, "overloaded")
        assert refused.headers["retry-after"]
        running.close()
        read_until(queued, b"first")
    wait_until(lambda: served.records("closed") == ["never", "never"])


def test_a_conversation_stays_on_one_engine_unless_a_session_says_otherwise(served):
    def engine(topic, turns, headers=None):
        messages = [{"role": "system", "content": "Be brief."}]
        messages += [{"role": "user", "content": f"{topic} {turn}"} for turn in range(turns)]
        body = {"model": "org/one.1", "messages": messages}
        return served.post(CHAT, body, headers=headers).json()["pid"]

    engines = [{engine(topic, turns) for turns in (1, 2, 3)} for topic in range(20)]
    assert {len(one) for one in engines} == {1}
    assert len(set.union(*engines)) > 1
    assert len({engine(topic, 1, {"x-session-id": "mine"}) for topic in range(20)}) == 1


def test_load_reports_tokens(served):
    served.open_gate("open")
    arguments = (f"{served.url}{CHAT}?until=open", "-d", '{"model": "two"}', "-n", 5, "-c", 1)
    report = json.loads(served.cli("load", *arguments, "--json").stdout)
    assert report["tokens"] == 5
    assert 0 < report["ttft_s"]["max"] <= report["latency_s"]["max"]
    assert "Between tokens" in served.cli("load", *arguments).stdout


@pytest.mark.parametrize(
    ("options", "source", "command", "parallelism"),
    [
        (
            {"engine_kwargs": {"max_model_len": 512, "jinja": True}},
            "m.gguf",
            "llama-server --model m.gguf --alias m @ --jinja --parallel 4 --ctx-size 2048",
            4,
        ),
        (
            {"llm_engine": "llama.cpp", "deployment_config": {"max_ongoing_requests": 2}},
            "org/m-GGUF",
            "llama-server --hf-repo org/m-GGUF --alias m @ --parallel 2",
            2,
        ),
        ({"llm_engine": "transformers"}, "org/m", "transformers serve org/m @", 1),
        (
            {"llm_engine": "vLLM", "engine_kwargs": {"max_num_seqs": 8, "enforce_eager": False}},
            "org/m",
            "vllm serve org/m --served-model-name m @ --max-num-seqs 8 --no-enforce-eager",
            8,
        ),
    ],
)
def test_each_engines_command_line_matches_its_slots(options, source, command, parallelism):
    loading = {"model_id": "m", "model_source": source}
    launch = plan_launch(LLMConfig(model_loading_config=loading, **options))
    assert launch.command == command.replace("@", "--host 127.0.0.1 --port {port}").split()
    assert launch.parallelism == parallelism


def test_vllm_reserves_a_gpu_for_each_shard():
    app = build_llm_deployment(model("m", engine_kwargs={"tensor_parallel_size": 2}))
    assert app._deployment.ray_actor_options["num_gpus"] == 2


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([], "llm_configs"),
        ([model("a"), model("a")], "'a' twice"),
        ([model("a", llm_engine="tgi")], "llama.cpp"),
        ([model("a", engine_kwarg={})], "engine_kwargs"),
        ([model("a", engine_kwargs={"port": 1})], "sets its own port"),
        ([model("a", lora_config={"max_download_tries": 1})], "adapters in engine_kwargs"),
        (["nosuch.yaml"], "nosuch.yaml"),
    ],
)
def test_a_wrong_config_names_its_cause(models, cause):
    with pytest.raises(ConfigError, match=cause):
        build_openai_app({"llm_configs": models})


def test_the_core_imports_neither_engines_nor_llm():
    code = "import sys, miniserve.replica.main, miniserve.proxy.main; print(list(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "miniserve.llm" not in modules
    assert "miniserve.engines" not in modules
