"""The domain model: specs, which describe what an instance should serve. Read this first.

A spec is plain data. The builder or `serve.run` makes it from the user's code. The controller
stores it, and starts and stops replicas until what runs matches it.

Applications, deployments and sources
-------------------------------------
An *application* (`AppSpec`) is what a user deploys, rolls back and deletes. It has a name, perhaps
a route prefix, and one or more deployments.

A *deployment* (`DeploymentSpec`) is one decorated class or function with its arguments and options.
Each process that runs it is a *replica*. A deployment calls its *callees* through handles. The
deployment that receives the application's HTTP requests is the *ingress*.

A *source* (`Source`) says where a deployment's code comes from and in what environment it runs. It
names a snapshot of the code, so a replica that starts later runs the same code, even if the files
have been edited since.

Versions and revisions
----------------------
A deployment's *version* is a hash of everything that a running replica cannot change. A *revision*
is one version of a deployment together with its replicas. There is normally one. A rollout adds the
revision of the new version, and drains the old one. Only the controller keeps revisions: see
`controller/rollout/`.

What restarts, and what changes in place
----------------------------------------
    A change to                                  Is carried out by
    -------------------------------------------  ---------------------------------------------------
    the code, args, env_vars or pip (`Source`),  a new version: new replicas replace the old ones
    the callees, or an option that is declared
    with `restarts=True`; `miniserve restart`

    a field of `ReplicaConfig`, such as          sending it to the running replicas. Only removing
    user_config or max_ongoing_requests          user_config replaces them

    anything else, such as num_replicas, the     the controller and the routers. Replicas that stay
    queue's limit or the route prefix            are not told

Identity
--------
An application's *identity* is a hash of what decides its answers: each deployment's user_config,
and its version without the count of restarts. Scaling and restarting keep the identity. A rollback
uses it to find the last deploy that behaved differently.

Changing this file
------------------
Specs and their hashes are stored, and are sent between releases. Never rename a field, and give a
new one a default. If the hash of an unchanged spec changes, an upgrade restarts every replica.
"""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from miniserve.config import (
    ActorOptions,
    ApplicationConfig,
    CanaryConfig,
    DeploymentConfig,
    LoggingConfig,
    gRPCOptions,
    options_that_restart,
)
from miniserve.exceptions import ConfigError

HEAD_NODE = "head"
"""The id of the node that runs the controller."""

MAX_MESSAGE_LENGTH = 500
"""The limit for a deploy's message. The status carries that of every deploy in the history."""

_DIGEST_LENGTH = 10

# Stored versions and running replicas have hashes of exactly these fields. Never add to them.
_ALWAYS_HASHED_OF_SOURCE = frozenset(
    {"folder", "archive", "is_working_dir", "import_path", "args", "env_vars", "pip"}
)
_ALWAYS_HASHED_OF_CONFIG = frozenset(
    {"max_ongoing_requests", "health_check_period_s", "health_check_timeout_s", "logging_config"}
)


class Record(BaseModel):
    """The base of what is stored or sent.

    Unknown fields are ignored and missing ones get their defaults, so that one release can read
    what another wrote.
    """

    model_config = ConfigDict(extra="ignore", hide_input_in_errors=True)


class Source(Record):
    """Where a deployment's code comes from, and the environment that it runs in."""

    folder: str = ""
    """The application's folder on the machine that deployed it."""
    archive: str | None = None
    """The name of the blob with that folder's Python files, or with all of a working_dir."""
    extra_archives: list[str] = []
    """The names of the blobs with the rest of the user's own code. See `app/snapshot/`."""
    extras_changed_at: float | None = None
    """The Unix time of the last change to their files. None if an earlier release deployed."""
    py_modules: list[str] = []
    """The names of blobs that each unpack to a folder on `sys.path`."""
    is_working_dir: bool = False
    """True if `archive` is a working_dir, so replicas run inside their copy of it."""
    cwd: str = ""
    """The current folder of replicas that have no working_dir."""
    sys_path: list[str] = []
    """More folders to import from, after `folder`."""
    import_path: str | None = None
    """`module:attribute`, or None when the application came from `serve.run`."""
    args: dict[str, Any] = {}
    """The argument for the function at `import_path`, if a function builds the application."""
    env_vars: dict[str, str] = Field(default={}, repr=False)
    pip: list[str] = []


