"""The bare web server: one Starlette process. It has no batching, so it embeds text by text."""

import asyncio
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route


async def _noop(request):
    return JSONResponse({"y": (await request.json())["x"]})


def _in_a_thread(request):
    return JSONResponse({"y": 1})


async def _chunks():
    for index in range(1000):
        yield b"token %03d\n" % index


async def _streams(request):
    await request.body()
    return StreamingResponse(_chunks())


async def _bodies(request):
    return Response(await request.body())


@asynccontextmanager
async def _load_model(app):
    from model import Model

    yield {"model": Model()}


async def _embed(request):
    texts = [(await request.json())["text"]]
    (vector,) = await run_in_threadpool(request.state.model.embed, texts)
    return Response(vector, media_type="application/json")


@asynccontextmanager
async def _load_image_model(app):
    from image_model import ImageModel

    yield {"model": ImageModel()}


async def _images(request):
    label = request.state.model.submit(await request.body())
    return JSONResponse({"label": await asyncio.wrap_future(label)})


def _app(handler, **options):
    return Starlette(routes=[Route("/", handler, methods=["POST"])], **options)


noop = defaults = _app(_noop)
threads = _app(_in_a_thread)
streams = _app(_streams)
bodies = _app(_bodies)
embed = _app(_embed, lifespan=_load_model)
images = _app(_images, lifespan=_load_image_model)
