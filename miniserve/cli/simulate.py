"""`miniserve simulate`: the command line of the simulator in `tools/simulate/`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from miniserve.cli.inputs import flags
from miniserve.exceptions import ConfigError

_MAX_SECONDS = 24 * 60 * 60


def _check_seconds(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= _MAX_SECONDS:
        raise BadParameter(f"should be 0 to {_MAX_SECONDS} seconds, got {value:g}.")
    return value


def _seconds_option(help: str) -> object:
    return Option(metavar="S", help=help, callback=_check_seconds)


def simulate(
    trace: Annotated[Path, Argument(help="CSV, JSON Lines or an access log.")],
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="A deployment or autoscaling option. Repeatable."
        ),
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(
            metavar="'KEY=VALUE ...'",
            help="One more row, with these options over --set. Repeatable.",
        ),
    ] = None,
    startup: Annotated[float, _seconds_option("How long a replica takes to start.")] = 10,
    warm_startup: Annotated[
        float | None, _seconds_option("The same from a template, which stays for keep_warm_s.")
    ] = None,
    service_time: Annotated[
        float | None, _seconds_option("A request's duration, where the trace has none.")
    ] = None,
    timeout: Annotated[float | None, _seconds_option("Clients give up after so long.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help="Run requests in batches of up to N.")
    ] = None,
    batch_overhead: Annotated[
        float | None, _seconds_option("What a batch takes beyond its requests' durations.")
    ] = None,
    batch_wait: Annotated[
        float | None, _seconds_option("As batch_wait_timeout_s (default 0.01).")
    ] = None,
    tail: Annotated[float, _seconds_option("Go on for so long after the last answer.")] = 0,
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="Launch nodes, as `start` would.")
    ] = None,
    resources: Annotated[
        str | None,
        Option(metavar="JSON", help="What the head offers under --cluster (default nothing)."),
    ] = None,
    events: Annotated[bool, Option("--events", help="List each change with its reason.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot load, replicas and waits.")
    ] = None,
) -> None:
    """Run a trace through the autoscaler, and report its cost, waits and starts.

    With no options set, it is the adaptive policy between 1 and 100 replicas.

    Example: miniserve simulate trace.csv --startup 5 --set max_replicas=20 --compare num_replicas=8
    """
    from miniserve.cli.inputs.simulation_options import read_configs
    from miniserve.cli.output import simulation_report
    from miniserve.config import ClusterConfig
    from miniserve.config.yaml_file import read_options
    from miniserve.tools.plot import check
    from miniserve.tools.simulate.batching import Batching
    from miniserve.tools.simulate.nodes import Nodes
    from miniserve.tools.simulate.simulator import Simulation
    from miniserve.tools.simulate.timeline_plot import plot_simulation
    from miniserve.tools.trace import read_trace

    if plot:
        check(plot)
    if resources and not cluster:
        raise ConfigError("--resources goes with --cluster.")
    batching = None
    if batch_size is not None:
        if batch_wait is None:
            batch_wait = Batching.wait_s
        batching = Batching(batch_size, batch_overhead or 0, batch_wait)
    elif batch_overhead is not None or batch_wait is not None:
        raise ConfigError("--batch-overhead and --batch-wait go with --batch-size.")
    configs = {
        simulation_report.describe_config(config): config
        for config in read_configs(settings or [], compare or [])
    }
    cluster_config = None
    if cluster:
        cluster_config = read_options(cluster, ClusterConfig)
    head_resources = flags.parse_resources(resources)
    requests = read_trace(trace, service_time)
    if requests.durations is None:
        raise ConfigError(f"{trace} has no duration_s. Give one for all with --service-time S.")

    results = {}
    for label, config in configs.items():
        nodes = None
        if cluster_config:
            nodes = Nodes(cluster_config, config, head_resources)
        simulation = Simulation(
            config,
            startup,
            nodes,
            batching=batching,
            timeout_s=timeout,
            warm_startup_s=warm_startup,
        )
        results[label] = simulation.run(
            requests.arrivals, requests.durations, tail, requests.priorities
        )

    reports = [
        simulation_report.make_report(label, result, requests.priorities)
        for label, result in results.items()
    ]
    if as_json:
        document = reports[0]
        if compare:
            document["compared"] = reports[1:]
        print(json.dumps(document))
    else:
        span = f"{len(requests.arrivals):,} requests over {requests.arrivals[-1]:,.1f} s"
        print(f"{span}; a replica starts in {startup:g} s\n")
        print(simulation_report.format_table(reports))
        if events:
            for label, result in results.items():
                print(f"\n{simulation_report.format_scalings(label, result)}")
    if plot:
        plot_simulation(requests.arrivals, requests.durations, results, plot)