class DeploymentSpec(Record):
    """The desired state of one deployment."""

    name: str
    config: DeploymentConfig = DeploymentConfig()
    source: Source = Source()
    callees: list[str] = []
    """The names of the deployments that are bound among its arguments."""
    pickled: str | None = None
    """For `serve.run`: the name of the blob with the class and its arguments."""
    definitions: str | None = None
    """For `serve.run`: the name of the blob with the script's other classes and functions."""
    pickled_code: str = ""
    """Random if changes to the code cannot be detected, so that each run is a new version."""
    restarts: int = 0
    """Raised by `miniserve restart`, to make a new version of the same code."""
    largest_batch: int = 0
    """The largest max_batch_size of its `@serve.batch` methods, or 0 if there is none."""
    can_reconfigure: bool = False
    """True if the class has a `reconfigure` method, which a user_config requires."""
    is_paused: bool = False
    """True if an external scaler or `target_capacity` wants no replica, whatever `config` says."""
    shares_policy: bool = False
    """True if its policy is the application's, which decides for several deployments at once."""
    version: str = ""
    """Set by `with_version` when the controller accepts the spec."""

    def with_version(self, restarts: int) -> "DeploymentSpec":
        """A copy with this count of restarts, and with the version that follows from it."""
        source = _fields_to_hash(self.source, _ALWAYS_HASHED_OF_SOURCE)
        # Deploying the same code from another shell or current folder restarts nothing.
        source.pop("cwd", None)
        source.pop("sys_path", None)
        source.pop("extras_changed_at", None)
        if self.source.is_working_dir:
            # Replicas use only the copy, so the location of the original does not matter.
            del source["folder"]
        options = options_that_restart(self.config) | {"name": self.name}
        version = digest(source, options, self.callees, self.pickled, self.pickled_code, restarts)
        return self.model_copy(update={"version": version, "restarts": restarts})

    @property
    def blobs(self) -> set[str]:
        """The names of all blobs that its replicas need."""
        names = [self.source.archive, *self.source.extra_archives, self.pickled, self.definitions]
        return set(filter(None, names + self.source.py_modules))

    @property
    def initial_count(self) -> int:
        return 0 if self.is_paused else self.config.initial_count

    @property
    def reservation(self) -> ActorOptions:
        """What one replica reserves: the ray_actor_options, or empty ones."""
        return self.config.ray_actor_options or ActorOptions()

    @property
    def max_ongoing_requests(self) -> int:
        """The limit that applies. If the option is unset, its default is raised to fit batches."""
        if "max_ongoing_requests" in self.config.model_fields_set:
            return self.config.max_ongoing_requests
        # Twice, so that the next batch can gather while one runs.
        return max(self.config.max_ongoing_requests, 2 * self.largest_batch)


class DeployOptions(Record):
    """How one deploy is to be carried out and recorded. It is no part of the desired state."""

    canary: CanaryConfig | None = None
    check_timeout_s: float | None = None
    """If set, the new version first serves only its preview, and a check has this long to pass."""
    watches_errors: bool = True
    """False if the deploy is never rolled back for its errors or its latency."""
    message: str = Field(default="", max_length=MAX_MESSAGE_LENGTH)
    """The user's own description of the deploy."""
    git_commit: str = ""
    returns_to: int | None = None
    """For a rollback by hand, the number of the deploy whose spec it deploys again."""


class ApiKey(Record):
    name: str
    priority: int = 0
    """The priority of its requests, as in `config/priority.py`. A request may ask for less."""


class ApiKeys(Record):
    """The keys that may use an application. They are in no spec, so a rollback keeps them."""

    file: str = ""
    by_hash: dict[str, ApiKey] = Field(default={}, repr=False)

    @staticmethod
    def hash_of(secret: bytes) -> str:
        return hashlib.sha256(secret).hexdigest()


