"""Overload, idle connections and memory over time, each against its bound. It needs wrk.

    python bench/overload.py [overload] [idle] [steady] [million] [cycles]

With no name it runs all five. It fails if any misses its bound.
"""

import asyncio
import contextlib
import json
import re
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.cases import run_cases
from tests.support.harness import wait_until

APP = """
@serve.deployment(max_ongoing_requests={slots}, max_queued_requests={queue})
class App:
    async def __call__(self, request):
        if request.scope["path"] == "/stream":
            return self.stream()
        if request.scope["path"] == "/work":
            await asyncio.sleep(0.05)
        return "ok"

    async def stream(self):
        for word in ("a", "b", "c"):
            yield word

app = App.bind()
"""
# Every other request is streamed. wrk cannot stop at a count, so the callers add up short runs.
HALF_STREAMED = """
local count = 0
request = function()
  count = count + 1
  return wrk.format("GET", count % 2 == 0 and "/stream" or "/")
end
"""
MOST_GROWTH_MB = 10


def megabytes(instance):
    """The resident memory of the processes that last."""
    status = instance.status()
    pids = {
        "proxy": status["proxies"]["head"]["pid"],
        "replica": instance.pids()[0],
        "controller": status["controller_info"]["pid"],
        "worker": psutil.Process(instance.launcher.pid).children()[0].pid,
    }
    return {name: psutil.Process(pid).memory_info().rss / 1e6 for name, pid in pids.items()}


def is_flat(what, before, after):
    sizes = ", ".join(f"{name} {before[name]:.1f} to {after[name]:.1f}" for name in before)
    print(f"{what}, in MB: {sizes}")
    return all(after[name] - before[name] < MOST_GROWTH_MB for name in before)


def send(instance, at_least):
    script, sent = instance.write("mix.lua", HALF_STREAMED), 0
    while sent < at_least:
        seconds = 1 if at_least - sent < 100_000 else 5
        command = ["wrk", "-t1", "-c64", f"-d{seconds}s", "--timeout", "30s", "-s", script]
        report = subprocess.check_output([*command, instance.url], text=True)
        assert "Non-2xx" not in report and "Socket errors" not in report, report
        sent += int(re.search(r"(\d+) requests in", report)[1])
    return sent


async def offer(port, rate, seconds):
    """Requests leave on schedule whatever comes back. Returns latencies by status."""
    idle, latencies = [], defaultdict(list)

    async def request(due):
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /work HTTP/1.1\r\nHost: bench\r\n\r\n")
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        latencies[int(head[9:12])].append(time.monotonic() - due)
        idle.append((reader, writer))

    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for number in range(int(rate * seconds)):
            if (wait_s := (due := began + number / rate) - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            tasks.create_task(request(due))
    for _, writer in idle:
        writer.close()
    return latencies, time.monotonic() - began


def overload(instance):
    instance.serve(APP.format(slots=10, queue=10))
    flags = "--concurrency", 20, "--duration", 10, "--json"
    peak = json.loads(instance.cli("load", f"{instance.url}/work", *flags).stdout)
    assert not peak["errors"], peak
    latencies, seconds = uvloop.run(offer(instance.port, 10 * peak["rps"], 10))
    share = len(latencies[200]) / seconds / peak["rps"]
    refusal_ms = [1000 * one for one in statistics.quantiles(latencies[503], n=100)]
    print(
        f"Offered ten times its peak of {peak['rps']:.0f} a second, it completed {share:.0%} of "
        f"that peak, and refused {len(latencies[503]):,} in {refusal_ms[49]:.1f} ms "
        f"(p99 {refusal_ms[98]:.1f} ms)"
    )
    return share >= 0.9 and latencies.keys() == {200, 503} and refusal_ms[98] < 500


def idle(instance, count=10_000):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 1000, hard))
    instance.serve(APP.format(slots=100, queue=-1))
    before = megabytes(instance)["proxy"]

    def answered(socks):
        for sock in socks:
            sock.sendall(b"GET / HTTP/1.1\r\nHost: bench\r\n\r\n")
        return sum(sock.recv(1000).startswith(b"HTTP/1.1 200") for sock in socks)

    with contextlib.ExitStack() as stack:
        address, socks = ("127.0.0.1", instance.port), []
        for _ in range(count // 500):
            socks += [
                stack.enter_context(socket.create_connection(address, 60)) for _ in range(500)
            ]
            assert answered(socks[-500:]) == 500
        proxy = psutil.Process(instance.status()["proxies"]["head"]["pid"])
        cpu_s = sum(proxy.cpu_times())
        time.sleep(10)
        busy = (sum(proxy.cpu_times()) - cpu_s) / 10
        each_kb = (megabytes(instance)["proxy"] - before) * 1000 / count
        held = answered(socks)
    print(
        f"{held:,} of {count:,} connections answered after 10 s idle, which took {each_kb:.1f} kB "
        f"each and {busy:.1%} of a core"
    )
    return held == count


def steady(instance, warm_up=2000, count=50_000):
    instance.serve(APP.format(slots=100, queue=-1))
    warmed, before = send(instance, warm_up), megabytes(instance)
    sent = send(instance, count)
    return is_flat(f"{sent:,} requests after {warmed:,}", before, megabytes(instance))


def million(instance):
    return steady(instance, 20_000, 1_000_000)


def cycles(instance, warm_up=10, count=200):
    instance.serve(APP.format(slots=100, queue=-1))

    def cycle(times):
        path = "/api/serve/applications/default/deployments/App/scale"
        for size in (3, 1) * times:
            assert instance.admin(path, "POST", {"num_replicas": size}).status == 200
            wanted = ["RUNNING"] * size
            wait_until(lambda w=wanted: [r["state"] for r in instance.replicas(state=None)] == w)
        return sum(psutil.Process(pid).num_fds() for pid in instance.processes())

    with instance.traffic(2, pause_s=0.02) as traffic:
        had, before = cycle(warm_up), megabytes(instance)
        has, after = cycle(count), megabytes(instance)
    failed = f"{len(traffic.failures)} of {len(traffic.outcomes):,} requests failed"
    what = f"{count} cycles of 1 → 3 → 1 replicas ({failed}; {had} to {has} descriptors)"
    return is_flat(what, before, after) and not traffic.failures and has - had < 20


if __name__ == "__main__":
    run_cases(__doc__, overload, idle, steady, million, cycles)
