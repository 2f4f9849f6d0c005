"""Deployments that call each other, each with its own replica count.

miniserve run examples/pipeline.py
curl localhost:8000 -d '{"text": "A good, good film. Not dull!"}'
"""

import asyncio
import re
from collections import Counter

from pydantic import BaseModel

import miniserve as serve
from miniserve.handle import DeploymentHandle


class Review(BaseModel):
    text: str


@serve.deployment
def split(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


@serve.deployment(num_replicas=2)
class Scorer:
    def __init__(self, weights: dict[str, int]):
        self.weights = weights

    def score(self, words: list[str]) -> int:
        return sum(self.weights.get(word, 0) for word in words)

    def commonest(self, words: list[str]) -> list[str]:
        return [word for word, _ in Counter(words).most_common(1)]


@serve.deployment
class Reviewer:
    def __init__(self, split: DeploymentHandle, scorer: DeploymentHandle):
        self.split, self.scorer = split, scorer

    async def __call__(self, review: Review):
        # A response need not be awaited here. As an argument, it is replaced by its value.
        words = self.split.remote(review.text)
        score, commonest = await asyncio.gather(
            self.scorer.score.remote(words), self.scorer.commonest.remote(words)
        )
        return {"score": score, "commonest": commonest}


app = Reviewer.bind(split.bind(), Scorer.bind({"good": 2, "dull": -1}))
