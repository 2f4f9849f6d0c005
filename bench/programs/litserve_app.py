"""LitServe's version of an app: `python litserve_app.py APP PORT`."""

import sys

import litserve
from starlette.responses import Response


class Noop(litserve.LitAPI):
    def decode_request(self, request):
        return request["x"]

    def predict(self, x):
        return {"y": x}


class Embed(litserve.LitAPI):
    def setup(self, device):
        from model import Model

        self._model = Model()

    def decode_request(self, request):
        return request["text"]

    def predict(self, texts):
        return self._model.embed(texts)

    def encode_response(self, vector):
        return Response(vector, media_type="application/json")


if __name__ == "__main__":
    app, port = sys.argv[1:]
    if app == "embed":
        from model import BATCH, WAIT_S

        api = Embed(api_path="/", max_batch_size=BATCH, batch_timeout=WAIT_S)
    else:
        api = Noop(api_path="/")
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run(host="127.0.0.1", port=int(port), log_level="warning", generate_client_file=False)
