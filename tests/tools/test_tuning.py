"""`simulate --tune`, on made-up traces and on a live application's access log."""

import json
import random
from itertools import accumulate

import pytest
from ruamel.yaml import YAML


def write_trace(instance, rates, apps=("shop",)):
    """A minute at each rate. Requests take a second on average."""
    chance = random.Random(3)
    gaps = [chance.expovariate(rate) for rate in rates for _ in range(round(60 * rate))]
    rows = [
        f"{time:.3f},{chance.uniform(0.5, 1.5):.3f},{chance.choice(apps)}"
        for time in accumulate(gaps)
    ]
    instance.write("trace.csv", "\n".join(["timestamp,duration_s,app", *rows]))


def simulate(instance, *arguments, code=0):
    done = instance.cli("simulate", "trace.csv", "--startup", 2, *arguments, code=code)
    return json.loads(done.stdout) if "--json" in arguments else done


def as_flags(options):
    return [f"--set={name}={json.dumps(value)}" for name, value in options.items()]


@pytest.mark.parametrize("goal", [("--max-late", 0.01), ("--max-p99", 3)])
def test_the_winner_meets_the_goal_for_less_than_any_fixed_count(instance, goal):
    def meets_goal(report):
        figure = report["late_fraction"] if goal[0] == "--max-late" else report["latency_s"]["p99"]
        return figure <= goal[1]

    write_trace(instance, [2, 2, 20, 2, 2, 2, 20, 2, 2, 20, 2])
    report = simulate(instance, "--tune", *goal, "--json", "--plot", "costs.svg")
    tuning = report.pop("tuning")
    assert meets_goal(report)
    assert tuning["held_out"]["requests"] == pytest.approx(0.3 * report["requests"], abs=1)
    assert {one["settings"].split()[0] for one in tuning["trials"]} == {
        "fixed",
        "adaptive",
        "target",
    }
    assert "replica-seconds" in (instance.folder / "costs.svg").read_text()

    pasted = as_flags(YAML().load(tuning["yaml"]))
    again = simulate(instance, *pasted, "--late-after", 1, "--json")
    assert again | {"settings": ""} == report | {"settings": ""}
    counts = [f"--compare=num_replicas={count}" for count in range(1, 9)]
    fixed = filter(meets_goal, simulate(instance, *counts, "--json")["compared"])
    assert report["replica_seconds"] < min(one["replica_seconds"] for one in fixed)


def test_a_fixed_count_wins_over_a_policy_that_never_scales(instance):
    chance = random.Random(4)  # With these arrivals, rounding errors favour the policy.
    rows = [f"{index / 8 + chance.uniform(0, 0.01):.6f},0.3" for index in range(16)]
    instance.write("trace.csv", "\n".join(["timestamp,duration_s", *rows]))
    report = simulate(
        instance, "--tune", "--max-p99", 0.45, "--set=max_ongoing_requests=1", "--json"
    )
    assert report["tuning"]["options"]["num_replicas"] == 3


def test_settings_that_fail_on_the_held_out_part_do_not_win(instance):
    write_trace(instance, [3] * 15 + [18])
    printed = simulate(instance, "--tune", "--max-late", 0.01)
    assert "Tuning: 2 of" in printed.stderr
    assert "but not on the held-out part" in printed.stdout
    held_out = simulate(instance, "--tune", "--max-late", 0.01, "--json")["tuning"]["held_out"]
    assert held_out["late_fraction"] <= 0.01


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("--tune", "--max-p99", 1), 1, "The service time alone has a p99 of 1.49"),
        (("--tune", "--max-late", 0.01, "--set", "max_replicas=2"), 1, "No settings meet the goal"),
        (
            (
                "--tune",
                "--max-late",
                0,
                "--set",
                "max_replicas=2",
                "--set",
                "max_queued_requests=1",
            ),
            1,
            "No settings",
        ),
        (("--tune",), 2, "--tune and a goal go together"),
        (("--max-p99", 1), 2, "--tune and a goal go together"),
        (("--tune", "--max-p99", 3, "--set", "num_replicas=2"), 2, "--tune chooses num_replicas"),
        (("--tune", "--max-p99", 3, "--set", "upscale_delay_s=2"), 2, "chooses upscale_delay_s"),
    ],
)
def test_a_goal_that_cannot_be_met_or_sought_says_why(instance, arguments, code, cause):
    write_trace(instance, [20])
    done = simulate(instance, *arguments, code=code)
    assert cause in done.stderr
    assert "max_ongoing_requests:" not in done.stdout


def test_several_applications_are_not_pooled_silently(instance):
    write_trace(instance, [5], apps=("shop", "search"))
    assert "Choose one with --app" in simulate(instance).stderr
    assert "Choose one with --app" in simulate(instance, "--tune", "--max-p99", 3, code=2).stderr
    assert not simulate(instance, "--app", "shop").stderr


def test_latency_is_the_wait_and_the_duration(instance):
    instance.write("trace.csv", "timestamp,duration_s\n0,2\n0,1")
    report = simulate(instance, "--set=num_replicas=1", "--set=max_ongoing_requests=1", "--json")
    assert report["latency_s"] == {"p50": 2, "p95": 3, "p99": 3, "max": 3}


APP = """
    @serve.deployment(max_ongoing_requests=1)
    async def Model():
        await asyncio.sleep(0.3)

    @serve.deployment(max_ongoing_requests=100)
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self):
            return await self.model.remote()

    app = Front.bind(Model.bind())
"""


def test_settings_from_a_live_log_can_be_pasted_and_deployed(instance):
    instance.serve(APP, "--access-log", "log.jsonl", "--access-log-inner")
    instance.cli("load", instance.url, "--rate", 8, "--requests", 16)
    arguments = ("log.jsonl", "--deployment", "Model", "--tune", "--max-p99", 0.45)
    printed = instance.cli("simulate", *arguments).stdout
    pasted = YAML().load(printed[printed.index("deployments:") :])
    applications = [{"import_path": "main:app", **pasted}]
    instance.cli("deploy", instance.write("serve.yaml", json.dumps({"applications": applications})))

    model = instance.deployment("Model")
    assert model["deployment_config"]["max_ongoing_requests"] == 1
    assert model["target_num_replicas"] >= 3  # 8 a second, for 0.3 s each.
