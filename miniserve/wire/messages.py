"""Every control message, grouped by who sends it to whom. `channel.py` carries them.

Different releases talk to each other. A class's name is its name on the wire, so never rename one,
and give every new field a default. A receiver ignores messages and fields that it does not know.
"""

from typing import Any, ClassVar, Literal

from pydantic import Field

from miniserve.config import BackpressureConfig, DeploymentConfig, HTTPOptions, TracingConfig
from miniserve.spec import ApiKeys, DeploymentSpec, GrpcSpec, Record, ReplicaConfig, Source

DeploymentKey = tuple[str, str]
"""An application's name and a deployment's."""

NO_CANARY = 0
"""The `canary_id` of whatever belongs to no canary."""


def canary_key(key: DeploymentKey) -> DeploymentKey:
    """The key of the route to a deployment's canary replicas. No name can contain "#"."""
    app, deployment = key
    return app, f"{deployment}#canary"


def ordinary_key(key: DeploymentKey) -> DeploymentKey:
    """The reverse of `canary_key`. Any other key is returned as it is."""
    app, deployment = key
    return app, deployment.removesuffix("#canary")


FAILED_CONFIG = "failed:"
"""The `config_id` of a replica whose `reconfigure` raised."""

PREVIEW_PATH = "/-/preview/"
"""A preview is served at this path, followed by its secret and then the usual path."""

_BUCKET_STEPS = (100, 125, 150, 200, 250, 300, 400, 500, 600, 800)


def _latency_buckets() -> tuple[float, ...]:
    bounds: list[float] = []
    for decade in range(5):
        # Dividing integers gives bounds that print as short decimals.
        bounds += [step * 10**decade / 10**5 for step in _BUCKET_STEPS]
    return (*bounds, 100, 120)


LATENCY_BUCKETS = _latency_buckets()
"""The upper bounds, in seconds, of the histograms in load reports: ten a decade, 1 ms to 120 s.

A histogram has one count for each bound, and a last one for longer times.
"""


class Message(Record):
    """The base class of control messages."""

    kinds: ClassVar[dict[str, type["Message"]]] = {}
    """Every subclass, by its name."""

    def __init_subclass__(cls) -> None:
        Message.kinds[cls.__name__] = cls


class Question(Message):
    """A message that is sent with `Channel.ask`, and gets one Answer."""

    ref: int = 0
    """Set by `ask`, to match the answer to its question."""


class Answer(Message):
    """The reply to the Question that has the same `ref`."""

    ref: int
    value: Any = None
    error: str | None = None
    is_bad_input: bool = False
    """True if the error is the user's, so that `ask` raises ConfigError."""


# The controller to a worker. Repeating a command does no harm.


class Welcome(Message):
    """The reply to NodeHello."""

    refusal: str | None = None
    """Why the node may not join, if it may not."""
    has_proxy: bool = True
    """Whether the node should run proxies."""
    answers_pings: bool = False
    """False for an older controller."""
    tracing_config: TracingConfig | None = None


class Directory(Message):
    """The names that handles can be made for, by application. See `routing/route_cache.py`."""

    ingresses: dict[str, str] = {}
    deployments: dict[str, list[str]] = {}


class Rank(Record):
    """A replica's numbers, as in `policy/ranks.py`, and its deployment's target."""

    rank: int = 0
    node_rank: int = 0
    local_rank: int = 0
    world_size: int = 1


class StartReplica(Message):
    """Start a replica of a deployment on this node."""

    replica_id: str
    app: str
    spec: DeploymentSpec
    rank: Rank = Rank()
    config: ReplicaConfig
    config_id: str = ""
    """Opaque to the replica, which reports it back. An older controller sends none."""
    cpus: float = 0
    gpus: list[int] = []
    """The indexes of the node's GPUs that the replica may use."""
    canary_id: int = NO_CANARY
    """The canary that the replica was started for. Calls that it makes by itself stay in that."""


class ConfigureReplica(Message):
    """Apply options that need no restart to a running replica."""

    replica_id: str
    config: ReplicaConfig
    config_id: str = ""
    """As in StartReplica."""


class StopReplica(Message):
    """Stop a replica once its running calls have ended."""

    replica_id: str
    timeout_s: float
    """How long the calls may take before the replica is killed."""
    is_routed: bool = False
    """True if routers may go on sending calls, which the replica must refuse. A worker sets it."""


class ResumeReplica(Message):
    """Undo a StopReplica, unless the replica has already stopped accepting calls."""

    replica_id: str


