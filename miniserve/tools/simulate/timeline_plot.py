"""Draws the simulations of one trace, for `--plot`.

The panels share a time axis. From the top they show the offered load, the replicas, the nodes (only
under `--cluster`) and the longest waits. Each set of options has one line in the lower panels.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from miniserve.tools import plot
from miniserve.tools.simulate.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Load and waits are drawn in this many bins of time. More bins would show more detail and noise.
_BINS = 400
# Avoids a division by zero for a run that takes no time.
_MIN_BIN_S = 0.01


def plot_simulation(
    arrivals: Sequence[float], durations: Sequence[float], results: Mapping[str, Result], path: Path
) -> None:
    """Write the figure to `path`. The keys of `results` are the names in the legend."""
    first_result = next(iter(results.values()))
    labels = ["offered load (slots)", "replicas"]
    if first_result.nodes:
        labels.append("nodes")
    labels.append("longest wait (s)")
    figure = plot.figure(len(labels))
    panels = dict(zip(labels, figure.axes, strict=True))
    wait_panel = panels["longest wait (s)"]

    longest_run_s = max(result.duration_s for result in results.values())
    bin_s = max(longest_run_s / _BINS, _MIN_BIN_S)
    bin_edges = [index * bin_s for index in range(_BINS + 1)]
    load = _offered_load(arrivals, durations, bin_s)
    panels["offered load (slots)"].stairs(load, bin_edges, fill=True, color="0.6")

    for name, result in results.items():
        _draw_counts(panels["replicas"], result.timeline, result.duration_s, name)
        if result.nodes:
            _draw_counts(panels["nodes"], result.nodes.timeline, result.duration_s, name)
        waits = _longest_waits(arrivals, result.waits, bin_s)
        (line,) = wait_panel.plot(bin_edges[:-1], waits, marker=".", markersize=3, linewidth=1)
        wait_panel.axhline(result.late_s, color=line.get_color(), linestyle=":", linewidth=1)

    # The scale is linear up to the allowed wait, and logarithmic above it.
    wait_panel.set_yscale("symlog", linthresh=first_result.late_s)
    for label, panel in panels.items():
        panel.set_ylabel(label)
        panel.set_ylim(bottom=0)
    lines, names = panels["replicas"].get_legend_handles_labels()
    figure.legend(lines, names, loc="outside upper left", frameon=False)
    plot.save(figure, path)


def _draw_counts(
    panel: "Axes", timeline: Sequence[tuple[float, int]], end_s: float, name: str
) -> None:
    """Draw a timeline of counts as steps, with the last count extended to `end_s`."""
    times = [time for time, _ in timeline]
    counts = [count for _, count in timeline]
    times.append(end_s)
    counts.append(counts[-1])
    label = name.replace("$", r"\$")  # matplotlib reads text between dollar signs as a formula.
    panel.step(times, counts, where="post", label=label)
    panel.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def _offered_load(
    arrivals: Sequence[float], durations: Sequence[float], bin_s: float
) -> list[float]:
    """The mean requests in flight in each bin, if none of them had to wait."""
    load = [0.0] * _BINS
    for arrival, duration_s in zip(arrivals, durations, strict=True):
        # In units of bins. A request adds to each bin the share of the bin that it covers.
        begin = arrival / bin_s
        end = (arrival + duration_s) / bin_s
        for index in range(int(begin), min(int(end) + 1, _BINS)):
            load[index] += min(end, index + 1) - max(begin, index)
    return load


def _longest_waits(
    arrivals: Sequence[float], waits: Sequence[float | None], bin_s: float
) -> list[float]:
    """The longest wait among the arrivals of each bin. An empty bin is NaN, which is not drawn."""
    longest = [math.nan] * _BINS
    for arrival, wait in zip(arrivals, waits, strict=True):
        if wait is None:
            continue
        index = min(int(arrival / bin_s), _BINS - 1)
        if math.isnan(longest[index]) or wait > longest[index]:
            longest[index] = wait
    return longest
