"""The records that the controller stores, so that a new controller can take over.

A field may be added with a default. Any other change to these records, or to the specs inside them,
needs a new FORMAT and a migration in `store.py`.
"""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from miniserve.config import HTTPOptions
from miniserve.spec import (
    ApiKeys,
    AppSpec,
    DeploymentSpec,
    DeployOptions,
    GrpcSpec,
    Record,
    full_name,
)
from miniserve.wire.messages import (
    DRAIN_TIMEOUT_S,
    NO_CANARY,
    Blockage,
    DeploymentKey,
    Rank,
    ReplicaUsage,
    StartReport,
    canary_key,
)

ReplicaState = Literal[
    "unplaced", "starting", "running", "leaving", "draining", "resuming", "missing"
]
"""Explained in `rollout/lifecycle.py`."""
Phase = Literal["deploying", "rolling_back", "running", "failed", "deleting"]
"""Explained in `rollout/phases.py`."""
DeployOutcome = Literal["deploying", "succeeded", "rolled_back", "failed", "superseded"]
CanaryStage = Literal["starting", "preview", "serving", "promoting"]
"""Explained in `rollout/canary_stages.py`."""
SicknessCause = Literal["stuck", "memory", "ejected"]
EventKind = Literal["scale", "deploy", "health", "node", "calls"]

NO_GENERATION = 0
"""Matches no application's generation, so a deployment with it adopts its spec again."""


class Stored(Record):
    """A record with a row of its own in the store. A field with an alias is stored under that."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    table: ClassVar[str]

    @property
    def key(self) -> str:
        """What identifies the record within its table."""
        raise NotImplementedError


class InstanceRecord(Stored):
    """The counters and options of the whole instance. There is one such record."""

    table = "instance"

    sequence: int = 0
    """The last number given to a node or a replica, to order them. A clock could jump."""
    replica_number: int = 0
    """The number in the id of the latest replica."""
    node_number: int = 1
    """The number in the id of the next node that a provider launches."""
    http_options: HTTPOptions = HTTPOptions()
    """The HTTP options of the last config file that had any."""
    http_options_set_in: str = ""
    """The folder of the instance that took them. In a later instance, its own flags win."""
    grpc: GrpcSpec | None = None
    target_capacity: float | None = None
    """That of the last config. The specs have been scaled by it already."""
    clock_offset_s: float = 0
    """The last controller's clock, less the machine's monotonic one. See `stored_times.py`."""
    clock_set_in: str = ""
    """The folder of that controller's instance."""
    config_file_apps: list[str] = []
    """The applications of the last config file that the instance served."""
    config_file_fingerprint: str = ""
    """A hash of that file and of the folder of the instance that applied it."""

    @property
    def key(self) -> str:
        return ""


class NodeRecord(Stored):
    """A node that has joined, as its worker described it."""

    table = "node"

    id: str
    seq: int
    """The node's place in the order of joining. The head has 0."""
    incarnation: str
    """Differs between two workers that claim the same id."""
    type: str | None = None
    resources: dict[str, float] = {}
    host: str = ""
    pid: int = 0
    http_port: int | None = None
    is_draining: bool = False
    release: str = ""
    drain_timeout_s: float = DRAIN_TIMEOUT_S

    @property
    def key(self) -> str:
        return self.id


class Sickness(Record):
    """Why a running replica is being replaced. See `rollout/sick.py`."""

    cause: SicknessCause
    reason: str
    """A sentence for people."""

    @property
    def can_serve(self) -> bool:
        """True if the replica answers calls as well as before."""
        return self.cause == "memory"


class Replica(Stored):
    """One replica. It is stored from the moment that it is placed on a node."""

    table = "replica"

    id: str
    app: str
    deployment: str
    version: str
    """The version of its revision. Earlier releases store "" for a condemned replica."""
    ready_order: int = Field(validation_alias="age", serialization_alias="age")
    """Its place in the order of becoming ready. A lower number is an older replica."""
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
    """The id of the ReplicaConfig that it runs with."""
    log_file: str = ""
    is_stand_in: bool = False
    """True if it replaces a lost replica of the stable revision during an update."""
    is_condemned: bool = False
    """True if it must be replaced whatever its version, because `reconfigure` hung or raised."""
    sickness: Sickness | None = None
    is_canary: bool = False
    """True if it belongs to the canary's deployment of that name."""
    was_running: bool = False
    """For a `missing` replica: True if it was `running` before."""
    is_substitute: bool = False
    """True if it was created while another replica was missing, and so goes if that returns."""

    # These are not stored.
    dropped_in_seq: int | None = Field(default=None, exclude=True)
    """The `seq` of the first route that left it out."""
    can_resume: bool = Field(default=False, exclude=True)
    """True if this controller stopped it while it was running, so the stop can be taken back."""
    may_wait_for_calls: bool = Field(default=True, exclude=True)
    """False if it is leaving, and another deployment needs its resources. See `scale_down.py`."""
    blockage: Blockage | None = Field(default=None, exclude=True)
    """As in its worker's latest report, which a new controller gets again."""
    memory_warning: str = Field(default="", exclude=True)
    """As in its worker's latest report."""
    rank: Rank = Rank()
    has_had_call: bool = Field(default=False, exclude=True)
    """As in its worker's latest report."""
    usage: ReplicaUsage | None = Field(default=None, exclude=True)
    """As its worker last measured it."""
    last_traceback_at: float = Field(default=0, exclude=True)
    last_traceback: str = Field(default="", exclude=True)
    """The latest exception of one of its handlers."""

    @property
    def is_out_of_service(self) -> bool:
        """True if it is too sick to serve. It stays in the route only if no other replica can."""
        return self.sickness is not None and not self.sickness.can_serve

    @property
    def key(self) -> str:
        return self.id


