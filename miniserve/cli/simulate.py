"""`miniserve simulate`: the command line of the simulator in `tools/simulate/`."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, BadParameter, Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.measuring_flags import TimeUnit, fraction, positive
from miniserve.cli.output.console import warn
from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.cli.output.simulation_report import Report
    from miniserve.config import DeploymentConfig
    from miniserve.tools.simulate.batching import Batching
    from miniserve.tools.simulate.result import Result
    from miniserve.tools.simulate.scenario import Scenario
    from miniserve.tools.simulate.tuning.goal import Goal
    from miniserve.tools.trace.selection import BatchFit, Selection

_MAX_SECONDS = 24 * 60 * 60


class _Output(NamedTuple):
    as_json: bool
    events: bool
    plot: Path | None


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
    app: Annotated[str | None, Option(metavar="NAME", help="Only this one of a log.")] = None,
    deployment: Annotated[
        str | None, Option(metavar="NAME", help="Only the calls to this one in a log.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Search for the cheapest settings that meet a goal.")
    ] = False,
    max_late: Annotated[
        float | None,
        Option(metavar="FRACTION", help="A goal: the most that may be late.", callback=fraction),
    ] = None,
    max_p99: Annotated[
        float | None, Option(metavar="S", help="A goal: the p99 latency.", callback=positive)
    ] = None,
    late_after: Annotated[
        float | None,
        Option(metavar="S", help="A longer wait is late (target_wait_s, or 1).", callback=positive),
    ] = None,
    stats: Annotated[
        list[str] | None,
        Option(
            "--stat", metavar="NAME=FIGURE", help="A policy's metric: running, queued, in_flight."
        ),
    ] = None,
    time_unit: TimeUnit = None,
    startup: Annotated[float, _seconds_option("How long a replica takes to start.")] = 10,
    warm_startup: Annotated[
        float | None, _seconds_option("The same from a template, which stays for keep_warm_s.")
    ] = None,
    service_time: Annotated[
        str | None,
        Option(metavar="S", help="For requests without a duration, or a formula over columns."),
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
    from miniserve.config import ClusterConfig
    from miniserve.config.yaml_file import read_options
    from miniserve.tools.plot import check
    from miniserve.tools.simulate.scenario import Scenario
    from miniserve.tools.simulate.timeline_plot import plot_simulation
    from miniserve.tools.simulate.tuning.goal import Goal
    from miniserve.tools.trace import read_trace
    from miniserve.tools.trace.formula import parse_service_time
    from miniserve.tools.trace.selection import Selection

    if plot:
        check(plot)
    if resources and not cluster:
        raise ConfigError("--resources goes with --cluster.")
    if tune == (max_late is None and max_p99 is None):
        raise ConfigError("--tune and a goal go together: --max-late FRACTION or --max-p99 S.")
    if batch_size is None and (batch_overhead is not None or batch_wait is not None):
        raise ConfigError("--batch-overhead and --batch-wait go with --batch-size.")
    configs = read_configs(settings or [], compare or [])
    cluster_config = None
    if cluster:
        cluster_config = read_options(cluster, ClusterConfig)
    head_resources = flags.parse_resources(resources)
    formula = None
    if service_time is not None:
        formula = parse_service_time(service_time)

    selection = Selection(app, deployment)
    requests = read_trace(trace, formula, time_unit=time_unit, selection=selection)
    if requests.durations is None:
        raise ConfigError(f"{trace} has no duration_s. Give one for all with --service-time S.")
    _check_one_app(selection, is_required=tune)
    configs = [_with_logged_slots(config, selection) for config in configs]
    logged_batches = None
    if service_time is None:
        logged_batches = selection.fit_batches()
    batching = _choose_batching(batch_size, batch_overhead, batch_wait, logged_batches)
    durations = requests.durations
    if batching and logged_batches:
        durations = [logged_batches.per_request_s] * len(durations)

    scenario = Scenario(
        arrivals=requests.arrivals,
        durations=durations,
        priorities=requests.priorities,
        startup_s=startup,
        warm_startup_s=warm_startup,
        batching=batching,
        timeout_s=timeout,
        tail_s=tail,
        late_s=late_after,
        stats=_parse_stats(stats or []),
        cluster=cluster_config,
        head_resources=head_resources,
    )
    sys.path.insert(0, os.getcwd())  # For a policy's module.
    output = _Output(as_json, events, plot)
    if tune:
        _tune(scenario, configs, Goal(max_late, max_p99), selection.deployment, output)
        return
    results = _run_and_report(scenario, configs, output)
    if plot:
        plot_simulation(scenario.arrivals, scenario.durations, results, plot)


def _parse_stats(pairs: list[str]) -> dict[str, str]:
    from miniserve.tools.simulate.user_policy import FIGURES

    stats = {}
    for pair in pairs:
        name, _, figure = pair.partition("=")
        if figure not in FIGURES:
            raise ConfigError(f"--stat takes NAME= and one of {', '.join(FIGURES)}, got {pair!r}.")
        stats[name] = figure
    return stats


def _check_one_app(selection: "Selection", is_required: bool) -> None:
    if len(selection.apps) < 2:
        return
    listed = ", ".join(f"{name} ({count:,})" for name, count in selection.apps.most_common(10))
    message = f"the trace has requests to several applications: {listed}. Choose one with --app."
    if is_required:
        raise ConfigError(message)
    warn(f"{message} They are simulated as if one deployment served them all.")


def _with_logged_slots(config: "DeploymentConfig", selection: "Selection") -> "DeploymentConfig":
    """A log's durations were measured under its `max_ongoing_requests`, so that is the default."""
    is_known = selection.slots and len(selection.apps) == 1
    if not is_known or "max_ongoing_requests" in config.model_fields_set:
        return config
    return config.with_overrides({"max_ongoing_requests": selection.slots})


