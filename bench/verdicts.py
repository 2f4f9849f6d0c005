"""How often the controller's error tests roll a version back, and at what cost, in simulation.

    python bench/verdicts.py [--runs 500] [--seed 1]

Requests arrive at 50 a second and fail independently. Routers report them four times a second. The
exit code is 1 if a version that is no worse is rolled back in more than 1% of the runs.
"""

import argparse
import random
import statistics
import sys

from miniserve.controller.rollout.comparison import Comparison
from miniserve.controller.rollout.recent_calls import add_calls
from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.policy.verdict import FALSE_ROLLBACK_RISK
from miniserve.wire.messages import RevisionLoad

REQUESTS_PER_REPORT = (12, 13)
CANARY_SHARE = 0.1
# The new version's share of the requests, and for how many seconds it has that share.
UPDATES = {
    "history": [(1, 60)],
    "rolling": [(0.2, 5), (0.4, 5), (0.6, 5), (0.8, 5), (1, 60)],
    "canary": [(CANARY_SHARE, 120)],
}
HISTORY_REPORTS = 80
# The error rates of the old and the new version.
RATES = [(0.02, 0.02), (0.2, 0.2), (0.5, 0.5), (0, 1), (0.01, 0.33), (0.2, 0.4), (0.01, 0.05)]


def load(rng, requests, error_rate):
    errors = sum(rng.random() < error_rate for _ in range(requests))
    return RevisionLoad(requests=requests, errors=errors)


def errors_until_rollback(rng, update, old_rate, new_rate):
    """The new version's failed requests until its rollback, or None if it stays."""
    baseline = []
    for _ in range(HISTORY_REPORTS):
        add_calls(baseline, load(rng, rng.choice(REQUESTS_PER_REPORT), old_rate))
    comparison = Comparison("Model", FALSE_ROLLBACK_RISK)
    for share, seconds in UPDATES[update]:
        for _ in range(round(seconds / TICK_S)):
            requests = rng.choice(REQUESTS_PER_REPORT)
            new_requests = sum(rng.random() < share for _ in range(requests))
            old = load(rng, requests - new_requests, old_rate)
            add_calls(baseline, old)
            comparison.add_old(old)
            comparison.add_new(load(rng, new_requests, new_rate), now=0)
            if update == "canary":
                comparison.close_canary_block(share)
            else:
                comparison.close_rollout_block(is_old_serving=share < 1, running=0)
            if comparison.describe_excess_errors(baseline, running=0):
                return comparison.new.errors
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)

    is_goal_met = True
    print("| Update | Old errors | New errors | Rolled back | Failed until then: median, most |")
    print("|---|---|---|---|---|")
    for update in UPDATES:
        for old_rate, new_rate in RATES:
            runs = [
                errors_until_rollback(rng, update, old_rate, new_rate)
                for _ in range(arguments.runs)
            ]
            costs = [errors for errors in runs if errors is not None]
            cost = ""
            if new_rate <= old_rate:
                is_goal_met &= len(costs) <= FALSE_ROLLBACK_RISK * len(runs)
            elif costs:
                cost = f"{statistics.median_low(costs)}, {max(costs)}"
            rolled_back = f"{len(costs)} of {len(runs)}"
            print(f"| {update} | {old_rate:.0%} | {new_rate:.0%} | {rolled_back} | {cost} |")
    return 0 if is_goal_met else 1


if __name__ == "__main__":
    sys.exit(main())
