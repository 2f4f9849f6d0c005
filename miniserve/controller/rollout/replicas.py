"""The replicas of one deployment, and the commands that move each through its life."""

from collections import defaultdict
from collections.abc import Iterable

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica, ReplicaState
from miniserve.controller.rollout.lifecycle import GONE, ReplicaEvent, next_state
from miniserve.policy import placement
from miniserve.policy.stop_order import Candidate, stop_order
from miniserve.spec import HEAD_NODE, DeploymentSpec, ReplicaConfig, full_name
from miniserve.wire import messages
from miniserve.wire.messages import DeploymentKey, Endpoint, Message, ReplicaReport, Route


def replica_config(spec: DeploymentSpec) -> ReplicaConfig:
    options = {name: getattr(spec.config, name) for name in ReplicaConfig.model_fields}
    return ReplicaConfig.model_validate(
        options | {"max_ongoing_requests": spec.max_ongoing_requests}
    )


class ReplicaSet:
    def __init__(self, cluster: Cluster, key: DeploymentKey) -> None:
        self.by_id: dict[str, Replica] = {}
        self.reserved_cpus = 0.0
        self.asked: dict[str, tuple[str, float]] = {}
        """For each replica that owes an answer about its options: their id, and the time."""
        self.starts = 0
        self.name = full_name(*key)
        self._cluster = cluster
        self._key = key
        self._by_state: defaultdict[ReplicaState, dict[str, Replica]] = defaultdict(dict)
        self._endpoints: dict[str, Endpoint] = {}
        self._terms: Route | None = None
        self._published = 0
        self._has_news = True

    @property
    def is_closed(self) -> bool:
        """Every router knows that no more calls may join."""
        return bool(self._terms and self._terms.is_closing) and self._is_known(self._published)

    def is_dropped(self, replica: Replica) -> bool:
        """Every router has stopped sending to it."""
        # One that was adopted is also known to routers that have yet to find this controller.
        has_all = self._cluster.has_routers_back or replica.started_at >= self._cluster.began
        return has_all and bool(replica.dropped_at) and self._is_known(replica.dropped_at)

    def _is_known(self, seq: int) -> bool:
        return self._cluster.routers.have_seen(seq, self._cluster.now)

    def must_move(self, replica: Replica) -> bool:
        return bool(replica.node_id) and self._cluster.nodes[replica.node_id].record.is_draining

    def in_state(self, *states: ReplicaState) -> list[Replica]:
        return [replica for state in states for replica in self._by_state[state].values()]

    def count(self, state: ReplicaState) -> int:
        return len(self._by_state[state])

    def demand(self, spec: DeploymentSpec) -> dict[str, float]:
        return spec.reservation.demand(default_cpus=1 if self._cluster.settings.cluster else 0)

    def add(self, spec: DeploymentSpec, *, is_stand_in: bool = False) -> None:
        replica = Replica(
            id=self._cluster.next_replica_id(spec.name),
            app=self._key[0],
            deployment=spec.name,
            version=spec.version,
            age=self._cluster.next_age(),
            callees=spec.callees,
            is_stand_in=is_stand_in,
        )
        self.enlist(replica)

    def enlist(self, replica: Replica) -> None:
        """A new replica, or a stored one."""
        self.by_id[replica.id] = self._by_state[replica.state][replica.id] = replica
        self._cluster.is_dirty = True
        if replica.node_id:
            self._reserve(replica)

    def _reserve(self, replica: Replica) -> None:
        self._cluster.nodes[replica.node_id].add(replica)
        self.reserved_cpus += replica.demand.get("CPU", 0)

    def start(self, replica: Replica, spec: DeploymentSpec) -> bool:
        """False if it fits nowhere."""
        cluster, demand = self._cluster, self.demand(spec)
        per_node = spec.config.max_replicas_per_node
        if not (fit := placement.place(self.name, demand, cluster.open_rooms(), per_node)):
            return False
        replica.node_id, replica.gpus, replica.demand = fit[0].node_id, fit[1], demand
        config = replica_config(spec)
        replica.started_at, replica.config_id = cluster.now, config.id
        self._reserve(replica)
        self.starts += 1
        self.move(replica, ReplicaEvent.PLACED)
        command = messages.StartReplica(
            replica_id=replica.id,
            app=replica.app,
            spec=spec,
            config=config,
            config_id=replica.config_id,
            cpus=demand.get("CPU", 0),
            gpus=replica.gpus,
        )
        self.command(replica, command)
        return True

    def serve(self, replica: Replica, report: ReplicaReport) -> None:
        replica.socket, replica.port = report.socket, report.port
        if replica.state == "starting":
            replica.age = self._cluster.next_age()
        self.move(replica, ReplicaEvent.READY)

    def condemn(self, replica: Replica) -> None:
        """Have it replaced although its code is current."""
        if replica.version:
            replica.version = ""
            self._cluster.store.put(replica)

    def stop(self, replica: Replica, timeout_s: float) -> None:
        """One that serves is first dropped from the routes. Call `drain` once that is confirmed."""
        self.move(replica, ReplicaEvent.STOP)
        if replica.state == "leaving":
            replica.dropped_at, replica.can_resume = 0, True
        elif replica.state == "draining":
            replica.can_resume = False
            self.command(replica, messages.StopReplica(replica_id=replica.id, timeout_s=timeout_s))

    def drain(self, replica: Replica, timeout_s: float) -> None:
        self.move(replica, ReplicaEvent.UNROUTED)
        self.command(replica, messages.StopReplica(replica_id=replica.id, timeout_s=timeout_s))

    def take_back(self, replica: Replica) -> None:
        replica.can_resume = False
        self.move(replica, ReplicaEvent.RESUME)
        if replica.state == "resuming":
            self.command(replica, messages.ResumeReplica(replica_id=replica.id))

    def remove(self, replica: Replica) -> None:
        self.move(replica, ReplicaEvent.EXITED)

    def _forget(self, replica: Replica) -> None:
        del self.by_id[replica.id], self._by_state[replica.state][replica.id]
        self.asked.pop(replica.id, None)
        self._endpoints.pop(replica.id, None)
        self._has_news = self._cluster.is_dirty = True
        if replica.node_id:
            self._cluster.nodes[replica.node_id].remove(replica)
            self.reserved_cpus -= replica.demand.get("CPU", 0)
            self._cluster.store.delete(replica)

    def move(self, replica: Replica, event: ReplicaEvent) -> None:
        state = next_state(replica.state, event)
        if state == GONE:
            self._forget(replica)
            return
        self._has_news |= "running" in (state, replica.state)
        self._by_state[state][replica.id] = self._by_state[replica.state].pop(replica.id)
        self._endpoints.pop(replica.id, None)
        replica.state, replica.since = state, self._cluster.now
        self._cluster.store.put(replica)
        self._cluster.is_dirty = True

    def command(self, replica: Replica, message: Message) -> None:
        self._cluster.send(self._cluster.nodes[replica.node_id].channel, message)

    def first_to_stop(self, replicas: list[Replica], count: int) -> list[Replica]:
        if not count:
            return []
        nodes = self._cluster.nodes
        serving = {
            node_id: sum(other.state == "running" for other in nodes[node_id].replicas.values())
            for node_id in {replica.node_id for replica in replicas if replica.node_id}
        }
        candidates = [
            Candidate(
                placed=bool(replica.node_id),
                ready=replica.state == "running",
                age=replica.age,
                outdated=self.must_move(replica),
                node=replica.node_id,
                on_head=replica.node_id == HEAD_NODE,
                node_replicas=serving.get(replica.node_id, 0),
            )
            for replica in replicas
        ]
        return [replicas[index] for index in stop_order(candidates)[:count]]

    def would_fit_without(self, old: Iterable[Replica], spec: DeploymentSpec) -> bool:
        """Whether stopping these replicas would make room for one of `spec`."""
        rooms = {room.node_id: room.copy() for room in self._cluster.open_rooms()}
        for replica in old:
            if replica.node_id in rooms:
                rooms[replica.node_id].release(self.name, replica.demand, replica.gpus)
        per_node = spec.config.max_replicas_per_node
        return bool(placement.place(self.name, self.demand(spec), rooms.values(), per_node))

    def publish(self, terms: Route) -> None:
        """`terms` is the route but for its replicas."""
        if not self._has_news and terms == self._terms:
            return
        cluster, self._has_news, self._terms = self._cluster, False, terms
        oldest_first = sorted(self.in_state("running"), key=lambda replica: replica.age)
        endpoints = [self._endpoints.get(one.id) or self._endpoint(one) for one in oldest_first]
        draining = self.in_state("leaving", "draining", "resuming")
        members = {"replicas": endpoints, "draining": [replica.id for replica in draining]}
        self._published = cluster.routers.publish(terms.model_copy(update=members), cluster.now)
        cluster.is_dirty = True
        for replica in draining:
            replica.dropped_at = replica.dropped_at or self._published

    def _endpoint(self, replica: Replica) -> Endpoint:
        """It is kept, since making every replica's again would be most of a route's cost."""
        self._endpoints[replica.id] = endpoint = Endpoint(
            replica_id=replica.id,
            node_id=replica.node_id,
            socket=replica.socket,
            host=self._cluster.nodes[replica.node_id].record.host,
            port=replica.port,
        )
        return endpoint