class KeepTemplate(Message):
    """Say how long a template may stay once no replica uses it."""

    template_id: str
    keep_s: float
    is_wanted: bool = True
    """False if no deployment will start from it again, so it goes even while replicas run."""


class Shutdown(Message):
    """Stop the node's replicas and proxies, and exit."""


class Build(Question):
    """Import an application in a builder. The answer has `spec`, `warnings` and `added_files`."""

    app: str
    source: Source


class CallInApp(Question):
    """Call one of miniserve's own classes in a process that can import an application's code.

    The process makes `entry(setup)` once, and answers with what that object returns for `argument`.
    Questions with the same `key` share the process. Without a key it ends after its answer.
    """

    app: str
    source: Source
    entry: str
    setup: Any = None
    argument: Any = None
    key: str = ""


class SetRank(Message):
    """The worker passes it on to the replica."""

    replica_id: str
    rank: Rank


class AutoscalingStats(Message):
    """What a replica's `record_autoscaling_stats` has returned. Its worker passes it on."""

    replica_id: str
    values: dict[str, float]


class ReadLogs(Question):
    """Read this node's log lines. Each filter that is None matches everything."""

    app: str | None = None
    deployment: str | None = None
    replica: str | None = None
    after: float = 0
    """Only lines with a later Unix time are returned."""
    limit: int = 200
    request: str | None = None
    """Only the records that contain this request id. An older worker ignores it."""


class ReadStacks(Question):
    """The answer is a text that says where a replica's threads and tasks are."""

    replica_id: str


# A worker to the controller.


class Blockage(Record):
    """Calls whose callers have left have blocked a replica for long. See `replica/stuck.py`."""

    reason: str
    holds_every_slot: bool = False
    """If true, nobody waits for any call that the replica runs."""
    has_waiting_calls: bool = False
    """True if other calls have had to wait inside the replica, where routers cannot see it."""


FAILED_CLEAN_UP_S = 2.0
"""How long a replica may clean up after it has reported `failed`. The report waits for its exit."""


WarmStart = Literal["libraries", "model", "off"]


class StartReport(Record):
    """How a replica was started."""

    template: WarmStart = "off"
    """The kind of template that it is a fork of."""
    reason: str = ""
    """Why it did not get all that its warm_start asks for."""
    own_s: float = 0
    """From the beginning of its process until it was ready."""
    saved_s: float = 0
    """What its template had done for it."""
    constructor_s: float = 0


class TemplateInfo(Record):
    """A template that is ready. See `warm/`."""

    id: str
    kind: WarmStart
    app: str
    deployments: list[str] = []
    """Those whose replicas would be forked from it. Empty if it serves only builders."""
    version: str = ""
    """For the template of a model."""
    libraries: list[str] = []
    pid: int = 0
    memory_bytes: int = 0
    saved_s: float = 0
    keep_s: float | None = None
    """As in the last KeepTemplate."""


class TemplatesReport(Message):
    """All templates of the node. It is sent on each new link, and whenever they change."""

    templates: list[TemplateInfo] = []


class ReplicaReport(Message):
    """A replica's state has changed. The replica also sends this to its worker.

    A `failed` replica never became ready. An `unhealthy` one did, and is being stopped. The state
    `configured` answers a ConfigureReplica.
    """

    replica_id: str
    state: Literal["starting", "ready", "configured", "stopping", "unhealthy", "failed", "exited"]
    pid: int | None = None
    socket: str = ""
    port: int = 0
    config_id: str = ""
    """The id of the configuration that the replica has applied, or FAILED_CONFIG."""
    error: str = ""
    log_file: str = ""

    # Only a worker sets these. An older one sets none.
    blockage: Blockage | None = None
    memory_excess: str = ""
    """A sentence, once the replica has grown past max_replica_memory."""
    memory_warning: str = ""
    """A sentence, while the replica is kept because that limit is too low for a fresh one."""
    has_had_call: bool = False
    docs_path: str | None = None
    """Where the replica's FastAPI app has its interactive documentation."""
    start: StartReport | None = None


DRAIN_TIMEOUT_S = 120.0
"""The default for the time in which a node that is told to end should have drained."""


