"""What `simulate --tune` adds to the report: its progress, its check, and YAML to paste."""

import math
import sys
from typing import Any

from miniserve.cli.output.console import say_on_stderr
from miniserve.cli.output.simulation_report import Report, describe_config
from miniserve.config import yaml_file
from miniserve.tools.simulate.tuning.goal import Figures
from miniserve.tools.simulate.tuning.search import Finalist, Outcome, Tuner

_ERASE_LINE = "\r\x1b[K"


def show_progress(tuner: Tuner, done: int, total: int, best: Finalist) -> None:
    """A terminal gets one line that changes, and a log gets a line at each step."""
    unit = "node-s" if tuner.scenario.cluster else "replica-s"
    line = f"Tuning: {done} of {total} kinds of settings tried, best {best.cost:,.0f} {unit}"
    if not sys.stderr.isatty():
        say_on_stderr(line)
    elif done < total:
        print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
    else:
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def make_report(tuner: Tuner, outcome: Outcome, deployment: str | None) -> Report:
    """The `tuning` field of `--json`."""
    winner = outcome.winner
    options = tuner.config_for(winner.settings).model_dump(mode="json")
    options["max_ongoing_requests"] = tuner.slots
    document = options
    if deployment is not None:
        document = {"deployments": [{"name": deployment, **options}]}
    return {
        "meets_goal": winner.meets_goal,
        "options": options if winner.meets_goal else None,
        "yaml": yaml_file.dump(document) if winner.meets_goal else None,
        "held_out": _as_json(winner.held_out),
        "was_raised": winner.was_raised,
        "trials": [
            {
                "settings": describe_config(tuner.config_for(trial.settings)),
                "cost": round(trial.cost, 3),
                **_as_json(trial.figures),
            }
            for trial in outcome.trials
        ],
    }


def _as_json(figures: Figures) -> dict[str, Any]:
    """JSON has no infinity."""
    return figures._asdict() | {"p99_s": figures.p99_s if math.isfinite(figures.p99_s) else None}


def describe_check(tuner: Tuner, outcome: Outcome) -> str:
    winner = outcome.winner
    text = (
        f"{len(outcome.trials)} settings were tried on the first {tuner.tuned_count:,} requests. "
        f"On the {winner.held_out.requests:,} held out, the winner has "
        f"{_in_words(winner.held_out)}."
    )
    if winner.was_raised:
        text += (
            "\nCheaper settings met the goal on the first part but not on the held-out part. "
            "So that part has helped to choose the winner: check it on another trace too."
        )
    return text


def explain_failure(tuner: Tuner, outcome: Outcome) -> str:
    closest = outcome.winner
    text = (
        f"No settings meet the goal. With {tuner.bounds.high} replicas at all times, the trace has "
        f"{_in_words(closest.whole)}, and its held-out part has {_in_words(closest.held_out)}."
    )
    if tuner.goal.max_p99_s is not None:
        durations = tuner.scenario.durations
        slack_s = min(map(tuner.goal.slack_s, (durations, durations[tuner.tuned_count :])))
        if slack_s < 0:
            p99_s = tuner.goal.max_p99_s - slack_s
            return f"{text} The service time alone has a p99 of {p99_s:.3g} s."
    return f"{text} Allow more with --set max_replicas=N, or relax the goal."


def _in_words(figures: Figures) -> str:
    if math.isinf(figures.p99_s):
        return f"{figures.late_fraction:.2%} late or unanswered"
    return f"{figures.late_fraction:.2%} late and a p99 latency of {figures.p99_s:.3g} s"
