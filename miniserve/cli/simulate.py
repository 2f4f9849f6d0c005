"""`miniserve simulate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.simulation_options import _config, _options, _split
from miniserve.cli.output.simulation_report import _describe, _report, _table
from miniserve.exceptions import ConfigError

if TYPE_CHECKING:
    pass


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
