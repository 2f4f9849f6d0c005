"""Publishing one deployment's route, and knowing when the routers have acted on it."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica, ReplicaState
from miniserve.controller.rollout.revision import Revisions, endpoint_of
from miniserve.wire.messages import Endpoint, EndpointEdit, Route

# A replica in one of these states gets no new calls, but it may still be answering earlier ones.
_STOPPING_STATES: tuple[ReplicaState, ...] = ("leaving", "draining", "resuming")


class _EndpointList:
    """The endpoints of the replicas that are in service, oldest first."""

    def __init__(self) -> None:
        self.endpoints: list[Endpoint] = []
        self._sort_keys: list[tuple[int, str]] = []
        self._sort_key_by_id: dict[str, tuple[int, str]] = {}

    def set(self, replica: Replica, endpoint: Endpoint | None) -> list[EndpointEdit]:
        """List the replica with this endpoint, or not at all. Returns the edits that this took."""
        edits: list[EndpointEdit] = []
        if replica.id in self._sort_key_by_id:
            position = bisect_left(self._sort_keys, self._sort_key_by_id[replica.id])
            if self.endpoints[position] == endpoint:
                return edits
            del self.endpoints[position]
            del self._sort_keys[position]
            del self._sort_key_by_id[replica.id]
            edits.append((position, None))
        if endpoint is not None:
            sort_key = (replica.ready_order, replica.id)
            position = bisect_left(self._sort_keys, sort_key)
            self.endpoints.insert(position, endpoint)
            self._sort_keys.insert(position, sort_key)
            self._sort_key_by_id[replica.id] = sort_key
            edits.append((position, endpoint))
        return edits


class RoutePublisher:
    """Builds a deployment's route from the endpoints of all its revisions."""

    def __init__(self, cluster: Cluster, revisions: Revisions) -> None:
        self._cluster = cluster
        self._revisions = revisions
        self._limits: Route | None = None
        self._changed: dict[str, Replica] = {}
        """The replicas whose place in the route may have changed since it was published."""
        self._in_service = _EndpointList()
        self._out_of_service: dict[str, Replica] = {}
        """The running replicas that are too sick to serve."""
        self._route: Route | None = None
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

    def on_replica_changed(self, replica: Replica) -> None:
        self._changed[replica.id] = replica

    def publish(self, limits: Route) -> None:
        """Send the route if it has changed. `limits` is the route without its replicas."""
        if not self._changed and limits == self._limits:
            return
        self._limits = limits
        was_in_service = bool(self._in_service.endpoints)
        edits = self._follow_changes()
        stopping = self._replicas_in(_STOPPING_STATES)
        route = self._build(limits, stopping)
        # Edits lead from one list of replicas in service to the next. A last resort goes whole.
        can_edit = was_in_service and bool(self._in_service.endpoints)
        if edits or route != self._route:
            self._route = route
            routers = self._cluster.routers
            now = self._cluster.now
            self._published_seq = routers.publish(route, now, edits if can_edit else None)
            self._cluster.is_dirty = True
        for replica in stopping:
            if replica.dropped_in_seq is None:
                replica.dropped_in_seq = self._published_seq
                self._cluster.is_dirty = True

    def _follow_changes(self) -> list[EndpointEdit]:
        edits = []
        for replica in self._changed.values():
            revision = self._revisions.get(replica.version)
            endpoint = None
            if revision is not None:
                endpoint = revision.endpoints.get(replica.id)
            if endpoint is not None and replica.is_out_of_service:
                self._out_of_service[replica.id] = replica
                endpoint = None
            else:
                self._out_of_service.pop(replica.id, None)
            edits += self._in_service.set(replica, endpoint)
        self._changed.clear()
        return edits

    def _build(self, limits: Route, stopping: list[Replica]) -> Route:
        missing = self._replicas_in(["missing"])
        out_of_service = sorted(self._out_of_service.values(), key=attrgetter("ready_order"))
        endpoints = self._in_service.endpoints.copy()
        last_resort = []
        if not endpoints:
            # Perhaps only the worker of a missing replica is paused. The routers find that out.
            last_resort = out_of_service or [replica for replica in missing if replica.was_running]
            endpoints = [self._endpoint(replica) for replica in last_resort]
        routed_ids = {replica.id for replica in last_resort}
        others = stopping + out_of_service + missing
        return limits.model_copy(
            update={
                "replicas": endpoints,
                "draining": [replica.id for replica in others if replica.id not in routed_ids],
                "missing": [replica.id for replica in missing],
            }
        )

    def _endpoint(self, replica: Replica) -> Endpoint:
        return endpoint_of(replica, self._cluster.nodes[replica.node_id].record.host)

    def _replicas_in(self, states: Iterable[ReplicaState]) -> list[Replica]:
        replicas: list[Replica] = []
        for revision in self._revisions:
            for state in states:
                replicas += revision.in_state(state)
        return replicas

    def _is_acked(self, seq: int) -> bool:
        return self._cluster.routers.have_acked(seq, self._cluster.now)
