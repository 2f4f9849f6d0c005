"""What the code inside a replica can know about the replica and the request that it serves.

The replica writes this state. Handles, batching, multiplexing and metrics read it here, so that
none of them imports the replica. In any other process, the values keep their defaults.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from miniserve._unsupported import ADVICE, refusal
from miniserve.exceptions import MiniserveError


class RequestContext(NamedTuple):
    """The request that the running code serves.

    Its handle calls inherit its id, prefix, pins and priority.

    For speed, `Exchange._run` builds this by position and without the defaults. Add each new field
    there too.
    """

    request_id: str = ""
    route_prefix: str = ""
    """The application's route prefix, for a request that began as HTTP."""
    model_id: str = ""
    """The multiplexed model that the request asked for."""
    calls: set[Any] | None = None
    """The request's unfinished handle calls, which are cancelled when the request is.

    None outside a request, and in work that several requests share, such as a batch.
    """
    pins: dict[str, tuple[int, bool]] | None = None
    """The request's side of each application's canary, which its handle calls share and add to.

    See `Pin` in `wire/frames.py`. None outside a request.
    """
    priority: int = 0
    """As in `config/priority.py`, where 0 is normal."""
    session_id: str = ""
    steps: list[Any] | None = None
    """Its handle calls and batches that have ended. See `wire/timings.py`."""
    batched_ids: Sequence[str] = ()
    """In a batch, which has no request id of its own: the ids of its callers."""


class Span(Protocol):
    def end(self, call: Any) -> None:
        """Record the outcome and the queue wait of a `Call` that has been answered."""


class Tracer(Protocol):
    """What the core needs of `tracing/`, which it imports only if tracing is on."""

    def begin_request(self, request: Any, app: str, deployment: str, route: str) -> Span: ...

    def begin_handle_call(self, call: Any, app: str, deployment: str, method: str) -> Span: ...

    def current_context(self) -> Any: ...

    def batch_span(self, function: str, callers: list[Any]) -> AbstractContextManager[object]:
        """`callers` has the `current_context` of each call."""


@dataclass(frozen=True)
class DeploymentID:
    """Identifies a deployment."""

    name: str
    app_name: str = "default"


@dataclass(frozen=True)
class ReplicaID:
    """Identifies a replica. It is an object, and not a string, because it is one in Ray Serve."""

    unique_id: str


@dataclass(frozen=True)
class ReplicaRank:
    """Each number counts from 0."""

    rank: int = 0
    """Among the deployment's replicas."""
    node_rank: int = 0
    """That of its node, among the deployment's nodes."""
    local_rank: int = 0
    """Among the deployment's replicas on that node."""


@dataclass
class ReplicaContext:
    """Describes a replica to the code that runs in it. `serve.get_replica_context` returns it."""

    app_name: str
    deployment: str
    """The name of the deployment."""
    replica_id: ReplicaID
    servable_object: Any = None
    """The replica's instance of the deployment's class, or the deployment's function."""
    rank: ReplicaRank = field(default_factory=ReplicaRank)
    world_size: int = 1
    """How many replicas the deployment should have."""

    @property
    def replica_tag(self) -> str:
        """The replica's id as a string, as logs and metrics show it."""
        return self.replica_id.unique_id

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ADVICE:
                raise AttributeError(refusal(name))
            raise AttributeError(f"a replica context has no attribute {name!r}")


request: ContextVar[RequestContext] = ContextVar("request", default=RequestContext())  # noqa: B039

is_importing = False
"""True while a builder or a replica imports the module that an import path names."""
is_unpickling = False
"""True while a replica loads what `serve.run` pickled, which may import the user's modules."""

was_context_missed = False
"""True once code has asked for the replica's context in vain, as it would in a builder."""

tracer: Tracer | None = None
"""Set in a proxy or a replica if tracing is on."""

# A replica sets these five as it starts.
start_deadline = math.inf
"""When `progress_deadline_s` ends the start, on the monotonic clock."""
replica: ReplicaContext | None = None
announce_models: Callable[[Sequence[str]], None] | None = None
"""Tells the routers which multiplexed models are loaded here. Call it on the replica's loop."""
announce_metrics: Callable[[], object] | None = None
"""Makes the replica send its metrics to the controller soon. Call it from any thread."""
announce_batch: Callable[[str, int, float, float, int], None] | None = None
"""Tells the autoscaler of a batch that has ended. See `replica/batch_reports.py`."""


def get_replica_context() -> ReplicaContext:
    """Describe the replica that runs the calling code. This works in the constructor too.

        context = serve.get_replica_context()
        print(context.app_name, context.deployment, context.replica_tag)

    Raises MiniserveError outside a deployment.
    """
    global was_context_missed
    if replica is None:
        was_context_missed = True
        raise MiniserveError("get_replica_context() works only inside a deployment.")
    return replica


def get_trace_context() -> Any:
    """OpenTelemetry's current context, or None if there is no span.

    with tracer.start_as_current_span("rank", context=serve.get_trace_context()):
        ...
    """
    otel_context = sys.modules.get("opentelemetry.context")
    if otel_context is None:
        return None
    return otel_context.get_current() or None
