"""Publishing one deployment's route, and knowing when the routers have acted on it."""

from collections.abc import Iterable
from operator import attrgetter

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica, ReplicaState
from miniserve.controller.rollout.revision import Revisions, endpoint_of
from miniserve.wire.messages import Endpoint, Route

# A replica in one of these states gets no new calls, but it may still be answering earlier ones.
_STOPPING_STATES: tuple[ReplicaState, ...] = ("leaving", "draining", "resuming")


class RoutePublisher:
    """Builds a deployment's route from the endpoints of all its revisions."""

    def __init__(self, cluster: Cluster, revisions: Revisions) -> None:
        self._cluster = cluster
        self._revisions = revisions
        self._limits: Route | None = None
        self._have_replicas_changed = True
        self._published_seq = 0

    @property
    def is_closed(self) -> bool:
        """True if every router knows that no more calls may be queued for the deployment."""
        if self._limits is None or not self._limits.is_closing:
            return False
        return self._is_acked(self._published_seq)

    def has_dropped(self, replica: Replica) -> bool:
        """True if every router has stopped sending calls to the replica."""
        cluster = self._cluster
        # A replica of an earlier controller is also known to routers that have not reconnected yet.
        is_inherited = replica.started_at < cluster.started_at
        if is_inherited and not cluster.have_routers_reconnected:
            return False
        return replica.dropped_in_seq is not None and self._is_acked(replica.dropped_in_seq)

    def on_replicas_changed(self) -> None:
        self._have_replicas_changed = True

    def publish(self, limits: Route) -> None:
        """Send the route if it has changed. `limits` is the route without its replicas."""
        if not self._have_replicas_changed and limits == self._limits:
            return
        self._have_replicas_changed = False
        self._limits = limits
        stopping = self._replicas_in(_STOPPING_STATES)
        missing = self._replicas_in(["missing"])
        routed, passed_over = self._split_running_replicas()
        if not routed:  # Perhaps only their worker is paused. The routers find that out.
            routed = [replica for replica in missing if replica.was_running]
        passed_over += [replica for replica in missing if replica not in routed]
        route = limits.model_copy(
            update={
                "replicas": [self._endpoint(replica) for replica in routed],
                "draining": [replica.id for replica in stopping + passed_over],
                "missing": [replica.id for replica in missing],
            }
        )
        self._published_seq = self._cluster.routers.publish(route, self._cluster.now)
        self._cluster.is_dirty = True
        for replica in stopping:
            if replica.dropped_in_seq is None:
                replica.dropped_in_seq = self._published_seq

    def _split_running_replicas(self) -> tuple[list[Replica], list[Replica]]:
        """The running replicas that get new calls, oldest first, and those that get none."""
        running = self._replicas_in(["running"])
        running.sort(key=attrgetter("ready_order"))
        in_service = [replica for replica in running if not replica.is_out_of_service]
        if not in_service:
            return running, []
        return in_service, [replica for replica in running if replica.is_out_of_service]

    def _endpoint(self, replica: Replica) -> Endpoint:
        if replica.state == "missing":
            return endpoint_of(replica, self._cluster.nodes[replica.node_id].record.host)
        return self._revisions.of(replica).endpoints[replica.id]

    def _replicas_in(self, states: Iterable[ReplicaState]) -> list[Replica]:
        replicas: list[Replica] = []
        for revision in self._revisions:
            for state in states:
                replicas += revision.in_state(state)
        return replicas

    def _is_acked(self, seq: int) -> bool:
        return self._cluster.routers.have_acked(seq, self._cluster.now)