def _choose_batching(
    size: int | None, overhead_s: float | None, wait_s: float | None, logged: "BatchFit | None"
) -> "Batching | None":
    from miniserve.tools.simulate.batching import Batching

    if size is None and logged:
        warn(
            f"the log has batches of up to {logged.largest}, which took {logged.overhead_s:.3g} s "
            f"and {logged.per_request_s:.3g} s a request. To simulate them, give --batch-size."
        )
    if size is None:
        return None
    if overhead_s is None and logged:
        overhead_s = logged.overhead_s
    return Batching(size, overhead_s or 0, Batching.wait_s if wait_s is None else wait_s)


def _run_and_report(
    scenario: "Scenario",
    configs: list["DeploymentConfig"],
    output: _Output,
    tuning: "Report | None" = None,
) -> dict[str, "Result"]:
    """Print a row for each config, and return the results by their labels."""
    from miniserve.cli.output import simulation_report

    by_label = {simulation_report.describe_config(config): config for config in configs}
    results = {label: scenario.run(config) for label, config in by_label.items()}
    reports = [
        simulation_report.make_report(label, result, scenario.priorities)
        for label, result in results.items()
    ]
    if output.as_json:
        document = reports[0]
        if len(configs) > 1:
            document["compared"] = reports[1:]
        if tuning:
            document["tuning"] = tuning
        print(json.dumps(document))
        return results

    span = f"{len(scenario.arrivals):,} requests over {scenario.arrivals[-1]:,.1f} s"
    print(f"{span}; a replica starts in {scenario.startup_s:g} s\n")
    print(simulation_report.format_table(reports))
    if output.events:
        for label, result in results.items():
            print(f"\n{simulation_report.format_scalings(label, result)}")
    return results


def _tune(
    scenario: "Scenario",
    configs: list["DeploymentConfig"],
    goal: "Goal",
    deployment: str | None,
    output: _Output,
) -> None:
    """The first config limits the search. The others are only compared with the winner."""
    from miniserve.cli.output import tuning_report
    from miniserve.tools.simulate.tuning.cost_plot import plot_costs
    from miniserve.tools.simulate.tuning.search import Tuner

    tuner = Tuner.within(configs[0], scenario, goal)
    outcome = tuner.tune(partial(tuning_report.show_progress, tuner))
    report = tuning_report.make_report(tuner, outcome, deployment)
    winner = tuner.config_for(outcome.winner.settings)
    _run_and_report(tuner.scenario, [winner, *configs[1:]], output, report)
    if output.plot:
        plot_costs(tuner, outcome, output.plot)
    if not outcome.winner.meets_goal:
        raise MiniserveError(tuning_report.explain_failure(tuner, outcome))
    if not output.as_json:
        print(f"\n{tuning_report.describe_check(tuner, outcome)}\n\n{report['yaml']}", end="")
