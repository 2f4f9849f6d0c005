"""Scaling on the application's own queue. A request only adds a job, so the load says nothing.

    miniserve run examples/queue_depth.py
    miniserve load localhost:8000 --rate 30 --duration 20

The same policy on a trace, in which a request that is in flight stands for a job:

    cd examples && miniserve simulate trace.csv --set policy=queue_depth:by_queue_depth \\
        --stat queue_depth=in_flight --set upscale_delay_s=1
"""

import asyncio

import miniserve as serve
from miniserve.config import AutoscalingContext

JOBS_FOR_EACH_REPLICA = 10


def by_queue_depth(ctx: AutoscalingContext) -> tuple[float, dict]:
    depths = ctx.aggregated_metrics.get("queue_depth", {})
    return sum(depths.values()) / JOBS_FOR_EACH_REPLICA, {}


@serve.deployment(
    autoscaling_config={
        "max_replicas": 4,
        "upscale_delay_s": 1,
        "downscale_delay_s": 5,
        "policy": {"policy_function": by_queue_depth},
    }
)
class Worker:
    def __init__(self):
        self.jobs = asyncio.Queue(maxsize=1000)
        self.working = asyncio.create_task(self.work())

    async def __call__(self, request):
        await self.jobs.put(await request.body())
        return "accepted"

    async def work(self):
        while True:
            await self.jobs.get()
            await asyncio.sleep(0.1)  # The job.
            self.jobs.task_done()

    def record_autoscaling_stats(self):
        return {"queue_depth": self.jobs.qsize()}

    async def __del__(self):
        await self.jobs.join()


app = Worker.bind()
