"""The cases. Each yields samples as (row, entrant, value), and report.py names the rows."""

import asyncio
import importlib.resources
import json
import math
import statistics
import time

import psutil

from comparison import clients
from comparison.clients import Exchange, ask, check, first_answer, wrk
from comparison.servers import FRAMEWORKS, NAMES, PlainLoop, Server
from comparison.simulated_cluster import SimulatedCluster

NOOP = Exchange(b'{"x":1}', lambda answer: json.loads(answer) == {"y": 1})
SENTENCE = "A small framework serves this model, and gathers the requests into batches for it."
_WARM_UP_S = 0.5
_IDLE_S = 10  # One period of the health checks.


def _entrants(app, *names):
    return {name: (name, app) for name in names}


def _warm_up(server, exchange):
    check(server, exchange, first_answer(server, exchange.body, exchange.content_type))
    until = time.monotonic() + _WARM_UP_S
    while time.monotonic() < until:
        check(server, exchange)


def _under_wrk(stage, entrants, exchange, turn):
    return stage.compete(entrants, lambda server: _warm_up(server, exchange), turn)


def _rates(stage, app, exchange, connections):
    def turn(server, _):
        yield app, wrk(server, exchange, connections, stage.seconds).rate

    return _under_wrk(stage, _entrants(app, "miniserve", "uvicorn"), exchange, turn)


