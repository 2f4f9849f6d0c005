"""A minimal application that autoscales. Serve it with `miniserve run examples/hello.py`."""

import asyncio

from starlette.requests import Request

import miniserve as serve


# The autoscaler runs the fewest replicas that keep 99% of queue waits below target_wait_s.
@serve.deployment(autoscaling_config={"min_replicas": 0, "max_replicas": 8, "target_wait_s": 0.05})
class Greeter:
    def __init__(self, greeting: str):
        self.greeting = greeting

    async def __call__(self, request: Request):
        await asyncio.sleep(0.05)  # Stands in for a model's work.
        return {"text": f"{self.greeting}, {request.query_params.get('name', 'world')}"}


app = Greeter.bind("Hello")
