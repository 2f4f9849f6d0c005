"""Outlier ejection on a real instance, each case against its bound.

    python bench/outliers.py [raising] [slow] [crowded] [uneven]

With no name it runs all four. `uneven` takes ten minutes. It fails if any case misses its bound.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.cases import run_cases
from tests.support.harness import wait_until

APP = """
@serve.deployment(num_replicas=4)
class Model:
    async def __call__(self, request):
        if is_open(f"raise-{os.getpid()}"):
            raise RuntimeError("broken")
        slowdown = 10 if is_open(f"slow-{os.getpid()}") else 1
        await asyncio.sleep(float(request.query_params["s"]) * slowdown)
        return str(os.getpid())

app = Model.bind()
"""
# Each of six routers has one call in flight, and all prefer the oldest replica of the model.
CROWDED_APP = """
@serve.deployment(num_replicas=4, max_ongoing_requests=10)
class Model:
    async def __call__(self):
        time.sleep(0.03)

@serve.deployment(num_replicas=6, max_ongoing_requests=1)
class Caller:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        await self.model.remote()

app = Caller.bind(Model.bind())
"""
# For each application: requests a second, and a request's length in seconds.
UNEVEN_TRAFFIC = {
    "lognormal": (8, lambda: min(20, 0.05 * random.lognormvariate(0, 1.5))),
    "half-long": (2, lambda: random.choice([0.02, 1])),
    "few-long": (15, lambda: random.choices([0.02, 3], [19, 1])[0]),
}


class Answer(NamedTuple):
    sent_s: float
    status: int
    text: str


def send(instance, rate, count, length_s, path="/"):
    """Send requests at an even rate, whether or not earlier ones have been answered."""
    began = time.monotonic()

    def ask(seconds):
        sent_s = time.monotonic() - began
        reply = instance.get(f"{path}?s={seconds}")
        return Answer(sent_s, reply.status, reply.text)

    with ThreadPoolExecutor(64) as threads:
        futures = []
        for index in range(count):
            time.sleep(max(0, began + index / rate - time.monotonic()))
            futures.append(threads.submit(ask, length_s()))
    return [future.result() for future in futures]


def ejections(instance):
    return [event for event in instance.events() if "is ejected from routing" in event["message"]]


def raising(instance):
    instance.serve(APP)
    has_passed = True
    for rate in (40, 20):
        send(instance, rate, 2 * rate, lambda: 0.2)
        oldest = instance.pids()[0]
        instance.open_gate(f"raise-{oldest}")
        answers = send(instance, rate, 480, lambda: 0.2)
        failed_s = [answer.sent_s for answer in answers if answer.status != 200]
        is_replaced = oldest not in instance.pids() and len(instance.pids()) == 4
        print(
            f"raising, {rate} a second: {len(failed_s)} of 480 failed, "
            f"the last after {max(failed_s):.2f} s. Replaced: {is_replaced}"
        )
        has_passed &= max(failed_s) < 1 and is_replaced
    return has_passed


def slow(instance):
    instance.serve(APP)
    oldest = instance.pids()[0]
    instance.open_gate(f"slow-{oldest}")
    answers = send(instance, 2, 120, lambda: 0.04)
    count = sum(answer.text == str(oldest) for answer in answers)
    print(f"slow, 2 a second: the oldest replica got {count} of 120")
    wait_until(lambda: oldest not in instance.pids(), 60)
    return count <= 12


def crowded(instance):
    instance.serve(CROWDED_APP)
    with instance.traffic(clients=6) as traffic:
        time.sleep(60)
    print(f"crowded: {len(ejections(instance))} ejections in {len(traffic.outcomes)} requests")
    return not ejections(instance)


def uneven(instance, minutes=10):
    instance.start()
    for name in UNEVEN_TRAFFIC:
        instance.deploy(APP, "--name", name, "--route-prefix", f"/{name}")
    with ThreadPoolExecutor() as threads:
        futures = []
        for name, (rate, length_s) in UNEVEN_TRAFFIC.items():
            count = int(rate * 60 * minutes)
            futures.append(threads.submit(send, instance, rate, count, length_s, f"/{name}"))
    answered = sum(answer.status == 200 for future in futures for answer in future.result())
    print(f"uneven: {len(ejections(instance))} ejections in {answered} requests")
    return not ejections(instance)


if __name__ == "__main__":
    run_cases(__doc__, raising, slow, crowded, uneven)
