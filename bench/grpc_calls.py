"""Unary gRPC calls a second: miniserve, a bare grpc.aio server, and Ray Serve. It needs root.

    python bench/grpc_calls.py RAY_PYTHON

RAY_PYTHON has `ray[serve]` and grpcio-tools. Everything runs in a network namespace that has only
loopback. It fails unless miniserve makes five times Ray Serve's calls.
"""

import asyncio
import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import grpc
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.grpc_service import SERVICER, generate
from tests.support.harness import Instance

CLIENTS = 64
SECONDS = 4
APP = """
@serve.deployment(max_ongoing_requests=100, logging_config={"enable_access_log": False})
class Words:
    async def One(self, word):
        return word

app = Words.bind()
"""
RAY = f"""
import signal, ray
from ray import serve
{APP}
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
serve.start(
    grpc_options={{"port": 9003, "grpc_servicer_functions": [{SERVICER!r}]}},
    logging_config={{"enable_access_log": False}},
)
serve.run(app)
signal.pause()
"""
BARE = """
import grpc, uvloop, words_pb2_grpc

class Words(words_pb2_grpc.WordsServicer):
    async def One(self, word, context):
        return word

async def main():
    server = grpc.aio.server()
    words_pb2_grpc.add_WordsServicer_to_server(Words(), server)
    server.add_insecure_port("127.0.0.1:9002")
    await server.start()
    await server.wait_for_termination()

uvloop.run(main())
"""


async def measure(port):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/words.Words/One")
        async with asyncio.timeout(120):
            while True:
                with contextlib.suppress(grpc.RpcError):
                    await call(b"\n\x01a", wait_for_ready=True)
                    break
                await asyncio.sleep(0.5)

        async def client(until):
            count = 0
            while time.monotonic() < until:
                assert await call(b"\n\x01a") == b"\n\x01a"
                count += 1
            return count

        rates = []
        for _ in range(3):
            began = time.monotonic()
            counts = await asyncio.gather(*(client(began + SECONDS) for _ in range(CLIENTS)))
            rates.append(sum(counts) / (time.monotonic() - began))
        return statistics.median(rates)


def rate_of(process, port):
    try:
        return uvloop.run(measure(port))
    finally:
        process.terminate()
        process.wait()


def main(ray_python, instance):
    folder = instance.folder
    generate(folder)
    instance.write("main.py", APP)
    options = {"port": 9001, "grpc_servicer_functions": [SERVICER]}
    config = {"grpc_options": options, "applications": [{"import_path": "main:app"}]}
    ours = rate_of(instance.run(instance.write("serve.yaml", json.dumps(config))).launcher, 9001)
    bare = rate_of(instance.spawn("-c", BARE, program=[sys.executable]), 9002)

    generate(folder, ray_python)
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    theirs = 0
    for is_optimized in "01":  # The better of its two modes counts.
        env = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = is_optimized
        ray = instance.spawn("-c", RAY, program=[ray_python], env=env)
        theirs = max(theirs, rate_of(ray, 9003))
    return (
        f"miniserve {ours:,.0f}, bare grpc.aio {bare:,.0f}, Ray Serve {theirs:,.0f}",
        ours / theirs,
    )


if __name__ == "__main__":
    if "--isolated" not in sys.argv:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "-n", *inside, "--isolated"])
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(io.StringIO()),  # The instance prints all that it has logged.
        Instance(Path(scratch)) as made,
    ):
        figures, ratio = main(sys.argv[1], made)
    print(f"{figures} calls a second: {ratio:.1f} times Ray Serve")
    sys.exit(ratio < 5)
