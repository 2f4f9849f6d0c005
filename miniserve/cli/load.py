"""`miniserve load`: the command line of the load generator in `tools/load/`."""

import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from miniserve.cli.output.console import warn
from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.tools.load.generator import Plan
    from miniserve.tools.load.results import Results

_DEFAULT_CONCURRENCY = "10"
_MAX_RATE = 1_000_000
_ERASE_LINE = "\r\x1b[K"


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter(f"should be a number above 0, got {value:g}.")
    return value


def _fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise BadParameter(f"should be a fraction below 1 (1% is 0.01), got {value:g}.")
    return value


def _panel(title: str) -> Callable[..., object]:
    """Return a function like `Option`, whose flags `--help` lists under this title."""

    def option(*names: str, **settings: Any) -> object:
        return Option(*names, rich_help_panel=title, **settings)

    return option


_load = _panel("Load")
_request = _panel("Request")
_threshold = _panel("Thresholds")
_output = _panel("Output")


def _max_seconds(figure: str) -> object:
    return _threshold(metavar="S", help=f"Fail if {figure} is above this.", callback=_positive)


def load(
    url: Annotated[str, Argument(metavar="URL", help="Where to send the requests.")],
    concurrency: Annotated[
        str | None,
        _load(
            "--concurrency",
            "-c",
            metavar="N",
            help="Clients that each wait for an answer (default 10).",
        ),
    ] = None,
    rate: Annotated[
        str | None, _load("--rate", "-r", metavar="R", help="Requests a second, answered or not.")
    ] = None,
    poisson: Annotated[bool, _load("--poisson", help="Space --rate at random.")] = False,
    trace: Annotated[
        Path | None, _load(metavar="FILE", help="Replay a trace or access log.")
    ] = None,
    speed: Annotated[
        float | None, _load(metavar="X", help="Replay this many times faster.", callback=_positive)
    ] = None,
    duration: Annotated[
        float | None,
        _load(metavar="S", help="Seconds of sending (default 10).", callback=_positive),
    ] = None,
    requests: Annotated[
        int | None,
        _load("--requests", "-n", metavar="N", help="Stop after this many.", callback=_positive),
    ] = None,
    method: Annotated[
        str | None, _request("--method", "-X", metavar="VERB", help="GET, or POST with a body.")
    ] = None,
    header: Annotated[
        list[str] | None, _request("--header", "-H", metavar="'NAME: VALUE'", help="Repeatable.")
    ] = None,
    data: Annotated[
        str | None, _request("--data", "--body", "-d", metavar="TEXT|@FILE", help="The body.")
    ] = None,
    timeout: Annotated[
        float, _request(metavar="S", help="Give a request up after this.", callback=_positive)
    ] = 60,
    max_p50: Annotated[float | None, _max_seconds("the median latency")] = None,
    max_p95: Annotated[float | None, _max_seconds("the p95 latency")] = None,
    max_p99: Annotated[float | None, _max_seconds("the p99 latency")] = None,
    max_ttfb_p99: Annotated[float | None, _max_seconds("the p99 time to the first byte")] = None,
    max_error_rate: Annotated[
        float | None,
        _threshold(metavar="FRACTION", help="Fail on more errors.", callback=_fraction),
    ] = None,
    min_rps: Annotated[
        float | None, _threshold(metavar="R", help="Fail on fewer a second.", callback=_positive)
    ] = None,
    as_json: Annotated[bool, _output("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        Path | None, _output(metavar="FILE", help="Plot the run, as PNG or SVG.")
    ] = None,
) -> None:
    """Send HTTP load, and report throughput, latency and errors.

    --rate and --concurrency also take a ramp (10..200), steps (50,100,200),
    or stages with their seconds (0..200:30,200:60).

    Example: miniserve load http://127.0.0.1:8000/ --rate 200 --duration 20
    """
    from miniserve.tools.load import display
    from miniserve.tools.load.generator import Plan
    from miniserve.tools.load.request import build_request
    from miniserve.tools.plot import check

    kinds_of_load = [value for value in (concurrency, rate, trace) if value is not None]
    if len(kinds_of_load) > 1:
        raise ConfigError("Give only one of --concurrency, --rate and --trace.")
    if (speed and not trace) or (poisson and rate is None):
        raise ConfigError("--speed goes with --trace, and --poisson with --rate.")
    if plot:
        check(plot)

    plan = Plan(
        build_request(url, method, header or (), data),
        duration_s=duration or math.inf,
        requests=requests or math.inf,
        timeout_s=timeout,
    )
    has_own_paths = False
    if trace:
        has_own_paths = _schedule_trace(plan, trace, speed or 1, keep_method=method is not None)
    elif rate is not None:
        _schedule_rate(plan, rate, duration, poisson=poisson)
    else:
        _schedule_clients(plan, concurrency, duration)

    results = _generate(plan, will_plot=plot is not None, has_own_paths=has_own_paths)
    summary = results.summary()
    thresholds = [
        _Threshold("--max-p50", max_p50, summary["latency_s"]["p50"]),
        _Threshold("--max-p95", max_p95, summary["latency_s"]["p95"]),
        _Threshold("--max-p99", max_p99, summary["latency_s"]["p99"]),
        _Threshold("--max-ttfb-p99", max_ttfb_p99, summary["ttfb_s"]["p99"]),
        _Threshold("--max-error-rate", max_error_rate, summary["error_rate"]),
        _Threshold("--min-rps", min_rps, summary["rps"], is_minimum=True),
    ]
    summary["failures"] = _failures(summary, thresholds)

    if as_json:
        print(json.dumps(summary, indent=2), flush=True)
    else:
        print(display.report(summary), flush=True)
    warn(*summary["warnings"])
    if plot:
        display.save_plot(results, plot)
    if summary["failures"]:
        raise MiniserveError(" ".join(summary["failures"]))


def _schedule_clients(plan: "Plan", concurrency: str | None, duration_s: float | None) -> None:
    """Make the plan a closed loop, in which each client waits for an answer before it sends."""
    from miniserve.tools.load.generator import MAX_IN_FLIGHT
    from miniserve.tools.load.schedule import parse_stages

    if concurrency is None:
        concurrency = _DEFAULT_CONCURRENCY
    has_count = plan.requests < math.inf
    stages = parse_stages(
        "--concurrency", concurrency, MAX_IN_FLIGHT, duration_s, counted=has_count
    )
    plan.duration_s = min(plan.duration_s, sum(stage.seconds for stage in stages))
    plan.clients = stages


def _schedule_rate(plan: "Plan", rate: str, duration_s: float | None, *, poisson: bool) -> None:
    """Make the plan an open loop, which sends on time whether or not answers have come."""
    from miniserve.tools.load.schedule import due_times, parse_stages

    has_count = plan.requests < math.inf
    stages = parse_stages("--rate", rate, _MAX_RATE, duration_s, counted=has_count)
    plan.duration_s = min(plan.duration_s, sum(stage.seconds for stage in stages))
    plan.schedule = ((due_s, plan.request) for due_s in due_times(stages, poisson=poisson))


def _schedule_trace(plan: "Plan", path: Path, speed: float, *, keep_method: bool) -> bool:
    """Make the plan replay a trace. Returns True if the trace has its own methods and paths."""
    from miniserve.tools.trace import read_trace

    trace = read_trace(path, service_time_s=0)
    request_lines = trace.requests or [(None, None)] * len(trace.arrivals)
    request_by_line = {}
    for method, target in set(request_lines):
        try:
            request = plan.request.replaying(None if keep_method else method, target)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        request_by_line[method, target] = request
    if plan.request.body is None and any(method == "POST" for method, _ in request_by_line):
        warn("a trace holds no bodies. Give one with --data.")

    plan.schedule = (
        (arrival_s / speed, request_by_line[line])
        for arrival_s, line in zip(trace.arrivals, request_lines, strict=True)
    )
    if trace.arrivals[-1] / speed < plan.duration_s:
        plan.duration_s = math.inf  # The trace ends first, and the run with it.
    return trace.requests is not None


def _generate(plan: "Plan", *, will_plot: bool, has_own_paths: bool) -> "Results":
    """Send the load. In a terminal, show its progress meanwhile."""
    from miniserve.tools.load import display, generator
    from miniserve.tools.load.replica_count import watching_replicas
    from miniserve.tools.load.results import Results

    results = Results()
    shows_progress = sys.stderr.isatty()

    def on_sample() -> None:
        if shows_progress:
            display.show_progress(results)

    with ExitStack() as stack:
        if shows_progress or will_plot:
            url = plan.request.url
            stack.enter_context(watching_replicas(results, url, every_app=has_own_paths))
        if shows_progress:
            stack.callback(print, _ERASE_LINE, end="", file=sys.stderr, flush=True)
        generator.generate(plan, results, on_sample)
    return results


@dataclass(frozen=True)
class _Threshold:
    """A limit from a flag, with the figure of the run that it applies to."""

    flag: str
    limit: float | None
    """None if the flag was not given."""
    measured: float | None
    is_minimum: bool = False

    def failure(self, was_interrupted: bool) -> str | None:
        if self.limit is None:
            return None
        if was_interrupted or self.measured is None:
            return f"{self.flag} {self.limit:g} cannot be checked on an unfinished run."
        is_met = self.measured >= self.limit if self.is_minimum else self.measured <= self.limit
        if is_met:
            return None
        return f"{self.flag} {self.limit:g} was missed: the run gave {self.measured:g}."


def _failures(summary: dict[str, Any], thresholds: list[_Threshold]) -> list[str]:
    """Return a sentence for each reason why the run counts as failed."""
    if summary["requests"] and not summary["statuses"]:
        kind = next(iter(summary["errors_by_kind"]))
        return [f"No request was answered ({kind}). Check the URL, and that the server runs."]
    failures = [threshold.failure(summary["interrupted"]) for threshold in thresholds]
    return [failure for failure in failures if failure]