def noop(stage):
    def turn(server, _):
        yield "latency", 1000 * wrk(server, NOOP, 1, max(1, stage.seconds // 2)).median_s
        # The 64 requests that wrk leaves unfinished would be much of a short turn of Ray's.
        run = wrk(server, NOOP, 64, stage.seconds * (3 if server.name == "ray" else 1))
        yield "noop", run.rate
        yield "cpu", run.per_cpu_second

    return _under_wrk(stage, _entrants("noop", *NAMES), NOOP, turn)


def defaults(stage):
    return _rates(stage, "defaults", NOOP, 64)


def proxies(stage):
    def turn(server, _):
        yield "proxies", wrk(server, NOOP, 64, stage.seconds).rate

    entrants = {"two": ("miniserve", "two_proxies"), "one proxy": ("miniserve", "defaults")}
    return _under_wrk(stage, entrants, NOOP, turn)


def lone(stage):
    def turn(server, _):
        yield "lone", 1000 * wrk(server, NOOP, 1, max(1, stage.seconds // 2)).median_s

    entrants = {"batched": ("miniserve", "batched"), "unbatched": ("miniserve", "defaults")}
    return _under_wrk(stage, entrants, NOOP, turn)


def threads(stage):
    return _rates(stage, "threads", NOOP, 64)


def fastapi(stage):
    return _rates(stage, "fastapi", NOOP, 64)


def streams(stage):
    whole = b"".join(b"token %03d\n" % index for index in range(1000))
    return _rates(stage, "streams", Exchange(b"{}", whole.__eq__), 16)


def bodies(stage):
    body = bytes(range(250)) * 40_000
    return _rates(stage, "bodies", Exchange(body, body.__eq__), 4)


def launch(stage):
    names = [name for name in ("miniserve", "uvicorn") if name in stage.servers]
    # The first round only brings the files into memory. Launches are short, so there are more.
    for number in range(1 + 4 * stage.rounds):
        for name in names:
            server = Server(name, "noop")
            try:
                answer = first_answer(server, NOOP.body)
                took_s = time.perf_counter() - server.launched_at
                check(server, NOOP, answer)
            finally:
                server.stop()
            if number:
                yield "launch", name, took_s


def memory(stage):
    def turn(server, _):
        wrk(server, NOOP, 64, 1)
        yield "memory", server.megabytes()

    # One after the other, since two instances would share the pages of their libraries.
    ones, tens = (
        list(_under_wrk(stage, _entrants(app, "miniserve"), NOOP, turn))
        for app in ("noop", "noop_10")
    )
    yield from ones
    for (_, name, one), (_, _, ten) in zip(ones, tens, strict=False):
        yield "further", name, (ten - one) / 9


def idle(stage):
    def turn(server, _):
        time.sleep(1)  # The last reports of the load before.
        before = server.cpu_seconds()
        time.sleep(_IDLE_S)
        yield "idle", 100 * (server.cpu_seconds() - before) / _IDLE_S

    return _under_wrk(stage, _entrants("noop_10", "miniserve"), NOOP, turn)


def controller(stage):
    clusters = {f"{count:,} replicas": SimulatedCluster(count) for count in (1000, 10_000)}
    for _ in range(stage.rounds):
        passes = {label: [] for label in clusters}
        for _ in range(10):  # In short turns, since the machine's speed changes within a second.
            for label, cluster in clusters.items():
                passes[label] += [cluster.time_pass() for _ in range(3)]
        replacements = {label: [] for label in clusters}
        for _ in range(5):
            for label, cluster in clusters.items():
                replacements[label].append(cluster.time_replacement())
        for label in clusters:
            yield "pass", label, 1000 * statistics.median(passes[label])
            yield "change", label, 1000 * statistics.median(replacements[label])


def choice(stage):
    def call(server):
        return ask(server, seconds=0.3, callers=64)

    def turn(server, _):
        yield "choice", 1e6 * call(server)

    entrants = {f"{count} replicas": ("miniserve", f"choice_{count}") for count in (2, 200)}
    return stage.compete(entrants, call, turn, repeat=5)


def handles(stage):
    small, large = {"callers": 64}, {"callers": 2, "megabytes": 10}

    def warm_up(server):
        first_answer(server, json.dumps(small | {"seconds": 0.5}).encode())
        ask(server, seconds=0.5, **large)

    def turn(server, _):
        yield "small", ask(server, seconds=stage.seconds / 2, **small)
        yield "large", ask(server, seconds=stage.seconds / 2, **large)

    return stage.compete(_entrants("handles", "miniserve", "ray"), warm_up, turn, repeat=3)


def _beside_plain_loop(stage, row, loop, entrants, exchange_for, connections, seconds):
    loop.rate(2)  # PyTorch's first calls are slow.

    def warm_up(server):
        _warm_up(server, exchange_for(server))

    def turn(server, _):
        if (server.name, server.app) == ("miniserve", row):
            yield row, loop.rate(seconds), "plain loop"
        yield row, wrk(server, exchange_for(server), connections, seconds).rate

    return stage.compete(entrants, warm_up, turn)


def embed(stage):
    def is_right(answer):
        return math.dist(answer, vector) < 1e-3

    def exchange_for(server):
        if server.name == "bentoml":  # Its batched methods take and return lists.
            body = json.dumps({"text": [SENTENCE]}).encode()
            return Exchange(body, lambda answer: is_right(json.loads(answer)[0]))
        body = json.dumps({"text": SENTENCE}).encode()
        return Exchange(body, lambda answer: is_right(json.loads(answer)))

    # wrk does not count the batch that is running as a turn ends, which is 2% of a short one.
    seconds = 3 * stage.seconds
    entrants = _entrants("embed", *FRAMEWORKS) | {"unbatched": ("miniserve", "embed_unbatched")}
    with PlainLoop("model.py", SENTENCE) as loop:
        vector = json.loads(loop.result)
        yield from _beside_plain_loop(stage, "embed", loop, entrants, exchange_for, 64, seconds)


def images(stage):
    photo = importlib.resources.files("sklearn") / "datasets/images/china.jpg"
    entrants = _entrants("images", "miniserve", "uvicorn", "mosec", "bentoml", "ray")
    seconds = 2 * stage.seconds
    with PlainLoop("image_model.py", photo) as loop:
        right = {"label": json.loads(loop.result)}
        upload = Exchange(photo.read_bytes(), lambda body: json.loads(body) == right, "image/jpeg")
        yield from _beside_plain_loop(stage, "images", loop, entrants, lambda _: upload, 4, seconds)


def mixed(stage):
    def warm_up(server):
        first_answer(server, b'{"seconds": 0}')
        asyncio.run(clients.replay(server, [(0, 0.05)] * 16))

    def turn(server, number):
        # A 99th percentile needs some hundreds of requests.
        schedule = clients.mixed_schedule(number, 3 * stage.seconds, replicas=4, busy=0.7)
        yield "mixed", 1000 * clients.p99(asyncio.run(clients.replay(server, schedule)))
        if server.name == "miniserve":
            ideal = clients.ideal_latencies(schedule, replicas=4)
            yield "mixed", 1000 * clients.p99(ideal), "ideal queue"

    return stage.compete(_entrants("mixed", "miniserve", "ray"), warm_up, turn)


def _pid(server):
    return json.loads(first_answer(server, b"{}"))["pid"]


def _wait_for_exit(server, pid):
    server.wait_until(lambda: not psutil.pid_exists(pid), "lost its replica", 0.001)


def zero(stage):
    def turn(server, _):
        _wait_for_exit(server, _pid(server))
        time.sleep(0.5)  # Until the router, too, knows that there is no replica.
        began = time.perf_counter()
        _pid(server)
        yield "zero", 1000 * (time.perf_counter() - began)

    return stage.compete(_entrants("from_zero", "miniserve", "ray"), lambda _: None, turn)


def killed(stage):
    def turn(server, _):
        time.sleep(0.5)  # Timers that fell due during its pause.
        pid = _pid(server)
        (replica,) = (one for one in server.processes() if one.pid == pid)
        began = time.perf_counter()
        replica.kill()
        _wait_for_exit(server, pid)
        _pid(server)
        yield "killed", 1000 * (time.perf_counter() - began)

    return stage.compete(_entrants("killed", "miniserve", "ray"), _pid, turn)


# The cheap ones come first, and those that share the Ray instance follow each other.
_WITHOUT_RAY = (
    *(launch, memory, defaults, proxies, lone, threads, fastapi, streams, bodies),
    *(controller, choice, idle),
)
_WITH_RAY = noop, embed, images, handles, mixed, killed, zero
CASES = {case.__name__: case for case in (*_WITHOUT_RAY, *_WITH_RAY)}
RAY_CASES = {case.__name__ for case in _WITH_RAY}
