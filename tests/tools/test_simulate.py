"""The simulator, the scenarios that the policies must pass in it, and `miniserve simulate`."""

import json
import random
from itertools import accumulate, pairwise

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from miniserve.cli.simulate import simulate
from miniserve.config import AutoscalingConfig, ClusterConfig, DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.tools.simulate.nodes import Nodes
from miniserve.tools.simulate.simulator import Simulation


def run(arrivals, durations, *, startup_s=0.01, tail_s=0, **options):
    scaling = {key: options.pop(key) for key in [*options] if key in AutoscalingConfig.model_fields}
    if scaling:
        options["autoscaling_config"] = {"min_replicas": 0, "max_replicas": 100} | scaling
    durations = durations if isinstance(durations, list) else [durations] * len(arrivals)
    return Simulation(DeploymentConfig.parse(options), startup_s).run(arrivals, durations, tail_s)


def evenly(rate, seconds, start=0):
    return [start + index / rate for index in range(round(rate * seconds))]


def at_random(rate, count):
    chance = random.Random(1)
    return [0, *accumulate(chance.expovariate(rate) for _ in range(count - 1))]


def counts(result):
    return [count for _, count in result.timeline]


def test_requests_wait_their_turn_in_one_queue():
    result = run([0, 0, 0, 0.5], [4, 1, 1, 1], num_replicas=2, max_ongoing_requests=1)
    assert result.waits == [0, 0, 1, 1.5]
    assert (result.late_fraction, result.replica_seconds, result.starts) == (0.25, 8, 2)


def test_waits_match_erlangs_formula():
    chance = random.Random(2)
    durations = [chance.expovariate(1) for _ in range(60_000)]
    result = run(at_random(2, 60_000), durations, num_replicas=3, max_ongoing_requests=1)
    # Three servers under a load of two: 4/9 wait, and 1/e of those for over a second.
    assert result.late_fraction == pytest.approx(4 / 9 / 2.71828, rel=0.1)


def test_a_full_queue_refuses():
    result = run([0] * 4, 1, max_ongoing_requests=1, max_queued_requests=2)
    assert result.waits == [0, 1, 2, None]


ONE_EACH = {"target_ongoing_requests": 1, "upscale_delay_s": 1, "min_replicas": 1}
DRAINS = ONE_EACH | {"initial_replicas": 2, "downscale_delay_s": 1, "target_ongoing_requests": 2}


def test_the_newest_drains_and_is_paid_for_until_its_work_ends():
    result = run([0, 0], [3, 10], **DRAINS)
    assert (counts(result), result.replica_seconds) == ([2, 1], 20)
    assert run([0, 0], [10, 3], **DRAINS).replica_seconds == 13


def test_an_idle_replica_goes_before_a_newer_one_with_a_long_request():
    result = run([0, 0], [0.1, 10], **DRAINS | {"downscale_delay_s": 2})
    assert (counts(result), result.replica_seconds) == ([2, 1], 10 + result.timeline[1][0])


def test_a_drain_that_outlasts_its_timeout_loses_its_requests():
    result = run([0, 0], [3, 100], graceful_shutdown_timeout_s=5, **DRAINS)
    assert result.cut_off == 1
    assert result.duration_s == result.timeline[1][0] + 5


def test_a_draining_replica_is_taken_back_before_one_is_started():
    result = run([0, 0, 5], [40, 40, 35], **DRAINS)
    assert (counts(result), result.starts, result.cut_off) == ([2, 1, 2], 2, 0)


@pytest.mark.parametrize("look_back_s", [None, 30])
@pytest.mark.parametrize("slots", [1, 5])
def test_one_request_starts_one_replica_which_stops_once(look_back_s, slots):
    knobs = {"upscale_delay_s": 1, "downscale_delay_s": 1, "look_back_period_s": look_back_s}
    result = run([0], 1, tail_s=100, max_ongoing_requests=slots, **knobs)
    assert (counts(result), result.starts) == ([1, 0], 1)
    assert 2 <= result.timeline[1][0] <= 3


@pytest.mark.parametrize("duration_s", [0, 0.001, 1, 100])
def test_adaptive_gives_one_request_one_replica_for_under_half_a_minute(duration_s):
    result = run([0], duration_s, startup_s=1, tail_s=300, max_ongoing_requests=1, min_replicas=0)
    assert counts(result) == [1, 0]
    assert 10 <= result.timeline[1][0] - duration_s <= 30 + duration_s


