"""Kill and pause the processes of three nodes, and take the head away, during updates under load.

    python bench/chaos.py [--seconds 600] [--seed 1] [--rate 100]

Afterwards every request must have ended once and run at most once, and failed only if it was on a
killed process. The counts must be back at zero, and no process or socket may be left. A broken
promise exits with 1. It runs an instance of its own, on loopback.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.chaos import Chaos
from tests.support.harness import Instance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=100, help="the most requests a second")
    given = parser.parse_args()
    with (
        contextlib.redirect_stdout(log := io.StringIO()),
        tempfile.TemporaryDirectory() as folder,
        Instance(Path(folder)) as instance,
    ):
        report = Chaos(instance, given.seed).run(given.seconds, given.rate)
    if report.faults:
        print(log.getvalue(), *report.faults, sep="\n", file=sys.stderr)
    print(f"seed {given.seed}, {given.seconds:g} s")
    for title, counts in (("blows", report.blows), ("requests", report.statuses)):
        parts = ", ".join(f"{name}: {count}" for name, count in counts.most_common())
        print(f"{counts.total()} {title} ({parts})")
    print(f"slowest request {report.slowest_s:.1f} s; {len(report.faults)} broken promises")
    return 1 if report.faults else 0


if __name__ == "__main__":
    sys.exit(main())
