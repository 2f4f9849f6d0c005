"""Sentence embeddings from all-MiniLM-L6-v2, with batching and scaling to and from zero.

    pip install ".[examples]"
    miniserve run examples/embed.py
    curl localhost:8000 -d '{"texts": ["A cat sleeps.", "A kitten naps."]}'

The model is by sentence-transformers, in Xenova's ONNX export, under the Apache 2.0 licence.
"""

import asyncio

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from tokenizers import Tokenizer

import miniserve as serve

MODEL = "Xenova/all-MiniLM-L6-v2"


def model_file(name: str) -> str:
    """Return the file's path. The cache is tried first, so only a download needs the network."""
    try:
        return hf_hub_download(MODEL, name, local_files_only=True)
    except LocalEntryNotFoundError:
        return hf_hub_download(MODEL, name)


class Encoder:
    def __init__(self):
        self.tokenizer = Tokenizer.from_file(model_file("tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)
        options = onnxruntime.SessionOptions()
        # Each replica uses one core. The autoscaler adds replicas when the load grows.
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(model_file("onnx/model.onnx"), options)

    def encode(self, texts: list[str]) -> np.ndarray:
        """Return the mean of each text's token embeddings, scaled to a length of 1."""
        encoded = self.tokenizer.encode_batch(texts)
        ids = np.array([text.ids for text in encoded])
        mask = np.array([text.attention_mask for text in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        summed = (self.session.run(None, inputs)[0] * mask[..., None].astype(np.float32)).sum(1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)


class Query(BaseModel, extra="forbid"):
    texts: list[str] = Field(min_length=1, max_length=256)


@serve.deployment(
    autoscaling_config={
        "min_replicas": 0,
        "max_replicas": 4,
        "target_ongoing_requests": 8,
        "upscale_delay_s": 1,
        "downscale_delay_s": 5,
    }
)
class Embedder:
    def __init__(self):
        self.encoder = Encoder()

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.002)
    async def embed(self, texts: list[str]) -> list[np.ndarray]:
        return list(await asyncio.to_thread(self.encoder.encode, texts))

    async def __call__(self, request: Request):
        """Embed the texts from a POST body {"texts": [...]}, or from a query ?text=a&text=b."""
        texts = request.query_params.getlist("text") or ["Hello, world."]
        if body := await request.body():
            try:
                texts = Query.model_validate_json(body).texts
            except ValidationError:
                raise HTTPException(422, 'Send {"texts": [...]}, with 1 to 256 strings.') from None
        return {"embeddings": await asyncio.gather(*map(self.embed, texts))}


app = Embedder.bind()