def test_back_to_zero_and_stays():
    durations = [(0.01, 0.5, 3)[index % 3] for index in range(200)]
    result = run(evenly(50, 4), durations, tail_s=30, downscale_delay_s=2, max_queued_requests=20)
    assert None in result.waits
    assert result.timeline[-1][1] == 0
    assert result.timeline[-1][0] < result.duration_s - 27


def test_waiting_requests_count():
    result = run([0, 0, 0], 20, max_ongoing_requests=1, max_replicas=3, **ONE_EACH)
    assert counts(result) == [1, 3]
    assert max(result.waits) < 3


def test_the_count_rises_long_before_a_blocking_call_returns():
    (_, (rose_at, count)) = run([0, 0, 0], 15, max_replicas=3, **ONE_EACH).timeline
    assert count == 3
    assert rose_at < 5


def test_a_cold_start_does_not_mistake_its_backlog_for_load():
    result = run(evenly(2, 20), 0.05, startup_s=5, max_replicas=10)
    assert (counts(result), result.starts) == ([1], 1)


@pytest.mark.parametrize("startup_s", [0.01, 0.5, 1])
def test_adaptive_meets_a_step_without_overshoot(startup_s):
    result = run(evenly(200, 30), 0.205, startup_s=startup_s, tail_s=30, min_replicas=0)
    assert min(when for when, count in result.timeline if count >= 8) + startup_s < 3
    assert max(counts(result)) == result.starts <= 14
    assert result.timeline[-1][1] == 0


def test_adaptive_goes_by_age_while_no_request_has_ended():
    result = run([0] * 6, 60, startup_s=1, max_ongoing_requests=1, min_replicas=0)
    assert max(result.waits) < 10
    assert max(counts(result)) <= 7


def test_adaptive_adds_a_replica_when_endless_requests_hold_the_slots():
    arrivals = sorted([*evenly(10, 120), *[30.01] * 5])
    durations = [500 if arrival == 30.01 else 0.01 for arrival in arrivals]
    assert max(run(arrivals, durations, startup_s=1, min_replicas=1).waits) < 4


@pytest.mark.parametrize("startup_s", [0.01, 1, 10])
def test_adaptive_is_lean_and_calm_under_steady_traffic(startup_s):
    result = run(at_random(10, 12_000), 2, startup_s=startup_s, min_replicas=4)
    assert result.late_fraction < 0.01
    assert result.replica_seconds < 1.55 * (12_000 * 2 / 5)
    assert len(result.timeline) < result.duration_s / 45


def test_a_longer_allowed_wait_costs_less():
    results = [run(at_random(10, 6000), 2, target_wait_s=wait_s) for wait_s in (0.05, 1, 10)]
    assert all(a.replica_seconds > b.replica_seconds for a, b in pairwise(results))
    assert all(result.late_fraction < 0.01 for result in results)


@pytest.mark.parametrize(("rate", "seconds"), [(20, 30), (1, 1)])
def test_adaptive_keeps_replicas_for_traffic_that_keeps_coming_back(rate, seconds):
    arrivals = [at for start in range(0, 1500, 300) for at in evenly(rate, seconds, start)]
    result = run(arrivals, 1, startup_s=10, tail_s=700, min_replicas=0)
    assert max(wait for at, wait in zip(arrivals, result.waits, strict=True) if 600 <= at < 900) < 1
    assert result.timeline[-1][1] == 0


def test_adaptive_starts_nothing_for_a_burst_that_has_passed():
    arrivals = [*evenly(30, 5), *evenly(8, 30, start=5), *evenly(16, 10, start=35)]
    assert counts(run(arrivals, 0.5, startup_s=1, min_replicas=1))[-3:] == [4, 1, 2]


