"""Draws simulations of one trace: its load, and each setting's replicas and waits."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from miniserve.tools import plot
from miniserve.tools.simulate.simulator import Result

_BINS = 400


def plot_simulation(
    arrivals: Sequence[float], durations: Sequence[float], results: Mapping[str, Result], path: Path
) -> None:
    first = next(iter(results.values()))
    figure = plot.figure(4 if first.nodes else 3)
    load, replicas, *nodes, waits = figure.axes
    width_s = max(max(result.duration_s for result in results.values()) / _BINS, 0.01)
    edges = [index * width_s for index in range(_BINS + 1)]
    load.stairs(_offered_load(arrivals, durations, width_s), edges, fill=True, color="0.6")

    for name, result in results.items():
        timelines = [result.timeline, *([result.nodes.timeline] if result.nodes else [])]
        for panel, timeline in zip([replicas, *nodes], timelines, strict=True):
            times, counts = zip(*timeline, (result.duration_s, timeline[-1][1]), strict=True)
            panel.step(times, counts, where="post", label=name.replace("$", r"\$"))
            panel.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        longest = [math.nan] * _BINS
        for arrival, wait in zip(arrivals, result.waits, strict=True):
            index = min(int(arrival / width_s), _BINS - 1)
            if wait is not None and not wait <= longest[index]:
                longest[index] = wait
        (line,) = waits.plot(edges[:-1], longest, marker=".", markersize=3, linewidth=1)
        waits.axhline(result.late_s, color=line.get_color(), linestyle=":", linewidth=1)

    labels = ["offered load (slots)", "replicas", *["nodes"] * len(nodes), "longest wait (s)"]
    waits.set_yscale("symlog", linthresh=first.late_s)
    for panel, label in zip(figure.axes, labels, strict=True):
        panel.set_ylabel(label)
        panel.set_ylim(bottom=0)
    figure.legend(*replicas.get_legend_handles_labels(), loc="outside upper left", frameon=False)
    plot.save(figure, path)


def _offered_load(
    arrivals: Sequence[float], durations: Sequence[float], width_s: float
) -> list[float]:
    """The mean requests in flight in each bin, had none of them waited."""
    load = [0.0] * _BINS
    for arrival, duration_s in zip(arrivals, durations, strict=True):
        begin, end = arrival / width_s, (arrival + duration_s) / width_s
        for index in range(int(begin), min(int(end) + 1, _BINS)):
            load[index] += min(end, index + 1) - max(begin, index)
    return load
