"""Measure this checkout against another version of miniserve, in one run.

    python bench/regression.py --baseline ../released/.venv/bin/python

Both versions serve the no-op app. They alternate in turns of one second, so that a change in the
machine's speed affects both alike. Each figure is the median ratio between neighbouring turns.
Every round starts new servers, so that one lucky process does not decide the result. To see the
noise of a machine, give this checkout's own Python as the baseline. It needs Linux and wrk.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections import defaultdict

from comparison.cases import NOOP
from comparison.clients import first_answer, wrk
from comparison.servers import Server

_CONNECTIONS = 64
_TURN_S = 1
_TURNS_PER_ROUND = 6


class Version:
    """One version of miniserve, and the samples taken from it, by the name of the figure."""

    def __init__(self, python):
        self.samples = defaultdict(list)
        self._python = python
        self._server = None

    @contextlib.contextmanager
    def serving(self):
        self._server = Server("miniserve", "noop", self._python)
        try:
            first_answer(self._server, NOOP.body)
            launch_s = time.perf_counter() - self._server.launched_at
            self.samples["launch, ms"].append(1000 * launch_s)
            wrk(self._server, NOOP, _CONNECTIONS, _TURN_S)  # To warm up.
            yield
        finally:
            self._server.stop()

    def take_turn(self):
        run = wrk(self._server, NOOP, _CONNECTIONS, _TURN_S)
        self.samples["requests a second"].append(run.rate)
        self.samples["requests a CPU second"].append(run.per_cpu_second)


def run_round(first, second):
    with first.serving(), second.serving():
        versions = [first, second]
        for _ in range(_TURNS_PER_ROUND):
            for version in versions:
                version.take_turn()
            versions.reverse()


def report(baseline, checkout):
    print(f"{'':24}{'baseline':>10}{'checkout':>10}{'ratio':>8}  middle half of the ratios")
    for name, old_samples in baseline.samples.items():
        new_samples = checkout.samples[name]
        ratios = [new / old for new, old in zip(new_samples, old_samples, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        old = statistics.median(old_samples)
        new = statistics.median(new_samples)
        print(f"{name:24}{old:10,.0f}{new:10,.0f}{median:8.3f}  {low:.3f} to {high:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", required=True, help="a Python with the other version")
    parser.add_argument("--rounds", type=int, default=14, help="how often the servers start")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2.")

    baseline = Version(options.baseline)
    checkout = Version(sys.executable)
    versions = [baseline, checkout]
    for _ in range(options.rounds):
        run_round(*versions)
        versions.reverse()  # So that neither always starts first.
    report(baseline, checkout)


if __name__ == "__main__":
    main()
