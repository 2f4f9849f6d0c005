import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import miniserve as serve
from tests.support.harness import stays, wait_until

SHOP = Path(__file__).with_name("shop.py")
LARGE = bytes(range(251)) * 40_000
SERVERS_OWN = {"date", "server", "x-request-id", "connection", "transfer-encoding"}
CORS = {"origin": "http://shop.test", "access-control-request-method": "PUT"}

REQUESTS = [
    (200, "GET", "/owner", {}),
    (200, "GET", "/owner", {"headers": {"x-user": "é".encode(), "origin": "http://shop.test"}}),
    (403, "GET", "/owner", {"headers": {"x-user": "thief"}}),
    (200, "OPTIONS", "/owner", {"headers": CORS}),
    (405, "DELETE", "/owner", {}),
    (307, "GET", "/owner/", {}),
    (404, "GET", "/nothing", {}),
    (200, "GET", "/where/a%20b/%C3%A9%2F?tag=1&tag=%26", {}),
    (201, "POST", "/items/3", {"json": {"name": "pen", "price": 2}}),
    (422, "POST", "/items/x", {"json": {"price": -2}}),
    (422, "POST", "/items/3", {"content": "{", "headers": {"content-type": "application/json"}}),
    *((code, "GET", f"/status/{code}", {}) for code in (204, 304, 307, 410, 418, 500)),
    (200, "HEAD", "/status/200", {"headers": {"cookie": "last=3"}}),
    (200, "POST", "/upload", {"files": {"file": ("a.bin", LARGE)}, "data": {"note": "hi"}}),
    (200, "PUT", "/stream", {"content": [LARGE[:5], LARGE]}),
    (200, "GET", "/events", {}),
    (200, "GET", "/labels", {}),
    (200, "GET", "/large", {}),
    (200, "GET", "/large", {"headers": {"accept-encoding": "identity"}}),
    (206, "GET", "/file", {"headers": {"range": "bytes=5-20"}}),
    (200, "GET", "/annex/name", {}),
    (200, "GET", "/docs", {}),
    (200, "GET", "/openapi.json", {}),
    (200, "POST", "/later", {}),
]


def transcript(port):
    """All that a client sees of the shop, apart from what any server adds."""
    seen = []
    base, headers = f"127.0.0.1:{port}/shop", {"host": "shop.test"}
    with httpx.Client(base_url=f"http://{base}", headers=headers, trust_env=False) as client:
        for status, method, path, how in REQUESTS:
            # uvicorn closes the connection after a 500, which would race with the next request.
            client.headers["connection"] = "close" if status == 500 else "keep-alive"
            reply = client.request(method, path, timeout=30, **how)
            assert reply.status_code == status, (path, reply.text)
            own = [pair for pair in reply.headers.multi_items() if pair[0] not in SERVERS_OWN]
            seen.append((path, sorted(own), reply.content))

        with connect(f"ws://{base}/admin/chat/7", subprotocols=["a", "b"], proxy=None) as chat:
            chat.send("héllo")
            chat.send(LARGE[:500_000])
            seen += [chat.subprotocol, chat.recv(), chat.recv()]
            with pytest.raises(ConnectionClosed, match=r"4001.*Closing time"):
                chat.recv()
        with connect(f"ws://{base}/admin/chat/7", subprotocols=["a"], proxy=None) as chat:
            chat.close(4002)
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws://{base}/admin/chat/closed", proxy=None)
        wait_until(lambda: client.get("/admin/log").json()[1] == ["started", "corner", 4002])
    return seen


@pytest.fixture(scope="module")
def under_uvicorn(shared):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        code = (
            "import socket, uvicorn, shop; server = uvicorn.Server(uvicorn.Config(shop.plain())); "
            f"server.run([socket.socket(fileno={fd})])"
        )
        env = {"PYTHONPATH": str(SHOP.parent)}
        shared.spawn("-c", code, program=[sys.executable], env=env, pass_fds=[fd])
        return transcript(listener.getsockname()[1])


