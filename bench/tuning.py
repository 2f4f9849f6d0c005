"""`simulate --tune`: how long it takes, and whether its settings hold when they are deployed.

    python bench/tuning.py [hour] [live]

With no name it runs both. It fails if either misses its bound.
"""

import json
import math
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.cases import run_cases

MOST_TUNING_S = 30
GOAL_P99_S = 1.0
APP = """
import random

@serve.deployment(max_ongoing_requests=2, num_replicas=2)
class Model:
    def __init__(self):
        time.sleep(1)

    async def __call__(self):
        await asyncio.sleep(random.uniform(0.1, 0.5))

app = Model.bind()
"""


def write_waves(instance, name, seed, seconds, mean_rate, period_s):
    """Random arrivals whose rate swings between 20% and 180% of the mean."""
    chance = random.Random(seed)
    rows = ["timestamp,duration_s"]
    now = 0
    while now < seconds:
        now += chance.expovariate(1.8 * mean_rate)
        if chance.uniform(0, 1.8) < 1 - 0.8 * math.cos(2 * math.pi * now / period_s):
            rows.append(f"{now:.4f},{chance.lognormvariate(1, 0.6):.3f}")
    return instance.write(name, "\n".join(rows))


def hour(instance):
    trace = write_waves(instance, "hour.csv", 1, 3600, 10_000 / 3600, 900)
    times = []
    for goal in (("--max-late", 0.01), ("--max-p99", 13)):
        began = time.monotonic()
        report = json.loads(instance.cli("simulate", trace, "--tune", *goal, "--json").stdout)
        times.append(time.monotonic() - began)
        print(
            f"{report['requests']:,} requests, {goal[0]}: {times[-1]:.1f} s, {report['settings']}"
        )
    return max(times) < MOST_TUNING_S


def live(instance):
    def replay(seed):
        trace = write_waves(instance, "traffic.csv", seed, 120, 15, 40)
        done = instance.cli("load", instance.url, "--trace", trace, "--json", timeout_s=300)
        return json.loads(done.stdout)["latency_s"]["p99"]

    instance.serve(APP, "--access-log", "access.jsonl")
    before_s = replay(seed=1)
    goal = ("--tune", "--max-p99", GOAL_P99_S, "--startup", 1.2, "--json")
    report = json.loads(instance.cli("simulate", "access.jsonl", *goal).stdout)
    deployments = [{"name": "Model", **report["tuning"]["options"]}]
    config = {"applications": [{"import_path": "main:app", "deployments": deployments}]}
    instance.cli("deploy", instance.write("serve.yaml", json.dumps(config)))
    after_s = [replay(seed) for seed in (1, 2)]
    print(f"p99 was {before_s:.2f} s. {report['settings']}")
    print(f"simulated {report['latency_s']['p99']:.2f} s; deployed, the same and new traffic:")
    print(", ".join(f"{seconds:.2f} s" for seconds in after_s))
    return max(after_s) <= GOAL_P99_S


if __name__ == "__main__":
    run_cases(__doc__, hour, live)
