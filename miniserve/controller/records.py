"""What the controller stores. A field may be added with a default; any other change to these,
or to the specs inside them, needs a new FORMAT and a migration in `store.py`.
"""

from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from miniserve.config import HTTPOptions
from miniserve.spec import AppSpec, DeploymentSpec, Record, full_name

NO_GENERATION = 0
"""Matches no application's generation, so the deployment adopts its spec again."""


class Stored(Record):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    table: ClassVar[str]

    @property
    def key(self) -> str:
        raise NotImplementedError


class InstanceRecord(Stored):
    table = "instance"

    sequence: int = 0
    """Ages come from here, never from a clock."""
    replica_number: int = 0
    node_number: int = 1
    http_options: HTTPOptions = HTTPOptions()
    """As the last config file to have any set them."""
    http_options_set_in: str = ""
    """The folder of the instance that took them. A later instance's own flags come first."""

    @property
    def key(self) -> str:
        return ""


class NodeRecord(Stored):
    table = "node"

    id: str
    seq: int
    incarnation: str
    type: str | None = None
    resources: dict[str, float] = {}
    host: str = ""
    pid: int = 0
    http_port: int | None = None
    is_draining: bool = False

    @property
    def key(self) -> str:
        return self.id


ReplicaState = Literal["unplaced", "starting", "running", "leaving", "draining", "resuming"]
"""`leaving` waits for the routers to drop it; `draining` has been told to stop; `resuming` has
been asked to take that back.
"""


class Replica(Stored):
    table = "replica"

    id: str
    app: str
    deployment: str
    version: str
    """Empty once it has to be replaced although its code is current."""
    age: int
    callees: list[str] = []
    state: ReplicaState = "unplaced"
    since: float = 0
    """When it entered that state."""
    started_at: float = 0
    node_id: str = ""
    demand: dict[str, float] = {}
    gpus: list[int] = []
    pid: int | None = None
    socket: str = ""
    port: int = 0
    config_id: str = ""
    log_file: str = ""
    is_stand_in: bool = False
    """It runs the version before, in place of one that died during an unproven update."""

    dropped_at: int = Field(default=0, exclude=True)
    """The `seq` of the first route without it."""
    can_resume: bool = Field(default=False, exclude=True)

    @property
    def key(self) -> str:
        return self.id


class DeploymentRecord(Stored):
    table = "deployment"

    app: str
    spec: DeploymentSpec
    generation: int = NO_GENERATION
    """The generation of the application's spec that `spec` was taken from."""
    target: int
    needs_trial: bool = False
    """It is being updated, and no replica of the new version has become ready yet."""
    crashes: int = Field(default=0, validation_alias="casualties", serialization_alias="casualties")
    """Replicas of this version that died or turned unhealthy."""
    startup_s: float | None = None
    stop_first_from: int | None = None
    """How many were serving when an update found no room for an extra replica."""

    @property
    def key(self) -> str:
        return full_name(self.app, self.spec.name)


Phase = Literal["deploying", "rolling_back", "running", "failed", "deleting"]
DeployOutcome = Literal["deploying", "succeeded", "rolled_back", "failed", "superseded"]


class Deploy(Record):
    number: int
    spec: AppSpec
    time: float
    outcome: DeployOutcome = "deploying"
    message: str = ""


class AppRecord(Stored):
    table = "application"

    spec: AppSpec
    """What it should be running."""
    generation: int = 1
    """The number of `spec`. Each deploy and each rollback raises it."""
    phase: Phase = "deploying"
    stable: AppSpec | None = Field(
        default=None, validation_alias="good", serialization_alias="good"
    )
    """The last spec whose rollout ended."""
    previous: AppSpec | None = Field(
        default=None, validation_alias="before", serialization_alias="before"
    )
    """The one before that, for as long as its successor is watched."""
    watch_until: float = 0
    message: str = ""
    history: list[Deploy] = []

    @property
    def key(self) -> str:
        return self.spec.name


class Event(Stored):
    table = "event"

    id: int
    time: float
    kind: Literal["scale", "deploy", "health", "node"]
    message: str
    app: str | None = None
    deployment: str | None = None
    old: int | None = None
    new: int | None = None

    @property
    def key(self) -> str:
        return str(self.id)
