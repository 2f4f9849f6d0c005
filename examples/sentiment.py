"""Classifies text with DistilBERT on PyTorch, scales to zero, and wakes in a tenth of a second.

    pip install torch transformers
    miniserve run examples/sentiment.py
    curl localhost:8000 -d '{"text": "A small framework that starts fast."}'

The model (Apache 2.0, 270 MB) is downloaded at the first start. The constructor runs once, in a
template, and each replica is a fork of that: see docs/cold-starts.md.
"""

import torch
from pydantic import BaseModel, Field
from transformers import pipeline

import miniserve as serve

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Query(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)


@serve.deployment(
    warm_start="model",
    max_ongoing_requests=1,
    autoscaling_config={"min_replicas": 0, "max_replicas": 4},
)
class Sentiment:
    def __init__(self):
        # A process that has touched CUDA cannot be forked, so the model is loaded on the CPU.
        self.classify = pipeline("sentiment-analysis", MODEL, device="cpu")
        self.classify("The first inference is slow, so it is made here.")

    def after_fork(self):
        if torch.cuda.is_available():
            self.classify.device = torch.device("cuda")
            self.classify.model.to("cuda")

    def __call__(self, query: Query) -> dict:
        (result,) = self.classify(query.text, truncation=True)
        return result


app = Sentiment.bind()