class NodeHello(Message):
    """A worker's first message on each link, with all that a new controller needs to know."""

    node_id: str
    incarnation: str
    """Random for each worker process. It tells apart two workers that claim one node id."""
    node_type: str | None = None
    resources: dict[str, float] = {}
    host: str = ""
    """The address of the node's replicas. If empty, routers use the controller's host."""
    pid: int = 0
    http_port: int | None = None
    is_leaving: bool = False
    replicas: list[ReplicaReport] = []
    release: str = ""
    """The worker's version of miniserve. An older worker sends none."""
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    leaving_for_s: float = 0
    keeps_routes: bool = False
    """True if the worker wants every Route, the Prefixes and the Directory. It acks none."""
    reads_route_changes: bool = False
    """As in RouterHello."""


class Heartbeat(Message):
    """The node is alive. The head sends none while its replicas are idle."""

    cpu: dict[str, float] = {}
    """Cores that ready replicas use, by the full name of their deployment."""


class ReplicaUsage(Record):
    """What a replica's process uses, together with its descendants."""

    memory_bytes: int = 0
    cpu: float = 0
    """The mean number of cores in use since the last measurement."""


class UsageReport(Message):
    """By replica id. A replica is left out while its usage stays the same."""

    replicas: dict[str, ReplicaUsage] = {}


class NodeLeaving(Message):
    """The node is about to stop. The controller moves its replicas, then sends Shutdown."""


class NodeEvent(Question):
    """Record an event about this node, such as the restart of one of its processes."""

    message: str


class FetchBlob(Question):
    """Ask for a stored blob, such as a code archive. The answer's value is its bytes."""

    digest: str


class ReplicaMetrics(Message):
    """The current values of the metrics that a replica's user code defines."""

    replica_id: str
    families: list[dict[str, Any]]


class BatchLoad(Record):
    """Sums over batches of one function. See `BatchTotals` in `policy/autoscaling/signals.py`."""

    batches: float = 0
    calls: float = 0
    seconds: float = 0
    squared_calls: float = 0
    call_seconds: float = 0
    longest_wait_s: float = 0
    at_once: float = 1


class BatchReport(Message):
    """The batches that have ended in a replica since its last report, by function."""

    replica_id: str
    functions: dict[str, BatchLoad] = {}


class HandlerError(Message):
    """Handlers have raised exceptions of one type at one place. It describes the latest."""

    replica_id: str
    request_id: str
    traceback: str
    # An older replica sends none of these, and no message for more than five errors a second.
    type: str = ""
    place: str = ""
    """The file, line and function."""
    title: str = ""
    """The type and the start of the message."""
    count: int = 1
    earlier_request_ids: list[str] = []


# A replica to its worker, which adds what these say to its reports.


class LibraryImport(Record):
    """One step of a plan. See `app/libraries/`."""

    module: str
    names: list[str] = []
    """Those of `from module import ...`."""
    variables: dict[str, str | None] = Field(default={}, repr=False)
    """What the application sets, or removes, between the previous step and this one."""
    seconds: float | None = None
    """None until it has been measured."""
    is_lazy: bool = False
    """True if a library asked for it as it was used, and not the application's own code."""
    is_in_constructor: bool = False


class ImportsSeen(Message):
    """The plan that a builder or a replica has followed."""

    imports: list[LibraryImport] = []
    reason: str = ""
    """Why a slow import that came next is not part of it."""


class ImportsDiverged(Message):
    """A fork's application does not take this step as its template did. The process exits next."""

    position: int
    reason: str


class TemplateReady(Message):
    seconds: list[float | None] = []
    """For a template of libraries: what each step took."""


class TemplateRefused(Message):
    """A template cannot serve, and exits next."""

    reason: str = ""
    position: int = 0
    """For a template of libraries: the step that the reason is about."""
    error: str = ""
    """The traceback, if the user's code raised."""
    may_pass: bool = False
    """True if a second try is likely to succeed."""


class BuilderStays(Message):
    """The builder waits for a second `Launch`, with which it would become a replica."""


class FirstCall(Message):
    """The replica is about to run its first call."""


class BlockageReport(Message):
    """A blockage has begun or, with None, has ended."""

    blockage: Blockage | None = None


# A router to the controller.


class RouterHello(Message):
    """A router's first message on each link."""

    node_id: str = ""
    pid: int = 0
    is_proxy: bool = False
    reads_route_changes: bool = False
    """True if it can be sent a RouteChange. An older router needs each Route whole."""


