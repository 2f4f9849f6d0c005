"""What is still answered under overload and with sick replicas, each case against its bound.

    python bench/resilience.py [impatient] [priorities] [flooded] [crashing] [stuck] [long]

With no name it runs all six, in about ten minutes. It fails if any case misses its bound.
`outliers.py` has the replicas that fail or are slow.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.cases import run_cases
from tests.support.harness import wait_until
from tests.support.open_loop import Clients, run

APP = """
@serve.deployment({options})
class Model:
    {definition} __call__(self, request):
        if "kill" in request.query_params:
            os._exit(1)
        record("began", os.getpid())
        {sleep}(float(request.query_params["s"]))
        return str(os.getpid())

app = Model.bind()
"""
SLOTS = 5
SLEEPS = {"async def": "await asyncio.sleep", "def": "time.sleep"}
LOW = {"x-request-priority": "low"}


def app(options="", definition="async def"):
    return APP.format(options=options, definition=definition, sleep=SLEEPS[definition])


def impatient(instance, seconds=15, service_s=0.5):
    """Default options, and clients that give up after 2 s."""
    instance.start()
    capacity = SLOTS / service_s
    shares = []
    for definition in SLEEPS:
        for overload in (1.5, 5):
            name = f"app{len(shares)}"
            instance.deploy(app("", definition), "--name", name, "--route-prefix", f"/{name}")
            clients = Clients(overload * capacity, f"/{name}?s={service_s}", patience_s=2)
            run(instance.port, seconds, clients)
            ended_s = [answer.sent_s + answer.seconds for answer in clients.with_status(200)]
            shares.append(sum(each <= seconds + service_s for each in ended_s) / capacity / seconds)
            print(
                f"impatient, {definition}, {overload} times capacity: {shares[-1]:.0%} of capacity "
                f"answered in time, {len(clients.with_status(503))} of {len(clients.answers)} shed"
            )
    return min(shares) >= 0.9


def priorities(instance, seconds=20):
    """Interactive calls of 50 ms, beside bulk calls at 1.4 times the capacity."""
    instance.start()
    ratios = []
    for bulk_s in (0.05, 0.5):
        name = f"app{len(ratios)}"
        instance.deploy(app(), "--name", name, "--route-prefix", f"/{name}")
        interactive = Clients(10, f"/{name}?s=0.05")
        run(instance.port, seconds, interactive)
        alone_s = interactive.latency_s(0.99)
        p99_s = []
        for headers in (LOW, {}):
            bulk = Clients(1.4 * SLOTS / bulk_s, f"/{name}?s={bulk_s}", headers=headers)
            run(instance.port, seconds, interactive, bulk)
            p99_s.append(interactive.latency_s(0.99))
        ratios.append(p99_s[0] / alone_s)
        print(
            f"priorities, bulk calls of {bulk_s} s: the interactive p99 rose {ratios[-1]:.1f} "
            f"times, and {p99_s[1] / alone_s:.0f} times with the bulk unmarked"
        )
    return max(ratios) <= 2.5


def flooded(instance, seconds=10):
    """One application's clients would take four times `max_connections`."""
    instance.start("--http-options", '{"max_connections": 200}')
    for name in ("flooded", "other"):
        instance.deploy(app(), "--name", name, "--route-prefix", f"/{name}")
    flood = Clients(100, "/flooded?s=0.25")
    others = [Clients(10, "/other?s=0.01"), Clients(10, "/-/healthz")]
    run(instance.port, seconds, flood, *others)
    answered = sum(len(clients.with_status(200)) for clients in others)
    sent = sum(len(clients.answers) for clients in others)
    refused = len(flood.with_status(503))
    print(f"flooded: {refused} of its requests refused, and {answered} of {sent} others served")
    return refused > 0 and answered == sent


def crashing(instance, seconds=30):
    """Two of 20 requests a second kill their replica. The others take 20 ms."""
    instance.start()
    shares = []
    for replicas in (1, 4):
        name = f"app{replicas}"
        source = app(f"num_replicas={replicas}")
        instance.deploy(source, "--name", name, "--route-prefix", f"/{name}")
        rest = Clients(18.1, f"/{name}?s=0.02", patience_s=2)  # Out of step with the killers.
        run(instance.port, seconds, rest, Clients(2, f"/{name}?kill", patience_s=2))
        shares.append(len(rest.with_status(200)) / len(rest.answers))
        print(f"crashing, {replicas} replicas: {shares[-1]:.1%} of the rest answered within 2 s")
    return min(shares) > 0.9


def stuck(instance, timeout_s=30):
    """Default options. Five plain calls never return, and their clients leave after a second."""
    instance.serve(app(definition="def"))
    run(instance.port, 1, Clients(SLOTS, "/?s=1e6", patience_s=1))
    later = Clients(2, "/?s=0", patience_s=2)
    run(instance.port, timeout_s + 10, later)
    served_s = min(answer.sent_s + answer.seconds for answer in later.with_status(200))
    print(f"stuck: served again after {served_s / timeout_s:.2f} times health_check_timeout_s")
    return served_s < 1.2 * timeout_s


def long(instance, seconds=300):
    """After a burst, the newest of three replicas runs a long request."""
    instance.serve(app('max_ongoing_requests=1, autoscaling_config={"max_replicas": 3}'))
    with ThreadPoolExecutor() as threads:
        replies = []
        for length_s in (20, 20, seconds):
            replies.append(threads.submit(instance.get, f"/?s={length_s}", timeout_s=2 * seconds))
            wait_until(lambda: len(instance.records("began")) == len(replies))
        newest = instance.pids()[-1]
        reply = replies[-1].result()
    remaining = instance.pids()
    print(f"long: the request got {reply.status}, and {len(remaining)} of 3 replicas remained")
    return reply.text == str(newest) and remaining == [newest]


if __name__ == "__main__":
    run_cases(__doc__, impatient, priorities, flooded, crashing, stuck, long)