def test_a_long_silence_is_skipped_and_still_paid_for():
    result = run([0, 1e8], 1, min_replicas=1)
    assert result.replica_seconds == pytest.approx(1e8 + 1)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.just(0) | st.floats(0, 8), st.floats(0, 15)), min_size=1, max_size=40),
    st.sampled_from([{}, {"upscale_delay_s": 0, "downscale_delay_s": 0}, {"downscale_delay_s": 2}]),
    st.floats(0, 5),
    st.integers(1, 5),
)
def test_every_request_is_served_and_rises_need_one_in_flight(requests, knobs, startup_s, slots):
    gaps, durations = map(list, zip(*requests, strict=True))
    arrivals = [0, *accumulate(gaps[1:])]
    options = {"max_replicas": 6, "max_ongoing_requests": slots, **knobs}
    result = run(arrivals, durations, startup_s=startup_s, tail_s=700, **options)
    spans = [(a, a + w + d) for a, w, d in zip(arrivals, result.waits, durations, strict=True)]
    for (_, before), (when, count) in pairwise(result.timeline):
        assert count <= before or any(begin <= when <= end + 1e-9 for begin, end in spans)
    assert max(counts(result)) <= 6
    assert counts(result)[-1] == 0
    assert result.replica_seconds >= sum(durations) / slots - 1e-6


@pytest.fixture
def command(tmp_path):
    """Runs `simulate` on a minute of ten requests a second."""
    app = typer.Typer()
    app.command()(simulate)
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join(["timestamp", *map(str, evenly(10, 60, start=1000))]))

    def invoke(*arguments, service_time=("--service-time", "1")):
        words = [str(trace), *service_time, *map(str, arguments)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke


def test_json_reports_cost_waits_and_the_timeline(command):
    report = command("--set", "num_replicas=3", "--json")
    expected = {"requests": 600, "late_fraction": 0, "replica_seconds": 182.7, "starts": 3}
    assert report | expected | {"timeline": [[0, 3]]} == report


def test_settings_are_compared_side_by_side_over_the_shared_ones(command):
    shared = ["--set", "max_replicas=4", "--set", "max_ongoing_requests=10"]
    rows = ["--compare", "num_replicas=2", "--compare", "upscale_delay_s=1 min_replicas=0"]
    names = [
        "adaptive 1 to 4 max_ongoing_requests=10",
        "fixed 2 max_ongoing_requests=10",
        "target 0 to 4 max_ongoing_requests=10 upscale_delay_s=1",
    ]
    assert [line.rsplit("  ", 1)[1] for line in command(*shared, *rows).splitlines()[3:]] == names
    report = command(*shared, *rows, "--json")
    assert [row["peak_replicas"] for row in report["compared"]] == [2, 4]


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, [30, 0.1, 30]),
        ({"keep_warm_s": 5000}, [30, 0.1, 0.1]),
        ({"warm_start": "off"}, [30] * 3),
    ],
)
def test_a_replica_starts_warm_until_its_template_is_dropped(options, waits):
    config = DeploymentConfig.parse({"autoscaling_config": {"min_replicas": 0}, **options})
    result = Simulation(config, 30, warm_startup_s=0.1).run([0, 800, 4000], [1, 1, 1])
    assert result.waits == pytest.approx(waits)


def test_a_deployment_that_wakes_quickly_scales_to_zero_sooner(command):
    flags = "--set", "min_replicas=0", "--startup", 30, "--tail", 1000, "--json"
    cold_at, _ = command(*flags)["timeline"][-1]
    warm_at, count = command(*flags, "--warm-startup", 0.1)["timeline"][-1]
    assert count == 0
    assert warm_at < 100 < 200 < cold_at


def test_the_command_models_batches(command):
    flags = ["--set", "num_replicas=1", "--json"]
    batches = ["--batch-size", 32, "--batch-overhead", 0.5]
    report = command(*flags, *batches, service_time=("--service-time", "0.01"))
    # A batch of the 5.6 calls that arrive during the previous one takes 0.556 s.
    assert report["wait_s"]["max"] == pytest.approx(0.556, abs=0.02)


def test_the_command_models_clients_that_give_up(command):
    report = command("--set", "num_replicas=1", "--timeout", 3, "--json")
    answered = report["requests"] - report["refused"] - report["abandoned"]
    assert report["refused"] > report["abandoned"] > 0
    assert answered >= 0.9 * 5 * 60


def test_the_command_reads_priorities_from_the_trace(command, tmp_path):
    rows = [f"{index / 10},{'low' if index % 5 else 'High'}" for index in range(600)]
    (tmp_path / "trace.csv").write_text("\n".join(["timestamp,priority", *rows]))
    waits = command("--set", "num_replicas=1", "--json")["priorities"]
    assert waits["high"]["wait_s"]["max"] <= 1 < 30 < waits["low"]["wait_s"]["max"]
    assert "p99 high" in command("--set", "num_replicas=1")


