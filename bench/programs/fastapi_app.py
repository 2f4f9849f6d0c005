"""One FastAPI app: `api` for uvicorn, and `app` for miniserve."""

from fastapi import FastAPI
from pydantic import BaseModel

import miniserve as serve

api = FastAPI()


class Question(BaseModel):
    x: int


@api.post("/")
async def answer(question: Question):
    return {"y": question.x}


@serve.deployment(max_ongoing_requests=100)
@serve.ingress(api)
class Api:
    pass


app = Api.bind()
