"""Every control message, grouped by who sends it to whom."""

from typing import Any, ClassVar, Literal

from miniserve.config import HTTPOptions
from miniserve.spec import DeploymentSpec, Record, ReplicaConfig, Source

DeploymentKey = tuple[str, str]
"""An application's name and a deployment's."""

FAILED_CONFIG = "failed:"
"""The `config_id` of a replica whose `reconfigure` raised."""

# Routers count latencies and queue waits into these buckets: ten a decade, from 1 ms to 120 s.
_STEPS = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)
LATENCY_BUCKETS = (*(step * 10**power / 10**5 for power in range(5) for step in _STEPS), 100, 120)


class Message(Record):
    """On the wire it is its class's name and its fields."""

    kinds: ClassVar[dict[str, type["Message"]]] = {}

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


class Question(Message):
    ref: int = 0


class Answer(Message):
    ref: int
    value: Any = None
    error: str | None = None
    is_bad_input: bool = False


# The controller to a worker. Each command can be repeated.


class Welcome(Message):
    refusal: str | None = None
    has_proxy: bool = True


class StartReplica(Message):
    replica_id: str
    app: str
    spec: DeploymentSpec
    config: ReplicaConfig
    config_id: str = ""
    """Opaque to the replica, which reports it back. An older controller sends none."""
    cpus: float = 0
    gpus: list[int] = []


class ConfigureReplica(Message):
    replica_id: str
    config: ReplicaConfig
    config_id: str = ""
    """As in StartReplica."""


class StopReplica(Message):
    replica_id: str
    timeout_s: float


class ResumeReplica(Message):
    """Take back a StopReplica, unless it is too late."""

    replica_id: str


class Shutdown(Message):
    pass


class Build(Question):
    """Import a target in a builder. The answer has a `spec` and `warnings`."""

    app: str
    source: Source


class ReadLogs(Question):
    app: str | None = None
    deployment: str | None = None
    replica: str | None = None
    after: float = 0
    limit: int = 200


# A worker to the controller.


class ReplicaReport(Message):
    """`failed` never became ready; `unhealthy` did, and is now being stopped."""

    replica_id: str
    state: Literal["starting", "ready", "configured", "stopping", "unhealthy", "failed", "exited"]
    pid: int | None = None
    socket: str = ""
    port: int = 0
    config_id: str = ""
    error: str = ""
    log_file: str = ""


class NodeHello(Message):
    node_id: str
    incarnation: str
    """Differs between two workers that claim one id."""
    node_type: str | None = None
    resources: dict[str, float] = {}
    host: str = ""
    """Where its replicas are reached. Empty means wherever the controller is."""
    pid: int = 0
    http_port: int | None = None
    is_leaving: bool = False
    replicas: list[ReplicaReport] = []


class Heartbeat(Message):
    cpu: dict[str, float] = {}
    """Cores that ready replicas use, by the full name of their deployment."""


class NodeLeaving(Message):
    pass


class FetchBlob(Question):
    digest: str


class ReplicaMetrics(Message):
    replica_id: str
    families: list[dict[str, Any]]


class HandlerError(Message):
    replica_id: str
    request_id: str
    traceback: str


# A router to the controller.


class RouterHello(Message):
    node_id: str = ""
    pid: int = 0
    is_proxy: bool = False


class Subscribe(Message):
    key: DeploymentKey


class RevisionLoad(Record):
    """The part of a DeploymentLoad that reached replicas of one version.

    Calls that failed or were cancelled in the router's queue are not counted, nor is queueing time.
    """

    version: str = ""
    running: int = 0
    """Calls that these replicas hold at the end of the report's span."""
    statuses: dict[str, int] = {}
    """Calls that ended in the span, by HTTP status."""
    service_times: list[int] = []
    """A histogram of those calls' time at the replica. See LATENCY_BUCKETS."""
    service_s: float = 0
    """The sum of those times."""


class DeploymentLoad(Record):
    """One deployment's traffic at one router, since that router's report before."""

    key: DeploymentKey
    area: float = 0
    """Requests in flight, integrated over the report's span."""
    peak: int = 0
    running: int = 0
    queued: int = 0
    arrivals: int = 0
    completed: int = 0
    service_s: float = 0
    oldest_s: float = 0
    statuses: dict[str, int] = {}
    latencies: list[int] = []
    """A count for each of LATENCY_BUCKETS, and one for beyond."""
    latency_s: float = 0
    waits: list[int] = []
    wait_s: float = 0
    revisions: list[RevisionLoad] = []
    """One for each version that held a call in the span. An older router sends none."""


class RouterReport(Message):
    acked: int = 0
    """The last `seq` that the router has acted on."""
    span_s: float = 0
    loads: list[DeploymentLoad] = []


# The controller to a router.


class Endpoint(Record):
    replica_id: str
    node_id: str
    socket: str
    host: str
    port: int
    version: str = ""
    """The version that the replica runs. An older controller sends none."""


class Route(Message):
    seq: int = 0
    key: DeploymentKey
    replicas: list[Endpoint] = []
    """Oldest first."""
    draining: list[str] = []
    max_ongoing_requests: int = 1
    max_queued_requests: int = -1
    max_queued_bytes: int = HTTPOptions().max_queued_bytes
    unavailable: str | None = None
    """Why calls fail at once, where they would wait for a replica."""
    is_closing: bool = False
    """Calls that wait are still served, but no more may join them."""


class Prefixes(Message):
    seq: int = 0
    prefixes: dict[str, DeploymentKey] = {}
    http_options: HTTPOptions = HTTPOptions()
    is_closing: bool = False


# A worker and its children. The commands above about a replica are passed on as they are.


class CheckHealth(Question):
    pass


class DrainProxy(Message):
    """First health checks fail while requests are still served. With `close`, the proxy exits."""

    close: bool = False
