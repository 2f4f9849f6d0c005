"""The types of a status and of a config, under the names that they have in `ray.serve.schema`.

`serve.status()` returns a `ServeStatus`. The admin API's status JSON has more, and parses as
`ServeInstanceDetails(**response.json())`. A config file parses as a `ServeDeploySchema`.

Each member of an enum equals its name as a string, so `app.status == "RUNNING"` works.
"""

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pydantic

from miniserve._context import ReplicaRank
from miniserve._unsupported import missing_name_error
from miniserve.config import (
    ActorOptions,
    ApplicationConfig,
    DeploymentConfig,
    HTTPOptions,
    LoggingConfig,
    ServeConfig,
)
from miniserve.config import gRPCOptions as gRPCOptionsSchema

__all__ = [
    "ApplicationDetails",
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentDetails",
    "DeploymentSchema",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "DeploymentStatusTrigger",
    "EncodingType",
    "HTTPOptionsSchema",
    "LoggingConfig",
    "Problem",
    "ProxyDetails",
    "ProxyStatus",
    "RayActorOptionsSchema",
    "ReplicaDetails",
    "ReplicaRank",
    "ReplicaState",
    "ServeApplicationSchema",
    "ServeDeploySchema",
    "ServeInstanceDetails",
    "ServeStatus",
    "gRPCOptionsSchema",
]


# Configs.

ServeDeploySchema = ServeConfig
ServeApplicationSchema = ApplicationConfig
DeploymentSchema = DeploymentConfig
RayActorOptionsSchema = ActorOptions
HTTPOptionsSchema = HTTPOptions


class EncodingType(enum.StrEnum):
    """The values of `LoggingConfig.encoding`."""

    TEXT = "TEXT"
    JSON = "JSON"


# States. A few exist only so that a Ray Serve program can name them.


class ApplicationStatus(enum.StrEnum):
    NOT_STARTED = "NOT_STARTED"
    DEPLOYING = "DEPLOYING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"
    DELETING = "DELETING"


class DeploymentStatus(enum.StrEnum):
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"


class DeploymentStatusTrigger(enum.StrEnum):
    """What caused a deployment's status."""

    UNSPECIFIED = "UNSPECIFIED"
    CONFIG_UPDATE_STARTED = "CONFIG_UPDATE_STARTED"
    CONFIG_UPDATE_COMPLETED = "CONFIG_UPDATE_COMPLETED"
    UPSCALE_COMPLETED = "UPSCALE_COMPLETED"
    DOWNSCALE_COMPLETED = "DOWNSCALE_COMPLETED"
    AUTOSCALING = "AUTOSCALING"
    REPLICA_STARTUP_FAILED = "REPLICA_STARTUP_FAILED"
    HEALTH_CHECK_FAILED = "HEALTH_CHECK_FAILED"
    INTERNAL_ERROR = "INTERNAL_ERROR"
    DELETING = "DELETING"


class ReplicaState(enum.StrEnum):
    STARTING = "STARTING"
    UPDATING = "UPDATING"
    RECOVERING = "RECOVERING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"
    PENDING_MIGRATION = "PENDING_MIGRATION"


class ProxyStatus(enum.StrEnum):
    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DRAINING = "DRAINING"
    DRAINED = "DRAINED"


# What `serve.status()` returns.


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a deployment's requests or replicas, whatever its status."""

    kind: str
    """One of "failing", "shedding", "stuck", "ejected", "over memory" or "cannot be placed"."""
    message: str


@dataclass(frozen=True)
class DeploymentStatusOverview:
    """The status of one deployment."""

    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    replica_states: dict[ReplicaState, int]
    """The number of replicas in each state. A state that no replica is in is absent."""
    message: str
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class ApplicationStatusOverview:
    """The status of one application, and of its deployments by name."""

    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    """A Unix time."""
    deployments: dict[str, DeploymentStatusOverview]


@dataclass(frozen=True)
class ServeStatus:
    """The status of an instance: its proxies by node name, and its applications by name."""

    proxies: dict[str, ProxyStatus] = field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)
    target_capacity: None = None
    """Always None. The field exists because Ray Serve has it."""


# The status JSON.


class _Details(pydantic.BaseModel, extra="allow"):
    """A key that is not declared is an attribute too, with its JSON value."""


class ReplicaDetails(_Details):
    replica_id: str
    state: ReplicaState
    pid: int | None = None
    node_id: str | None = None
    node_ip: str | None = None
    start_time_s: float | None = None
    log_file_path: str | None = None


class DeploymentDetails(_Details):
    name: str
    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    message: str
    problems: list[Problem] = []
    deployment_config: DeploymentSchema
    target_num_replicas: int
    replicas: list[ReplicaDetails]

    @pydantic.field_validator("deployment_config", mode="wrap")
    @classmethod
    def _keep_as_shown(cls, values: Any, validate: Any) -> Any:
        """The status has the value in force for every option, which no config could set at once."""
        return DeploymentSchema.model_construct(**dict(values))


class ApplicationDetails(_Details):
    name: str
    route_prefix: str | None
    docs_path: str | None
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentDetails]


class ProxyDetails(_Details):
    status: ProxyStatus


class ServeInstanceDetails(_Details):
    """The answer to `GET /api/serve/applications/`."""

    proxies: dict[str, ProxyDetails]
    applications: dict[str, ApplicationDetails]


# Hidden from type checkers, which would otherwise accept any name from this module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
