"""The exceptions of handlers, grouped by deployment and by where they were raised."""

from collections import deque
from dataclasses import dataclass, field

from miniserve.controller.rollout.faults import headline
from miniserve.wire.messages import DeploymentKey, HandlerError

_GROUPS_OF_A_DEPLOYMENT = 20
"""Beyond this, the group that has been quiet longest goes. Other deployments are not affected."""
_KEPT_REQUEST_IDS = 10


@dataclass
class ErrorGroup:
    type: str
    place: str
    first_time: float
    count: int = 0
    request_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_REQUEST_IDS))
    """The latest come last."""
    # These describe the latest exception.
    last_time: float = 0
    title: str = ""
    traceback: str = ""
    replica_id: str = ""


class ErrorGroups:
    def __init__(self) -> None:
        self.by_deployment: dict[DeploymentKey, dict[tuple[str, str], ErrorGroup]] = {}

    def add(self, key: DeploymentKey, error: HandlerError, now: float) -> None:
        title = error.title or headline(error.traceback)  # An older replica sends only the latter.
        error_type = error.type or title.partition(":")[0]
        groups = self.by_deployment.setdefault(key, {})
        group = groups.pop((error_type, error.place), None)
        if group is None:
            group = ErrorGroup(error_type, error.place, first_time=now)
        groups[error_type, error.place] = group
        if len(groups) > _GROUPS_OF_A_DEPLOYMENT:
            del groups[next(iter(groups))]

        group.count += error.count
        group.request_ids.extend([*error.earlier_request_ids, error.request_id])
        group.last_time = now
        group.title = title
        group.traceback = error.traceback
        group.replica_id = error.replica_id