class Subscribe(Message):
    """Ask for a deployment's Route, now and whenever it changes."""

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
    """A histogram of those calls' time at the replica, without refusals. See LATENCY_BUCKETS."""
    service_s: float = 0
    """The sum of those times."""
    requests: int = 0
    """The ended calls that say something about the version. See `routing/meter.py`.

    The handle calls that one request made count as one. An older router counts none.
    """
    errors: int = 0
    """Those of `requests` that ended with a 5xx answer, an exception or a timeout."""
    other_times: list[int] = []
    """The part of `service_times` whose status was not 2xx or 3xx. Empty if there is none."""


class ReplicaLoad(Record):
    """One router's running calls on one replica, including those that it has cancelled."""

    running: int = 0
    oldest_s: float = 0
    unanswered_s: float = 0
    """The age of the oldest call of whose answer nothing has arrived. An open stream is not one."""
    unanswered_id: str = ""
    """That call's request id."""


class TimedStep(Record):
    """A row of a request's call tree. See `Step` in `timings.py`."""

    depth: int = 0
    app: str = ""
    deployment: str = ""
    replica_id: str = ""
    name: str = ""
    began_s: float = 0
    """From the request's arrival."""
    wait_s: float = 0
    run_s: float = 0
    status: int = 0
    batch_size: int = 0


class SlowRequest(Record):
    """A request, or a handle call that no request made."""

    request_id: str = ""
    latency_s: float = 0
    """Until its answer, or the first piece of a stream."""
    steps: list[TimedStep] = []
    """The first is the request itself."""


class DeploymentLoad(Record):
    """One deployment's traffic at one router, over the span of a RouterReport."""

    key: DeploymentKey
    area: float = 0
    """Calls in flight, integrated over the span. Divided by the span, it is their mean."""
    peak: int = 0
    """The most calls in flight at any moment."""
    running: int = 0
    queued: int = 0
    """Like `running`, counted at the end of the span."""
    arrivals: int = 0
    completed: int = 0
    """Calls that ended at a replica, with any status."""
    shed: int = 0
    """Calls that the queue refused, because it was full or they would have waited too long."""
    abandoned: int = 0
    """Calls that timed out or lost their client, in the queue or after a long wait in it.

    Those that had reached a replica are also among `completed`. An older router counts neither
    these nor `shed`.
    """
    unanswered: int = 0
    """The other calls that lost their client at a replica, before any of the answer."""
    service_s: float = 0
    """The total time that the completed calls spent at replicas."""
    oldest_s: float = 0
    """How long the oldest running call has been at its replica."""
    awaited_s: dict[str, float] = {}
    """The same by replica id, of only the calls whose callers still wait. Others are left out."""
    cut_off: dict[str, int] = {}
    """By replica id, the calls that failed because it was lost while their callers still waited."""
    statuses: dict[str, int] = {}
    """Every call that ended, by HTTP status."""
    latencies: list[int] = []
    """A histogram of those calls' time from arrival to end, without refusals."""
    latency_s: float = 0
    """The sum of those times."""
    waits: list[int] = []
    """A histogram of the same calls' time in the queue."""
    wait_s: float = 0
    """The sum of those times."""
    revisions: list[RevisionLoad] = []
    """One for each version that held a call in the span. An older router sends none."""
    by_replica: dict[str, ReplicaLoad] = {}
    """By the id of each replica that holds a call at the end of the span."""
    slowest: list[SlowRequest] = []
    """A few of those that ended in the span."""


class Ejection(Record):
    """A replica that a router sends no calls but probes. See `routing/outliers.py`."""

    key: DeploymentKey
    replica_id: str
    cause: str = ""
    """ERRORS or SLOW, from `policy/outliers.py`."""
    figures: str = ""
    """How it compared with its siblings, as a clause for people."""


class RouterReport(Message):
    """A router's load, and its ack of routes. Sent at each tick while it has calls."""

    acked: int = 0
    """The `seq` of the last Route or Prefixes that the router has applied."""
    span_s: float = 0
    """The time since the router's previous report, or since it was last idle."""
    loads: list[DeploymentLoad] = []
    """One for each deployment that had a call in flight during the span."""
    ejections: list[Ejection] = []
    """Every replica that the router has ejected at present."""


# The controller to a router.


class Endpoint(Record):
    """Where a replica listens."""

    replica_id: str
    node_id: str
    socket: str
    """The path of a Unix socket, for routers on the same node."""
    host: str
    """For routers on other nodes. If empty, they use the controller's host."""
    port: int
    version: str = ""
    """The version that the replica runs. An older controller sends none."""


