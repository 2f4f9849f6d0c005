"""A model with no server around it. `PlainLoop` in comparison/servers.py is the other side."""

import sys
import time


def report_rates(run_batch):
    """Print a result. Then, for each number of seconds read, print the results a second."""
    print(run_batch()[0], flush=True)
    for seconds in sys.stdin:
        began = time.perf_counter()
        count = 0
        while time.perf_counter() - began < float(seconds):
            count += len(run_batch())
        print(count / (time.perf_counter() - began), flush=True)