@pytest.mark.parametrize("route", ["import path", "script"])
def test_a_fastapi_app_answers_as_it_does_under_uvicorn(shared, under_uvicorn, route):
    (shared.folder / "shop.py").write_text(SHOP.read_text())
    if route == "script":
        script = shared.spawn("shop.py", program=[sys.executable])
        assert script.wait(60) == 0, script.output()
    else:
        shared.cli("deploy", "shop:app", "--name", "shop", "--route-prefix", "/shop")
    for ours, theirs in zip(transcript(shared.port), under_uvicorn, strict=True):
        assert ours == theirs


ROUTES = """
    from contextlib import asynccontextmanager
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    @asynccontextmanager
    async def lifespan(app):
        record("life", "startup")
        yield
        record("life", "shutdown")

    api = FastAPI(lifespan=lifespan)

    @serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
    async def narrow():
        await gate("narrow")

    @serve.deployment(max_ongoing_requests=4, user_config={})
    @serve.ingress(api)
    class Routes:
        def __init__(self, narrow):
            record("life", "init")
            self.narrow = narrow

        def reconfigure(self, config):
            record("life", "reconfigure")

        async def __del__(self):
            record("life", "del")

        @api.get("/first")
        def twice(self):
            return "first"

        @api.get("/second")
        def twice(self, suffix: str = ""):
            return "second" + suffix

        @staticmethod
        @api.get("/static")
        def static(word: str):
            return word

        @api.get("/narrow")
        async def through(self):
            await self.narrow.remote()

        @api.get("/thread")
        def thread(self):
            record("thread")
            wait_for_gate("thread")

        @api.get("/quiet")
        async def quiet(self):
            async def chunks():
                try:
                    yield "one"
                    await asyncio.sleep(600)
                finally:
                    record("quiet")

            return StreamingResponse(chunks())

        @api.get("/flood")
        def flood(self):
            def chunks():
                try:
                    while True:
                        yield bytes(100_000)
                finally:
                    record("flood")

            return StreamingResponse(chunks())

    app = Routes.bind(narrow.bind())
"""


@pytest.fixture(scope="module")
def routes(deploy):
    return deploy("routes", ROUTES)


def test_routes_are_told_from_static_methods_and_stay_callable_by_handle(shared, routes, handle_of):
    paths = ["first", "second", "static?word=still"]
    assert [shared.get(f"/routes/{path}").json() for path in paths] == ["first", "second", "still"]
    assert handle_of("routes").twice.remote("!").result() == "second!"
    assert shared.app("routes")["docs_path"] == "/docs"


def test_a_nested_calls_full_queue_is_a_503(shared, routes):
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(shared.get, "/routes/narrow") for _ in range(3)]
        wait_until(lambda: any(reply.done() for reply in replies))
        shared.open_gate("narrow")
    assert sorted(reply.result().status for reply in replies) == [200, 200, 503]


@pytest.mark.parametrize("name", ["quiet", "flood"])
def test_a_client_that_leaves_closes_a_routes_stream(shared, routes, name):
    with socket.create_connection(("127.0.0.1", shared.port)) as client:
        client.sendall(f"GET /routes/{name} HTTP/1.1\r\nhost: a\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 200")
    wait_until(lambda: shared.records(name), 10)


def test_a_routes_thread_keeps_its_slot_after_its_client_has_left(shared, routes):
    for count in range(1, 5):
        with socket.create_connection(("127.0.0.1", shared.port)) as client:
            client.sendall(b"GET /routes/thread HTTP/1.1\r\nhost: a\r\n\r\n")
            wait_until(lambda count=count: len(shared.records("thread")) == count)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(shared.get, "/routes/first")
        try:
            stays(lambda: not reply.done(), 0.4)
        finally:
            shared.open_gate("thread")
    assert reply.result().status == 200