class CallChunk(Record):
    """Some consecutive calls of one version. See `rollout/recent_calls.py`."""

    requests: int = 0
    errors: int = 0
    success_times: list[int] = []
    """A histogram of the service times of the calls that succeeded."""


class DeploymentRecord(Stored):
    """A deployment's spec and target, and the progress of its rollout."""

    table = "deployment"

    app: str
    spec: DeploymentSpec
    """The spec of its current revision."""
    generation: int = NO_GENERATION
    """The generation of the application's spec that `spec` was taken from."""
    target: int
    needs_trial: bool = False
    """True during an update, until a replica of the new version has become ready.

    Even with a target of zero, one replica is started to show that the version works.
    """
    crashes: int = Field(default=0, validation_alias="casualties", serialization_alias="casualties")
    """How many running replicas of the current revision have died or turned unhealthy."""
    startup_s: float | None = None
    """A moving average of the time that a replica takes to become ready, without a template."""
    warm_startup_s: float | None = None
    """The same from a template of the kind in `last_start`."""
    last_start: StartReport | None = None
    docs_path: str | None = None
    """As the latest replica reported it. A spec lacks it if a function builds the app."""
    stop_first_from: int | None = None
    """The most replicas that have served since an update found no room for an extra one."""
    baseline: list[CallChunk] = []
    """The last calls of the stable version, which an update is compared with."""
    canary_id: int = NO_CANARY
    """The canary that this deployment runs, beside the application's own of the same name."""

    @property
    def route_key(self) -> DeploymentKey:
        key = (self.app, self.spec.name)
        if self.canary_id == NO_CANARY:
            return key
        return canary_key(key)

    @property
    def key(self) -> str:
        return full_name(*self.route_key)


class CanaryRecord(Record):
    """The plan and the progress of a canary."""

    id: int
    """The generation at which it began."""
    stage: CanaryStage = "starting"
    since: float = 0
    """When it entered that stage, or got the share of its present step."""
    share: float = 0
    """The fraction of requests that it gets."""
    steps: list[float] = []
    """Percentages. Empty if it only runs a check."""
    step: int = 0
    """An index into `steps`."""
    step_duration_s: float | None = None
    """None if it holds until it is promoted."""
    check_timeout_s: float | None = None
    """None if it has no check."""
    preview_secret: str = ""
    stable_counts: dict[str, dict[str, Any]] = {}
    """The count options that a scale has set for the stable side. A rollback undoes them."""
    full_counts: dict[str, int] = {}
    """During the promotion, the replicas that each autoscaled deployment needs for all requests."""


class Deploy(Record):
    """One entry in an application's history."""

    number: int
    spec: AppSpec
    time: float
    outcome: DeployOutcome = "deploying"
    message: str = ""
    """What went wrong, if anything did."""
    options: DeployOptions = DeployOptions()
    rolled_back_by: int | None = None
    """The number of the rollback by hand that left this deploy. `outcome` stays as it was."""


class WatchRecord(Record):
    """An update that is being judged by its requests. See `rollout/watch.py`."""

    old: AppSpec
    """The spec that it is compared with, and would be rolled back to."""
    behaviour: str
    """A hash of the update's versions and user_configs. Scaling does not change it."""
    is_judged: bool = True
    """False if the deploy has turned verdicts off. The watch then only renews the baselines."""
    until: float | None = None
    """When the watch ends. None until the rollout has finished."""


class AppRecord(Stored):
    """An application's spec and phase, the specs that it can return to, and its history."""

    table = "application"

    spec: AppSpec
    """The spec that the application should run."""
    generation: int = 1
    """The number of `spec`. Each deploy and each rollback raises it."""
    phase: Phase = "deploying"
    stable: AppSpec | None = Field(
        default=None, validation_alias="good", serialization_alias="good"
    )
    """The last spec whose rollout finished. An update that fails returns to it."""
    previous_stable: AppSpec | None = Field(
        default=None, validation_alias="before", serialization_alias="before"
    )
    """The stable spec before that, until the rollback window ends. It has another version."""
    canary: CanaryRecord | None = None
    """Set while `spec` runs as a canary beside `stable`."""
    watch_until: float = 0
    """When the rollback window ends."""
    watch: WatchRecord | None = None
    warnings: dict[str, str] = {}
    """What the watch has noticed about the last update, by topic."""
    message: str = ""
    """What went wrong with the last deploy, in full."""
    failure_summary: str = ""
    """Why the application failed, in one line for its clients. Earlier releases store none."""
    history: list[Deploy] = []
    api_keys: ApiKeys | None = None
    held_prefixes: list[str] | None = None
    """The route prefixes whose requests it gets. None until a pass of `rollout/prefixes.py`."""

    @property
    def key(self) -> str:
        return self.spec.name

    @property
    def stable_in_update(self) -> AppSpec | None:
        """The spec that the update in progress would return to. None if there is no such update."""
        if self.phase == "deploying":
            return self.stable
        return None


class Event(Stored):
    """One line of `miniserve events`."""

    table = "event"

    id: int
    time: float
    kind: EventKind
    message: str
    app: str | None = None
    deployment: str | None = None
    old: int | None = None
    """For a `scale` event, the target before it."""
    new: int | None = None
    """For a `scale` event, the target after it."""

    @property
    def key(self) -> str:
        return str(self.id)
