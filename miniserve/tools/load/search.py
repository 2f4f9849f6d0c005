"""`--find-max`: the search for the highest rate that meets the thresholds.

Each step is a run at a constant rate. The rate doubles until a step fails, or halves until one
passes. It is then bisected between the highest that passed and the lowest that failed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from miniserve.tools.load.generator import Plan, generate
from miniserve.tools.load.request import Request
from miniserve.tools.load.results import Results
from miniserve.tools.load.schedule import MAX_RATE, Stage, due_times
from miniserve.tools.load.thresholds import Thresholds

# An overloaded server may refuse requests quickly, which meets any limit on latency.
DEFAULT_MAX_ERROR_RATE = 0.01

_PRECISION = 1.05
# A request that has taken this many times the limit on p99 is given up, so that a step ends soon.
_TIMEOUT_IN_P99S = 5
_MIN_TIMEOUT_S = 2
# At 3% over a server's capacity, latency grows by 0.03 s each second.
_MAX_LATENCY_GROWTH = 0.03
_MIN_REQUESTS_IN_A_QUARTER = 20


class Step(NamedTuple):
    rate: float
    summary: dict[str, Any]
    """As for any run, with its `failures`."""

    @property
    def has_passed(self) -> bool:
        return not self.summary["failures"]


@dataclass
class Search:
    variants: Sequence[Request]
    thresholds: Thresholds
    step_s: float
    timeout_s: float
    poisson: bool
    steps: list[Step] = field(default_factory=list)

    @property
    def best(self) -> Step | None:
        passed = [step for step in self.steps if step.has_passed]
        return max(passed, key=lambda step: step.rate, default=None)

    @property
    def limiting(self) -> Step | None:
        """The failed step with the lowest rate."""
        failed = [step for step in self.steps if not step.has_passed]
        return min(failed, key=lambda step: step.rate, default=None)

    def run(self, first_rate: float, on_step: Callable[[Step], None]) -> None:
        if self.thresholds.max_error_rate is None:
            self.thresholds = self.thresholds._replace(max_error_rate=DEFAULT_MAX_ERROR_RATE)
        if not self._warm_up():
            return
        requests = itertools.cycle(self.variants)
        rate: float | None = first_rate
        while rate is not None:
            step = self._run_step(rate, requests)
            self.steps.append(step)
            on_step(step)
            rate = self._next_rate()

    def _warm_up(self) -> bool:
        """Send one request that is not judged: it may wake a replica. False if interrupted."""
        results = Results()
        plan = Plan(self.variants, schedule=[(0, self.variants[0])], timeout_s=self.timeout_s)
        generate(plan, results)
        return not results.interrupted

    def _run_step(self, rate: float, requests: Iterator[Request]) -> Step:
        timeout_s = self.timeout_s
        if self.thresholds.max_p99 is not None:
            patience_s = max(_MIN_TIMEOUT_S, _TIMEOUT_IN_P99S * self.thresholds.max_p99)
            timeout_s = min(timeout_s, patience_s)
        times = list(due_times([Stage(rate, rate, self.step_s)], poisson=self.poisson))
        schedule = zip(times, requests, strict=False)
        plan = Plan(self.variants, schedule=schedule, duration_s=self.step_s, timeout_s=timeout_s)
        latencies: list[tuple[float, float]] = []
        results = Results(each_latency=latencies)
        generate(plan, results)

        summary = results.summary()
        failures = self.thresholds.failures(summary)
        if not failures and results.sent < len(times):
            failures.append("The load generator could not send this rate.")
        if not failures and is_falling_behind(latencies, self.step_s):
            failures.append("Latency kept rising, so a longer run would miss the thresholds.")
        return Step(rate, summary | {"failures": failures})

    def _next_rate(self) -> float | None:
        best = self.best
        limiting = self.limiting
        last = self.steps[-1]
        if last.summary["interrupted"]:
            return None
        if limiting is None:
            return 2 * last.rate if 2 * last.rate <= MAX_RATE else None
        if best is None:
            # No lower rate helps a request that is refused as wrong, or a server that is down.
            is_hopeless = last.summary["error_rate"] == 1 and not _may_be_overload(last.summary)
            return None if is_hopeless or last.rate * self.step_s <= 2 else last.rate / 2
        if limiting.rate <= best.rate * _PRECISION:
            return None
        return float(f"{math.sqrt(best.rate * limiting.rate):.3g}")


def _may_be_overload(summary: dict[str, Any]) -> bool:
    kinds = {"timeout", "HTTP 408", "HTTP 429", "HTTP 503", "HTTP 504"}
    return not kinds.isdisjoint(summary["errors_by_kind"])


def is_falling_behind(latencies: Sequence[tuple[float, float]], duration_s: float) -> bool:
    """True if a queue grew throughout a run. Then even its fastest requests became slower."""
    quarters: list[list[float]] = [[], [], [], []]
    for sent_at, seconds in latencies:
        quarters[min(3, int(4 * sent_at / duration_s))].append(seconds)
    if min(map(len, quarters)) < _MIN_REQUESTS_IN_A_QUARTER:
        return False
    fastest = [min(quarter) for quarter in quarters]
    growth = (fastest[-1] - fastest[0]) / (0.75 * duration_s)
    return fastest == sorted(fastest) and growth > _MAX_LATENCY_GROWTH
