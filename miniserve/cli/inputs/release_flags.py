"""The flags of `deploy` that say how a new version is tried, and functions that check them."""

import math
from typing import Annotated

from typer import Option

from miniserve.exceptions import ConfigError
from miniserve.instance.client import Json

DEFAULT_CHECK_TIMEOUT_S = 300

_PANEL = "Trying the new version"
_FLAG_BY_CANARY_OPTION = {"steps": "--canary", "step_duration_s": "--step-duration"}

Canary = Annotated[
    str | None,
    Option(
        "--canary",
        metavar="PERCENT,...",
        help="Send it this share of requests until `promote`. Several shares are timed steps.",
        rich_help_panel=_PANEL,
    ),
]
StepDuration = Annotated[
    float | None,
    Option(
        "--step-duration",
        metavar="SECONDS",
        help="How long each step of the canary lasts (default for several steps: 60).",
        rich_help_panel=_PANEL,
    ),
]
Check = Annotated[
    str | None,
    Option(
        "--check",
        metavar="COMMAND",
        help="Run this against $MINISERVE_PREVIEW_URL first, and go on only if it exits with 0.",
        rich_help_panel=_PANEL,
    ),
]
CheckTimeout = Annotated[
    float | None,
    Option(
        "--check-timeout",
        metavar="SECONDS",
        help=f"How long the check may run (default: {DEFAULT_CHECK_TIMEOUT_S}).",
        rich_help_panel=_PANEL,
    ),
]
Verify = Annotated[
    bool,
    Option("--verify", help="Wait until its rollback window has ended.", rich_help_panel=_PANEL),
]
Message = Annotated[
    str | None, Option("--message", "-m", metavar="TEXT", help="A note for the history.")
]


def read_canary(percentages: str | None, step_duration_s: float | None) -> Json | None:
    """Return the `canary` options that the two flags give, or None if neither was given."""
    if percentages is None:
        if step_duration_s is not None:
            raise ConfigError("--step-duration needs --canary, such as --canary 5,25,50.")
        return None
    from miniserve.config import CanaryConfig

    try:
        steps = [float(step.strip().removesuffix("%")) for step in percentages.split(",")]
    except ValueError:
        raise ConfigError(
            f"--canary should be a percentage, or several such as 5,25,50, got {percentages!r}."
        ) from None
    try:
        canary = CanaryConfig.parse({"steps": steps, "step_duration_s": step_duration_s})
    except ConfigError as error:
        problem = error.problems[0]
        option = str(problem.path[0])
        cause = str(problem).removeprefix(option)
        raise ConfigError(_FLAG_BY_CANARY_OPTION[option] + cause) from None
    return canary.model_dump(mode="json")


def read_check_timeout(command: str | None, timeout_s: float | None) -> float:
    """Check the two flags of a check, and return how long its command may run."""
    if command is not None and not command.strip():
        # The shell exits with 0 for an empty command, so an unset variable would pass the check.
        raise ConfigError("--check should be a command, but it is empty.")
    if timeout_s is None:
        return DEFAULT_CHECK_TIMEOUT_S
    if command is None:
        raise ConfigError("--check-timeout needs --check COMMAND.")
    if not 0 < timeout_s < math.inf:
        raise ConfigError(f"--check-timeout should be above 0 seconds, got {timeout_s:g}.")
    return timeout_s


def read_message(message: str | None) -> str | None:
    if not message:
        return None
    from miniserve.spec import check_message

    check_message(message, "--message")
    return message
