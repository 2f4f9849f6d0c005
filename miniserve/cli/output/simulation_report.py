"""Reports a simulation."""

import json
import math
from typing import TYPE_CHECKING, Any

from miniserve.tools.table import align_columns

if TYPE_CHECKING:
    from miniserve.config import DeploymentConfig
    from miniserve.tools.simulate.simulator import Result


def _describe(config: "DeploymentConfig") -> str:
    options = config.model_dump(mode="json")
    for group in ("autoscaling_config", "ray_actor_options"):
        options |= options.pop(group, None) or {}
    if scaling := config.scaling:
        policy = "adaptive" if scaling.is_adaptive else "target"
        name = f"{policy} {options.pop('min_replicas')} to {options.pop('max_replicas')}"
    else:
        name = f"fixed {config.initial_count}"
    options.pop("num_replicas", None)
    values = {
        key: f"{v:g}" if isinstance(v, float) else json.dumps(v) for key, v in options.items()
    }
    return " ".join([name, *(f"{key}={value}" for key, value in values.items())])


def _report(name: str, result: "Result") -> dict[str, Any]:
    waits = sorted(wait for wait in result.waits if wait is not None)
    shares = {"p50": 0.5, "p99": 0.99, "max": 1}
    report = {
        "settings": name,
        "requests": len(result.waits),
        "late_fraction": result.late_fraction,
        "replica_seconds": round(result.replica_seconds, 3),
        "starts": result.starts,
        "peak_replicas": max(count for _, count in result.timeline),
        "wait_s": {
            key: round(waits[math.ceil(q * len(waits)) - 1], 6) for key, q in shares.items()
        },
        "late_after_s": result.late_s,
        "refused": len(result.waits) - len(waits),
        "cut_off": result.cut_off,
        "duration_s": round(result.duration_s, 3),
        "timeline": [[round(when, 6), count] for when, count in result.timeline],
    }
    if nodes := result.nodes:
        report["node_seconds"] = round(nodes.seconds, 3)
        report["node_launches"] = nodes.launches
        report["node_timeline"] = [[round(when, 6), count] for when, count in nodes.timeline]
    return report


def _table(reports: list[dict[str, Any]]) -> str:
    columns = {
        "replica-s": "{replica_seconds:,.0f}",
        "late": "{late_fraction:.2%} > {late_after_s:g} s",
        "p99 wait": "{wait_s[p99]:.2f} s",
        "max wait": "{wait_s[max]:.2f} s",
        "starts": "{starts:,}",
        "peak": "{peak_replicas:,}",
    }
    for key in ("refused", "cut_off"):
        if any(report[key] for report in reports):
            columns[key.replace("_", " ")] = f"{{{key}:,}}"
    if "node_seconds" in reports[0]:
        columns |= {"node-s": "{node_seconds:,.0f}", "launches": "{node_launches:,}"}
    rows = [list(columns), *([cell.format(**r) for cell in columns.values()] for r in reports)]
    names = ["settings", *(report["settings"] for report in reports)]
    rows = [[*row, name] for row, name in zip(rows, names, strict=True)]
    lines = [line.plain.rstrip() for line in align_columns(rows, left_aligned=[len(columns)])]
    if "cut off" in columns:
        lines.append("\ncut off: still running on a replica at its graceful_shutdown_timeout_s")
    return "\n".join(lines)
