"""A node of the released code and a node of this code serve together."""

import json
from pathlib import Path

import pytest

from tests.released import release
from tests.support.harness import ROOT, fetch, wait_until

SOURCE = """
    from starlette.responses import StreamingResponse

    # Plain pickling cannot rebuild it, so its pickle names a function of miniserve.
    class Refusal(Exception):
        def __init__(self, *, reason):
            super().__init__(reason)
            self.reason = reason

    @serve.deployment(max_ongoing_requests=1)
    class Callee:
        def reconfigure(self, config):
            self.word = config["word"]

        def describe(self):
            return {"word": self.word, "package": serve.__file__}

        def echo(self, value):
            return value

        def count(self, limit):
            yield from range(limit)

        def fail(self):
            raise Refusal(reason="absent")

    @serve.deployment
    class Caller:
        def __init__(self, callee):
            self.callee = callee

        async def __call__(self, request):
            if request.method == "POST":
                return StreamingResponse(iter([await request.body(), b"!"]))
            handle = await self.callee.echo.remote(self.callee)
            # More calls than the callee has slots.
            calls = [handle.describe.remote() for _ in range(4)]
            *_, described = await asyncio.gather(*calls)
            counted = [n async for n in self.callee.options(stream=True).count.remote(3)]
            try:
                await self.callee.fail.remote()
            except Refusal as error:
                caught = error.reason
            return {
                "package": serve.__file__,
                "callee": described,
                "counted": counted,
                "caught": caught,
            }

    app = Caller.bind(Callee.bind())
"""
# By application: the node of its caller, and the node of its callee.
PLACES = {"outward": ("head", "worker"), "inward": ("worker", "head")}
# Above a stream's window, so that the sender needs credit.
LARGE_BODY = b"x" * 5 * 2**20


def deploy(instance, word, env):
    applications = []
    for name, (caller, callee) in PLACES.items():
        deployments = [
            {"name": "Caller", "ray_actor_options": {"resources": {caller: 1}}},
            {
                "name": "Callee",
                "ray_actor_options": {"resources": {callee: 1}},
                "user_config": {"word": word},
            },
        ]
        app = {"name": name, "route_prefix": f"/{name}", "import_path": "main:app"}
        applications.append(app | {"deployments": deployments})
    instance.write("serve.json", json.dumps({"applications": applications}))
    instance.cli("deploy", "serve.json", env=env)


def join(instance, env):
    """Start a worker, and return its HTTP port."""
    own = {
        "MINISERVE_HOME": str(instance.home.parent / "worker"),
        "MINISERVE_TOKEN": instance.token,
    }
    flags = ["--address", f"127.0.0.1:{instance.admin_port}", "--node-id", "worker", "--port", 0]
    worker = instance.spawn("worker", *flags, "--resources", '{"worker": 2}', env=env | own)
    wait_until(lambda: "has joined" in worker.output() or worker.poll() is not None)
    assert worker.poll() is None, worker.output()
    return int(worker.output().strip().rpartition(":")[2])


def replica_pids(instance):
    return [instance.pids(name, app) for app in PLACES for name in ("Caller", "Callee")]


@pytest.mark.parametrize("released_node", ["worker", "head"])
def test_requests_calls_and_config_changes_cross_releases(instance, released, released_node):
    folders = {"head": ROOT, "worker": ROOT, released_node: released}
    head_env = release.environment(folders["head"])
    instance.start("--resources", '{"head": 2}', env=head_env)
    ports = [instance.port, join(instance, release.environment(folders["worker"]))]
    for node, folder in folders.items():
        assert release.runs_from(instance.status()["nodes"][node]["pid"], folder)

    def assert_serves(word):
        for port in ports:
            for app, (caller, callee) in PLACES.items():
                reply = fetch(port, f"/{app}").json()
                assert Path(reply["package"]).parents[1] == folders[caller]
                assert Path(reply["callee"]["package"]).parents[1] == folders[callee]
                assert reply["callee"]["word"] == word
                assert reply["counted"] == [0, 1, 2]
                assert reply["caught"] == "absent"
                assert fetch(port, f"/{app}", "POST", LARGE_BODY).body == LARGE_BODY + b"!"

    instance.write("main.py", SOURCE)
    deploy(instance, "first", head_env)
    assert_serves("first")
    pids = replica_pids(instance)

    # The command comes from the other release, so the admin API is crossed too.
    deploy(instance, "second", release.environment(folders["worker"]))
    assert_serves("second")
    assert replica_pids(instance) == pids
