"""The adaptive policy on real replicas: a step, CPU, batches, a slow callee, and a replay.

python bench/autoscaling_live.py [TRACE.csv] [--seconds 120]

TRACE.csv is one of Azure's LLM inference traces. Without it, the replay is left out.
"""

import argparse
import asyncio
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import miniserve as serve
from miniserve.instance.client import Client
from miniserve.testing import TestClient

MINISERVE = [sys.executable, "-m", "miniserve"]
STARTUP_S = 2


@serve.deployment(num_replicas="auto")
class Waits:
    def __init__(self, startup_s=0):
        time.sleep(startup_s)

    async def __call__(self, request):
        await asyncio.sleep(float(request.query_params["s"]))


@serve.deployment(num_replicas="auto")
def burns():
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        pass


@serve.deployment(autoscaling_config={"max_replicas": 4, "target_wait_s": 0.1})
class Batches:
    @serve.batch(max_batch_size=32)
    async def run(self, items):
        await asyncio.sleep(0.1 + 0.04 * len(items))
        return items

    async def __call__(self):
        return await self.run("ok")


@serve.deployment(max_ongoing_requests=5)
class Callee:
    def __init__(self):
        self.calls = 0

    async def __call__(self):
        self.calls += 1
        await asyncio.sleep(0.02 if self.calls < 100 else 1)


@serve.deployment(num_replicas="auto")
class Caller:
    def __init__(self, callee):
        self.callee = callee

    async def __call__(self):
        await self.callee.remote()


def ingress_status(client):
    deployments = client.status()["applications"]["default"]["deployments"]
    return deployments.get("Caller") or next(iter(deployments.values()))


def watch(url, *load_flags):
    """Run `load`. Returns its report, and (seconds, ready, all) from the first request on."""
    client, samples, began = Client.require(), [], None
    load = subprocess.Popen(
        [*MINISERVE, "load", url, "--json", *load_flags], stdout=subprocess.PIPE
    )
    while load.poll() is None:
        found = ingress_status(client)
        if began is None and (found["running"] or found["queued"]):
            began = time.monotonic() - 0.25  # A router's first report comes this much later.
        if began:
            ready = sum(replica["state"] == "RUNNING" for replica in found["replicas"])
            samples.append((time.monotonic() - began, ready, len(found["replicas"])))
        time.sleep(0.05)
    return json.loads(load.stdout.read()), samples


def first_time_with(samples, count):
    return next((f"{at:.1f} s" for at, ready, _ in samples if ready >= count), "never")


def step():
    with TestClient(Waits.bind()) as app:
        report, samples = watch(f"{app.url}/?s=0.2", "--rate", "200", "--duration", "15")
    print(
        f"Step to 200 requests/s of 200 ms: 8 ready after {first_time_with(samples, 8)}, at most "
        f"{max(count for *_, count in samples)}, at the end {samples[-1][2]}, "
        f"{report['errors']} errors"
    )


def cpu_bound():
    with TestClient(burns.bind()) as app:
        report, samples = watch(app.url, "--rate", "25", "--duration", "15")
    print(
        f"50 ms of CPU at 25 requests/s: a second replica after {first_time_with(samples, 2)}, at "
        f"most {max(count for *_, count in samples)} on {len(os.sched_getaffinity(0))} cores, "
        f"{report['errors']} errors"
    )


def batches():
    with TestClient(Batches.bind()) as app:
        report, samples = watch(app.url, "--rate", "22", "--poisson", "--duration", "60")
        reason = ingress_status(Client.require())["scalings"][-1]["message"]
    print(
        f"Batches at 22 requests/s: a second replica after {first_time_with(samples, 2)}, "
        f"{samples[-1][2]} at the end, p99 {report['latency_s']['p99']:.2f} s ({reason})"
    )


def slow_callee():
    with TestClient(Caller.bind(Callee.bind())) as app:
        with ThreadPoolExecutor() as pool:
            load = pool.submit(
                watch, app.url, "--rate", "20", "--duration", "30", "--timeout", "25"
            )
            time.sleep(25)
            reason = ingress_status(Client.require())["why"]
        _, samples = load.result()
    most = max(count for *_, count in samples)
    print(f"A callee slows to 1 s under 20 requests/s: at most {most} callers ({reason})")


def replay(trace, seconds):
    with trace.open() as file:
        rows = list(csv.DictReader(file))
    start = datetime.fromisoformat(rows[0]["TIMESTAMP"])
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as log:
        for row in rows:
            at = (datetime.fromisoformat(row["TIMESTAMP"]) - start).total_seconds()
            takes = round(0.02 * int(row["GeneratedTokens"]) + 1e-4 * int(row["ContextTokens"]), 3)
            if at < seconds:
                request = {"timestamp": at, "duration_s": takes, "path": f"/?s={takes}"}
                print(json.dumps(request | {"method": "GET"}), file=log, flush=True)
        command = [*MINISERVE, "simulate", log.name, "--startup", str(STARTUP_S), "--json"]
        simulated = json.loads(subprocess.check_output(command))["replica_seconds"]
        with TestClient(Waits.bind(STARTUP_S)) as app:
            report, samples = watch(app.url, "--trace", log.name)
    times = [0, *(at for at, *_ in samples)]
    live = sum(
        (at - before) * count for before, (at, _, count) in zip(times, samples, strict=False)
    )
    print(
        f"Replay of {report['requests']} requests: {live:.0f} replica-seconds live, "
        f"{simulated:.0f} simulated ({simulated / live - 1:+.1%}), {report['errors']} errors"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=120, help="how much of the trace")
    arguments = parser.parse_args()
    step()
    cpu_bound()
    batches()
    slow_callee()
    if arguments.trace:
        replay(arguments.trace, arguments.seconds)
