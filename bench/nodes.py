"""Time `nodes_to_launch` beside both of Ray's node schedulers.

    python -m venv /tmp/ray && /tmp/ray/bin/pip install "ray[default]"
    python bench/nodes.py --ray-python /tmp/ray/bin/python

Ray's schedulers are called as functions, past its cap of 1,000 demands, in a network namespace
that has only loopback (so this needs root, or user namespaces). Building the input is not timed on
either side. Times are CPU time, the best of up to five runs. A missed goal exits with 1.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TYPES = {
    "small": {"CPU": 4, "memory": 16},
    "cpu": {"CPU": 64, "memory": 256},
    "gpu": {"CPU": 32, "GPU": 8, "memory": 256},
}
MAX_NODES = 100_000
RAY_LIMIT_S = 60


def pairs(nodes, demands):
    return nodes, [dict(shape) for shape in [{"GPU": 1}, {"CPU": 1}] * demands]


def shapes(nodes, each):
    every = [
        {"CPU": cpus, "memory": memory} | ({"GPU": 1} if gpu else {})
        for cpus in range(1, 11)
        for memory in range(2, 22, 2)
        for gpu in (False, True)
    ]
    demand = [dict(shape) for shape in every * each]
    random.Random(0).shuffle(demand)
    return nodes, demand


# Each case gives the running nodes of each of "cpu" and "gpu", all empty, and the demand.
CASES = {
    "2,000 nodes, 20,000 demands": lambda k=1: pairs(1000 * k, 10_000 * k),
    "2,000 nodes, 1,000 demands": lambda k=1: pairs(1000 * k, 500 * k),
    "200 nodes, 20,000 demands": lambda k=1: pairs(100 * k, 10_000 * k),
    "200 nodes, 1,000 demands": lambda k=1: pairs(100 * k, 500 * k),
    "20 nodes, 1,000 demands of 200 shapes": lambda k=1: shapes(10 * k, 5 * k),
}


def ours(count, demand):
    from miniserve.policy.nodes import Node, NodeType, nodes_to_launch

    types = {name: NodeType(offer, MAX_NODES) for name, offer in TYPES.items()}
    nodes = [Node(name, dict(TYPES[name])) for name in ("cpu", "gpu") for _ in range(count)]
    return lambda: nodes_to_launch(demand, nodes, types).needed


def ray_v1(count, demand):
    from types import SimpleNamespace

    from ray.autoscaler._private.node_provider_availability_tracker import NodeAvailabilitySummary
    from ray.autoscaler._private.resource_demand_scheduler import ResourceDemandScheduler

    kinds = {f"{name}-{index}": name for name in ("cpu", "gpu") for index in range(count)}
    free = {node: dict(TYPES[name]) for node, name in kinds.items()}
    tags = {n: {"ray-node-type": "worker", "ray-user-node-type": k} for n, k in kinds.items()}
    provider = SimpleNamespace(node_tags=tags.__getitem__, internal_ip=str)
    types = {name: {"resources": dict(r), "max_workers": MAX_NODES} for name, r in TYPES.items()}
    types["head"] = {"resources": {}, "max_workers": 0}
    scheduler = ResourceDemandScheduler(provider, types, 3 * MAX_NODES, "head", 1e6)
    # Its answer is past the throttle, which would hide the plan.
    scheduler._get_concurrent_resource_demand_to_launch = lambda needed, *_: needed
    arguments = [*kinds], {}, demand, free, [], free, [], NodeAvailabilitySummary({})
    return lambda: scheduler.get_nodes_to_launch(*arguments)[0] | {"head": 0}


def ray_v2(count, demand):
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.autoscaler.v2.utils import ResourceRequestUtil as Requests
    from ray.core.generated.autoscaler_pb2 import NodeState
    from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

    def running(name, node):
        state = NodeState(total_resources=TYPES[name], available_resources=TYPES[name])
        instance = Instance(instance_id=node, instance_type=name, node_id=node)
        instance.status, instance.node_kind = Instance.RAY_RUNNING, NodeKind.WORKER
        return AutoscalerInstance(node, state, instance)

    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            name: NodeTypeConfig(name, 0, MAX_NODES, resources=offer)
            for name, offer in TYPES.items()
        },
        resource_requests=Requests.group_by_count([Requests.make(shape) for shape in demand]),
        current_instances=[running(n, f"{n}-{i}") for n in ("cpu", "gpu") for i in range(count)],
    )
    schedule = ResourceDemandScheduler().schedule
    return lambda: {launch.instance_type: launch.count for launch in schedule(request).to_launch}


def measure(plan):
    times = []
    while len(times) < 5 and sum(times) < 2:
        start = time.process_time()
        needed = plan()
        times.append(time.process_time() - start)
    return min(times), sum(needed.values())


def measure_ray(python, scheduler, case):
    """Seconds and new nodes, or the CPU limit and None."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud metadata addresses when it starts.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        shell = f'ip link set lo up && ulimit -c 0 && ulimit -St {RAY_LIMIT_S + 10} && exec "$@"'
        isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", shell, "sh"]
        done = subprocess.run(
            [*isolated, python, __file__, "--only", scheduler, case],
            env=os.environ | {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"},
            stdout=subprocess.PIPE,
        )
    if done.returncode == -signal.SIGXCPU:
        return RAY_LIMIT_S, None
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ray-python", help="an interpreter that has Ray; without it, no peer")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    peers = {"Ray v1": ray_v1, "Ray v2": ray_v2}
    if options.only:
        scheduler, case = options.only
        return print(json.dumps(measure(peers[scheduler](*CASES[case]()))))

    missed = []
    for index, (case, build) in enumerate(CASES.items()):
        seconds, nodes = measure(ours(*build()))
        growth = measure(ours(*build(10)))[0] / seconds
        print(f"{case}\n  miniserve {seconds * 1000:9.1f} ms, {nodes} new nodes", end="")
        print(f"; {growth:.1f}× as long at ten times the size", flush=True)
        if growth > 15:
            missed.append(f"{case}: not linear")
        for name in peers if options.ray_python else ():
            theirs, nodes = measure_ray(options.ray_python, name, case)
            outcome = "and then stopped" if nodes is None else f"{nodes} new nodes"
            ratio = theirs / seconds
            print(f"  {name:9} {theirs * 1000:9.1f} ms, {outcome}; {ratio:.0f}× ours", flush=True)
            if ratio < (100 if index == 0 else 1):
                missed.append(f"{case}: only {ratio:.1f} times as fast as {name}")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
