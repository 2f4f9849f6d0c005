"""Preview paths, and versions in the access log, at a proxy with a scripted controller."""

import asyncio
import contextlib
import json
from functools import partial

import pytest
import sniffio

from miniserve.instance.settings import NodeSettings
from miniserve.proxy.connection_set import ConnectionSet
from miniserve.proxy.http1 import Connection
from miniserve.proxy.state import ProxyState
from miniserve.wire.messages import Prefixes, Preview
from tests.routing.canary_rig import CANARY_ID, CANARY_KEY, Rig, split
from tests.routing.in_process import KEY, TOKEN, until
from tests.support.raw_http import head

SECRET = "s3cret"
PREVIEW = f"/-/preview/{SECRET}"


class Proxy:
    """The replica "old" serves "/", and "new" is the canary of a version with the prefix "/api"."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.log_file = folder / "access.log"
        settings = NodeSettings(
            home=str(folder),
            token=TOKEN,
            join=rig.address,
            access_log=str(self.log_file),
        )
        self.state = ProxyState(settings)

    async def start(self, prefixes):
        rig = self.rig
        rig.run(self.state.router)
        self.old = await rig.replica("old")
        self.new = await rig.replica("new")
        await rig.publish(CANARY_KEY, self.new)
        await rig.publish(KEY, self.old, canary=split(0))
        preview = Preview(key=KEY, route_prefix="/api", canary_id=CANARY_ID)
        await rig.send(Prefixes(prefixes=prefixes, previews={SECRET: preview}))
        accept = partial(Connection, self.state, ConnectionSet(self.state))
        server = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
        rig.callback(server.close)
        self.address = server.sockets[0].getsockname()

    async def get(self, path):
        """The status and the body."""
        reader, writer = await asyncio.open_connection(*self.address)
        with contextlib.closing(writer):
            writer.write(head(path, "Connection: close"))
            response_head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
        return int(response_head.split()[1]), body


@contextlib.asynccontextmanager
async def running_proxy(folder, is_published=True):
    async with Rig() as rig:
        proxy = Proxy(rig, folder)
        await proxy.start({"/": KEY} if is_published else {})
        yield proxy


@pytest.fixture(autouse=True)
def as_in_a_replica(monkeypatch):
    monkeypatch.setattr(sniffio.thread_local, "name", "asyncio")  # See wire/event_loop.py.


@pytest.mark.parametrize("is_published", [True, False])
async def test_a_preview_is_served_by_the_canary_under_a_longer_root_path(tmp_path, is_published):
    async with running_proxy(tmp_path, is_published) as proxy:
        assert await proxy.get(f"{PREVIEW}/api/a%20b?c=d") == (200, "new")
        (start,) = proxy.new.starts
        assert (start.root_path, start.route_prefix) == (PREVIEW, "/api")
        assert start.path_and_query == b"/api/a%20b?c=d"
        assert proxy.new.pins == [{"app": (CANARY_ID, True)}]


async def test_any_other_preview_path_reaches_no_application(tmp_path):
    paths = [
        "/-/preview",
        "/-/preview//api",
        "/-/preview/wrong/api",
        "/%2D/preview/wrong/api",
        f"{PREVIEW}x/api",
        f"{PREVIEW}/apiary",
        PREVIEW,
    ]
    async with running_proxy(tmp_path) as proxy:
        assert [(await proxy.get(path))[0] for path in paths] == [404] * len(paths)
        assert await proxy.get("/-/previews") == (200, "old")


@pytest.mark.parametrize(
    "next_split", [split(0), None, split(1, CANARY_ID + 1)], ids=["closed", "gone", "replaced"]
)
async def test_a_preview_of_an_ended_canary_gets_503(tmp_path, next_split):
    async with running_proxy(tmp_path) as proxy:
        assert await proxy.get(f"{PREVIEW}/api") == (200, "new")
        await proxy.rig.publish(KEY, proxy.old, canary=next_split)
        await proxy.rig.withdraw(CANARY_KEY)
        assert (await proxy.get(f"{PREVIEW}/api"))[0] == 503
        assert not proxy.old.starts


async def test_a_preview_that_waits_for_a_shared_ingress_ends_with_its_canary(tmp_path):
    async with running_proxy(tmp_path) as proxy:
        await until(lambda: KEY in proxy.rig.subscribed)
        await proxy.rig.publish(KEY, canary=split(0, has_replicas=False))
        waiting = asyncio.create_task(proxy.get(f"{PREVIEW}/api"))
        await until(lambda: any(load.queued for load in proxy.rig.reports[-1].loads))
        await proxy.rig.publish(KEY, proxy.old)
        assert (await waiting)[0] == 503


async def test_the_access_log_has_versions_and_no_secret(tmp_path):
    async with running_proxy(tmp_path) as proxy:
        for path in ("/api", f"{PREVIEW}/api?a=b", f"{PREVIEW}/elsewhere"):
            await proxy.get(path)
        assert await proxy.get("/-/routes") == (200, '{"/":"app"}')
        proxy.state.access_log.flush()
    lines = [json.loads(line) for line in proxy.log_file.read_text().splitlines()]
    assert [(line["path"], line["version"]) for line in lines] == [
        ("/api", "old"),
        ("/api?a=b", "new"),
        ("/-/preview/", None),
        ("/-/routes", None),
    ]
