"""Requests during real canaries: their share, their single version, and their survival."""

import http.client
import json
import sys

from websockets.sync.client import connect

from tests.support.harness import stays, wait_until

# Each answer lists the version of every deployment that took part. `Relay` never changes, so both
# sides share it. It runs in a thread, and the call after it is batched.
CHAIN = """
@serve.deployment(num_replicas=2, max_ongoing_requests=16)
class Back:
    def __init__(self, version):
        self.version = version

    async def __call__(self, earlier=()):
        return [*earlier, self.version]

@serve.deployment(max_ongoing_requests=16)
class Relay:
    def __init__(self, back):
        self.back = back

    def in_thread(self):
        return self.back.remote().result()

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.005)
    async def batched(self, lists):
        versions = await self.back.remote()
        return [earlier + versions for earlier in lists]

@serve.deployment(max_ongoing_requests=16)
class Front:
    def __init__(self, version, relay, back):
        self.version = version
        self.relay = relay
        self.back = back
        self.seen_at_start = back.remote()

    async def __call__(self):
        relayed = self.relay.batched.remote(self.relay.in_thread.remote())
        return [self.version, *await self.seen_at_start, *await self.back.remote(relayed)]

def app_of(version):
    back = Back.bind(version)
    return Front.bind(version, Relay.bind(back), back)
"""

WEB = """
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse

api = FastAPI()

@serve.deployment
@serve.ingress(api)
class Web:
    @api.get("/version/")
    def version(self, request: Request):
        return [VERSION, request.scope["root_path"]]

    @api.get("/stream")
    def stream(self):
        async def lines():
            yield f"{VERSION} began\\n"
            await gate("end")
            yield f"{VERSION} ended\\n"

        return StreamingResponse(lines())

    @api.websocket("/echo")
    async def echo(self, socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(f"{VERSION} {text}")

app = Web.bind()
"""


def deploy_web(instance, version, *flags):
    instance.deploy(f"VERSION = {version!r}\n{WEB}", *flags)


def run_chain(instance, version, canary=None):
    """`serve.run` gives each deployment its own version, so that an unchanged one is shared."""
    instance.write("chain.py", CHAIN)
    instance.script(f"""
        import sys
        sys.path.insert(0, str(HERE))
        import chain
        serve.run(chain.app_of({version!r}), canary={canary!r})
    """)


def versions_of(outcomes):
    """For each request, the versions that took part in it."""
    return {frozenset(json.loads(outcome.text)) for outcome in outcomes if outcome.status == 200}


def wait_for_version(traffic, version):
    begin = len(traffic.outcomes)
    wait_until(lambda: frozenset({version}) in versions_of(traffic.outcomes[begin:]))


def test_one_replica_of_each_version_gets_its_share(started):
    deploy_web(started, "old")
    deploy_web(started, "new", "--canary", 25)
    wait_until(lambda: started.get("/version/").json()[0] == "new")
    versions = [started.get("/version/").json()[0] for _ in range(400)]
    assert 48 < versions.count("new") < 152  # Six standard deviations.


def test_no_request_fails_or_mixes_versions_through_a_rollback_and_a_promotion(started):
    run_chain(started, "v1")
    with started.traffic(pause_s=0.005) as traffic:
        run_chain(started, "v2", canary={"steps": [50]})
        assert started.deployment("Relay")["canary"] is None
        wait_for_version(traffic, "v2")
        traffic.wait_for_more(100)
        started.cli("rollback")
        run_chain(started, "v3", canary={"steps": [50]})
        wait_for_version(traffic, "v3")
        traffic.wait_for_more(100)
        started.cli("promote")
        wait_until(lambda: started.app()["canary"] is None)
        traffic.wait_for_more(100)
    assert traffic.failures == []
    assert versions_of(traffic.outcomes) == {frozenset({each}) for each in ("v1", "v2", "v3")}
    assert versions_of(traffic.outcomes[-50:]) == {frozenset({"v3"})}


def test_a_stream_and_a_websocket_outlive_a_promotion(started):
    deploy_web(started, "old")
    deploy_web(started, "new", "--canary", 99.999)
    wait_until(lambda: started.get("/version/").json()[0] == "new")
    connection = http.client.HTTPConnection("127.0.0.1", started.port, 60)
    connection.request("GET", "/stream")
    with (
        connection.getresponse() as stream,
        connect(f"ws://127.0.0.1:{started.port}/echo", proxy=None) as socket,
    ):
        assert stream.readline() == b"new began\n"
        started.cli("promote")
        wait_until(lambda: started.app()["canary"] is None)
        stays(lambda: echoes(socket), seconds=1)  # Longer than a withdrawn replica's link lasts.
        started.open_gate("end")
        assert stream.read() == b"new ended\n"
    connection.close()


def echoes(socket):
    socket.send("hello")
    return socket.recv(timeout=10) == "new hello"


def test_a_check_sees_the_new_version_and_is_redirected_within_the_preview(started):
    deploy_web(started, "old")
    check = started.write(
        ".scripts/check.py",
        """
        import urllib.request

        HERE = HERE.parent
        url = os.environ["MINISERVE_PREVIEW_URL"].rstrip("/")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        record("answer", opener.open(f"{url}/version").read().decode())
        record("url", url)
        """,
    )
    deploy_web(started, "new", "--check", f"{sys.executable} {check}")
    version, root_path = json.loads(started.records("answer")[0])
    assert version == "new"
    assert started.records("url") == [started.url + root_path]
    assert started.get(f"{root_path}/version/").status == 404
