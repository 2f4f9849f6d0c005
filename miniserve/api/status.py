"""`serve.status` and its types."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from miniserve.instance.client import Client


class Status(enum.StrEnum):
    """The status of an application, a deployment, a replica or a proxy. It equals its name."""

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name

    DEPLOYING = enum.auto()
    RUNNING = enum.auto()
    DEPLOY_FAILED = enum.auto()
    DELETING = enum.auto()
    UPDATING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    UPSCALING = enum.auto()
    DOWNSCALING = enum.auto()
    STARTING = enum.auto()
    RECOVERING = enum.auto()
    STOPPING = enum.auto()
    DRAINING = enum.auto()


@dataclass(frozen=True)
class DeploymentStatus:
    status: Status
    status_trigger: str
    replica_states: dict[Status, int]
    message: str


@dataclass(frozen=True)
class ApplicationStatus:
    status: Status
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatus]


@dataclass(frozen=True)
class ServeStatus:
    proxies: dict[str, Status] = field(default_factory=dict)
    applications: dict[str, ApplicationStatus] = field(default_factory=dict)
    target_capacity: None = None


def status() -> ServeStatus:
    """The state of every proxy and application. It is empty if no instance is running."""
    if not (client := Client.find()):
        return ServeStatus()
    found = client.status()
    applications = {}
    for name, app in found["applications"].items():
        deployments = {
            key: DeploymentStatus(
                Status(one["status"]),
                one["status_trigger"],
                dict(Counter(Status(replica["state"]) for replica in one["replicas"])),
                one["message"],
            )
            for key, one in app["deployments"].items()
        }
        facts = Status(app["status"]), app["message"], app["last_deployed_time_s"]
        applications[name] = ApplicationStatus(*facts, deployments)
    proxies = {node: Status(proxy["status"]) for node, proxy in found["proxies"].items()}
    return ServeStatus(proxies, applications)
