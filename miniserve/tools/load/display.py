"""Shows a load test: its progress, its report and its plot."""

import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yarl import URL

from miniserve.exceptions import MiniserveError
from miniserve.tools import plot
from miniserve.tools.load.results import Results
from miniserve.tools.table import align_columns


def count_replicas(status: dict[str, Any], url: URL, *, every_app: bool = False) -> int | None:
    """The running replicas of the application behind a URL, or None if this instance has none."""
    http = status["http_options"]
    hosts = {
        "localhost",
        "127.0.0.1",
        "::1",
        http.get("host"),
        status["address"].rpartition(":")[0],
    }
    if url.port != http["port"] or url.host not in hosts:
        return None
    apps = [app for app in status["applications"].values() if app["route_prefix"]]
    if not every_app:
        apps = [
            app for app in apps if f"{url.path}/".startswith(app["route_prefix"].rstrip("/") + "/")
        ]
        apps = sorted(apps, key=lambda app: len(app["route_prefix"]))[-1:]
    deployments = [deployment for app in apps for deployment in app["deployments"].values()]
    states = [replica["state"] for deployment in deployments for replica in deployment["replicas"]]
    return states.count("RUNNING") if apps else None


@contextmanager
def watching_replicas(results: Results, url: URL, *, every_app: bool) -> Iterator[None]:
    """Keep `results.replicas` current, from a thread, since the client blocks."""
    from miniserve.instance.client import Client

    def watch() -> None:
        while not done.is_set():
            try:
                client = Client.find()
                results.replicas = (
                    count_replicas(client.status(), url, every_app=every_app) if client else None
                )
            except (MiniserveError, OSError):
                results.replicas = None
            done.wait(0.4)

    done = threading.Event()
    # A daemon, so that a controller that hangs cannot hold up the report.
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def show_progress(results: Results) -> None:
    """Rewrite the terminal's last line."""
    now = results.samples[-1]
    parts = [f"{now.time_s:.0f} s", f"{now.succeeded + now.failed:,.0f}/s", f"p99 {_time(now.p99)}"]
    parts += [f"replicas {now.replicas}"] if now.replicas is not None else []
    parts += [
        f"in flight {now.in_flight:,}",
        f"errors {results.errors.total():,}",
        f"done {results.ended:,}",
    ]
    if results.interrupted:
        parts = [f"Waiting for {now.in_flight:,} in flight. Ctrl-C again gives them up."]
    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    print(f"\r{'  '.join(parts)[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)


def report(summary: dict[str, Any]) -> str:
    def counts(key: str) -> str:
        return ", ".join(f"{name} × {count:,}" for name, count in summary[key].items()) or "none"

    cut = " (interrupted)" if summary["interrupted"] else ""
    share = f"{summary['errors']:,} ({summary['error_rate']:.2%}): " if summary["errors"] else ""
    lines = [
        f"Requests    {summary['requests']:,} in {summary['duration_s']:.1f} s{cut}, "
        f"{summary['rps']:,.1f} a second",
        f"Statuses    {counts('statuses')}",
        f"Errors      {share}{counts('errors_by_kind')}",
        "",
    ]
    rows = [["", *summary["latency_s"]]]
    for label, key in (("Latency", "latency_s"), ("First byte", "ttfb_s")):
        rows.append([label, *map(_time, summary[key].values())])
    table = align_columns(rows, left_aligned=[0], min_width=10, separator="")
    lines += [line.plain for line in table]
    return "\n".join(lines)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def save_plot(results: Results, path: Path) -> None:
    panels = {
        "requests a second": {"sent": "C0", "succeeded": "C2", "failed": "C3"},
        "latency (s)": {"p50": "C0", "p99": "C1"},
        "in flight": {"in_flight": "C0"},
    }
    if any(sample.replicas is not None for sample in results.samples):
        panels["running replicas"] = {"replicas": "C4"}
    figure = plot.figure(len(panels))
    for panel, (title, series) in zip(figure.axes, panels.items(), strict=True):
        # Rates and latencies are of the interval that a sample ends; the others, of its moment.
        is_moment = len(series) == 1
        samples = [] if is_moment else [results.samples[0]._replace(time_s=0)]
        samples += results.samples
        times = [sample.time_s for sample in samples]
        for name, colour in series.items():
            values = [getattr(sample, name) for sample in samples]
            values = [math.nan if value is None else value for value in values]
            width = 3 if name == "sent" else 1.5
            panel.step(
                times,
                values,
                colour,
                where="post" if is_moment else "pre",
                label=name,
                linewidth=width,
            )
        panel.set_ylabel(title)
        panel.set_ylim(0, max(panel.dataLim.ymax, 1e-3) * 1.15)
        if is_moment:
            panel.locator_params(axis="y", integer=True)
        else:
            panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    plot.save(figure, path)
