"""Checks `miniserve load` against a plain uvicorn server, and against wrk.

    python bench/load_generator.py [--seconds 5] [--rounds 3]

It fails unless the generator sustains 3,000 requests a second, and its median on a 10 ms handler
is within 10% of wrk's.
"""

import argparse
import asyncio
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
from pathlib import Path

RATE = 3000
CLIENTS = 10


async def app(scope, receive, send):
    if scope["path"] == "/10ms":
        await asyncio.sleep(0.01)
    headers = [(b"content-length", b"2")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"ok"})


def load(url, seconds, *flags):
    code = "import typer, miniserve.cli.load as command; typer.run(command.load)"
    command = [sys.executable, "-c", code, url, "--duration", seconds, "--json", *flags]
    return json.loads(subprocess.check_output([*map(str, command)]))


def wrk_median(url, seconds):
    report = subprocess.check_output(
        ["wrk", "-t1", f"-c{CLIENTS}", f"-d{seconds}s", "--latency", url], text=True
    )
    number, unit = re.search(r"50%\s+([\d.]+)(us|ms|s)", report).groups()
    return float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


def measure(url, seconds, rounds):
    peak = load(url, seconds, "--concurrency", 64)
    print(f"64 clients: {peak['rps']:,.0f} requests a second")

    steady = load(url, seconds, "--rate", RATE)
    answered, lag = steady["statuses"].get("200", 0), steady["generator_lag_s"]["p99"]
    print(
        f"--rate {RATE}: {answered:,} of {RATE * seconds:,} answered, {steady['rps']:,.0f} a "
        f"second, p99 lag {lag * 1000:.1f} ms"
    )
    sustained = answered == RATE * seconds and steady["rps"] >= 0.98 * RATE

    # By turns, so that a change in the machine's load falls on both.
    ours, theirs = [], []
    for _ in range(rounds):
        theirs.append(wrk_median(f"{url}/10ms", seconds))
        ours.append(load(f"{url}/10ms", seconds, "--concurrency", CLIENTS)["latency_s"]["p50"])
    mine, wrk = statistics.median(ours), statistics.median(theirs)
    print(f"10 ms handler: median {mine * 1000:.2f} ms, wrk {wrk * 1000:.2f} ms, {mine / wrk:.3f}×")
    return sustained and abs(mine / wrk - 1) <= 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=5, help="the length of each run")
    parser.add_argument("--rounds", type=int, default=3, help="comparisons with wrk")
    args = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk on the PATH.")

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    here = Path(__file__)
    command = [sys.executable, "-m", "uvicorn", f"{here.stem}:app", "--app-dir", here.parent]
    command += ["--port", str(port), "--lifespan", "off", "--no-access-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("Uvicorn running" in line for line in server.stderr):
                sys.exit("uvicorn did not start.")
            passed = measure(f"http://127.0.0.1:{port}", args.seconds, args.rounds)
        finally:
            server.terminate()
    sys.exit(0 if passed else "A target was missed.")


if __name__ == "__main__":
    main()
