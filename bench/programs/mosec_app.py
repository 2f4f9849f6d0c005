"""Mosec's version of the app that BENCH_APP names. Mosec itself reads the command line."""

import os

import orjson
from mosec import Server, Worker


class Noop(Worker):
    def deserialize(self, data):
        return orjson.loads(data)

    def forward(self, data):
        return {"y": data["x"]}

    def serialize(self, data):
        return orjson.dumps(data)


class Embed(Noop):
    def __init__(self):
        from model import Model

        super().__init__()
        self._model = Model()

    def forward(self, data):
        return self._model.embed([one["text"] for one in data])

    def serialize(self, data):
        return data


class Images(Noop):
    def __init__(self):
        from image_model import ImageModel

        super().__init__()
        self._model = ImageModel()

    def deserialize(self, data):
        return data

    def forward(self, data):
        return {"label": self._model.classify(data)}


if __name__ == "__main__":
    server = Server()
    if os.environ["BENCH_APP"] == "embed":
        from model import BATCH, WAIT_S

        server.append_worker(Embed, max_batch_size=BATCH, max_wait_time=round(WAIT_S * 1000))
    elif os.environ["BENCH_APP"] == "images":
        server.append_worker(Images)
    else:
        server.append_worker(Noop)
    server.run()
