"""The replicas of one deployment, and the commands that move each through its life."""

from collections.abc import Iterable

from miniserve.actor import messages
from miniserve.actor.messages import Endpoint, Key, Message, ReplicaReport
from miniserve.actor.spec import HEAD_NODE, DeploymentSpec, ReplicaConfig
from miniserve.controller.cluster import Cluster, room_name
from miniserve.controller.records import Replica, ReplicaState
from miniserve.policy import placement
from miniserve.policy.stop_order import Candidate, stop_order


def replica_config(spec: DeploymentSpec) -> ReplicaConfig:
    options = {name: getattr(spec.config, name) for name in ReplicaConfig.model_fields}
    return ReplicaConfig.model_validate(
        options | {"max_ongoing_requests": spec.max_ongoing_requests}
    )


class ReplicaSet:
    def __init__(self, cluster: Cluster, key: Key) -> None:
        self.by_id: dict[str, Replica] = {}
        self.has_changed = True
        """The routers have yet to be told."""
        self.starts = 0
        self.name = room_name(*key)
        self._cluster = cluster
        self._key = key

    def in_state(self, *states: ReplicaState) -> list[Replica]:
        return [replica for replica in self.by_id.values() if replica.state in states]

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
        self.by_id[replica.id] = replica
        self._cluster.is_dirty = True

    def start(self, replica: Replica, spec: DeploymentSpec) -> bool:
        """False if it fits nowhere."""
        cluster, demand = self._cluster, self.demand(spec)
        per_node = spec.config.max_replicas_per_node
        if not (fit := placement.place(self.name, demand, cluster.open_rooms(), per_node)):
            return False
        replica.node_id, replica.gpus, replica.demand = fit[0].node_id, fit[1], demand
        replica.started_at = cluster.now
        cluster.nodes[replica.node_id].add(replica)
        self.starts += 1
        self.move(replica, "starting")
        command = messages.StartReplica(
            replica_id=replica.id,
            app=replica.app,
            spec=spec,
            config=replica_config(spec),
            cpus=demand.get("CPU", 0),
            gpus=replica.gpus,
        )
        self.command(replica, command)
        return True

    def serve(self, replica: Replica, report: ReplicaReport) -> None:
        replica.socket, replica.port = report.socket, report.port
        if replica.state == "starting":
            replica.age = self._cluster.next_age()
        self.move(replica, "running")

    def configure(self, replica: Replica, config: ReplicaConfig) -> None:
        replica.is_configuring = True
        self.command(replica, messages.ConfigureReplica(replica_id=replica.id, config=config))

    def stop(self, replica: Replica, timeout_s: float) -> None:
        """One that serves is first dropped from the routes. Call again once that is confirmed."""
        if replica.state == "unplaced":
            self.remove(replica)
        elif replica.state == "running":
            replica.dropped_at, replica.can_resume = 0, True
            self.move(replica, "leaving")
        else:
            replica.can_resume = replica.can_resume and replica.state == "leaving"
            self.move(replica, "draining")
            self.command(replica, messages.StopReplica(replica_id=replica.id, timeout_s=timeout_s))

    def take_back(self, replica: Replica) -> None:
        replica.can_resume = False
        if replica.state == "leaving":
            self.move(replica, "running")
        else:
            self.move(replica, "resuming")
            self.command(replica, messages.ResumeReplica(replica_id=replica.id))

    def remove(self, replica: Replica) -> None:
        del self.by_id[replica.id]
        self.has_changed = self._cluster.is_dirty = True
        if replica.node_id:
            self._cluster.nodes[replica.node_id].remove(replica)
            self._cluster.store.delete(replica)

    def move(self, replica: Replica, state: ReplicaState) -> None:
        self.has_changed |= "running" in (state, replica.state)
        replica.state, replica.since = state, self._cluster.now
        self._cluster.store.put(replica)
        self._cluster.is_dirty = True

    def command(self, replica: Replica, message: Message) -> None:
        self._cluster.send(self._cluster.nodes[replica.node_id].line, message)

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
                outdated=bool(replica.node_id) and nodes[replica.node_id].record.is_draining,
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

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint(
                replica_id=replica.id,
                node_id=replica.node_id,
                socket=replica.socket,
                host=self._cluster.nodes[replica.node_id].record.host,
                port=replica.port,
            )
            for replica in sorted(self.in_state("running"), key=lambda replica: replica.age)
        ]
