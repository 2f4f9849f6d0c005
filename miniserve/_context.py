"""What the code inside a replica can know about the replica and the request that it serves."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from miniserve._unsupported import ADVICE, refusal
from miniserve.exceptions import MiniserveError


class RequestContext(NamedTuple):
    request_id: str = ""
    route: str = ""
    """The application's route prefix, for a request that began as HTTP."""
    model_id: str = ""
    calls: set[Any] | None = None
    """Its unfinished handle calls, which are cancelled with it. None where nothing owns them."""


@dataclass(frozen=True)
class ReplicaID:
    unique_id: str


@dataclass
class ReplicaContext:
    """Which replica this is."""

    app_name: str
    deployment: str
    replica_id: ReplicaID
    servable_object: Any = None

    @property
    def replica_tag(self) -> str:
        return self.replica_id.unique_id

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            unknown = f"a replica context has no attribute {name!r}"
            raise AttributeError(refusal(name) if name in ADVICE else unknown)


request: ContextVar[RequestContext] = ContextVar("request", default=RequestContext())  # noqa: B039


is_importing = False
"""True while a builder or a replica imports the user's module."""

# A replica sets these as it starts.
replica: ReplicaContext | None = None
announce_models: Callable[[Sequence[str]], None] | None = None
"""Tells the routers which multiplexed models are loaded here. Call it on the replica's loop."""
announce_metrics: Callable[[], object] | None = None
"""Has the replica send its metrics soon. Call it from any thread."""


def get_replica_context() -> ReplicaContext:
    """Describe the replica that runs the calling code, from its constructor on."""
    if replica is None:
        raise MiniserveError("get_replica_context() works only inside a deployment.")
    return replica
