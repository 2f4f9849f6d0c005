"""`miniserve simulate`."""

import json
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from miniserve.cli import flags
from miniserve.exceptions import ConfigError
from miniserve.tools.table import align_columns

if TYPE_CHECKING:
    from miniserve.config import DeploymentConfig
    from miniserve.tools.simulate.simulator import Result

_DEFAULT_MAX_REPLICAS = 100


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 86400:
        raise typer.BadParameter(f"should be 0 to 86400 seconds, got {value:g}.")
    return value


def _flag(metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, callback=_seconds if metavar == "S" else None
    )


def simulate(
    trace: Annotated[Path, typer.Argument(help="CSV, JSON Lines or an access log.")],
    settings: Annotated[
        list[str] | None,
        _flag("KEY=VALUE", "A deployment or autoscaling option. Repeatable.", "--set"),
    ] = None,
    compare: Annotated[
        list[str] | None,
        _flag("'KEY=VALUE ...'", "One more row, with these options over --set. Repeatable."),
    ] = None,
    startup: Annotated[float, _flag("S", "How long a replica takes to start.")] = 10,
    service_time: Annotated[
        float | None, _flag("S", "A request's duration, where the trace has none.")
    ] = None,
    tail: Annotated[float, _flag("S", "Go on for so long after the last answer.")] = 0,
    cluster: Annotated[Path | None, _flag("FILE", "Launch nodes, as `start` would.")] = None,
    resources: Annotated[
        str | None, _flag("JSON", "What the head offers under --cluster (default nothing).")
    ] = None,
    events: Annotated[bool, _flag(None, "List each change with its reason.", "--events")] = False,
    as_json: Annotated[bool, _flag(None, "Print the report as JSON.", "--json")] = False,
    plot: Annotated[Path | None, _flag("FILE", "Plot load, replicas and waits.")] = None,
) -> None:
    """Run a trace through the autoscaler, and report its cost, waits and starts.

    With no options set, it is the adaptive policy between 1 and 100 replicas.

    Example: miniserve simulate trace.csv --startup 5 --set max_replicas=20 --compare num_replicas=8
    """
    from miniserve.config import ClusterConfig
    from miniserve.config.yaml_file import read_options
    from miniserve.tools.plot import check
    from miniserve.tools.simulate.nodes import Nodes
    from miniserve.tools.simulate.simulator import Simulation
    from miniserve.tools.simulate.timeline_plot import plot_simulation
    from miniserve.tools.trace import read_trace

    if plot:
        check(plot)
    if resources and not cluster:
        raise ConfigError("--resources goes with --cluster.")
    base = _options(settings or [], "--set")
    config = _config(base, {}, "--set")
    configs = {_describe(config): config}
    for text in compare or []:
        config = _config(base, _options(_split(text), "--compare"), f"--compare {text!r}")
        configs[_describe(config)] = config
    nodes = read_options(cluster, ClusterConfig) if cluster else None
    head = flags.resources(resources)
    requests = read_trace(trace, service_time)
    if requests.durations is None:
        raise ConfigError(f"{trace} has no duration_s. Give one for all with --service-time S.")

    results = {}
    for name, config in configs.items():
        simulation = Simulation(config, startup, Nodes(nodes, config, head) if nodes else None)
        results[name] = simulation.run(requests.arrivals, requests.durations, tail)
    reports = [_report(name, result) for name, result in results.items()]
    if as_json:
        print(json.dumps(reports[0] | ({"compared": reports[1:]} if compare else {})))
    else:
        span = f"{len(requests.arrivals):,} requests over {requests.arrivals[-1]:,.1f} s"
        print(f"{span}; a replica starts in {startup:g} s\n\n{_table(reports)}")
        for name, result in results.items() if events else ():
            print(f"\n{name}")
            for (when, count), reason in zip(result.timeline, result.reasons, strict=True):
                print(f"{when:10.2f} s  → {count}: {reason}")
    if plot:
        plot_simulation(requests.arrivals, requests.durations, results, plot)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"--compare {text!r}: {error}.") from None


def _options(pairs: list[str], flag: str) -> dict[str, Any]:
    """Options by dotted path. One that belongs in a group may be given without the group."""
    from miniserve.config import ActorOptions, AutoscalingConfig, DeploymentConfig
    from miniserve.config.base import Options
    from miniserve.config.suggestions import name_hint

    groups: dict[str, type[Options]] = {
        "autoscaling_config.": AutoscalingConfig,
        "ray_actor_options.": ActorOptions,
        "": DeploymentConfig,
    }
    paths = {
        key: prefix + key
        for prefix, group in groups.items()
        for key in (*group.model_fields, *group.renamed, *group.unsupported)
    }
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ConfigError(f"{flag} takes KEY=VALUE, such as max_replicas=8, got {pair!r}.")
        first, dot, rest = key.partition(".")
        if first not in paths:
            raise ConfigError(f"{flag}: unknown option {first!r}. {name_hint(first, paths)}")
        try:
            value = json.loads("null" if text == "None" else text)
        except (ValueError, RecursionError):
            value = text
        path = paths[first] + dot + rest
        if f"{path}." in groups and isinstance(value, dict):
            options |= {f"{path}.{inner}": item for inner, item in value.items()}
        else:
            options[path] = value
    return options


def _config(base: dict[str, Any], over: dict[str, Any], subject: str) -> "DeploymentConfig":
    from miniserve.config import DeploymentConfig

    # A compared fixed count replaces the autoscaling under it, and the other way round.
    if over.get("num_replicas", "auto") != "auto":
        base = {path: value for path, value in base.items() if not path.startswith("autoscaling")}
    elif any(path.startswith("autoscaling") for path in over):
        base = {path: value for path, value in base.items() if path != "num_replicas"}
    values: dict[str, Any] = {}
    for path, value in (base | over).items():
        *outer, key = path.split(".")
        group = values
        for name in outer:
            if not isinstance(group := group.setdefault(name, {}), dict):
                raise ConfigError(f"{subject}: {name} is given both whole and in parts.")
        group[key] = value
    if values.get("num_replicas") in (None, "auto"):
        scaling = values.get("autoscaling_config") or {}
        if isinstance(scaling, dict):
            bounds = {"min_replicas": 1, "max_replicas": _DEFAULT_MAX_REPLICAS}
            values["autoscaling_config"] = bounds | scaling
    return DeploymentConfig.parse(values, subject)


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
