"""The admin API's answer to a request that changes an application, such as a deploy or a scale.

The controller sends it once the change is stored, which is before the rollout has ended.
"""

from typing import Literal, NotRequired, TypedDict

Action = Literal["add", "remove", "restart", "update"]
"""What happens to a deployment. An update is made in place, and restarts nothing."""


class DeploymentChange(TypedDict):
    """What a change does to one deployment."""

    deployment: str
    action: Action
    detail: str
    """What differs, in words. It may be empty."""


class AppResult(TypedDict):
    """What a change does to one application."""

    version: str
    changes: list[DeploymentChange]
    deploy: int | None
    """The number of the deploy that is rolling out. None if there is none, or in a dry run."""
    continues_canary: NotRequired[bool]
    """Present if nothing changed, and the same spec is being tried as a canary."""


class DeployResult(TypedDict):
    """The JSON body of the response."""

    applications: dict[str, AppResult]
    removed: list[str]
    """The applications that are pruned."""
    http_options: list[str]
    """Each HTTP option that changes, in words."""
    warnings: list[str]
    added_files: NotRequired[list[str]]
    """The paths of the code that a builder has copied from the head's disk, if there is any."""
    last_event: int
    """The id of the last event before the change. The events after it describe the rollout."""
