"""Finding the cheapest settings on the first part of a trace, and checking them on the rest.

Each ladder is bisected on the first part. The rung that is found then runs on the whole trace, so
that its autoscaler meets the held-out part as it would in production. If it misses the goal there,
a higher rung is taken. The cheapest rung of any ladder wins.

The fixed counts come first, since their result sizes the other ladders. Those run in parallel.
"""

import multiprocessing
import os
import signal
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.spec import DeploymentSpec
from miniserve.tools.simulate.scenario import Scenario
from miniserve.tools.simulate.tuning import ladders
from miniserve.tools.simulate.tuning.goal import Figures, Goal
from miniserve.tools.simulate.tuning.ladders import Bounds, Ladder, Settings

MIN_REQUESTS = 10
_TUNED_SHARE = 0.7
_MAX_PROCESSES = 8
# A policy that never scales costs the same as the fixed count, but for rounding errors.
_TIED_COST = 1e-6
# Under a limit on p99, the adaptive policy tries these shares of the time that is left for waiting.
_TARGET_WAIT_SHARES = (0.25, 0.5, 1)
_MIN_TARGET_WAIT_S = 0.001


class Trial(NamedTuple):
    """One run on the part that is tuned on."""

    settings: Settings
    cost: float
    figures: Figures


class Finalist(NamedTuple):
    """A ladder's best rung, as it ran on the whole trace."""

    settings: Settings
    cost: float
    whole: Figures
    held_out: Figures
    meets_goal: bool
    was_raised: bool = False
    """True if the held-out part has helped to choose it, because a lower rung failed there."""


class Outcome(NamedTuple):
    winner: Finalist
    """If none meets the goal, the highest fixed count."""
    trials: list[Trial]


@dataclass(frozen=True)
class Tuner:
    scenario: Scenario
    """Its `late_s` must be set, so that all settings are judged alike."""
    base: DeploymentConfig
    """The options that are not tuned."""
    bounds: Bounds
    slots: int
    goal: Goal

    @classmethod
    def within(cls, config: DeploymentConfig, scenario: Scenario, goal: Goal) -> "Tuner":
        """`config` gives the bounds, the wait that is late, and the options that are not tuned."""
        scaling = config.scaling
        chosen = {"num_replicas"}
        if scaling is not None:
            chosen = scaling.model_fields_set - {"min_replicas", "max_replicas", "target_wait_s"}
        if scaling is None or chosen:
            raise ConfigError(
                f"--tune chooses {min(chosen)}, so --set cannot. "
                "Limit the search with min_replicas and max_replicas."
            )
        spec = DeploymentSpec(name="tuned", config=config)
        if scenario.batching:
            spec.largest_batch = scenario.batching.max_size
        untuned = config.model_dump(exclude={"num_replicas", "autoscaling_config"})
        return cls(
            scenario=replace(scenario, late_s=scenario.late_s or scaling.target_wait_s),
            base=DeploymentConfig.parse(untuned),
            bounds=Bounds(scaling.min_replicas, scaling.max_replicas),
            slots=spec.max_ongoing_requests,
            goal=goal,
        )

    @property
    def tuned_count(self) -> int:
        return int(_TUNED_SHARE * len(self.scenario.arrivals))

    def config_for(self, settings: Settings) -> DeploymentConfig:
        return self.base.with_overrides(settings)

    def tune(self, on_progress: Callable[[int, int, Finalist], None]) -> Outcome:
        """`on_progress` gets the ladders that are done, their total, and the best so far."""
        if len(self.scenario.arrivals) < MIN_REQUESTS:
            raise ConfigError(f"--tune needs a trace of at least {MIN_REQUESTS} requests.")
        fixed_counts = ladders.fixed_counts(self.bounds)
        winner, trials = self.climb(fixed_counts)
        if not winner.meets_goal:  # No policy can do better than the most replicas at all times.
            return Outcome(winner, trials)

        count = winner.settings["num_replicas"]
        was_count_raised = winner.was_raised
        others = list(ladders.autoscaled(self.bounds, count, self.slots, self._target_waits_s()))
        on_progress(1, 1 + len(others), winner)
        processes = min(os.cpu_count() or 1, _MAX_PROCESSES)
        with multiprocessing.Pool(processes, _prepare_process, (self,)) as pool:
            # In order, so that a tie always has the same winner.
            for done, (finalist, more_trials) in enumerate(pool.imap(_climb, others), 2):
                trials += more_trials
                if finalist.meets_goal and finalist.cost < winner.cost - _TIED_COST:
                    winner = finalist
                on_progress(done, 1 + len(others), winner)
        return Outcome(winner._replace(was_raised=winner.was_raised or was_count_raised), trials)

    def _target_waits_s(self) -> list[float]:
        assert self.scenario.late_s is not None
        if self.goal.max_p99_s is None:
            return [self.scenario.late_s]
        slack_s = self.goal.slack_s(self.scenario.durations)
        waits_s = {max(_MIN_TARGET_WAIT_S, share * slack_s) for share in _TARGET_WAIT_SHARES}
        return sorted(float(f"{wait_s:.2g}") for wait_s in waits_s)

    def climb(self, ladder: Ladder) -> tuple[Finalist, list[Trial]]:
        """Find the lowest rung that meets the goal, or else return the highest."""
        strict_goal = self.goal.with_margin(self.scenario.durations[: self.tuned_count])
        trials = []
        finalists: dict[int, Finalist] = {}

        def passes_tuned_part(rung: int) -> bool:
            result = self.scenario.run(self.config_for(ladder[rung]), self.tuned_count)
            trials.append(Trial(ladder[rung], result.cost, Figures.of(result)))
            return strict_goal.is_met(trials[-1].figures)

        def passes_check(rung: int) -> bool:
            if rung not in finalists:
                finalists[rung] = self._check(ladder[rung])
            return finalists[rung].meets_goal

        top = len(ladder) - 1
        tuned = bisect_left(range(top), True, key=passes_tuned_part)
        if passes_check(tuned) or tuned == top:
            return finalists[tuned], trials
        raised = bisect_left(range(top), True, lo=tuned + 1, key=passes_check)
        passes_check(raised)
        return finalists[raised]._replace(was_raised=True), trials

    def _check(self, settings: Settings) -> Finalist:
        result = self.scenario.run(self.config_for(settings))
        whole = Figures.of(result)
        held_out = Figures.of(result, self.tuned_count)
        meets_goal = self.goal.is_met(whole) and self.goal.is_met(held_out)
        return Finalist(settings, result.cost, whole, held_out, meets_goal)


_tuner: Tuner
"""In a process of the pool. The trace is large, so it is passed once and not with each ladder."""


def _prepare_process(tuner: Tuner) -> None:
    global _tuner
    _tuner = tuner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.


def _climb(ladder: Ladder) -> tuple[Finalist, list[Trial]]:
    return _tuner.climb(ladder)
