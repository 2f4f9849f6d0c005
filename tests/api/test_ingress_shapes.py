"""A route on a method gets `self`, however the app is built, wrapped or shared."""

import textwrap

import pytest
from websockets.sync.client import connect

import miniserve as serve

PREAMBLE = """
import functools, gc, warnings
from typing import Annotated
from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse

warnings.simplefilter("ignore")
"""

WRAPPED = """
    api, annex, early, late = FastAPI(root_path="/gateway"), FastAPI(), APIRouter(), APIRouter()
    api.include_router(early, prefix="/early")
    api.mount("/annex", GZipMiddleware(annex))
    cors = CORSMiddleware(api)

    async def outermost(scope, receive, send):
        await cors(scope, receive, send)

    def passed_on(method):
        @functools.wraps(method)
        async def wrapper(*args, **kwargs):
            return await method(*args, **kwargs)
        return wrapper

    def renamed(method):
        def wrapper(this):
            return method(this)
        return wrapper

    @serve.deployment
    @serve.ingress(outermost)
    class Shop:
        kind = "class"

        def __init__(self):
            self.name = "shop"
            gc.freeze()

        def user(self, who: str = "guest"):
            yield f"{who} at {self.name}"

        def guard(self, request: Request):
            request.state.guard = self.name

        def replaced(self):
            return "not replaced"

        def helper(word: str):
            return word

        @api.get("/plain")
        @early.get("/route")
        @late.get("/route")
        @annex.get("/route")
        def plain(self):
            return self.name

        @api.get("/depends", dependencies=[Depends(guard)])
        @late.get("/depends", dependencies=[Depends(guard)])
        def depends(self, request: Request, user: Annotated[str, Depends(user)]):
            return f"{user}, {request.state.guard}"

        @annex.get("/overridden")
        def overridden(self, value=Depends(replaced), word=Depends(helper)):
            return f"{value} {word}"

        @api.get("/wraps")
        @passed_on
        async def wraps(self):
            return self.name

        @api.get("/renamed")
        @renamed
        def no_wraps(self):
            return self.name

        @api.get("/cached")
        @functools.cache
        def cached(self):
            return self.name

        @classmethod
        @api.get("/class")
        def of_class(cls):
            return f"{cls.kind} {isinstance(cls, type)}"

        @api.get("/private")
        def __private(self):
            return self.name

        @api.get("/selfless")
        def selfless():
            return "none"

        @api.get("/where")
        def where(self, request: Request):
            return request.url_for("plain").path

        def starlette(self, request):
            return PlainTextResponse(f'"{self.name}"')

        api.add_route("/starlette", starlette)
        annex.dependency_overrides[replaced] = user

        @late.websocket("/socket")
        async def socket(self, socket: WebSocket, user: Annotated[str, Depends(user)]):
            await socket.accept()
            await socket.send_text(f"{self.name}: {user}")

    api.include_router(late, prefix="/late")
    app = Shop.bind()
"""


def answers(shared, prefix, *paths):
    replies = {path: shared.get(f"/{prefix}/{path}") for path in paths}
    return {path: one.json() if one.status == 200 else one.status for path, one in replies.items()}


@pytest.mark.parametrize("how", ["imported", "pickled"])
def test_routes_and_dependencies_get_self_in_a_wrapped_app(shared, how):
    source = PREAMBLE + textwrap.dedent(WRAPPED)
    if how == "imported":
        shared.deploy(source, "--name", how, "--route-prefix", f"/{how}", module=how)
    else:
        shared.script(source + f"serve.run(app, name={how!r}, route_prefix='/{how}')")
    plain = "plain early/route late/route annex/route wraps renamed cached private starlette"
    expected = dict.fromkeys(plain.split(), "shop") | {
        "depends?who=me": "me at shop, shop",
        "late/depends": "guest at shop, shop",
        "annex/overridden?word=hi": "guest at shop hi",
        "class": "class True",
        "selfless": "none",
    }
    assert answers(shared, how, *expected) == expected
    assert shared.get(f"/{how}/where").json().startswith(f"/gateway/{how}/")
    assert f"'/gateway/{how}/openapi.json'" in shared.get(f"/{how}/docs").text
    assert '"self"' not in shared.get(f"/{how}/openapi.json").text
    with connect(f"ws://127.0.0.1:{shared.port}/{how}/late/socket", proxy=None) as client:
        assert client.recv(30) == "shop: guest at shop"


