"""Prints what a command such as `deploy` or `scale` changes, and follows its rollout to the end."""

import contextlib
import time
from collections.abc import Iterator

from miniserve.cli.output.console import app_url, say, say_with_time, show_event, warn
from miniserve.instance.client import Client, Json
from miniserve.instance.deploy_result import Action, DeployResult
from miniserve.instance.waiting import (
    AppCondition,
    describe_canary,
    is_canary_holding,
    is_watched,
    wait_for_deploy,
    wait_for_verdict,
)

_VERB_BY_ACTION: dict[Action, str] = {
    "add": "start",
    "remove": "remove",
    "restart": "restart",
    "update": "update in place",
}


def show_changes(result: DeployResult, *, is_dry_run: bool = False) -> None:
    warn(*result["warnings"])
    will = "would" if is_dry_run else "will"
    for name, app in result["applications"].items():
        if app.get("continues_canary"):
            say(f"{name}: version {app['version']} is already deployed, and its canary goes on.")
        elif not app["changes"]:
            say(
                f"{name}: nothing changed, so it stays at version {app['version']}. For changed "
                f"weights or libraries, run `miniserve restart {name}`."
            )
        for change in app["changes"]:
            line = f"{name}: {will} {_VERB_BY_ACTION[change['action']]} {change['deployment']}"
            if change["detail"]:
                line += f" ({change['detail']})"
            say(line)
    for name in result["removed"]:
        say(f"{name}: {will} be deleted")
    if result["http_options"]:
        say(f"http_options: {will} update in place ({', '.join(result['http_options'])})")


def show_rollout(client: Client, result: DeployResult, *, no_wait: bool) -> None:
    """Print the changes and then, unless `no_wait`, the rollout's progress and its outcome.

    Raises DeployFailedError if the rollout fails.
    """
    show_changes(result)
    if not no_wait:
        follow_rollout(client, result)


def follow_rollout(
    client: Client, result: DeployResult, is_far_enough: AppCondition = is_canary_holding
) -> None:
    """Print a rollout's progress and its outcome. `is_far_enough` is as in `wait_for_deploy`."""
    progress = _ProgressPrinter(list(result["applications"]))
    with _noting_interrupt():
        status = wait_for_deploy(client, result, show_event, progress.on_status, is_far_enough)
    for name in result["applications"]:
        _show_outcome(client, status, name)


def follow_to_verdict(client: Client, result: DeployResult) -> None:
    """Like `follow_rollout`, but go on until the new versions cannot be rolled back any more."""
    progress = _ProgressPrinter(list(result["applications"]))
    announced: set[str] = set()

    def on_status(status: Json) -> None:
        progress.on_status(status)
        for name in result["applications"]:
            line = _describe_wait(status["applications"].get(name))
            if line and f"{name}: {line}" not in announced:
                announced.add(f"{name}: {line}")
                say(f"{name}: {line}")

    with _noting_interrupt():
        status = wait_for_verdict(client, result, show_event, on_status)
    for name in result["applications"]:
        _show_outcome(client, status, name)


def _describe_wait(app: Json | None) -> str:
    """Say what `--verify` is waiting for, if the rollout's progress does not show it."""
    if app is None:
        return ""
    if is_canary_holding(app):
        return describe_canary(app)
    if app["status"] != "DEPLOYING" and is_watched(app):
        return "waiting for the rollback window to end"
    return ""


@contextlib.contextmanager
def _noting_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("\nThe change goes on. See `miniserve status`, or `miniserve rollback`.")
        raise


class _ProgressPrinter:
    """Prints the progress of each updating deployment whenever it changes."""

    def __init__(self, app_names: list[str]) -> None:
        self._app_names = app_names
        self._last_printed: dict[str, str] = {}

    def on_status(self, status: Json) -> None:
        for app_name in self._app_names:
            app = status["applications"].get(app_name)
            if app is None:
                continue
            for deployment in app["deployments"].values():
                newest = deployment
                if app.get("canary") and deployment["canary"]:
                    newest = deployment["canary"]
                if newest["status"] == "UPDATING":
                    self._show(f"{app_name}/{deployment['name']}", newest)

    def _show(self, subject: str, deployment: Json) -> None:
        # A head of an earlier release sends no `progress`.
        progress = deployment.get("progress") or deployment["message"]
        if self._last_printed.get(subject) != progress:
            self._last_printed[subject] = progress
            say_with_time(time.time(), subject, progress)


def _show_outcome(client: Client, status: Json, name: str) -> None:
    app = status["applications"][name]
    if app["status"] == "UNHEALTHY":
        warn(f"{name} is unhealthy. {app['message']}")
    warn(*(f"{name}: {warning}" for warning in app.get("warnings", [])))
    if app.get("canary"):
        say(f"{name}: {describe_canary(app)}")
        return
    line = f"{name}: version {app['version']} is running"
    url = app_url(client, status, name)
    if url:
        line += f" at {url}"
    say(line)
    if app["watched_for_s"]:
        say(
            f"{name}: it is watched for {app['watched_for_s']:.0f} s more, and is rolled back "
            f"if {_rollback_causes(app)}."
        )


def _rollback_causes(app: Json) -> str:
    configs = [deployment["deployment_config"] for deployment in app["deployments"].values()]
    # A head of an earlier release sends no `watches_errors`, and does not look at errors.
    if app.get("watches_errors") and any(config["rollback_on_errors"] for config in configs):
        return "it fails clearly more requests than the old version, or two of its replicas fail"
    return "two of its replicas fail"
