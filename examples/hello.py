"""The smallest app that scales: `miniserve run examples/hello.py`."""

import asyncio

from starlette.requests import Request

import miniserve as serve


# As few replicas as keep 99% of the queue waits below target_wait_s.
@serve.deployment(autoscaling_config={"min_replicas": 0, "max_replicas": 8, "target_wait_s": 0.05})
class Greeter:
    def __init__(self, greeting: str):
        self.greeting = greeting

    async def __call__(self, request: Request):
        await asyncio.sleep(0.05)  # Where a model would work.
        return {"text": f"{self.greeting}, {request.query_params.get('name', 'world')}"}


app = Greeter.bind("Hello")