def test_hooks_and_lifespan_run_in_order(shared, deploy, handle_of):
    deploy("living", ROUTES.replace('"life"', '"living"'))
    serve.delete("living")
    assert shared.records("living") == ["init", "startup", "reconfigure", "shutdown", "del"]


def test_any_asgi_app_or_a_function_that_builds_one_serves_from_a_script(shared):
    shared.write("library.py", "class Model:\n    pass")
    shared.script("""
        from starlette.applications import Starlette
        from starlette.responses import PlainTextResponse
        from starlette.routing import Route
        from library import Model

        async def bare(scope, receive, send):
            assert scope["type"] == "http"
            await PlainTextResponse("bare")(scope, receive, send)

        def build():
            name = serve.get_replica_context().deployment
            return Starlette(routes=[Route("/", lambda request: PlainTextResponse(name))])

        made = Starlette(routes=[Route("/", lambda request: PlainTextResponse("made"))])
        classes = {
            "bare": serve.ingress(bare)(),
            "built": serve.ingress(build)(Model),
            "made": serve.ingress(made)(Model),
        }
        serve.run_many([
            serve.RunTarget(serve.deployment(cls).bind(), name, f"/{name}")
            for name, cls in classes.items()
        ])
    """)
    names = ["bare", "built", "made"]
    assert [shared.get(f"/{name}/").text for name in names] == ["bare", "Model", "made"]


def test_a_failed_lifespan_fails_the_deploy_with_its_cause(shared):
    source = ROUTES.replace('record("life", "startup")', "raise OSError('no weights')")
    flags = "--name", "broken", "--route-prefix", "/broken"
    ended = shared.deploy(source, *flags, module="broken", code=1)
    assert "no weights" in ended.stdout + ended.stderr


def test_what_a_script_defines_is_the_same_thing_on_both_sides(shared):
    ended = shared.script("""
        import dataclasses, enum, functools, logging
        from typing import Annotated
        import pydantic
        from fastapi import Depends, FastAPI, Request, Security
        from fastapi.security import HTTPBearer
        from fastapi.staticfiles import StaticFiles

        api, log = FastAPI(), logging.getLogger("ray.serve")
        api.state.greeting = "hello"
        api.mount("/files", StaticFiles(directory=HERE))
        hits = serve.metrics.Counter("hits")

        class Size(enum.Enum):
            LARGE = 1

        class Order(pydantic.BaseModel):
            size: Size

        @dataclasses.dataclass
        class Receipt:
            order: Order

        class Refused(Exception):
            pass

        @functools.lru_cache
        def settings(request: Request):
            return request.app.state.greeting

        @serve.deployment
        @serve.ingress(api)
        class Till:
            @api.get("/", dependencies=[Security(HTTPBearer(auto_error=False))])
            def greet(self, greeting: Annotated[str, Depends(settings)]):
                log.info("greeted")
                hits.inc()
                return greeting

            def sell(self, order):
                if not isinstance(order, Order):
                    raise Refused(order)
                return Receipt(order)

        till = serve.run(Till.bind(), name="till", route_prefix="/till")
        order = Order(size=1)
        assert till.sell.remote(order).result() == Receipt(order)
        try:
            till.sell.remote(Size.LARGE).result()
        except Refused as error:
            print(error.cause.args == (Size.LARGE,))
    """)
    assert ended.stdout == "True\n"
    assert shared.get("/till/").json() == "hello"
    assert shared.get("/till/files/.scripts/main.py").status == 200


def test_a_scripts_own_model_is_answered_with_its_fields(shared):
    shared.script("""
        import pydantic

        class Label(pydantic.BaseModel):
            name: str

        @serve.deployment
        def label():
            return Label(name="cat")

        serve.run(label.bind(), name="label", route_prefix="/label")
    """)
    assert shared.get("/label").json() == {"name": "cat"}