def test_classes_that_share_an_app_each_serve_their_own_routes(shared):
    source = """
        api = FastAPI()

        @api.get("/function")
        def function():
            return "function"

        @serve.ingress(api)
        class Base:
            def __init__(self, name):
                self.name = name

            @api.get("/name")
            def get_name(self):
                return self.name

            @api.get("/kind")
            def kind(self):
                return "base"

        class Awaiting(Base):
            async def __init__(self):
                await super().__init__("awaiting")
                self.other = Base("another instance")

            async def __del__(self):
                await super().__del__()
                record("deleted")

            @api.get("/kind")
            def kind(self):
                return "awaiting"

            @api.get("/own")
            def own(self):
                return self.other.name

        class Plain(Base):
            async def __init__(self):
                super().__init__("plain")

        @serve.ingress(api)
        class Unrelated:
            @api.get("/name")
            def get_name(self):
                return "unrelated"

        serve.run_many([
            serve.RunTarget(serve.deployment(cls).bind(), cls.__name__, f"/{cls.__name__}")
            for cls in (Awaiting, Plain, Unrelated)
        ])
    """
    shared.script(PREAMBLE + textwrap.dedent(source))
    paths = "function", "name", "kind", "own"
    for name, expected in {
        "Awaiting": ["function", "awaiting", "awaiting", "another instance"],
        "Plain": ["function", "plain", "base", 404],
        "Unrelated": ["function", "unrelated", 404, 404],
    }.items():
        assert list(answers(shared, name, *paths).values()) == expected
    shared.cli("delete", "Awaiting", "--yes")
    assert shared.records("deleted") == [""]


CELL = """
@serve.deployment
@serve.ingress(api)
class Model:
    @api.get("/{path}")
    def moved(self):
        return "{version}"

    @api.get("/same")
    def same(self):
        return "{version}"

    @api.get("/{name}")
    def {name}(self):
        return "{version}"
"""


@pytest.mark.parametrize("file_names", [("<cell 2>", "<cell 3>"), ("<cell>", "<cell>")])
def test_a_notebook_cell_that_is_edited_and_run_again_serves_only_the_new_code(shared, file_names):
    old = CELL.format(version="old", path="before", name="removed")
    new = CELL.format(version="new", path="after", name="added")
    source = f"""
        api = FastAPI()
        for cell, file_name in zip({(old, new)!r}, {file_names!r}):
            exec(compile(cell, file_name, "exec"))
        serve.run(Model.bind(), name="notebook", route_prefix="/notebook")
    """
    shared.script(PREAMBLE + textwrap.dedent(source))
    expected = {"same": "new", "after": "new", "added": "new", "before": 404, "removed": 404}
    assert answers(shared, "notebook", *expected) == expected


def test_an_app_is_built_in_the_replica_by_a_function_or_a_method(shared):
    source = """
        @serve.deployment
        def callee():
            return "callee"

        def build(docs="/manual"):
            api = FastAPI(docs_url=docs)

            @api.get("/answer")
            async def answer():
                return await serve.get_deployment_handle("callee").remote()

            return api

        @serve.deployment
        @serve.ingress()
        class Late:
            def __init__(self, name):
                self.name = name

            async def __serve_build_asgi_app__(self):
                api = FastAPI(docs_url=f"/{self.name}")
                api.get("/answer")(self.answer)
                api.get("/unbound")(type(self).answer)
                return CORSMiddleware(api)

            def answer(self):
                return self.name

        built = serve.deployment(serve.ingress(build)()).bind(callee.bind())
        serve.run_many([
            serve.RunTarget(built, "built", "/built"),
            serve.RunTarget(Late.bind("late"), "late", "/late"),
        ])
    """
    shared.script(PREAMBLE + textwrap.dedent(source))
    assert answers(shared, "built", "answer") == {"answer": "callee"}
    assert answers(shared, "late", "answer", "unbound") == {"answer": "late", "unbound": "late"}
    apps = shared.status()["applications"]
    assert [apps[name]["docs_path"] for name in ("built", "late")] == ["/manual", "/late"]


def test_an_ingress_without_an_app_is_refused_with_the_way_out(shared):
    with pytest.raises(ValueError, match="define that method"):
        serve.ingress()(type("Empty", (), {}))
    source = "app = serve.deployment(serve.ingress(lambda: None)()).bind()"
    ended = shared.deploy(
        source, "--name", "none", "--route-prefix", "/none", module="none", code=1
    )
    assert "returned None. It must return the ASGI app" in ended.stdout + ended.stderr
