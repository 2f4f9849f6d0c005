"""Shows a load test: its progress, its report and its plot."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from miniserve.tools import plot
from miniserve.tools.load.results import Results, Sample
from miniserve.tools.load.search import Search, Step
from miniserve.tools.table import align_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_DEFAULT_TERMINAL_WIDTH = 80
_ERASE_TO_END_OF_LINE = "\x1b[K"


def show_progress(results: Results) -> None:
    """Overwrite the terminal's last line with the latest sample."""
    width = os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_TERMINAL_WIDTH
    # A line that reached the last column could wrap, and then could not be overwritten.
    line = _progress_line(results)[: width - 1]
    print(f"\r{line}{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)


def _progress_line(results: Results) -> str:
    sample = results.samples[-1]
    if results.interrupted:
        return f"Waiting for {sample.in_flight:,} in flight. Ctrl-C again gives them up."
    parts = [
        f"{sample.time_s:.0f} s",
        f"{sample.succeeded + sample.failed:,.0f}/s",
        f"p99 {_format_time(sample.p99)}",
    ]
    if sample.replicas is not None:
        parts.append(f"replicas {sample.replicas}")
    parts += [
        f"in flight {sample.in_flight:,}",
        f"errors {results.errors.total():,}",
        f"done {results.ended:,}",
    ]
    return "  ".join(parts)


def report(summary: dict[str, Any]) -> str:
    """The final report as text, from `Results.summary()`."""
    requests = f"{summary['requests']:,} in {summary['duration_s']:.1f} s"
    if summary["interrupted"]:
        requests += " (interrupted)"
    errors = _format_counts(summary["errors_by_kind"])
    if summary["errors"]:
        errors = f"{summary['errors']:,} ({summary['error_rate']:.2%}): {errors}"
    lines = [
        f"Requests    {requests}, {summary['rps']:,.1f} a second",
        f"Statuses    {_format_counts(summary['statuses'])}",
        f"Errors      {errors}",
        "",
    ]

    rows = [
        ["", *summary["latency_s"].keys()],
        ["Latency", *map(_format_time, summary["latency_s"].values())],
        ["First byte", *map(_format_time, summary["ttfb_s"].values())],
    ]
    if "tokens" in summary:
        lines.insert(
            -1, f"Tokens      {summary['tokens']:,}, {summary['tokens_per_s']:,.1f} a second"
        )
        rows.append(["First token", *map(_format_time, summary["ttft_s"].values())])
        rows.append(["Between tokens", *map(_format_time, summary["between_tokens_s"].values())])
    table = align_columns(rows, left_aligned=[0], min_width=10, separator="")
    lines += [line.plain for line in table]
    return "\n".join(lines)


def _format_counts(counts: dict[str, int]) -> str:
    if not counts:
        return "none"
    return ", ".join(f"{name} × {count:,}" for name, count in counts.items())


def _format_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.2f} s"


def describe_step(step: Step) -> str:
    summary = step.summary
    latency = summary["latency_s"]
    verdict = "met" if step.has_passed else " ".join(summary["failures"])
    return (
        f"{step.rate:>9,g}/s  p50 {_format_time(latency['p50']):>8}  "
        f"p99 {_format_time(latency['p99']):>8}  errors {summary['error_rate']:6.1%}  {verdict}"
    )


def save_search_plot(search: Search, path: Path) -> None:
    """Plot latency and errors against the rate."""
    steps = sorted(search.steps, key=lambda step: step.rate)
    rates = [step.rate for step in steps]
    figure = plot.figure(2, "requests a second")
    latency_panel, error_panel = figure.axes
    for name, color in {"p50": "C0", "p99": "C1"}.items():
        seconds = [step.summary["latency_s"][name] or math.nan for step in steps]
        latency_panel.plot(rates, seconds, color, marker="o", label=name)
        limit = getattr(search.thresholds, f"max_{name}")
        if limit is not None:
            latency_panel.axhline(limit, color=color, linestyle="--", label=f"--max-{name}")
    if search.best is not None:
        label = f"highest: {search.best.rate:,g}"
        latency_panel.axvline(search.best.rate, color="C2", linestyle=":", label=label)
    _set_y_axis(latency_panel, "latency (s)")
    latency_panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False)
    error_panel.plot(rates, [100 * step.summary["error_rate"] for step in steps], "C3", marker="o")
    _set_y_axis(error_panel, "errors (%)")
    plot.save(figure, path)


class _Series(NamedTuple):
    """One line of the plot."""

    field: str
    """The field of `Sample` that it shows, which is also its label."""
    color: str
    width: float = 1.5


def save_plot(results: Results, path: Path) -> None:
    """Plot the rates, the latency, the requests in flight and, if they are known, the replicas."""
    samples = results.samples
    has_replicas = any(sample.replicas is not None for sample in samples)
    figure = plot.figure(4 if has_replicas else 3)
    panels = figure.axes

    # "sent" is wider, so that it stays visible under "succeeded".
    rates = [_Series("sent", "C0", width=3), _Series("succeeded", "C2"), _Series("failed", "C3")]
    latencies = [_Series("p50", "C0"), _Series("p99", "C1")]
    _plot_intervals(panels[0], "requests a second", samples, rates)
    _plot_intervals(panels[1], "latency (s)", samples, latencies)
    _plot_count(panels[2], "in flight", samples, _Series("in_flight", "C0"))
    if has_replicas:
        _plot_count(panels[3], "running replicas", samples, _Series("replicas", "C4"))
    plot.save(figure, path)


def _plot_intervals(panel: "Axes", title: str, samples: list[Sample], lines: list[_Series]) -> None:
    """Plot values that describe the interval before each sample. The first begins at 0."""
    samples = [samples[0]._replace(time_s=0), *samples]
    for series in lines:
        _draw_steps(panel, samples, series, "steps-pre")
    _set_y_axis(panel, title)
    panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def _plot_count(panel: "Axes", title: str, samples: list[Sample], series: _Series) -> None:
    """Plot a count that was taken at the moment of each sample."""
    _draw_steps(panel, samples, series, "steps-post")
    _set_y_axis(panel, title)
    panel.locator_params(axis="y", integer=True)


def _draw_steps(panel: "Axes", samples: list[Sample], series: _Series, style: str) -> None:
    times = [sample.time_s for sample in samples]
    values = [getattr(sample, series.field) for sample in samples]
    # NaN leaves a gap in the line.
    values = [math.nan if value is None else value for value in values]
    panel.plot(
        times, values, series.color, drawstyle=style, label=series.field, linewidth=series.width
    )


def _set_y_axis(panel: "Axes", title: str) -> None:
    """Start the axis at 0, and leave some room above the highest value, even if that is 0."""
    panel.set_ylabel(title)
    panel.set_ylim(0, max(panel.dataLim.ymax, 1e-3) * 1.15)
