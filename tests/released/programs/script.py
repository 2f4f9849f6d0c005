"""Deployments in `__main__`, whose code `serve.run` copies into the store."""

import asyncio
import functools

import library
from fastapi import FastAPI, HTTPException

import miniserve as serve
from miniserve import (
    get_app_handle,
    get_deployment_handle,
    get_multiplexed_model_id,
    get_replica_context,
    status,
)
from miniserve.exceptions import MiniserveError
from miniserve.handle import DeploymentHandle
from miniserve.metrics import Counter

web = FastAPI()
lookups = Counter("example_lookups", "Squares that were asked for.", tag_keys=("kind",))


@serve.deployment(user_config={"size": 3, "wait_s": 600})
class Batched:
    def reconfigure(self, config):
        for method in (self.double, self.count):
            method.set_max_batch_size(config["size"])
            method.set_batch_wait_timeout_s(config["wait_s"])

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=0)
    async def double(self, numbers):
        return [{"double": 2 * number, "batch": len(numbers)} for number in numbers]

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=0)
    async def count(self, limits):
        for step in range(max(limits)):
            yield [[step, len(limits)] if step < limit else StopIteration for limit in limits]

    async def collect(self, limit):
        return [chunk async for chunk in self.count(limit)]

    async def __call__(self, request):
        call = self.collect if "stream" in request.query_params else self.double
        calls = []
        for number in (1, 2, 3):
            calls.append(asyncio.create_task(call(number)))
            await asyncio.sleep(0.02)  # Only a batch that waits gets all three calls.
        return await asyncio.gather(*calls)


@serve.deployment
class Multiplexed:
    def __init__(self):
        self.loads = []

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(self, model_id):
        self.loads.append(model_id)
        return model_id.upper()

    async def __call__(self):
        model = await self.load(serve.get_multiplexed_model_id())
        return {"model": model, "loads": self.loads}


@serve.deployment
@serve.ingress(web)
class Shop:
    def __init__(self, price):
        self.price = price

    @web.get("/total/{count}")
    def total(self, count: int, discount: int = 0):
        if count == 0:
            raise HTTPException(404, "nothing to buy")
        return {"total": count * self.price - discount}


@functools.lru_cache(maxsize=7)
def square(number):
    return number * number


@serve.deployment
def cached(request):
    lookups.inc(tags={"kind": "square"})
    result = square(int(request.query_params["number"]))
    cache = square.cache_info()
    return {"square": result, "hits": cache.hits, "maxsize": cache.maxsize}


@serve.deployment(max_ongoing_requests=9)
class Reflective:
    def look_up(self):
        try:
            get_app_handle("absent")
        except MiniserveError:
            return get_app_handle("library"), get_deployment_handle("Greeter", "library")

    async def __call__(self):
        front, greeter = self.look_up()
        return {
            "name": Reflective.name,
            "copy": Reflective.options(name="Copy").name,
            "is_deployment": isinstance(Reflective, serve.Deployment),
            "is_handle": isinstance(front, DeploymentHandle),
            "app": get_replica_context().app_name,
            "model": get_multiplexed_model_id(),
            "is_listed": "library" in status().applications,
            "front": await front.remote(),
            "greeter": await greeter.greet.remote("you"),
        }


@serve.deployment
class Namesake:
    """Has attributes with the names of miniserve's modules.

    If a function uses the module `serve`, cloudpickle stores an import of every loaded submodule
    whose dotted name consists of names that the function uses, for whatever purpose.
    """

    def __init__(self):
        self.app = serve.get_replica_context().app_name
        self.api = self.batching = self.client = self.home = self.launch = self.multiplex = 1
        self.config = self.exceptions = self.handle = self.metrics = 2
        self._absent = self._batcher = self._context = self._deployment = 3
        self._ingress = self._options = self.policy = self.signals = 4
        self.actor = self.auth = self.channel = self.frames = self.link = self.loop = 5
        self.messages = self.spec = self.archive = self.graph = self.pickling = self.errors = 6
        self.routing = self.call = self.current = self.meter = self.method_call = 7
        self.peer = self.pool = self.queue = self.router = 8

    def __call__(self):
        return {"app": self.app, "client": self.client}


if __name__ == "__main__":
    apps = {
        "library": library.app,
        "batched": Batched.bind(),
        "multiplexed": Multiplexed.bind(),
        "shop": Shop.bind(5),
        "cached": cached.bind(),
        "reflective": Reflective.bind(),
        "namesake": Namesake.bind(),
    }
    serve.run_many([serve.RunTarget(app, name, f"/{name}") for name, app in apps.items()])
