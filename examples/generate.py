"""Streams text from distilgpt2 as it is generated. It needs the `examples` extra.

    miniserve run examples/generate.py
    curl -N localhost:8000 -d '{"prompt": "The capital of France is", "temperature": 0.8}'

The model (distilbert/distilgpt2, Apache 2.0, 350 MB) is downloaded at the first start. This example
runs the model with NumPy. A handler that yields text from any other runtime streams the same way.
"""

from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import miniserve as serve

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, CONTEXT, END_OF_TEXT = 6, 12, 768, 1024, 50256


class Prompt(BaseModel):
    prompt: str = Field(min_length=1, max_length=100_000)
    max_tokens: int = Field(40, ge=1, le=512)
    temperature: float = Field(0, ge=0, le=2)


@serve.deployment(max_ongoing_requests=2)
class Generator:
    def __init__(self):
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.model = GPT2(hf_hub_download(MODEL, "model.safetensors"))

    def __call__(self, body: Prompt) -> Iterator[str]:
        # miniserve runs a plain generator in a thread, and closes it if the client disconnects.
        tokens = list(self.tokenizer.encode(body.prompt).ids)[body.max_tokens - CONTEXT :]
        text = DecodeStream(skip_special_tokens=False)
        cache = {}
        random = np.random.default_rng()
        for _ in range(body.max_tokens):
            logits = self.model.next_logits(tokens, cache)
            # To sample from the softmax of the logits, add Gumbel noise and take the largest.
            tokens = [int(np.argmax(logits + body.temperature * random.gumbel(size=len(logits))))]
            if tokens == [END_OF_TEXT]:
                return
            # A token can end in the middle of a character. The decoder then returns no text yet.
            if piece := text.step(self.tokenizer, tokens[0]):
                yield piece


class GPT2:
    def __init__(self, path: str):
        self.weights = {
            name.removeprefix("transformer."): value for name, value in load_file(path).items()
        }

    def next_logits(self, tokens: list[int], cache: dict) -> np.ndarray:
        """Return the logits of the next token.

        Pass only the new tokens. `cache` holds each layer's keys and values for the earlier ones.
        """
        past = cache[0].shape[2] if cache else 0
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][past:][: len(tokens)]
        for layer in range(LAYERS):
            x = x + self.attend(self.norm(x, f"h.{layer}.ln_1"), layer, cache, past)
            y = self.linear(self.norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            y = 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))  # GELU
            x = x + self.linear(y, f"h.{layer}.mlp.c_proj")
        return self.weights["wte.weight"] @ self.norm(x[-1], "ln_f")

    def attend(self, x: np.ndarray, layer: int, cache: dict, past: int) -> np.ndarray:
        parts = self.linear(x, f"h.{layer}.attn.c_attn").reshape(len(x), 3, HEADS, -1)
        queries, new = np.split(parts.transpose(1, 2, 0, 3), [1])
        keys, values = cache[layer] = np.concatenate([cache[layer], new], 2) if past else new
        scores = queries[0] @ keys.transpose(0, 2, 1) / (WIDTH // HEADS) ** 0.5
        scores = np.where(np.tri(len(x), past + len(x), past, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ values
        return self.linear(mixed.transpose(1, 0, 2).reshape(x.shape), f"h.{layer}.attn.c_proj")

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


app = Generator.bind()
