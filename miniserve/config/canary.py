"""The options under an application's `canary`."""

from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator

from miniserve.config.base import Options
from miniserve.config.fields import Float, option

_DEFAULT_STEP_DURATION_S = 60.0


def _check_steps(steps: list[float]) -> list[float]:
    if not steps:
        raise ValueError("should list at least one percentage")
    if not all(0 < step <= 100 for step in steps):
        raise ValueError("should be percentages above 0 and at most 100")
    if any(later <= earlier for earlier, later in pairwise(steps)):
        raise ValueError("should rise from each step to the next")
    return steps


class CanaryConfig(Options):
    """How an update is tried on a share of the requests before it gets them all."""

    place = "inside canary"

    steps: Annotated[list[Float], AfterValidator(_check_steps)] = option(
        ..., "The percentages of requests that go to the new version, in rising order."
    )
    step_duration_s: Float | None = option(
        None,
        "How long each step lasts. If unset, a single step lasts until `miniserve promote`, "
        "and each of several lasts 60 s.",
        gt=0,
    )

    @property
    def duration_s(self) -> float | None:
        """How long each step lasts, or None if the canary waits to be promoted."""
        if self.step_duration_s is None and len(self.steps) > 1:
            return _DEFAULT_STEP_DURATION_S
        return self.step_duration_s
