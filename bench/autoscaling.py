"""Cost and lateness of the adaptive policy beside its peers and fixed counts, in the simulator.

    python bench/autoscaling.py FOLDER [--shapes]

FOLDER holds AzureLLMInferenceTrace_conv.csv and AzureLLMInferenceTrace_code.csv, from
https://github.com/Azure/AzurePublicDataset (CC BY 4.0). The exit code is 1 if a goal is missed.
"""

import argparse
import csv
import functools
import itertools
import sys
import time
from pathlib import Path

from peer_autoscalers import MODELS
from traffic_shapes import HELD_OUT, TUNING, about, poisson

from miniserve.config import DeploymentConfig
from miniserve.tools.simulate.simulator import Simulation
from miniserve.tools.trace import read_trace

STARTUPS_S = (2, 10, 30)
# A fixed count with more late requests than this is skipped, to save time.
HOPELESS_LATE_SHARE = 0.6
CONFIG = DeploymentConfig.parse({"num_replicas": "auto"})


def azure(folder, name):
    """The traces hold no durations, so each token is given a cost."""
    path = folder / f"AzureLLMInferenceTrace_{name}.csv"
    with path.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["TIMESTAMP"])
    durations = [
        0.02 * int(row["GeneratedTokens"]) + 0.0001 * int(row["ContextTokens"]) for row in rows
    ]
    return read_trace(path).arrivals, durations


def score(traffic, startup_s, model=None, config=CONFIG):
    result = Simulation(config, startup_s, autoscaler=model and model()).run(*traffic)
    return result.replica_seconds, result.late_fraction


def misses(ours, peers):
    (cost, late), (ray_cost, ray_late) = ours, peers["Ray Serve"]
    if cost > ray_cost / 2:
        yield "over half of Ray Serve's cost"
    if late > ray_late + 0.005:
        yield "later than Ray Serve"
    for name, (peer_cost, peer_late) in peers.items():
        if peer_cost < cost and peer_late < late:
            yield f"{name} is better at both"


def compare(title, traffics):
    """Print a table of replica-seconds and late requests. Return whether every goal was met."""
    models = " | ".join(f"{name} (model)" for name in MODELS)
    print(f"\n| {title} | Start-up | Adaptive | {models} | Goals missed |\n{'|---' * 7}|")
    all_met = True
    for name, traffic in traffics.items():
        for startup_s in STARTUPS_S:
            ours = score(traffic, startup_s)
            peers = {peer: score(traffic, startup_s, model) for peer, model in MODELS.items()}
            cells = " | ".join(f"{cost:,.0f}, {late:.1%}" for cost, late in (ours, *peers.values()))
            missed = "; ".join(misses(ours, peers))
            print(f"| {name} | {startup_s} s | {cells} | {missed} |", flush=True)
            all_met = all_met and not missed
    return all_met


def better_fixed_counts(traffic, startup_s, fixed):
    """Each N that is over 5% cheaper and less late than adaptive with `initial_replicas=N`."""
    for count in itertools.count(1):
        fixed_cost, fixed_late = fixed(count)
        scaling = {"max_replicas": 100, "initial_replicas": count}
        config = DeploymentConfig.parse({"autoscaling_config": scaling})
        if fixed_late > HOPELESS_LATE_SHARE:
            continue
        cost, late = score(traffic, startup_s, config=config)
        if fixed_cost >= cost:
            return  # Each further replica adds more to the fixed count's cost than to adaptive's.
        if fixed_cost < 0.95 * cost and fixed_late < late:
            yield f"fixed {count} is better at both: {fixed_cost:,.0f}, {fixed_late:.2%}"


def compare_with_fixed(title, traffics):
    """Print adaptive beside the smallest fixed count that is under 5% late. Check every count."""
    print(f"\n| {title} | Start-up | N | Fixed N | Adaptive from N | Goals missed |\n{'|---' * 6}|")
    all_met = True
    for name, traffic in traffics.items():

        @functools.cache
        def fixed(count, traffic=traffic):
            return score(traffic, 0, config=DeploymentConfig.parse({"num_replicas": count}))

        count = next(count for count in itertools.count(1) if fixed(count)[1] < 0.05)
        scaling = {"max_replicas": 100, "initial_replicas": count}
        config = DeploymentConfig.parse({"autoscaling_config": scaling})
        for startup_s in STARTUPS_S:
            scores = fixed(count), score(traffic, startup_s, config=config)
            cells = " | ".join(f"{cost:,.0f}, {late:.2%}" for cost, late in scores)
            missed = "; ".join(better_fixed_counts(traffic, startup_s, fixed))
            print(f"| {name} | {startup_s} s | {count} | {cells} | {missed} |", flush=True)
            all_met = all_met and not missed
    return all_met


def seconds_for(requests, span_s, runs=1):
    rate = requests / span_s
    traffic = poisson(lambda t: rate, rate, about(2), 0, span_s)
    began = time.process_time()
    for _ in range(runs):
        score(traffic, 10)
    return (time.process_time() - began) / runs


def speed():
    # The small case runs ten times over, or its best time would catch a lull that the large cannot.
    cases = [(20_000, 3600, 10), (200_000, 3600), (200_000, 36_000)]
    rounds = [[seconds_for(*case) for case in cases] for _ in range(3)]
    base, denser, longer = map(min, zip(*rounds, strict=True))
    denser, longer = denser / base, longer / base
    print(f"\nAn hour with 20,000 requests takes {base:.2f} s of CPU. Ten times the requests take")
    print(f"{denser:.1f} times as long in the same hour, and {longer:.1f} times over ten hours.")
    return base < 3 and max(denser, longer) <= 12


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", action="store_true", help="also report on synthetic traffic")
    arguments = parser.parse_args()
    traces = {name: azure(arguments.folder, name) for name in ("conv", "code")}
    met = compare("Trace", traces)
    met = compare_with_fixed("Trace", traces) and met
    if arguments.shapes:
        compare("Tuned on", {name: make() for name, make in TUNING.items()})
        held_out = {name: make() for name, make in HELD_OUT.items()}
        compare("Held out", held_out)
        compare_with_fixed("Held out", held_out)
    sys.exit(0 if speed() and met else 1)


if __name__ == "__main__":
    main()
