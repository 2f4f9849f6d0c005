"""Ray Serve's side of `bench/cold_start.py`, which runs this in a network namespace."""

import contextlib
import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import ray
from ray import serve

FOLDER = sys.argv[1]
ROUNDS = int(sys.argv[2])
LOAD_S = float(sys.argv[3])
MOST_REPLICAS = int(sys.argv[4])
# As quick to react as Ray Serve can be made.
FROM_ZERO = {
    "min_replicas": 0,
    "upscale_delay_s": 0,
    "downscale_delay_s": 1,
    "metrics_interval_s": 0.2,
    "look_back_period_s": 0.5,
}


@serve.deployment(
    max_ongoing_requests=1,
    ray_actor_options={"num_cpus": 0},
    logging_config={"enable_access_log": False},
)
class Sentiment:
    def __init__(self):
        from transformers import pipeline

        self.classify = pipeline("sentiment-analysis", FOLDER)
        self.classify("Warm up.")

    def __call__(self, request):
        return self.classify("A small framework that starts fast.")


def ask():
    began_at = time.monotonic()
    urllib.request.urlopen("http://127.0.0.1:8000/", timeout=120).read()
    return time.monotonic() - began_at


def wait_for_replicas(count):
    expected = {"RUNNING": count} if count else {}
    while (
        serve.status().applications["default"].deployments["Sentiment"].replica_states != expected
    ):
        time.sleep(0.2)


def memory_after_load(count, seconds):
    serve.run(Sentiment.options(num_replicas=count).bind())
    wait_for_replicas(count)
    until = time.monotonic() + seconds

    def send(_):
        while time.monotonic() < until:
            ask()

    with ThreadPoolExecutor(2 * count) as pool:
        list(pool.map(send, range(2 * count)))
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
one = memory_after_load(1, LOAD_S / 10)
most = memory_after_load(MOST_REPLICAS, LOAD_S)
serve.delete("default")
serve.run(Sentiment.options(autoscaling_config=FROM_ZERO).bind())
wakes = []
for _ in range(ROUNDS):
    wait_for_replicas(0)
    wakes.append(ask())
ray.shutdown()
further = (most - one) / (MOST_REPLICAS - 1)
print(json.dumps({"wake_s": statistics.median(wakes), "first_mb": one, "further_mb": further}))
