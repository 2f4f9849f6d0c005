"""`miniserve load`: the command line of the load generator in `tools/load/`."""

import itertools
import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from miniserve.cli.inputs.measuring_flags import TimeUnit, fraction, positive
from miniserve.cli.output.console import say_on_stderr, warn
from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.tools.load.bodies import Body
    from miniserve.tools.load.generator import Plan
    from miniserve.tools.load.replay import Replay
    from miniserve.tools.load.results import Results
    from miniserve.tools.load.search import Search
    from miniserve.tools.load.thresholds import Thresholds

_DEFAULT_CONCURRENCY = "10"
_DEFAULT_FIRST_RATE = "10"
_DEFAULT_STEP_S = 5
_ERASE_LINE = "\r\x1b[K"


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
    return _threshold(metavar="S", help=f"Fail if {figure} is above this.", callback=positive)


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
        float | None, _load(metavar="X", help="Replay this many times faster.", callback=positive)
    ] = None,
    time_unit: TimeUnit = None,
    find_max: Annotated[
        bool, _load("--find-max", help="Search for the highest rate that meets the thresholds.")
    ] = False,
    duration: Annotated[
        float | None,
        _load(metavar="S", help="Seconds of sending (10), or of a step (5).", callback=positive),
    ] = None,
    requests: Annotated[
        int | None,
        _load("--requests", "-n", metavar="N", help="Stop after this many.", callback=positive),
    ] = None,
    method: Annotated[
        str | None, _request("--method", "-X", metavar="VERB", help="GET, or POST with a body.")
    ] = None,
    header: Annotated[
        list[str] | None, _request("--header", "-H", metavar="'NAME: VALUE'", help="Repeatable.")
    ] = None,
    data: Annotated[
        list[str] | None,
        _request("--data", "--body", "-d", metavar="TEXT|@FILE", help="The body. Repeat to vary."),
    ] = None,
    bodies: Annotated[
        Path | None, _request(metavar="PATH", help="A JSON Lines file, or a folder of bodies.")
    ] = None,
    timeout: Annotated[
        float, _request(metavar="S", help="Give a request up after this.", callback=positive)
    ] = 60,
    max_p50: Annotated[float | None, _max_seconds("the median latency")] = None,
    max_p95: Annotated[float | None, _max_seconds("the p95 latency")] = None,
    max_p99: Annotated[float | None, _max_seconds("the p99 latency")] = None,
    max_ttfb_p99: Annotated[float | None, _max_seconds("the p99 time to the first byte")] = None,
    max_error_rate: Annotated[
        float | None,
        _threshold(metavar="FRACTION", help="Fail on more errors.", callback=fraction),
    ] = None,
    min_rps: Annotated[
        float | None, _threshold(metavar="R", help="Fail on fewer a second.", callback=positive)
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
    from miniserve.tools.load.generator import Plan
    from miniserve.tools.load.replay import Replay
    from miniserve.tools.load.request import build_request
    from miniserve.tools.load.search import Search
    from miniserve.tools.load.thresholds import Thresholds
    from miniserve.tools.plot import check
    from miniserve.tools.trace import read_trace

    kinds_of_load = [value for value in (concurrency, rate, trace) if value is not None]
    if len(kinds_of_load) > 1:
        raise ConfigError("Give only one of --concurrency, --rate and --trace.")
    if ((speed or time_unit) and not trace) or (poisson and rate is None and not find_max):
        raise ConfigError(
            "--speed goes with --trace, as does --time-unit, and --poisson with --rate."
        )
    if find_max and (concurrency or trace or requests or min_rps):
        raise ConfigError("--find-max takes no --concurrency, --trace, --requests or --min-rps.")
    if plot:
        check(plot)

    thresholds = Thresholds(max_p50, max_p95, max_p99, max_ttfb_p99, max_error_rate, min_rps)
    all_bodies = _read_all_bodies(data or [], bodies)
    request = build_request(url, method or ("POST" if all_bodies else "GET"), header or ())
    variants = [request.with_body(body) for body in all_bodies] or [request]
    if find_max:
        search = Search(variants, thresholds, duration or _DEFAULT_STEP_S, timeout, poisson)
        _find_max(search, rate or _DEFAULT_FIRST_RATE, as_json, plot)
        return

    plan = Plan(
        variants, duration_s=duration or math.inf, requests=requests or math.inf, timeout_s=timeout
    )
    has_own_paths = False
    if trace:
        recorded = read_trace(trace, 0, time_unit=time_unit)
        try:
            replay = Replay(recorded, request, all_bodies, keeps_method=method is not None)
        except ConfigError as error:
            raise ConfigError(f"{trace}: {error}") from None
        _schedule_trace(plan, replay, recorded.arrivals[-1], speed or 1)
        has_own_paths = recorded.requests is not None
    elif rate is not None:
        _schedule_rate(plan, rate, duration, poisson=poisson)
    else:
        _schedule_clients(plan, concurrency, duration)
    results = _generate(plan, will_plot=plot is not None, has_own_paths=has_own_paths)
    _report(results, thresholds, as_json, plot)


def _read_all_bodies(data: list[str], path: Path | None) -> list["Body"]:
    from miniserve.tools.load.bodies import read_bodies, read_data

    if data and path:
        raise ConfigError("Give --data or --bodies, not both.")
    if path:
        return read_bodies(path)
    if len(data) > 1:
        say_on_stderr(f"The {len(data)} --data bodies are sent in turn, and not joined.")
    return [read_data(text) for text in data]


def _report(results: "Results", thresholds: "Thresholds", as_json: bool, plot: Path | None) -> None:
    from miniserve.tools.load import display

    summary = results.summary()
    summary["failures"] = thresholds.failures(summary)
    print(json.dumps(summary, indent=2) if as_json else display.report(summary), flush=True)
    warn(*summary["warnings"])
    if plot:
        display.save_plot(results, plot)
    if summary["failures"]:
        raise MiniserveError(" ".join(summary["failures"]))


def _find_max(search: "Search", first_rate: str, as_json: bool, plot: Path | None) -> None:
    from miniserve.tools.load import display
    from miniserve.tools.load.schedule import MAX_RATE, parse_stages

    if all(limit is None for limit in search.thresholds):
        raise ConfigError("--find-max needs a threshold to meet, such as --max-p99 0.5.")
    first, *others = parse_stages("--rate", first_rate, MAX_RATE, None)
    if others or first.first != first.last:
        raise ConfigError(f"With --find-max, --rate is the first rate to try, got {first_rate!r}.")

    search.run(first.first, lambda step: say_on_stderr(display.describe_step(step)))
    if not search.steps:
        raise MiniserveError("The search was interrupted.")
    best = search.best
    shown = best or search.steps[-1]
    if as_json:
        steps = [{"rate": step.rate, **step.summary} for step in search.steps]
        document = {"max_rate": best and best.rate, **shown.summary, "steps": steps}
        print(json.dumps(document, indent=2), flush=True)
    elif best:
        print(f"\nThe highest rate that meets the thresholds is {best.rate:,g} a second.\n")
        print(display.report(best.summary), flush=True)
    warn(*(search.limiting or shown).summary["warnings"])
    if plot:
        display.save_search_plot(search, plot)
    if search.steps[-1].summary["interrupted"]:
        raise MiniserveError("The search was interrupted, so a higher rate may pass.")
    if best is None:
        reasons = " ".join(shown.summary["failures"])
        raise MiniserveError(f"No rate meets the thresholds. At {shown.rate:g} a second: {reasons}")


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
    from miniserve.tools.load.schedule import MAX_RATE, due_times, parse_stages

    has_count = plan.requests < math.inf
    stages = parse_stages("--rate", rate, MAX_RATE, duration_s, counted=has_count)
    plan.duration_s = min(plan.duration_s, sum(stage.seconds for stage in stages))
    times = due_times(stages, poisson=poisson)
    plan.schedule = zip(times, itertools.cycle(plan.variants), strict=False)


def _schedule_trace(plan: "Plan", replay: "Replay", span_s: float, speed: float) -> None:
    if replay.lacks_bodies:
        warn("this trace holds no bodies. Give them with --data or --bodies.")
    plan.schedule = replay.schedule(speed)
    if span_s / speed < plan.duration_s:
        plan.duration_s = math.inf  # The trace ends first, and the run with it.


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
            url = plan.variants[0].url
            stack.enter_context(watching_replicas(results, url, every_app=has_own_paths))
        if shows_progress:
            stack.callback(print, _ERASE_LINE, end="", file=sys.stderr, flush=True)
        generator.generate(plan, results, on_sample)
    return results
