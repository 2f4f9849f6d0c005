"""Plain descriptions of an instance and of what it serves. They are sent, and they are stored."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from miniserve.config import (
    ActorOptions,
    ApplicationConfig,
    DeploymentConfig,
    LoggingConfig,
    options_that_restart,
)

HEAD_NODE = "head"


class Record(BaseModel):
    """Ignores unknown fields and defaults absent ones, so that neighbouring releases talk."""

    model_config = ConfigDict(extra="ignore", hide_input_in_errors=True)


def full_name(app: str, deployment: str) -> str:
    return f"{app}#{deployment}"


def digest(*values: Any) -> str:
    """A short hash of JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _fields_to_hash(record: Record, always: frozenset[str]) -> dict[str, Any]:
    """The fields in `always`, and any other whose value is not its default.

    So a field that is added to the record changes no hash until someone uses it.
    """
    included = always | record.model_dump(exclude_defaults=True).keys()
    return record.model_dump(include=set(included))


# Stored versions and running replicas have hashes of exactly these fields. Never add to them.
_ALWAYS_HASHED_OF_SOURCE = frozenset(
    {"folder", "archive", "is_working_dir", "import_path", "args", "env_vars", "pip"}
)
_ALWAYS_HASHED_OF_CONFIG = frozenset(
    {"max_ongoing_requests", "health_check_period_s", "health_check_timeout_s", "logging_config"}
)


class Source(Record):
    """Where an application's code comes from, and the environment that it runs in."""

    folder: str = ""
    """The app's folder where it was deployed from."""
    archive: str | None = None
    """The blob with that folder's Python files, or with all of a working_dir."""
    is_working_dir: bool = False
    cwd: str = ""
    sys_path: list[str] = []
    import_path: str | None = None
    """None when the application came from `serve.run`."""
    args: dict[str, Any] = {}
    env_vars: dict[str, str] = Field(default={}, repr=False)
    pip: list[str] = []


class ReplicaConfig(Record):
    """The options that a running replica acts on.

    A new field needs a default, the same as that of its option in DeploymentConfig.
    """

    max_ongoing_requests: int
    user_config: Any = None
    health_check_period_s: float
    health_check_timeout_s: float
    logging_config: LoggingConfig | None = None

    @property
    def id(self) -> str:
        """Two hashes, since only a change to the first calls `reconfigure`.

        The controller computes it and sends it along. A replica echoes what it was sent.
        """
        user = "" if self.user_config is None else digest(self.user_config)
        others = _fields_to_hash(self, _ALWAYS_HASHED_OF_CONFIG)
        others.pop("user_config", None)
        return f"{user}:{digest(others)}"


class DeploymentSpec(Record):
    name: str
    config: DeploymentConfig = DeploymentConfig()
    source: Source = Source()
    callees: list[str] = []
    pickled: str | None = None
    """For `serve.run`: the blob with the class and its arguments."""
    pickled_code: str = ""
    """Random if that blob holds code, which makes it a new version every time."""
    restarts: int = 0
    largest_batch: int = 0
    can_reconfigure: bool = False
    version: str = ""

    def with_version(self, restarts: int) -> "DeploymentSpec":
        source = _fields_to_hash(self.source, _ALWAYS_HASHED_OF_SOURCE)
        source.pop("cwd", None)
        source.pop("sys_path", None)
        if self.source.is_working_dir:
            del source["folder"]
        options = options_that_restart(self.config) | {"name": self.name}
        version = digest(source, options, self.callees, self.pickled, self.pickled_code, restarts)
        return self.model_copy(update={"version": version, "restarts": restarts})

    @property
    def reservation(self) -> ActorOptions:
        return self.config.ray_actor_options or ActorOptions()

    @property
    def max_ongoing_requests(self) -> int:
        if "max_ongoing_requests" in self.config.model_fields_set:
            return self.config.max_ongoing_requests
        # Twice, so that the next batch can gather while one runs.
        return max(self.config.max_ongoing_requests, 2 * self.largest_batch)


class AppSpec(Record):
    name: str
    route_prefix: str | None = "/"
    deployments: list[DeploymentSpec] = Field(min_length=1)
    """Callees come before their callers, so the last one is the ingress."""
    docs_path: str | None = None
    logging_config: LoggingConfig | None = None
    config: ApplicationConfig | None = None
    """As it was submitted. None when the application came from `serve.run`."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        # A spec is stored before it is acted on, so a wrong one would fail every later start too.
        seen: set[str] = set()
        for one in self.deployments:
            if one.name in seen or not seen.issuperset(one.callees):
                raise ValueError("should list each deployment once, after its callees")
            seen.add(one.name)
        return self

    @property
    def ingress(self) -> str:
        return self.deployments[-1].name

    @property
    def version(self) -> str:
        return digest([deployment.version for deployment in self.deployments])

    @property
    def identity(self) -> str:
        """What it answers with: its code and user_config, whatever its counts and restarts."""
        parts = [(one.with_version(0).version, one.config.user_config) for one in self.deployments]
        return digest(parts)

    def find(self, name: str) -> DeploymentSpec | None:
        return next((one for one in self.deployments if one.name == name), None)
