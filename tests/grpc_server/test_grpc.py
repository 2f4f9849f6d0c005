import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.grpc_service import SERVICER, generate
from tests.support.harness import Instance, stays, wait_until

APP = """
    import grpc
    from words_pb2 import Word

    @serve.deployment(max_ongoing_requests=4, max_queued_requests=4)
    class Words:
        async def One(self, word, grpc_context):
            match word.text.split(" "):
                case ["context"]:
                    grpc_context.set_trailing_metadata([("mine-bin", b"\\xff")])
                    grpc_context.set_compression(grpc.Compression.Gzip)
                    seen = dict(grpc_context.invocation_metadata())["x-mine"]
                    has_deadline = 0 < grpc_context.time_remaining() < 99
                    return Word(text=f"{seen} {serve.get_multiplexed_model_id()} {has_deadline}")
                case ["code", *then]:
                    grpc_context.set_code(grpc.StatusCode.NOT_FOUND)
                    grpc_context.set_details("no such wörd")
                    if then:
                        raise KeyError
                case ["raise"]:
                    raise ValueError("bad " * 5000)
                case ["hold", name]:
                    record("held", name)
                    try:
                        await gate(name)
                    except asyncio.CancelledError:
                        record("cancelled", name)
                        raise
            return Word(text=word.text.upper())

        def Split(self, word):
            if word.text == "flood":
                for number in range(1000):
                    record("flooded", number)
                    yield Word(text="x" * 2**20)
            for text in word.text.split():
                yield Word(text=text)

        async def Join(self, words):
            return Word(text=" ".join([word.text async for word in words]))

        async def Echo(self, words):
            async for word in words:
                if word.text == "stall":
                    await gate("never")
                yield word

    app = Words.bind()
"""


def deploy(instance, source=APP, apps=({},), code=0, **options):
    instance.write("main.py", source)
    config = {
        "grpc_options": {"port": 0, "grpc_servicer_functions": [SERVICER], **options},
        "applications": [{"import_path": "main:app", **app} for app in apps],
    }
    return instance.cli("deploy", instance.write("serve.yaml", json.dumps(config)), code=code)


def address_of(instance):
    return f"127.0.0.1:{instance.status()['grpc_options']['port']}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("served")) as instance:
        generate(instance.folder)
        deploy(instance.start())
        yield instance


@pytest.fixture(scope="module")
def generated(served):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(served.folder)
        return importlib.import_module("words_pb2_grpc")


@pytest.fixture
def word(generated):
    return lambda text: sys.modules["words_pb2"].Word(text=text)


@pytest.fixture
def channel(served):
    unlimited = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(address_of(served), unlimited) as opened:
        yield opened


@pytest.fixture
def stub(channel, generated):
    return generated.WordsStub(channel)


def failure_of(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **keywords)
    return raised.value.code(), raised.value.details()


def call_all_four(stub, word):
    assert stub.One(word("a")).text == "A"
    assert [one.text for one in stub.Split(word("a b"))] == ["a", "b"]
    assert stub.Join(map(word, ["a", "", "b"])).text == "a  b"
    assert [one.text for one in stub.Echo(map(word, ["", "b"]))] == ["", "b"]


def grpcurl_all_four(address):
    for method, count in {"One": 1, "Split": 1, "Join": 2, "Echo": 2}.items():
        command = ["grpcurl", "-plaintext", "-d", '{"text": "a"}' * count, address]
        printed = subprocess.check_output([*command, f"words.Words/{method}"], text=True)
        assert printed.lower().count("a") == count


@pytest.mark.parametrize("client", ["generated", "grpcurl"])
def test_all_four_kinds_of_call_go_on_through_an_update(served, stub, word, client):
    if client == "grpcurl" and not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl, from conda-forge")
    address, before = address_of(served), served.pids()
    rounds, stop = [], threading.Event()

    def keep_calling():
        while not stop.is_set():
            rounds.append(
                grpcurl_all_four(address) if client == "grpcurl" else call_all_four(stub, word)
            )

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_calling) for _ in range(2)]
        try:
            deploy(served, f"{APP}    # {client}")
            count = len(rounds)
            wait_until(lambda: len(rounds) > count + 3 or clients[0].done())
        finally:
            stop.set()
    for done in clients:
        done.result()
    assert served.pids() != before


def test_large_and_empty_streams(stub, word):
    assert len(stub.One(word("x" * 9_000_000)).text) == 9_000_000
    assert len(list(stub.Echo(map(word, ["x" * 300_000] * 30)))) == 30
    assert stub.Join(iter([])).text == ""
    assert list(stub.Split(word(""))) == []


def test_metadata_reaches_the_method_and_comes_back(stub, word):
    metadata = [("x-mine", "1"), ("multiplexed_model_id", "m"), ("request_id", "abc")]
    response, call = stub.One.with_call(word("context"), metadata=metadata, timeout=60)
    assert response.text == "1 m True"
    assert dict(call.trailing_metadata()) == {"mine-bin": b"\xff", "request_id": "abc"}


def test_each_failure_has_its_code(served, stub, channel, word):
    for text in ("code", "code and-raise"):
        assert failure_of(stub.One, word(text)) == (StatusCode.NOT_FOUND, "no such wörd")
    assert failure_of(stub.One, word("raise")) == (StatusCode.INTERNAL, "bad " * 250)
    code, details = failure_of(stub.Missing, word(""))
    assert (code, "has no method 'Missing'" in details) == (StatusCode.INTERNAL, True)
    code, _ = failure_of(channel.unary_unary("/words.Words/One"), b"\xff")
    assert code == StatusCode.INVALID_ARGUMENT
    wait_until(lambda: "ValueError: bad" in served.cli("errors").stdout)
    assert 'status="404"' in served.admin("/metrics").text


