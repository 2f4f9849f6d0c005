"""From Python 3.14, an annotation may name something that is imported only for type checkers."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not lazy")

PROGRAM = """
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import pydantic

if TYPE_CHECKING:
    import decimal
    from starlette.requests import Request

class Order(pydantic.BaseModel):
    count: int

@dataclasses.dataclass
class Price:
    amount: decimal.Decimal
    history: list[decimal.Decimal] | None = None

@serve.deployment(user_config={"unit": 3})
class Till:
    rate: decimal.Decimal

    def __init__(self, extra: decimal.Decimal, hook: Callable[[Request], int] = None):
        self.extra = extra

    def reconfigure(self, config: dict[str, decimal.Decimal]):
        self.unit = config["unit"]

    @serve.multiplexed
    async def load(self, model_id: str) -> decimal.Decimal:
        return len(model_id)

    @serve.batch
    async def prices(self, counts: list[decimal.Decimal]) -> list[decimal.Decimal]:
        return [Price(count * self.unit) for count in counts]

    async def __call__(self, request: Request, order: Order) -> decimal.Decimal:
        price = await self.prices(order.count)
        return [request.method, price.amount + self.extra + await self.load(model_id="ab")]

def build(args: dict[str, decimal.Decimal]) -> Request:
    return Till.bind(10)
"""

INGRESS = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

def build_api() -> FastAPI:
    import fastapi

    api = fastapi.FastAPI()
    api.get("/")(lambda: "built")
    return api

@serve.deployment
@serve.ingress(build_api)
class Site: ...

app = Site.bind()
"""


def test_a_module_deploys_and_its_other_annotations_still_count(app, shared):
    app.write(PROGRAM)
    shared.cli("deploy", f"{app.name}:build", "--route-prefix", "/module")
    assert shared.post("/module", {"count": 2}).json() == ["POST", 18]
    assert shared.post("/module", {"count": "many"}).status == 422


def test_a_script_deploys_and_its_other_annotations_still_count(app, shared):
    shared.script(PROGRAM + "serve.run(build({}), route_prefix='/script')")
    assert shared.post("/script", {"count": 2}).json() == ["POST", 18]
    assert shared.post("/script", {"count": "many"}).status == 422


def test_a_function_that_builds_an_asgi_app_deploys(app):
    app.write(INGRESS)
    app.deploy()
    assert app.instance.get(f"/{app.name}/").json() == "built"
