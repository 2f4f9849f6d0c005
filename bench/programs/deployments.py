"""The apps of miniserve and of Ray Serve: one source, with a few options that only Ray needs."""

import asyncio
import os
import time

from starlette.responses import Response, StreamingResponse

if IS_RAY := "BENCH_RAY" in os.environ:
    from ray import serve

    # Ray would reserve a core for each replica, and wait 2 s for each that it stops.
    OPTIONS = {"ray_actor_options": {"num_cpus": 0}, "graceful_shutdown_wait_loop_s": 0.1}
else:
    import miniserve as serve

    OPTIONS = {}

OPTIONS["max_ongoing_requests"] = 100


class Noop:
    async def __call__(self, request):
        return {"y": (await request.json())["x"]}


@serve.deployment(**OPTIONS)
class Threads:
    def __call__(self, request):
        return {"y": 1}


@serve.deployment(**OPTIONS)
class Streams:
    async def __call__(self, request):
        await request.body()
        return StreamingResponse(self._chunks())

    async def _chunks(self):
        for index in range(1000):
            yield b"token %03d\n" % index


@serve.deployment(**OPTIONS)
class Bodies:
    async def __call__(self, request):
        return Response(await request.body())


@serve.deployment(**OPTIONS)
class Sleeper:
    async def __call__(self, request):
        await asyncio.sleep(seconds := (await request.json())["seconds"])
        return {"slept": seconds}


@serve.deployment(**OPTIONS)
class Pid:
    async def __call__(self, request):
        return {"pid": os.getpid()}


@serve.deployment(**OPTIONS)
class Embed:
    def __init__(self, is_batched):
        from model import BATCH, WAIT_S, Model

        self._model = Model()
        self._embed.set_max_batch_size(BATCH if is_batched else 1)
        self._embed.set_batch_wait_timeout_s(WAIT_S)

    @serve.batch
    async def _embed(self, texts):
        return await asyncio.to_thread(self._model.embed, texts)

    async def __call__(self, request):
        vector = await self._embed((await request.json())["text"])
        return Response(vector, media_type="application/json")


@serve.deployment(**OPTIONS)
class Images:
    def __init__(self):
        from image_model import ImageModel

        self._model = ImageModel()

    async def __call__(self, request):
        label = self._model.submit(await request.body())
        return {"label": await asyncio.wrap_future(label)}


@serve.deployment
class Batched:
    @serve.batch
    async def _answer(self, questions):
        return [{"y": question["x"]} for question in questions]

    async def __call__(self, request):
        return await self._answer(await request.json())


@serve.deployment(**OPTIONS)
class Echo:
    async def __call__(self, value):
        return value


@serve.deployment(**OPTIONS)
class Caller:
    """Calls Echo from `callers` tasks for `seconds`, and answers with the calls a second."""

    def __init__(self, echo):
        self._echo = echo

    async def __call__(self, request):
        return await self._call(**await request.json())

    async def _call(self, seconds, callers, megabytes=0):
        echo, value = self._echo, [1, 2, 3]
        if megabytes:
            import numpy as np

            value = np.arange(megabytes * 125_000, dtype=np.float64)
            # Ray's object store is its fast way for large values, and gRPC for small ones.
            echo = echo.options(_by_reference=True) if IS_RAY else echo

        async def keep_calling():
            count = 0
            while time.perf_counter() - began < seconds:
                answer = await echo.remote(value)
                if len(answer) != len(value) or answer[-1] != value[-1]:
                    raise ValueError("Echo's answer differs from what it was sent.")
                count += 1
            return count

        began = time.perf_counter()
        counts = await asyncio.gather(*(keep_calling() for _ in range(callers)))
        return sum(counts) / (time.perf_counter() - began)


@serve.deployment(**OPTIONS)
class ChoiceTimer(Caller.func_or_class):
    """Answers with the median seconds that its router took to choose a replica. miniserve only."""

    async def __call__(self, request):
        from statistics import median
        from unittest.mock import patch

        from miniserve.routing.pool import Pool

        choose, spent = Pool.choose, []

        def timed(*arguments):
            began = time.perf_counter()
            member = choose(*arguments)
            spent.append(time.perf_counter() - began)
            return member

        with patch.object(Pool, "choose", timed):
            await super().__call__(request)
        return median(spent)


def noops(count):
    return serve.deployment(Noop, **OPTIONS, num_replicas=count).bind()


defaults = serve.deployment(Noop).bind()
noop, noop_10 = noops(1), noops(10)
threads, streams, bodies = Threads.bind(), Streams.bind(), Bodies.bind()
embed, embed_unbatched = Embed.bind(True), Embed.bind(False)
images = Images.bind()
batched = Batched.bind()
handles = Caller.bind(Echo.bind())
choice_2 = ChoiceTimer.bind(Echo.options(num_replicas=2).bind())
choice_200 = ChoiceTimer.bind(Echo.options(num_replicas=200).bind())
mixed = Sleeper.options(num_replicas=4, max_ongoing_requests=1).bind()
# Ray notices a death at the next health check, which is 10 s away by default.
killed = Pid.options(**{"health_check_period_s": 0.1} if IS_RAY else {}).bind()
from_zero = Pid.options(
    autoscaling_config={
        "min_replicas": 0,
        "max_replicas": 1,
        "upscale_delay_s": 0,
        "downscale_delay_s": 0.5,
        "look_back_period_s": 0.5,
        "metrics_interval_s": 0.1,
    }
).bind()
