"""Streams a large upload and a large download, and measures how the proxy and the replica grow.

    python bench/streaming.py [--megabytes 1000]

Each transfer's reader stalls for 5 s after its first chunk, so that only flow control keeps the
sender back. It fails if either process grows by 50 MB or more.
"""

import argparse
import asyncio
import http.client
import sys
import threading
import time
from contextlib import closing
from functools import partial

import psutil

import miniserve as serve
from miniserve.instance.client import Client
from miniserve.testing import TestClient

CHUNK = 100_000
STALL_S = 5
MOST_GROWTH_MB = 50


@serve.deployment
class Pipe:
    async def __call__(self, request):
        if request.method == "GET":
            return self.chunks(int(request.query_params["count"]))
        size = 0
        async for chunk in request.stream():
            if not size:
                await asyncio.sleep(STALL_S)
            size += len(chunk)
        return size

    async def chunks(self, count):
        for number in range(count):
            yield number.to_bytes(8) * (CHUNK // 8)


def upload(connection, count):
    connection.request("PUT", "/", (bytes(CHUNK) for _ in range(count)))
    assert int(connection.getresponse().read()) == count * CHUNK


def download(connection, count):
    connection.request("GET", f"/?count={count}")
    response = connection.getresponse()
    for number in range(count):
        assert response.read(CHUNK) == number.to_bytes(8) * (CHUNK // 8)
        if not number:
            time.sleep(STALL_S)
    assert not response.read()


def growth_during(work, processes):
    """Each process's peak resident size above its size at the start, in MB."""
    samples, done = [[process.memory_info().rss] for process in processes], threading.Event()

    def watch():
        while not done.wait(0.005):
            for sizes, process in zip(samples, processes, strict=True):
                sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return [(max(sizes) - sizes[0]) / 1e6 for sizes in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    megabytes = parser.parse_args().megabytes
    count, worst = megabytes * 10**6 // CHUNK, 0
    for transfer in (upload, download):
        with TestClient(Pipe.bind()) as client:
            status = Client.require().status()
            (replica,) = status["applications"]["default"]["deployments"]["Pipe"]["replicas"]
            processes = [psutil.Process(one["pid"]) for one in (status["proxies"]["head"], replica)]
            with closing(http.client.HTTPConnection(client.url.removeprefix("http://"))) as link:
                began = time.monotonic()
                proxy_mb, replica_mb = growth_during(partial(transfer, link, count), processes)
                speed = megabytes / (time.monotonic() - began - STALL_S)
        print(
            f"{transfer.__name__} of {megabytes:,} MB: the proxy grew {proxy_mb:.1f} MB and the "
            f"replica {replica_mb:.1f} MB, at {speed:,.0f} MB/s after the stall"
        )
        worst = max(worst, proxy_mb, replica_mb)
    return worst >= MOST_GROWTH_MB


if __name__ == "__main__":
    sys.exit(main())
