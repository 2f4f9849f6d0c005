"""Prints what a deploy, scale, restart or rollback changes, and follows its rollout to the end."""

import time

from miniserve.cli.output.console import app_url, say, say_with_time, show_event, warn
from miniserve.instance.client import Client, Json
from miniserve.instance.deploy_result import Action, DeployResult
from miniserve.instance.waiting import wait_for_deploy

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
        if not app["changes"]:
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
    if no_wait:
        return
    progress = _ProgressPrinter(list(result["applications"]))
    try:
        status = wait_for_deploy(client, result, show_event, progress.on_status)
    except KeyboardInterrupt:
        say("\nThe change goes on. See `miniserve status`, or `miniserve rollback`.")
        raise
    for name in result["applications"]:
        _show_outcome(client, status, name)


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
                if deployment["status"] == "UPDATING":
                    self._show(f"{app_name}/{deployment['name']}", deployment)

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
    line = f"{name}: version {app['version']} is running"
    url = app_url(client, status, name)
    if url:
        line += f" at {url}"
    say(line)
    if app["watched_for_s"]:
        say(
            f"{name}: it is watched for {app['watched_for_s']:.0f} s more, and is rolled back "
            "if two of its replicas fail."
        )
