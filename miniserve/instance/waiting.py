"""Waits for a change to take effect, by polling the instance's status and events."""

import math
from collections.abc import Callable
from typing import NamedTuple

from miniserve.exceptions import DeployFailedError
from miniserve.instance.client import Client, Json
from miniserve.instance.deploy_result import DeployResult
from miniserve.instance.events import EventFeed

# The status is read after each event, and at this interval if no event comes.
_STATUS_INTERVAL_S = 0.25

_REPLACED = "a later deploy replaced this one."

Callback = Callable[[Json], None]
AppCondition = Callable[[Json], bool]
"""A question about one application's entry in the status."""


def _ignore(value: Json) -> None:
    pass


def is_canary_holding(app: Json) -> bool:
    """True if a canary serves its share, and only a promotion or a rollback will end it."""
    canary = app.get("canary")  # A head of an earlier release sends none.
    if canary is None or canary["stage"] != "serving":
        return False
    has_its_share = math.isclose(canary["percent"], canary["steps"][canary["step"]], abs_tol=1e-6)
    return canary["step_duration_s"] is None and has_its_share


def is_watched(app: Json) -> bool:
    """True while the application's version may still be rolled back automatically."""
    # A head of an earlier release sends only `watched_for_s`.
    return bool(app.get("is_watched") or app["watched_for_s"])


def describe_canary(app: Json) -> str:
    """Say what an application's canary serves, and how to end it."""
    name = app["name"]
    return (
        f"version {app['version']} is a canary with {app['canary']['percent']:g}% of the requests. "
        f"Go on with `miniserve promote {name}`, or go back with `miniserve rollback {name}`."
    )


def wait_for_status(
    client: Client, is_done: Callable[[Json], bool], after: int = 0, on_event: Callback = _ignore
) -> Json:
    """Return the first status that satisfies `is_done`.

    Meanwhile `on_event` receives each event that follows the id `after`.
    """
    feed = EventFeed(client, after)

    def forward_events(wait_s: float) -> None:
        for event in feed.poll(wait_s):
            on_event(event)

    forward_events(wait_s=0)
    while True:
        status = client.status()
        if is_done(status):
            forward_events(wait_s=0)  # Those that led to this status.
            return status
        forward_events(_STATUS_INTERVAL_S)


def wait_for_deploy(
    client: Client,
    result: DeployResult,
    on_event: Callback = _ignore,
    on_status: Callback = _ignore,
    is_far_enough: AppCondition = is_canary_holding,
) -> Json:
    """Wait until a deploy's rollouts and deletions have ended, and return the status then.

    A rollout is not waited for any longer while its application satisfies `is_far_enough`.
    Raises DeployFailedError if any rollout failed.
    """

    def rollouts(status: Json) -> dict[str, _Rollout]:
        apps = status["applications"]
        return {
            name: _rollout(apps.get(name), app_result["deploy"], is_far_enough)
            for name, app_result in result["applications"].items()
        }

    return _wait_for_rollouts(client, result, rollouts, on_event, on_status)


def wait_for_verdict(
    client: Client, result: DeployResult, on_event: Callback, on_status: Callback
) -> Json:
    """Like `wait_for_deploy`, but also wait out each canary and each rollback window."""
    numbers = {name: app_result["deploy"] for name, app_result in result["applications"].items()}
    verdicts = {name: _Rollout(has_ended=False) for name in numbers}

    def rollouts(status: Json) -> dict[str, _Rollout]:
        for name, verdict in verdicts.items():
            if verdict.has_ended:
                continue  # A later deploy does not change it.
            app = status["applications"].get(name)
            if app and numbers[name] is None and is_watched(app):
                # Nothing changed, but an earlier deploy of the same spec has no verdict yet.
                numbers[name] = _last_successful_deploy(app)
            verdicts[name] = _verdict(app, numbers[name])
        return verdicts

    return _wait_for_rollouts(client, result, rollouts, on_event, on_status)


def _wait_for_rollouts(
    client: Client,
    result: DeployResult,
    rollouts: Callable[[Json], dict[str, "_Rollout"]],
    on_event: Callback,
    on_status: Callback,
) -> Json:
    """`rollouts` says how far each application has come in a status."""

    def has_ended(status: Json) -> bool:
        on_status(status)
        if any(is_being_deleted(status, name) for name in result["removed"]):
            return False
        return all(rollout.has_ended for rollout in rollouts(status).values())

    status = wait_for_status(client, has_ended, result["last_event"], on_event)
    failures = [
        f"application {name}: {rollout.failure}"
        for name, rollout in rollouts(status).items()
        if rollout.failure
    ]
    if failures:
        raise DeployFailedError("\n".join(failures))
    return status


def is_being_deleted(status: Json, app_name: str) -> bool:
    app = status["applications"].get(app_name)
    return app is not None and app["status"] == "DELETING"


class _Rollout(NamedTuple):
    """How far one application has come with a deploy."""

    has_ended: bool
    failure: str = ""


def _last_successful_deploy(app: Json) -> int | None:
    numbers = [deploy["number"] for deploy in app["deploys"] if deploy["outcome"] == "succeeded"]
    return max(numbers, default=None)


def _verdict(app: Json | None, deploy_number: int | None) -> _Rollout:
    """Like `_rollout`, but a rollout that has succeeded ends only with its rollback window."""
    rollout = _rollout(app, deploy_number, is_far_enough=lambda app: False)
    if app is None or deploy_number is None or rollout.failure or not rollout.has_ended:
        return rollout
    versions_since = {
        deploy["version"]
        for deploy in app["deploys"]
        if deploy["number"] >= deploy_number and deploy["outcome"] in ("deploying", "succeeded")
    }
    if len(versions_since) > 1:
        return _Rollout(has_ended=True, failure=_REPLACED)
    return _Rollout(has_ended=not is_watched(app))


def _rollout(app: Json | None, deploy_number: int | None, is_far_enough: AppCondition) -> _Rollout:
    if app is None or app["status"] == "DELETING":
        return _Rollout(has_ended=True, failure="it was deleted during the deploy.")
    is_deploying = app["status"] == "DEPLOYING"
    if deploy_number is None:
        # Nothing changed, but after a restart of the instance the replicas may still be starting.
        return _Rollout(has_ended=not is_deploying)

    history = {deploy["number"]: deploy for deploy in app["deploys"]}
    deploy = history.get(deploy_number)
    if deploy is not None and deploy.get("rolled_back_by"):
        return _Rollout(has_ended=True, failure="it was rolled back by hand.")
    if deploy is None or deploy["outcome"] == "superseded":
        return _Rollout(has_ended=True, failure=_REPLACED)
    if is_deploying and deploy is app["deploys"][-1]:
        return _Rollout(has_ended=deploy["outcome"] == "deploying" and is_far_enough(app))
    if deploy["outcome"] == "succeeded":
        return _Rollout(has_ended=True)
    return _Rollout(has_ended=True, failure=deploy["message"] or "it was rolled back.")
