"""The report of `simulate`, as JSON values and as text."""

import json
from collections.abc import Sequence
from typing import Any, get_args

from miniserve.cli.inputs.simulation_options import OPTION_GROUPS
from miniserve.config import DeploymentConfig
from miniserve.config.priority import PriorityName, parse_priority
from miniserve.tools.simulate.result import Result, quantile
from miniserve.tools.table import align_columns

Report = dict[str, Any]

_WAIT_QUANTILES = {"p50": 0.5, "p99": 0.99, "max": 1}
_LATENCY_QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}


def describe_config(config: DeploymentConfig) -> str:
    """Return the label of a config's row, such as `adaptive 1 to 20 max_ongoing_requests=4`."""
    options = config.model_dump(mode="json")
    options.pop("num_replicas", None)
    for group_name in OPTION_GROUPS:
        options |= options.pop(group_name, None) or {}

    if config.scaling:
        policy = "adaptive" if config.scaling.is_adaptive else "target"
        if config.scaling.policy:
            policy = options.pop("policy")["policy_function"]
        words = [f"{policy} {options.pop('min_replicas')} to {options.pop('max_replicas')}"]
    else:
        words = [f"fixed {config.initial_count}"]
    words += [f"{name}={_format_value(value)}" for name, value in options.items()]
    return " ".join(words)


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return json.dumps(value)


def make_report(label: str, result: Result, priorities: Sequence[int] | None) -> Report:
    """Return one simulation's figures, as `--json` prints them."""
    latencies = sorted(latency for latency in result.latencies if latency is not None)
    report = {
        "settings": label,
        **_describe_waits(result.waits, result.late_s),
        "latency_s": {name: quantile(latencies, at) for name, at in _LATENCY_QUANTILES.items()},
        "replica_seconds": round(result.replica_seconds, 3),
        "starts": result.starts,
        "peak_replicas": max(count for _, count in result.timeline),
        "late_after_s": result.late_s,
        "abandoned": result.abandoned,
        "cut_off": result.cut_off,
        "duration_s": round(result.duration_s, 3),
        "timeline": [[round(time, 6), count] for time, count in result.timeline],
    }
    if priorities:
        report["priorities"] = _describe_priorities(result, priorities)
    nodes = result.nodes
    if nodes:
        report["node_seconds"] = round(nodes.seconds, 3)
        report["node_launches"] = nodes.launches
        report["node_timeline"] = [[round(time, 6), count] for time, count in nodes.timeline]
    return report


def _describe_waits(waits: Sequence[float | None], late_s: float) -> Report:
    ordered = sorted(wait for wait in waits if wait is not None)
    return {
        "requests": len(waits),
        "late_fraction": sum(wait > late_s for wait in ordered) / len(waits),
        "wait_s": {name: quantile(ordered, share) for name, share in _WAIT_QUANTILES.items()},
        "refused": len(waits) - len(ordered),
    }


def _describe_priorities(result: Result, priorities: Sequence[int]) -> dict[str, Report]:
    reports = {}
    for name in get_args(PriorityName):
        priority = parse_priority(name)
        pairs = zip(result.waits, priorities, strict=True)
        waits = [wait for wait, its_priority in pairs if its_priority == priority]
        if waits:
            reports[name] = _describe_waits(waits, result.late_s)
    return reports


def format_table(reports: list[Report]) -> str:
    """Return a table with one row for each report."""
    columns = _columns(reports)
    rows = [list(columns)]
    for report in reports:
        rows.append([template.format(**report) for template in columns.values()])
    last_column = len(columns) - 1
    lines = [line.plain.rstrip() for line in align_columns(rows, left_aligned=[last_column])]
    if "cut off" in columns:
        lines.append("\ncut off: still running on a replica at its graceful_shutdown_timeout_s")
    return "\n".join(lines)


def _columns(reports: list[Report]) -> dict[str, str]:
    """Return each column's heading, and the template that formats its cell from a report."""
    columns = {
        "replica-s": "{replica_seconds:,.0f}",
        "late": "{late_fraction:.2%} > {late_after_s:g} s",
        "p99 wait": "{wait_s[p99]:.2f} s",
        "max wait": "{wait_s[max]:.2f} s",
        "p99 latency": "{latency_s[p99]:.2f} s",
        "starts": "{starts:,}",
        "peak": "{peak_replicas:,}",
    }
    for name in reports[0].get("priorities", ()):
        columns[f"p99 {name}"] = f"{{priorities[{name}][wait_s][p99]:.2f}} s"
    if any(report["refused"] for report in reports):
        columns["refused"] = "{refused:,}"
    if any(report["abandoned"] for report in reports):
        columns["abandoned"] = "{abandoned:,}"
    if any(report["cut_off"] for report in reports):
        columns["cut off"] = "{cut_off:,}"
    if "node_seconds" in reports[0]:
        columns["node-s"] = "{node_seconds:,.0f}"
        columns["launches"] = "{node_launches:,}"
    columns["settings"] = "{settings}"
    return columns


def format_scalings(label: str, result: Result) -> str:
    """Return each change of the replica count with its reason, one to a line."""
    lines = [label]
    for (time, count), reason in zip(result.timeline, result.reasons, strict=True):
        lines.append(f"{time:10.2f} s  → {count}: {reason}")
    return "\n".join(lines)
