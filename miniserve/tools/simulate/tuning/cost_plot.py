"""Draws the cost of all settings that were tried, against their lateness or their p99."""

from pathlib import Path

from miniserve.tools import plot
from miniserve.tools.simulate.tuning.goal import Figures
from miniserve.tools.simulate.tuning.search import Outcome, Trial, Tuner

# The first trials of a bisection can cost so much that they would flatten the others.
_SHOWN_COST_RATIO = 3


def plot_costs(tuner: Tuner, outcome: Outcome, path: Path) -> None:
    """All figures are those of the part that was tuned on."""
    goal = tuner.goal
    if goal.max_late is None:
        label = "p99 latency (s)"
        limit = goal.max_p99_s or 0
    else:
        label = f"requests that waited over {tuner.scenario.late_s:g} s (%)"
        limit = 100 * goal.max_late

    def lateness(figures: Figures) -> float:
        return figures.p99_s if goal.max_late is None else 100 * figures.late_fraction

    figure = plot.figure(1, label)
    (panel,) = figure.axes
    for policy in ("fixed", "adaptive", "target"):
        trials = [trial for trial in outcome.trials if _policy_of(tuner, trial) == policy]
        points = [lateness(trial.figures) for trial in trials]
        panel.scatter(points, [trial.cost for trial in trials], label=policy, alpha=0.7)
    if outcome.winner.meets_goal:
        result = tuner.scenario.run(tuner.config_for(outcome.winner.settings), tuner.tuned_count)
        point = (lateness(Figures.of(result)), result.cost)
        panel.plot(*point, "k*", markersize=16, fillstyle="none", label="winner", clip_on=False)
    panel.axvline(limit, color="C3", linestyle="--", label="goal")
    if goal.max_late is not None:  # Linear up to the goal, and logarithmic in the long tail.
        panel.set_xscale("symlog", linthresh=limit or 1)
        panel.xaxis.set_major_formatter("{x:g}")
    panel.set_xlim(left=0)
    panel.set_ylim(bottom=0)
    if outcome.winner.meets_goal:
        panel.set_ylim(top=min(panel.get_ylim()[1], _SHOWN_COST_RATIO * outcome.winner.cost))
    panel.set_ylabel("node-seconds" if tuner.scenario.cluster else "replica-seconds")
    panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False)
    plot.save(figure, path)


def _policy_of(tuner: Tuner, trial: Trial) -> str:
    scaling = tuner.config_for(trial.settings).scaling
    if scaling is None:
        return "fixed"
    return "adaptive" if scaling.is_adaptive else "target"