def test_a_deadline_and_a_cancellation_reach_the_method(served, stub, word):
    assert failure_of(stub.One, word("hold late"), timeout=1)[0] == StatusCode.DEADLINE_EXCEEDED
    call = stub.One.future(word("hold left"))
    wait_until(lambda: "left" in served.records("held"))
    call.cancel()
    wait_until(lambda: served.records("cancelled") == ["late", "left"])


def test_a_full_queue_is_resource_exhausted(served, stub, word):
    calls = [stub.One.future(word("hold full")) for _ in range(8)]
    wait_until(lambda: served.deployment()["queued"] == 4)
    assert failure_of(stub.One, word("a"))[0] == StatusCode.RESOURCE_EXHAUSTED
    served.open_gate("full")
    assert {call.result().text for call in calls} == {"HOLD FULL"}


def test_a_slow_reader_holds_back_the_writer_in_either_direction(served, stub, word):
    sent = []

    def flood():
        yield word("stall")
        for number in range(1000):
            sent.append(number)
            yield word("x" * 2**20)

    calls = [stub.Split(word("flood")), stub.Echo(flood())]
    wait_until(lambda: sent and served.records("flooded"))
    stays(lambda: max(len(sent), len(served.records("flooded"))) < 100, 1.5)
    for call in calls:
        call.cancel()


def test_the_built_in_services(channel):
    def health(name):
        return health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )

    assert {health(name).status for name in ("", "words.Words", "default")} == {1}
    assert failure_of(health, "other")[0] == StatusCode.NOT_FOUND
    service = "/ray.serve.RayServeAPIService/"
    assert channel.unary_unary(service + "Healthz")(b"") == b"\n\x07success"
    assert channel.unary_unary(service + "ListApplications")(b"") == b"\n\x07default"


def test_a_canary_gets_its_share_and_a_killed_server_is_replaced(served, stub, word):
    deploy(served, APP.replace(".upper()", ".title()"), apps=[{"canary": {"steps": [50]}}])
    assert {stub.One(word("ab")).text for _ in range(60)} == {"AB", "Ab"}
    served.cli("rollback")
    assert (
        f"gRPC is served on port {address_of(served).split(':')[1]}" in served.cli("status").stdout
    )

    os.kill(served.status()["proxies"]["head"]["pids"][-1], signal.SIGKILL)
    wait_until(lambda: "The gRPC server" in served.cli("events").stdout)
    assert stub.One(word("ab"), wait_for_ready=True, timeout=60).text == "AB"


def test_a_bad_deploy_says_why_and_changes_nothing(served, stub, word):
    before = served.app()["deploys"], served.status()["grpc_options"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in [
            ({"grpc_servicer_functions": ["nosuch.add"]}, "nosuch.add cannot be loaded"),
            ({"port": taken.getsockname()[1]}, "Address already in use"),
            ({"ssl_certfile": "nosuch.pem"}, "TLS files cannot be loaded"),
        ]:
            assert cause in deploy(served, APP + "    # New.", code=2, **options).stderr
    assert (served.app()["deploys"], served.status()["grpc_options"]) == before
    call_all_four(stub, word)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_keys_several_applications_and_a_drain(started, generated, word):
    generate(started.folder)
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a"
    more = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *more], cwd=started.folder, check=True, capture_output=True)
    started.write("keys", "sk-1")
    apps = [{"name": "open"}, {"name": "guarded", "route_prefix": None, "api_keys_file": "keys"}]
    deploy(started, apps=apps, ssl_certfile="cert.pem", ssl_keyfile="key.pem")

    credentials = grpc.ssl_channel_credentials((started.folder / "cert.pem").read_bytes())
    with grpc.secure_channel(address_of(started), credentials) as channel:
        stub = generated.WordsStub(channel)
        assert failure_of(stub.One, word("a"))[0] == StatusCode.NOT_FOUND
        guarded = [("application", "guarded")]
        assert failure_of(stub.One, word("a"), metadata=guarded)[0] == StatusCode.UNAUTHENTICATED
        metadata = [*guarded, ("authorization", "Bearer sk-1")]
        call = stub.One.future(word("hold end"), metadata=metadata)
        wait_until(lambda: started.records("held"))
        started.launcher.terminate()
        stays(lambda: not call.done(), 1)
        started.open_gate("end")
        assert call.result().text == "HOLD END"
    assert started.launcher.wait(30) == 0


def test_serve_start_takes_grpc_options(instance):
    generate(instance.folder)
    instance.write("service.py", APP)
    printed = instance.script(f"""
        import grpc, service, words_pb2, words_pb2_grpc
        from miniserve.instance.client import Client

        options = serve.config.gRPCOptions(port=0, grpc_servicer_functions=[{SERVICER!r}])
        serve.start(http_options={{"port": 0}}, grpc_options=options)
        serve.run(service.app)
        port = Client.require().status()["grpc_options"]["port"]
        stub = words_pb2_grpc.WordsStub(grpc.insecure_channel(f"127.0.0.1:{{port}}"))
        print(stub.One(words_pb2.Word(text="a")).text)
    """).stdout
    assert printed.splitlines()[-1] == "A"


def test_the_manifests_expose_the_port(instance):
    config = {"grpc_options": {"grpc_servicer_functions": [SERVICER]}}
    path = instance.write("serve.yaml", json.dumps(config | {"applications": []}))
    assert "port: 9000" in instance.cli("manifests", "--config", path, "--image", "app:1").stdout
