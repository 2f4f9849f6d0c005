"""The token, the admin port's checks, and what must not reach a log."""

import asyncio
import json
import re
import socket
import struct

import msgpack
import psutil
import pytest

from miniserve.wire import auth, link
from tests.support.harness import fetch, wait_until
from tests.support.raw_http import APP, Wire, ask, head

STATUS = "/api/serve/applications/"
OPEN = "/-/healthz", "/", "/dashboard.css", "/dashboard.js", "/dashboard/{module}"
SECRET = "s3cret-in-the-environment"


@pytest.fixture(scope="module")
def server(shared):
    shared.deploy(APP)
    return shared


@pytest.fixture(scope="module")
def doors(server):
    """Every address on which one of the instance's processes listens, but the proxy's."""
    found = set()
    for pid in server.processes():
        for one in psutil.Process(pid).net_connections("all"):
            if str(one.laddr).endswith(".stacks"):
                continue  # It is no link. tests/on_call checks that it needs the token.
            if one.family == socket.AF_UNIX and one.laddr:
                found.add(one.laddr)
            elif one.status == psutil.CONN_LISTEN and one.laddr.port != server.port:
                found.add(tuple(one.laddr))
    assert len(found) >= 4  # The controller and the replica, each by TCP and by a Unix socket.
    return found


def admin(server, path=STATUS, method="GET", body=None, **headers):
    headers = {"authorization": f"Bearer {server.token}"} | headers
    return fetch(server.admin_port, path, method, body, headers)


def open_link(address, token):
    async def attempt():
        opened = await link.connect(address, auth.Credentials(token), print, lambda: None)
        opened.abort()

    asyncio.run(attempt())


