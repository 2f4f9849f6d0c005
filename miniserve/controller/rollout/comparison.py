"""One deployment's old and new version in one update: their calls, and what those show.

`watch.py` decides which side a call belongs to. `policy/verdict.py` has the statistics.
"""

from typing import NamedTuple

from miniserve.controller.records import CallChunk
from miniserve.controller.rollout.recent_calls import add_calls, history_of, success_times_of
from miniserve.policy.verdict import ErrorTest, Tally, is_clearly_slower, median_interval
from miniserve.wire.messages import RevisionLoad

# A new version is not timed until it has served both this long and this many requests.
_WARM_UP_S = 3
_WARM_UP_REQUESTS = 20


class StepCounts(NamedTuple):
    """The requests of both sides in one step of a canary."""

    old: Tally
    new: Tally


class Comparison:
    """The evidence about one deployment. It is not stored, so a new controller gathers it anew."""

    def __init__(self, name: str, risk: float) -> None:
        self.name = name
        self.old = Tally()
        self.new = Tally()
        """Each side's requests since the update began."""
        self.new_calls: list[CallChunk] = []
        """The new side's recent calls, which become the baseline if it stays."""
        self.errors = ErrorTest(risk)
        self._warm_at: float | None = None
        self._old_in_step = Tally()
        self._new_in_step = Tally()

        # The open block: the requests that no test has counted yet.
        self._old_in_block = Tally()
        self._new_in_block = Tally()
        self._running_before_block = 0

    # Gathering

    def add_old(self, load: RevisionLoad) -> None:
        tally = Tally(load.requests, load.errors)
        self.old = self.old.plus(tally)
        self._old_in_step = self._old_in_step.plus(tally)
        self._old_in_block = self._old_in_block.plus(tally)

    def add_new(self, load: RevisionLoad, now: float) -> None:
        if not load.requests:
            return
        if self._warm_at is None:
            self._warm_at = now + _WARM_UP_S
        is_warm = now >= self._warm_at and self.new.requests >= _WARM_UP_REQUESTS
        add_calls(self.new_calls, load, is_timed=is_warm)
        tally = Tally(load.requests, load.errors)
        self.new = self.new.plus(tally)
        self._new_in_step = self._new_in_step.plus(tally)
        self._new_in_block = self._new_in_block.plus(tally)

    def close_canary_block(self, share: float) -> None:
        """Count the open block side by side, with the canary's share of the requests."""
        # If the old side refuses requests, the canary serves more than its share of the rest.
        served_share = self.new.requests / max(1, self.old.requests + self.new.requests)
        self.errors.add_side_by_side(
            self._old_in_block, self._new_in_block, max(share, served_share)
        )
        self._begin_block(running=0)

    def close_rollout_block(self, *, is_old_serving: bool, running: int) -> None:
        """Count the open block, unless it lacks calls of a side that serves.

        `running` is how many calls the new side holds. Those that began in this block add to its
        share, because errors often end sooner than successes.
        """
        old = self._old_in_block
        new = self._new_in_block
        if old.requests and new.requests:
            taken = new.requests + max(0, running - self._running_before_block)
            self.errors.add_side_by_side(old, new, taken / (taken + old.requests))
        elif is_old_serving and new.requests:
            return
        else:
            self.errors.add_alone(new)
        self._begin_block(running)

    def _begin_block(self, running: int) -> None:
        self._old_in_block = Tally()
        self._new_in_block = Tally()
        self._running_before_block = running

    # Findings

    def end_step(self) -> StepCounts:
        """Each side's requests since the last call."""
        counts = StepCounts(self._old_in_step, self._new_in_step)
        self._old_in_step = Tally()
        self._new_in_step = Tally()
        return counts

    def describe_excess_errors(self, baseline: list[CallChunk], running: int) -> str | None:
        """Both sides' counts, if the new version clearly fails more often."""
        test = self.errors
        if test.is_worse_side_by_side():
            return (
                f"the new version failed {describe_tally(test.new_beside)}, while the old one "
                f"failed {describe_tally(test.old_beside)} beside it."
            )
        if not test.new_alone.errors:
            return None
        history = history_of(baseline)
        if test.is_worse_than(history, running=running):
            return (
                f"the new version failed {describe_tally(test.new_alone)}, where the old one "
                f"had failed {describe_tally(history)}."
            )
        return None

    def describe_slowdown(self, baseline: list[CallChunk], ratio: float) -> str | None:
        """Both medians, if the new version's is clearly above `ratio` times the old one's."""
        old_times = success_times_of(baseline)
        new_times = success_times_of(self.new_calls)
        old_interval = median_interval(sum(old_times.counts))
        new_interval = median_interval(sum(new_times.counts))
        if old_interval is None or new_interval is None:
            return None
        _, old_high = old_interval
        new_low, _ = new_interval
        is_slower = is_clearly_slower(
            new_at_least_s=new_times.quantile(new_low) or 0,
            old_at_most_s=old_times.quantile(old_high) or 0,
            ratio=ratio,
        )
        if not is_slower:
            return None
        old_ms = 1000 * (old_times.quantile(0.5) or 0)
        new_ms = 1000 * (new_times.quantile(0.5) or 0)
        return (
            f"the new version is slower: its median service time is {new_ms:.1f} ms, and the old "
            f"one's was {old_ms:.1f} ms."
        )


def describe_tally(tally: Tally) -> str:
    return f"{tally.errors} of {tally.requests} requests"
