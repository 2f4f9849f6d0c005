"""BentoML's version of each app."""

import asyncio
from pathlib import Path

import bentoml
import orjson

OPTIONS = {"metrics": {"enabled": False}, "logging": {"access": {"enabled": False}}}


@bentoml.service(**OPTIONS)
class Noop:
    @bentoml.api(route="/call")
    async def answer(self, x: int) -> dict:
        return {"y": x}


@bentoml.service(**OPTIONS)
class Embed:
    def __init__(self):
        from model import Model

        self._model = Model()

    # BentoML chooses each batch's size itself, up to this one.
    @bentoml.api(route="/call", batchable=True, max_batch_size=32)
    def answer(self, text: list[str]) -> list[list[float]]:
        return [orjson.loads(vector) for vector in self._model.embed(text)]


@bentoml.service(**OPTIONS)
class Images:
    def __init__(self):
        from image_model import ImageModel

        self._model = ImageModel()

    @bentoml.api(route="/call")
    async def answer(self, jpeg: Path, /) -> dict:
        return {"label": await asyncio.wrap_future(self._model.submit(jpeg.read_bytes()))}


noop = Noop
embed = Embed
images = Images