def test_every_admin_route_but_the_health_check_and_static_files_needs_the_token(server):
    paths = admin(server, "/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    assert len(routes) > 15
    for method, path in {*routes} - {("GET", path) for path in OPEN}:
        for given in ("", "Bearer", "Bearer é", f"Basic {server.token}", f"Bearer {server.token}x"):
            target = re.sub(r"{\w+}", "default", path)
            assert admin(server, target, method, authorization=given).status == 401, path
    assert fetch(server.admin_port, "/-/healthz").status == 200
    assert admin(server, authorization=f"bearer {server.token}").status == 200


def test_the_token_is_checked_before_the_body_is_read(server):
    request = f"PUT {STATUS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{{"
    assert ask(server.admin_port, request.encode()).status == 401


def test_only_its_owner_can_read_the_token(server):
    assert (server.home / "token").stat().st_mode & 0o077 == 0


def test_the_admin_port_checks_host_and_origin(server):
    own = f"127.0.0.1:{server.admin_port}"
    for host in (own, "localhost:1", "LOCALHOST", "[::1]:8265"):
        assert admin(server, host=host).status == 200
    for host in ("elsewhere.example", "127.0.0.1.elsewhere.example", "", "["):
        assert admin(server, host=host).status == 403
    assert admin(server, origin=f"http://{own}").status == 200
    for origin in ("http://elsewhere.example", "null", "http://127.0.0.1:1", f"http://{own}.x"):
        assert admin(server, origin=origin).status == 403


def test_the_admin_port_does_not_hold_endless_headers(server):
    with Wire(server.admin_port, b"GET /-/healthz HTTP/1.1\r\nX: " + b"x" * 2**16) as wire:
        assert b"above the limit" in wire.file.read1()


@pytest.mark.parametrize("depth", [100, 100_000])
def test_a_config_nested_too_deeply_is_400(server, depth):
    body = '{"applications": %s}' % ("[" * depth + "]" * depth)
    reply = admin(server, STATUS, "PUT", body)
    assert (reply.status, "nested more than" in reply.text) == (400, True)
    assert server.get().status == 200


def test_a_config_that_is_too_large_is_413_before_it_is_sent(server):
    reply = admin(server, STATUS, "PUT", **{"content-length": str(4 * 2**20 + 1)})
    assert (reply.status, str(4 * 2**20) in reply.text) == (413, True)


def test_every_link_takes_the_token_and_no_other(server, doors):
    for address in doors:
        open_link(address, server.token)
        with pytest.raises(auth.LinkRefusedError, match="the token is wrong"):
            open_link(address, "another")


def test_every_link_names_another_protocol_version(server, doors, monkeypatch):
    monkeypatch.setattr(auth, "PROTOCOL", 999)
    for address in doors:
        with pytest.raises(auth.LinkRefusedError, match=r"version \d+ and this one 999"):
            open_link(address, server.token)


def test_every_link_drops_garbage_and_frames_without_running_them(server, doors):
    peer = "http", None, None
    call = 0, 1, "id", "", "/", "", b"GET", b"/held?intruder", "1.1", [], peer, b"", False
    frames = struct.pack(">BQ", 1, len(packed := msgpack.packb([call]))) + packed
    greeting = next(auth.as_client("another"))[0]
    pids = server.processes()
    for address in doors:
        for data in (bytes(100), frames, greeting + frames, greeting + bytes(32) + frames):
            with socket.socket(socket.AF_UNIX if type(address) is str else socket.AF_INET) as sock:
                sock.settimeout(30)
                sock.connect(address)
                sock.sendall(data)
                while sock.recv(1000):
                    pass
    assert server.get().status == 200
    assert (server.records("intruder"), server.processes()) == ([], pids)


def test_a_record_past_the_limit_closes_only_its_own_link(server, doors):
    async def offend(address):
        closed = asyncio.Event()
        opened = await link.connect(address, auth.Credentials(server.token), print, closed.set)
        opened.transport.write(struct.pack(">BQ", 1, link.MAX_FRAME_BYTES + 1))
        await asyncio.wait_for(closed.wait(), 30)

    for address in doors:
        asyncio.run(offend(address))
    wait_until(lambda: server.launcher.output().count("MAX_FRAME_BYTES is") == len(doors))
    assert server.get().status == 200


def everything_shown(server):
    commands = [["status"], ["status", "--json"], ["events"], ["logs"]]
    texts = [ended.stdout + ended.stderr for ended in (server.cli(*one) for one in commands)]
    texts += [admin(server, path).text for path in (STATUS, "/api/serve/events", "/metrics")]
    texts += [path.read_text() for path in (server.home / "logs").iterdir()]
    return "\n".join([server.launcher.output(), *texts])


def test_secrets_are_never_shown_and_request_text_stays_text(server):
    server.write(
        "secretive.py",
        """
        @serve.deployment(ray_actor_options={"runtime_env": {"env_vars": {"B": os.environ["A"]}}})
        class Secretive:
            def __init__(self):
                assert not is_open("fail"), "it cannot start"

            def __call__(self):
                return os.environ["B"]

        app = Secretive.bind()
        """,
    )

    def deploy(env_vars, *flags, code):
        app = {"name": "secret", "route_prefix": "/secret", "import_path": "secretive:app"}
        config = {"applications": [app | {"runtime_env": {"env_vars": env_vars}}]}
        path = server.write("secret.yaml", json.dumps(config))
        ended = server.cli("deploy", path, *flags, code=code)
        return ended.stdout + ended.stderr

    shown = deploy({"A": SECRET}, code=0)
    assert server.get("/secret").text == SECRET
    for pid in server.processes():
        assert not re.search(f"{SECRET}|{server.token}", " ".join(psutil.Process(pid).cmdline()))
    shown += deploy({"A": SECRET + "2"}, "--dry-run", code=0)
    for wrong in ({"A": [SECRET]}, f"A={SECRET}", [f"A={SECRET}"], {"A": SECRET + "\0"}):
        shown += deploy(wrong, code=2)
    server.open_gate("fail")
    shown += deploy({"A": SECRET + "3"}, code=1)

    text = "%1b[2J%1b]0;title%07%0d%0aERROR%20forged%c2%9b[bold]x[%5Cbold]"
    ask(server.port, head(f"/{text}/raise", "X-Request-Id: \x9b2J[red]"))
    wait_until(lambda: "forged" in server.launcher.output())
    shown += everything_shown(server)
    assert "it cannot start" in shown and "[bold]x" in shown
    assert not re.findall(f".*(?:{SECRET}|{server.token}).*", shown)
    assert not re.findall(r".*[\x07\x1b\x9b].*", shown)
    assert not re.findall(r"(?m)^(?:\S+ )?ERROR forged.*", shown)
