"""`miniserve load`."""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.tools.load.generator import Plan


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"should be a number above 0, got {value:g}.")
    return value


def _fraction(value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise typer.BadParameter(f"should be a fraction below 1 (1% is 0.01), got {value:g}.")
    return value


def _flag(panel: str, metavar: str | None, help: str, *names: str, check: Any = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, callback=check)


def _limit(help: str) -> Any:
    return _flag("Thresholds", "S", f"Fail if {help} is above this.", check=_positive)


def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="Where to send the requests.")],
    concurrency: Annotated[
        str | None,
        _flag(
            "Load", "N", "Clients that each wait for an answer (default 10).", "--concurrency", "-c"
        ),
    ] = None,
    rate: Annotated[
        str | None, _flag("Load", "R", "Requests a second, answered or not.", "--rate", "-r")
    ] = None,
    poisson: Annotated[bool, _flag("Load", None, "Space --rate at random.", "--poisson")] = False,
    trace: Annotated[Path | None, _flag("Load", "FILE", "Replay a trace or access log.")] = None,
    speed: Annotated[
        float | None, _flag("Load", "X", "Replay this many times faster.", check=_positive)
    ] = None,
    duration: Annotated[
        float | None, _flag("Load", "S", "Seconds of sending (default 10).", check=_positive)
    ] = None,
    requests: Annotated[
        int | None, _flag("Load", "N", "Stop after this many.", "--requests", "-n", check=_positive)
    ] = None,
    method: Annotated[
        str | None, _flag("Request", "VERB", "GET, or POST with a body.", "--method", "-X")
    ] = None,
    header: Annotated[
        list[str] | None, _flag("Request", "'NAME: VALUE'", "Repeatable.", "--header", "-H")
    ] = None,
    data: Annotated[
        str | None, _flag("Request", "TEXT|@FILE", "The body.", "--data", "--body", "-d")
    ] = None,
    timeout: Annotated[
        float, _flag("Request", "S", "Give a request up after this.", check=_positive)
    ] = 60,
    max_p50: Annotated[float | None, _limit("the median latency")] = None,
    max_p95: Annotated[float | None, _limit("the p95 latency")] = None,
    max_p99: Annotated[float | None, _limit("the p99 latency")] = None,
    max_ttfb_p99: Annotated[float | None, _limit("the p99 time to the first byte")] = None,
    max_error_rate: Annotated[
        float | None, _flag("Thresholds", "FRACTION", "Fail on more errors.", check=_fraction)
    ] = None,
    min_rps: Annotated[
        float | None, _flag("Thresholds", "R", "Fail on fewer a second.", check=_positive)
    ] = None,
    as_json: Annotated[bool, _flag("Output", None, "Print the report as JSON.", "--json")] = False,
    plot: Annotated[Path | None, _flag("Output", "FILE", "Plot the run, as PNG or SVG.")] = None,
) -> None:
    """Send HTTP load, and report throughput, latency and errors.

    --rate and --concurrency also take a ramp (10..200), steps (50,100,200),
    or stages with their seconds (0..200:30,200:60).

    Example: miniserve load http://127.0.0.1:8000/ --rate 200 --duration 20
    """
    from miniserve.tools.load import display, generator, schedule
    from miniserve.tools.load.request import build_request
    from miniserve.tools.load.results import Results
    from miniserve.tools.plot import check

    if [concurrency, rate, trace].count(None) < 2:
        raise ConfigError("Give only one of --concurrency, --rate and --trace.")
    if (speed and not trace) or (poisson and rate is None):
        raise ConfigError("--speed goes with --trace, and --poisson with --rate.")
    if plot:
        check(plot)
    request = build_request(url, method, header or (), data)
    plan = generator.Plan(request, (), (), duration or math.inf, requests or math.inf, timeout)
    results, has_paths = Results(), False
    if trace:
        has_paths = _replay(plan, trace, speed or 1, keep_method=method is not None)
    else:
        closed = (
            "--concurrency",
            "10" if concurrency is None else concurrency,
            generator.MAX_IN_FLIGHT,
        )
        flag, text, most = closed if rate is None else ("--rate", rate, 1_000_000)
        stages = schedule.parse_stages(flag, text, most, duration, counted=bool(requests))
        plan.duration_s = min(plan.duration_s, sum(stage.seconds for stage in stages))
        if rate is None:
            plan.clients = stages
        else:
            plan.schedule = ((due, request) for due in schedule.due_times(stages, poisson=poisson))

    is_live = sys.stderr.isatty()
    with ExitStack() as stack:
        if is_live or plot:
            stack.enter_context(
                display.watching_replicas(results, request.url, every_app=has_paths)
            )
        if is_live:
            stack.callback(print, "\r\x1b[K", end="", file=sys.stderr, flush=True)
        generator.generate(
            plan, results, lambda: display.show_progress(results) if is_live else None
        )

    summary = results.summary()
    limits = [
        ("--max-p50", max_p50, summary["latency_s"]["p50"]),
        ("--max-p95", max_p95, summary["latency_s"]["p95"]),
        ("--max-p99", max_p99, summary["latency_s"]["p99"]),
        ("--max-ttfb-p99", max_ttfb_p99, summary["ttfb_s"]["p99"]),
        ("--max-error-rate", max_error_rate, summary["error_rate"]),
        ("--min-rps", min_rps, summary["rps"]),
    ]
    summary["failures"] = failures = _failures(summary, limits)
    print(json.dumps(summary, indent=2) if as_json else display.report(summary), flush=True)
    for warning in summary["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)
    if plot:
        display.save_plot(results, plot)
    if failures:
        raise MiniserveError(" ".join(failures))


def _replay(plan: "Plan", path: Path, speed: float, *, keep_method: bool) -> bool:
    """Schedule a trace's requests. True if it brings its own methods and paths."""
    from miniserve.tools.trace import read_trace

    trace = read_trace(path, service_time_s=0)
    logged = trace.requests or [(None, None)] * len(trace.arrivals)
    try:
        made = {
            (method, target): plan.request.replaying(None if keep_method else method, target)
            for method, target in set(logged)
        }
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if plan.request.body is None and any(method == "POST" for method, _ in made):
        print("Warning: a trace holds no bodies. Give one with --data.", file=sys.stderr)
    plan.schedule = (
        (at / speed, made[key]) for at, key in zip(trace.arrivals, logged, strict=True)
    )
    if trace.arrivals[-1] / speed < plan.duration_s:
        plan.duration_s = math.inf  # The trace ends first, and the run with it.
    return trace.requests is not None


def _failures(
    summary: dict[str, Any], limits: list[tuple[str, float | None, float | None]]
) -> list[str]:
    if summary["requests"] and not summary["statuses"]:
        kind = next(iter(summary["errors_by_kind"]))
        return [f"No request was answered ({kind}). Check the URL, and that the server runs."]
    failures = []
    for flag, limit, value in limits:
        if limit is None:
            continue
        if summary["interrupted"] or value is None:
            failures.append(f"{flag} {limit:g} cannot be checked on an unfinished run.")
        elif value < limit if flag.startswith("--min") else value > limit:
            failures.append(f"{flag} {limit:g} was missed: the run gave {value:g}.")
    return failures
