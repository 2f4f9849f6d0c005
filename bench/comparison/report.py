"""The rows with their targets, and the table and the plot that are made of the samples."""

import json
from dataclasses import dataclass
from statistics import median

from comparison.servers import FRAMEWORKS, NAMES


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    targets: dict[str | None, float | None]
    """By entrant, the ratio of `subject` to it. Under None, a limit on the figure itself."""
    is_cost: bool = False
    """Less is better, so a target is a ceiling."""
    subject: str = "miniserve"
    is_difference: bool = False
    """The subject is compared by subtraction, and not as a ratio."""


def _cost(*arguments, **options):
    return Row(*arguments, is_cost=True, **options)


_PEERS = dict.fromkeys(name for name in FRAMEWORKS if name != "miniserve")
ROWS = {
    "noop": Row(
        "No-op POST, 64 connections",
        "requests/s",
        _PEERS | {"uvicorn": 2.5, "mosec": 1.5, "litserve": 10, "ray": 50, "ceiling": None},
    ),
    "cpu": Row("The same, for its CPU", "requests/CPU-s", _PEERS | {"uvicorn": 0.9}),
    "latency": _cost("The same, one connection", "median ms", _PEERS | {"mosec": 0.9}),
    "defaults": Row("The same, default options", "requests/s", {"uvicorn": 1}),
    "proxies": Row("The same, two proxies", "requests/s", {"one proxy": 0.95}, subject="two"),
    "lone": _cost(
        "A lone request to a batched method",
        "median ms",
        {"unbatched": 1},
        subject="batched",
        is_difference=True,
    ),
    "threads": Row("A plain `def` handler", "requests/s", {"uvicorn": None}),
    "fastapi": Row("A FastAPI app", "requests/s", {"uvicorn": 1.4}),
    "small": Row("Handle calls, small", "calls/s", {"ray": 25}),
    "large": Row("Handle calls, 10 MB array", "calls/s", {"ray": 2}),
    "streams": Row("Streams of 1,000 chunks", "streams/s", {"uvicorn": 1}),
    "bodies": Row("10 MB in and out", "requests/s", {"uvicorn": 0.9}),
    "embed": Row(
        "Embedding model, batched",
        "texts/s",
        {"plain loop": 0.97, "unbatched": None} | dict.fromkeys(_PEERS, 1),
    ),
    "images": Row("ResNet-50 on JPEG uploads", "images/s", {"plain loop": None} | _PEERS),
    "mixed": _cost("Mixed 5 ms and 500 ms", "p99 ms", {"ideal queue": 1.1, "ray": 1}),
    "launch": _cost("Launch to first answer", "s", {"uvicorn": 2.5}),
    "zero": _cost("First answer from zero replicas", "ms", {"ray": 1 / 20}),
    "killed": _cost("Replacing a killed replica", "ms", {"ray": 1 / 20}),
    "memory": _cost("Memory with one replica", "MB", {None: 110}),
    "further": _cost("Memory for each further one", "MB", {None: 15}),
    "idle": _cost("Idle with 10 replicas", "% of a core", {None: 1}),
    "choice": _cost(
        "Choosing among 200 replicas", "µs", {"2 replicas": 1.5}, subject="200 replicas"
    ),
    "pass": _cost(
        "Controller pass, 10,000 replicas", "ms", {"1,000 replicas": 12}, subject="10,000 replicas"
    ),
    "change": _cost(
        "Controller replacing one of 10,000",
        "ms",
        {"1,000 replicas": 3},
        subject="10,000 replicas",
    ),
}


def write(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(markdown(results))


def markdown(results):
    lines = ["| Case | miniserve | Beside | Its figure | Ratio | Target | Met |", "|---" * 7 + "|"]
    for row, samples in _measured(results):
        head = [f"{row.title} ({row.unit})", _spread(samples[row.subject])]
        compared = [name for name in row.targets if name is None or name in samples]
        for cells in [_comparison(row, samples, name) for name in compared] or [[""] * 5]:
            lines.append(f"| {' | '.join(head + cells)} |")
            head = ["", ""]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines += ["", f"From `{results['command']}` on {results['machine']}, with {versions}."]
    for failure in results["failures"]:
        lines += ["", f"Failure in {failure.splitlines()[0]}"]
    return "\n".join(lines) + "\n"


def _measured(results):
    for key, row in ROWS.items():
        if row.subject in (samples := results["samples"].get(key, {})):
            yield row, samples


def _comparison(row, samples, name):
    values, target, cells, sign = samples[row.subject], row.targets[name], ["", "", ""], ""
    if name is not None:
        # Round by round, so that a change in the machine's speed falls on both.
        rounds = list(zip(values, samples[name], strict=False))
        if row.is_difference:
            values = [ours - theirs for ours, theirs in rounds]
            sign = " more"
        else:
            values = [ours / theirs for ours, theirs in rounds]
            sign = "×"
        cells = [NAMES.get(name, name), _spread(samples[name]), _spread(values, sign)]
    if target is None:
        return [*cells, "", ""]
    is_met = median(values) <= target if row.is_cost else median(values) >= target
    return [
        *cells,
        f"{'≤' if row.is_cost else '≥'} {target:g}{sign}",
        "yes" if is_met else "**no**",
    ]


def _spread(values, sign=""):
    span = f" ({_figure(min(values))} to {_figure(max(values))})" if len(values) > 1 else ""
    return f"{_figure(median(values))}{sign}{span}"


def _figure(value):
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def plot(results, path):
    """A panel for each row that has something to compare. Raises ImportError."""
    from matplotlib.figure import Figure

    panels = [(row, samples) for row, samples in _measured(results) if len(samples) > 1]
    if not panels:
        return
    columns = min(3, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 2 * lines), layout="constrained")
    for index, (row, samples) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, index)
        names = [row.subject, *(name for name in row.targets if name in samples)]
        for place, name in enumerate(names):
            values = samples[name]
            axes.barh(place, median(values), color="#b8bec6" if place else "#1f6feb")
            axes.hlines(place, min(values), max(values), color="black", linewidth=1)
            axes.text(max(values), place, f" {_figure(median(values))}", va="center", size=9)
        axes.set_yticks(range(len(names)), [NAMES.get(name, name) for name in names], size=9)
        axes.set_title(row.title, size=10, weight="bold", loc="left")
        axes.set_xlabel(f"{row.unit}, {'less' if row.is_cost else 'more'} is better", size=9)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
