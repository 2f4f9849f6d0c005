"""Waits for a change to take effect, by polling the instance's status and events."""

from collections.abc import Callable
from typing import NamedTuple

from miniserve.exceptions import DeployFailedError
from miniserve.instance.client import Client, Json
from miniserve.instance.deploy_result import DeployResult
from miniserve.instance.events import EventFeed

# The status is read after each event, and at this interval if no event comes.
_STATUS_INTERVAL_S = 0.25

Callback = Callable[[Json], None]


def _ignore(value: Json) -> None:
    pass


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
) -> Json:
    """Wait until a deploy's rollouts and deletions have ended, and return the status then.

    Raises DeployFailedError if any rollout failed.
    """

    def has_ended(status: Json) -> bool:
        on_status(status)
        if any(is_being_deleted(status, name) for name in result["removed"]):
            return False
        return all(rollout.has_ended for rollout in _rollouts(status, result).values())

    status = wait_for_status(client, has_ended, result["last_event"], on_event)
    failures = [
        f"application {name}: {rollout.failure}"
        for name, rollout in _rollouts(status, result).items()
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


def _rollouts(status: Json, result: DeployResult) -> dict[str, _Rollout]:
    return {
        name: _rollout(status["applications"].get(name), app_result["deploy"])
        for name, app_result in result["applications"].items()
    }


def _rollout(app: Json | None, deploy_number: int | None) -> _Rollout:
    if app is None or app["status"] == "DELETING":
        return _Rollout(has_ended=True, failure="it was deleted during the deploy.")
    is_deploying = app["status"] == "DEPLOYING"
    if deploy_number is None:
        # Nothing changed, but after a restart of the instance the replicas may still be starting.
        return _Rollout(has_ended=not is_deploying)

    history = {deploy["number"]: deploy for deploy in app["deploys"]}
    deploy = history.get(deploy_number)
    if deploy is None or deploy["outcome"] == "superseded":
        return _Rollout(has_ended=True, failure="a later deploy replaced this one.")
    if is_deploying and deploy is app["deploys"][-1]:
        return _Rollout(has_ended=False)
    if deploy["outcome"] == "succeeded":
        return _Rollout(has_ended=True)
    return _Rollout(has_ended=True, failure=deploy["message"])