class AppSpec(Record):
    """The desired state of one application."""

    name: str
    route_prefix: str | None = "/"
    """None if the application takes no HTTP requests."""
    deployments: list[DeploymentSpec] = Field(min_length=1)
    """Callees come before their callers, so the last one is the ingress."""
    docs_path: str | None = None
    """Where a FastAPI ingress serves its documentation."""
    logging_config: LoggingConfig | None = None
    config: ApplicationConfig | None = None
    """The config as it was submitted, or None when the application came from `serve.run`."""
    has_external_scaler: bool = False
    deploy_options: DeployOptions | None = None
    """Set only on the way to the controller, which moves it to the deploy's entry in the history.

    A scale or a rollback reuses a stored spec, and must not repeat the options of its deploy.
    """

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        # A spec is stored before it is acted on, so a wrong one would fail every later start too.
        seen: set[str] = set()
        for deployment in self.deployments:
            if deployment.name in seen or not seen.issuperset(deployment.callees):
                raise ValueError("should list each deployment once, after its callees")
            seen.add(deployment.name)
        return self

    @property
    def ingress(self) -> str:
        """The name of the deployment that receives the application's requests."""
        return self.deployments[-1].name

    @property
    def version(self) -> str:
        """A hash of the versions of all its deployments."""
        return digest([deployment.version for deployment in self.deployments])

    @property
    def identity(self) -> str:
        """A hash of the code and each user_config. Replica counts and restarts do not affect it."""
        parts = [
            (deployment.with_version(restarts=0).version, deployment.config.user_config)
            for deployment in self.deployments
        ]
        return digest(parts)

    def find(self, name: str) -> DeploymentSpec | None:
        """The deployment with this name, if there is one."""
        for deployment in self.deployments:
            if deployment.name == name:
                return deployment
        return None


class GrpcMethod(Record):
    request_type: str
    """The full name of its message."""
    module: str
    """Importing this defines that message."""
    takes_stream: bool
    gives_stream: bool


class GrpcSpec(Record):
    """What the gRPC servers need, so that they import none of the user's code."""

    options: gRPCOptions
    methods: dict[str, GrpcMethod]
    """By path, such as "/package.Service/Predict"."""
    descriptors: list[str]
    """The services' files in base64, each after those that it imports."""


class ReplicaConfig(Record):
    """The options that a running replica acts on, and can change in place.

    A new field needs a default, the same as that of its option in DeploymentConfig.
    """

    max_ongoing_requests: int
    user_config: Any = None
    health_check_period_s: float
    health_check_timeout_s: float
    logging_config: LoggingConfig | None = None
    max_replica_memory: int | None = None
    """The replica's worker enforces this."""

    @property
    def id(self) -> str:
        """The hash of user_config (empty if there is none), a colon, and the hash of the rest.

        They are separate because only a change to the first calls `reconfigure`. The controller
        computes the id and sends it with the config. A replica echoes the id that it was sent.
        """
        user_hash = "" if self.user_config is None else digest(self.user_config)
        others = _fields_to_hash(self, _ALWAYS_HASHED_OF_CONFIG)
        others.pop("user_config", None)
        return f"{user_hash}:{digest(others)}"


def check_message(message: object, subject: str) -> None:
    """Raise ConfigError if a deploy cannot have this message. `subject` names the argument."""
    if not isinstance(message, str):
        raise ConfigError(f"{subject} should be text, got {type(message).__name__}.")
    if len(message) > MAX_MESSAGE_LENGTH:
        raise ConfigError(
            f"{subject} should have at most {MAX_MESSAGE_LENGTH} characters, got {len(message)}."
        )


def user_config_hash(config_id: str) -> str:
    """The first of the two hashes in a `ReplicaConfig.id`. Empty if there is no user_config."""
    return config_id.partition(":")[0]


def full_name(app: str, deployment: str) -> str:
    """A deployment's name that is unique in the instance. Neither part can contain "#"."""
    return f"{app}#{deployment}"


def digest(*values: Any) -> str:
    """A short hash of JSON values, whatever the order of their keys."""
    text = json.dumps(values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _fields_to_hash(record: Record, always: frozenset[str]) -> dict[str, Any]:
    """The fields in `always`, and any other whose value is not its default.

    So a field that is added to the record changes no hash until someone uses it.
    """
    not_default = record.model_dump(exclude_defaults=True).keys()
    return record.model_dump(include={*always, *not_default})