class CanarySplit(Record):
    """How an application's calls are divided while it has a canary."""

    id: int
    """Differs for each canary of the application."""
    share: float
    """The probability, from 0 to 1, that a call from outside the application enters the canary."""
    has_replicas: bool
    """True if this deployment has a second route, at `canary_key`, for the calls in the canary.

    Otherwise both versions share its replicas, and a call only carries its side on to the callees.
    """


class Route(Message):
    """A deployment's replicas and limits. Each route replaces the one before."""

    seq: int = 0
    """Rises with each change. The router acks it in RouterReport."""
    key: DeploymentKey
    replicas: list[Endpoint] = []
    """The replicas that take new calls, oldest first."""
    draining: list[str] = []
    """The ids of the replicas that are leaving, draining or resuming. Their links stay open."""
    backpressure: BackpressureConfig | None = None
    max_ongoing_requests: int = 1
    max_queued_requests: int = -1
    """The bound on each router's queue, or -1 for none."""
    max_queued_bytes: int = HTTPOptions().max_queued_bytes
    drain_timeout_s: float = DeploymentConfig().graceful_shutdown_timeout_s
    """How long a proxy that is closing waits for its calls to this deployment."""
    missing: list[str] = []
    """The ids of the replicas whose node is silent. A router checks that each still answers."""
    max_wait_s: float | None = None
    """How long a call may wait in a router's queue, or None for no stated limit."""
    unavailable: str | None = None
    """If set, a call that would have to wait fails at once, with this reason."""
    is_closing: bool = False
    """If true, queued calls are still served, but no more calls may be queued."""
    canary: CanarySplit | None = None
    """Set in the route of each deployment of an application that has a canary."""
    app_versions: dict[str, str | None] = {}
    """The application's version for each `Endpoint.version`. An older controller sends none."""


EndpointEdit = tuple[int, Endpoint | None]
"""A position in `Route.replicas`, and an endpoint to insert there. None deletes the one there."""


class RouteChange(Message):
    """The next Route of a deployment, for a receiver that has the previous one from this link.

    Both routes have replicas.
    """

    route: Route
    """All but its `replicas`."""
    edits: list[EndpointEdit]

    def apply_to(self, previous: Route) -> Route:
        replicas = previous.replicas.copy()
        for position, endpoint in self.edits:
            if endpoint is None:
                del replicas[position]
            else:
                replicas.insert(position, endpoint)
        return self.route.model_copy(update={"replicas": replicas})


class Preview(Record):
    """Where the requests to a secret preview path go: to a new version, and only to that."""

    key: DeploymentKey
    """The ingress."""
    route_prefix: str
    canary_id: int


class GuardedPrefix(Record):
    key: DeploymentKey
    """The ingress."""
    api_keys: ApiKeys | None


class Prefixes(Message):
    """For proxies: the ingress deployment of each route prefix, and the HTTP options."""

    seq: int = 0
    """As in Route."""
    prefixes: dict[str, DeploymentKey] = {}
    guarded: dict[str, GuardedPrefix] = {}
    """Those that need a key. They are apart, so that a proxy of an older release serves none."""
    grpc: GrpcSpec | None = None
    """A worker that has proxies runs a gRPC server for this."""
    grpc_apps: dict[str, GuardedPrefix] = {}
    """With `grpc`: every application by its name, whether or not it has a route prefix."""
    previews: dict[str, Preview] = {}
    """By the secret that follows PREVIEW_PATH in the URL."""
    http_options: HTTPOptions = HTTPOptions()
    is_closing: bool = False
    """True while the instance shuts down, when new requests are refused."""
    unready_apps: list[str] = []
    """The applications with a route prefix of which some deployment cannot serve."""
    awaited_apps: list[str] = []
    """The applications with a route prefix that the instance's config file has yet to create."""


# A worker to its children. A worker also forwards the commands above that concern a replica.


class CheckHealth(Question):
    """Run the replica's `check_health`. The answer has an error if that fails."""


class DrainProxy(Message):
    """Make a proxy's health checks fail while it still serves requests.

    The controller also sends this, to the worker of a node that it is going to remove.
    """

    close: bool = False
    """If true, the proxy also stops accepting connections, and then exits."""


class RestoreFiles(Message):
    """Files were removed from the node's folder. Create those of this process again."""


class Ping(Message):
    """A controller or a proxy sends this back at once, which shows that it does not hang."""


# A child to its worker.


class Terminated(Message):
    """This process has got SIGTERM. See `instance/termination.py`."""
