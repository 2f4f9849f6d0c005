"""The load: single requests, wrk, and arrivals on a schedule. A wrong answer raises."""

import asyncio
import heapq
import http.client
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from comparison import BenchError

_JSON = "application/json"
_WRK_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "%s"
wrk.body = io.open("body", "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  print(summary.requests, summary.duration, latency:percentile(50), errors)
end
"""


@dataclass(frozen=True)
class Exchange:
    body: bytes
    is_right: Callable[[bytes], bool]
    content_type: str = _JSON


@dataclass(frozen=True)
class Run:
    rate: float
    median_s: float
    per_cpu_second: float


def post(server, body, content_type=_JSON):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    try:
        connection.request("POST", server.path, body, {"content-type": content_type})
        response = connection.getresponse()
        answer = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise BenchError(f"{server.name} did not answer: {error!r}") from None
    finally:
        connection.close()
    if response.status != 200:
        raise BenchError(
            f"{server.name} answered {response.status}: {answer[:200]!r}\n{server.output[-2000:]}"
        )
    return answer


def ask(server, **fields):
    return json.loads(post(server, json.dumps(fields).encode()))


def first_answer(server, body, content_type=_JSON):
    def attempt():
        try:
            return post(server, body, content_type)
        except BenchError:
            return None

    return server.wait_until(attempt, "answered")


def check(server, exchange, answer=None):
    answer = answer or post(server, exchange.body, exchange.content_type)
    if not exchange.is_right(answer):
        raise BenchError(f"{server.name} gave a wrong answer: {answer[:200]!r}")


def wrk(server, exchange, connections, seconds):
    """wrk sees every status. Reading every body would slow it, so two are checked on the side."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(exchange.body)
        Path(folder, "post.lua").write_text(_WRK_SCRIPT % exchange.content_type)
        command = f"wrk -t1 -c{connections} -d{seconds}s --timeout 60s -s post.lua {server.url}"
        cpu_before = server.cpu_seconds()
        with subprocess.Popen(command.split(), cwd=folder, stdout=subprocess.PIPE) as process:
            time.sleep(seconds / 2)
            check(server, exchange)
            report = process.communicate()[0]
        cpu_s = server.cpu_seconds() - cpu_before
    if process.returncode:
        raise BenchError(f"wrk could not load {server.name}.")
    count, duration_us, median_us, errors = map(float, report.splitlines()[-1].split())
    if errors or not count:
        outcome = f"{count:.0f} answers and {errors:.0f} errors"
        raise BenchError(f"{server.name} gave wrk {outcome}.\n{report.decode()}")
    check(server, exchange)  # This one also waits behind what wrk left unfinished.
    return Run(count / duration_us * 1e6, median_us / 1e6, count / cpu_s)


def mixed_schedule(seed, seconds, replicas, busy):
    """Random arrivals as (moment, duration). One in ten takes 500 ms, and the rest 5 ms."""
    chance, ten = random.Random(seed), [0.5] + 9 * [0.005]
    durations = ten * round(seconds * replicas * busy / sum(ten))
    chance.shuffle(durations)
    return list(zip(sorted(chance.uniform(0, seconds) for _ in durations), durations, strict=True))


def ideal_latencies(schedule, replicas):
    """With one first-in-first-out queue, and no overhead."""
    free_at, latencies = [0.0] * replicas, []
    for moment, duration in schedule:
        end = max(moment, free_at[0]) + duration
        heapq.heapreplace(free_at, end)
        latencies.append(end - moment)
    return latencies


async def replay(server, schedule):
    """Each latency counts from the moment that its request was due."""

    async def one(moment, duration):
        await asyncio.sleep(began + moment - time.perf_counter())
        try:
            async with session.post(server.url, json={"seconds": duration}) as response:
                if response.status != 200 or await response.json() != {"slept": duration}:
                    raise BenchError(f"{server.name} gave a wrong answer: {await response.text()}")
        except aiohttp.ClientError as error:
            raise BenchError(f"{server.name} did not answer: {error!r}") from None
        return time.perf_counter() - began - moment

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter() + 0.1
        return await asyncio.gather(*(one(*arrival) for arrival in schedule))


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