def test_a_priority_column_with_other_values_is_read_with_a_warning(command, tmp_path, caplog):
    (tmp_path / "trace.csv").write_text("timestamp,priority\n0,urgent\n1,2\n2,\n")
    assert command("--json")["requests"] == 3
    (warning,) = caplog.messages
    assert "trace.csv:2: priority 'urgent' is not high, normal or low" in warning


@pytest.mark.parametrize(
    "setting",
    [
        "max_replicas=2",
        "autoscaling_config.max_replicas=2",
        'autoscaling_config={"max_replicas":2}',
    ],
)
def test_an_option_is_found_with_or_without_its_group(command, setting):
    output = command("--set", setting, "--events")
    assert "adaptive 1 to 2" in output
    assert "→ 2: " in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "max_replica=3"], "Did you mean 'max_replicas'"),
        (["--set", "max_replicas"], "takes KEY=VALUE"),
        (["--set", "max_replicas=many"], "max_replicas should be a valid integer.*'many'"),
        (["--set", "upscale_delay_s=NaN"], "upscale_delay_s should be a finite number"),
        (["--set", "num_replicas=2", "--set", "max_replicas=3"], "fixes the count"),
        (["--set", "target_wait_s=1", "--compare", "upscale_delay_s=1"], "Remove one of them"),
        (["--compare", "name='open"], "No closing quotation"),
        (["--resources", "{}"], "goes with --cluster"),
        (["--batch-overhead", "1"], "go with --batch-size"),
        (["--set", "num_replicas=1", "--service-time", "80000"], "at most 14 can be simulated"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(command, arguments, message):
    with pytest.raises(ConfigError, match=message):
        command(*arguments)


def test_a_trace_without_durations_asks_for_a_service_time(command):
    with pytest.raises(ConfigError, match="--service-time"):
        command(service_time=())


@pytest.fixture
def cluster(tmp_path):
    path = tmp_path / "cluster.yaml"
    kinds = "node_types: {small: {resources: {CPU: 2}, max_nodes: 2}}"
    path.write_text(f"boot_s: 20\nidle_timeout_s: 10\n{kinds}\n")
    return "--cluster", path, "--startup", 1


def test_a_replica_waits_for_its_node_which_goes_when_idle(command, cluster):
    options = ["--set", "min_replicas=0", "--set", "max_replicas=4", "--tail", 200, "--json"]
    report = command(*cluster, *options)
    assert 20 + 1 <= report["wait_s"]["max"] < 23
    nodes = report["node_timeline"]
    assert ([count for _, count in nodes][:2], report["node_launches"]) == ([1, 2], 2)
    assert nodes[-1] == [pytest.approx(report["timeline"][-1][0] + 10, abs=1), 0]
    assert report["node_seconds"] == sum(n * (end - at) for (at, n), (end, _) in pairwise(nodes))


def test_replicas_beyond_max_nodes_never_start(command, cluster):
    report = command(*cluster, "--set", "num_replicas=9", "--resources", '{"CPU": 1}', "--json")
    assert (report["starts"], report["node_timeline"]) == (5, [[0, 2]])


def test_a_replica_that_fits_no_node_type_is_refused(command, cluster):
    with pytest.raises(ConfigError, match="fits no node type: it needs 1 GPU"):
        command(*cluster, "--set", "num_gpus=1")


def test_a_node_is_launched_for_a_replica_that_fits_it_after_rounding():
    node_types = {"small": {"resources": {"CPU": 1}, "max_nodes": 1}}
    config = DeploymentConfig.parse({"ray_actor_options": {"num_cpus": 1.0000001}})
    nodes = Nodes(ClusterConfig.parse({"node_types": node_types}), config, head={})
    nodes.prepare(replicas=1)
    assert nodes.reserve() is not None


def test_the_plot_shows_every_setting(command, cluster, tmp_path):
    pytest.importorskip("matplotlib")
    command(*cluster, "--compare", "num_replicas=3", "--plot", tmp_path / "run.svg")
    drawn = (tmp_path / "run.svg").read_text()
    assert all(text in drawn for text in ("adaptive 1 to 100", "fixed 3", "nodes", "longest wait"))
