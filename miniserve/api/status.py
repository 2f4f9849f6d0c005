"""`serve.status`: a summary of the admin API's status JSON, in the types that Ray Serve returns."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from miniserve.instance.client import Client


class Status(enum.StrEnum):
    """The status of an application, a deployment, a replica or a proxy.

    Each member equals its name as a string, so `app.status == "RUNNING"` works.
    """

    DEPLOYING = "DEPLOYING"
    RUNNING = "RUNNING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    DELETING = "DELETING"
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"
    STARTING = "STARTING"
    RECOVERING = "RECOVERING"
    STOPPING = "STOPPING"
    DRAINING = "DRAINING"


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a deployment's requests or replicas, whatever its status."""

    kind: str
    """One of "failing", "shedding", "stuck", "ejected", "over memory" or "cannot be placed"."""
    message: str


@dataclass(frozen=True)
class DeploymentStatus:
    """The status of one deployment."""

    status: Status
    status_trigger: str
    """What caused the status."""
    replica_states: dict[Status, int]
    """The number of replicas in each state. A state that no replica is in is absent."""
    message: str
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class ApplicationStatus:
    """The status of one application, and of its deployments by name."""

    status: Status
    message: str
    last_deployed_time_s: float
    """A Unix time."""
    deployments: dict[str, DeploymentStatus]


@dataclass(frozen=True)
class ServeStatus:
    """The status of an instance: its proxies by node name, and its applications by name."""

    proxies: dict[str, Status] = field(default_factory=dict)
    applications: dict[str, ApplicationStatus] = field(default_factory=dict)
    target_capacity: None = None
    """Always None. The field exists because Ray Serve has it."""


def status() -> ServeStatus:
    """Return the status of every proxy and application. Both are empty if no instance is running.

    For example, `serve.status().applications["default"].status == "RUNNING"`.
    """
    client = Client.find()
    if client is None:
        return ServeStatus()
    instance = client.status()
    return ServeStatus(
        proxies={node: Status(proxy["status"]) for node, proxy in instance["proxies"].items()},
        applications={name: _parse_app(app) for name, app in instance["applications"].items()},
    )


def _parse_app(app: dict[str, Any]) -> ApplicationStatus:
    return ApplicationStatus(
        status=Status(app["status"]),
        message=app["message"],
        last_deployed_time_s=app["last_deployed_time_s"],
        deployments={
            name: _parse_deployment(deployment) for name, deployment in app["deployments"].items()
        },
    )


def _parse_deployment(deployment: dict[str, Any]) -> DeploymentStatus:
    replica_states = Counter(Status(replica["state"]) for replica in deployment["replicas"])
    return DeploymentStatus(
        status=Status(deployment["status"]),
        status_trigger=deployment["status_trigger"],
        replica_states=dict(replica_states),
        message=deployment["message"],
        problems=[Problem(one["kind"], one["message"]) for one in deployment.get("problems", [])],
    )
