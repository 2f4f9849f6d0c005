"""Starting and stopping the replicas of one deployment.

`Deployment` decides what should happen to a replica, and `ReplicaSet` carries it out. Each action
changes the replica's state by the table in `lifecycle.py`, stores the replica, keeps its node's
reservations right, and sends the command to the node's worker.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from miniserve.controller import templates
from miniserve.controller.cluster import Cluster
from miniserve.controller.records import DeploymentRecord, Replica, ReplicaState
from miniserve.controller.rollout.lifecycle import GONE, ReplicaEvent, next_state
from miniserve.controller.rollout.ranking import Ranking
from miniserve.controller.rollout.revision import Revision, Revisions
from miniserve.controller.rollout.route import RoutePublisher
from miniserve.controller.traffic import Traffic
from miniserve.policy import placement
from miniserve.policy.stop_order import Candidate, stop_order
from miniserve.spec import HEAD_NODE, DeploymentSpec, ReplicaConfig, full_name
from miniserve.wire import messages
from miniserve.wire.messages import Message, ReplicaReport


def replica_config(spec: DeploymentSpec) -> ReplicaConfig:
    """The options of a spec that a running replica can take in place."""
    options = {name: getattr(spec.config, name) for name in ReplicaConfig.model_fields}
    options["max_ongoing_requests"] = spec.max_ongoing_requests
    return ReplicaConfig.model_validate(options)


class PendingConfig(NamedTuple):
    """A ConfigureReplica command that has not been answered yet."""

    replica: Replica
    config_id: str
    sent_at: float


class ReplicaSet:
    """The replicas of one deployment, across all its revisions."""

    def __init__(
        self,
        cluster: Cluster,
        record: DeploymentRecord,
        revisions: Revisions,
        route: RoutePublisher,
    ) -> None:
        self.full_name = full_name(record.app, record.spec.name)
        """A canary shares this name with the stable deployment, and so its limit for each node."""
        self.reserved_cpus = 0.0
        self.starts = 0
        """How many replicas this controller has started."""
        self.pending_configs: dict[str, PendingConfig] = {}
        """By the id of the replica."""
        self.steady: dict[str, Replica] = {}
        self.unsteady: dict[str, Replica] = {}
        """Each replica is in one of these two, by its id. See `grouping.py`."""
        self._ranking = Ranking(record)
        self._cluster = cluster
        self._record = record
        self._revisions = revisions
        self._route = route

    # Queries

    def __iter__(self) -> Iterator[Replica]:
        for revision in self._revisions:
            yield from revision.replicas.values()

    def __len__(self) -> int:
        return sum(len(revision.replicas) for revision in self._revisions)

    def in_state(self, state: ReplicaState) -> list[Replica]:
        replicas: list[Replica] = []
        for revision in self._revisions:
            replicas += revision.in_state(state)
        return replicas

    def count(self, state: ReplicaState) -> int:
        count = 0
        for revision in self._revisions:
            count += revision.count(state)
        return count

    def is_on_draining_node(self, replica: Replica) -> bool:
        node = self._cluster.nodes.get(replica.node_id)
        return node is not None and node.record.is_draining

    def demand(self, spec: DeploymentSpec) -> dict[str, float]:
        """The resources that one replica of `spec` reserves.

        Under --cluster it reserves one CPU by default, or more replicas would never need a node.
        """
        default_cpus = 1 if self._cluster.settings.cluster else 0
        return spec.reservation.demand(default_cpus=default_cpus)

    def would_fit(self, spec: DeploymentSpec, *, without: Iterable[Replica] = ()) -> bool:
        """True if a replica of `spec` would fit on some node once those in `without` had exited."""
        capacities = {
            capacity.node_id: capacity.copy() for capacity in self._cluster.open_capacities()
        }
        for replica in without:
            if replica.node_id in capacities:
                capacities[replica.node_id].release(self.full_name, replica.demand, replica.gpus)
        fit = placement.place(
            self.full_name,
            self.demand(spec),
            capacities.values(),
            spec.config.max_replicas_per_node,
        )
        return fit is not None

    def first_to_stop(self, replicas: list[Replica], count: int, traffic: Traffic) -> list[Replica]:
        """The `count` replicas, of those given, that the stop order puts first."""
        if not count:
            return []
        awaited_s = traffic.awaited_s()
        running_by_node = {
            node_id: self._cluster.nodes[node_id].count_running()
            for node_id in {replica.node_id for replica in replicas if replica.node_id}
        }
        candidates = [
            Candidate(
                placed=bool(replica.node_id),
                ready=replica.state == "running",
                ready_order=replica.ready_order,
                on_draining_node=self.is_on_draining_node(replica),
                node=replica.node_id,
                on_head=replica.node_id == HEAD_NODE,
                node_replicas=running_by_node.get(replica.node_id, 0),
                is_sick=replica.sickness is not None,
                is_out_of_service=replica.is_out_of_service,
                awaited_s=awaited_s.get(replica.id),
                is_substitute=replica.is_substitute,
            )
            for replica in replicas
        ]
        return [replicas[index] for index in stop_order(candidates)[:count]]

    # Steadiness

    def recheck(self, replica: Replica) -> None:
        """Have the next pass look at a replica, because something about it may have changed."""
        self.steady.pop(replica.id, None)
        self.unsteady[replica.id] = replica
        self._route.on_replica_changed(replica)

    def recheck_all(self) -> None:
        self.steady.clear()
        self.unsteady = {replica.id: replica for replica in self}

    def mark_steady(self, replica: Replica) -> None:
        self.steady[replica.id] = self.unsteady.pop(replica.id)

    # Actions, in the order of a replica's life

    def create(self, revision: Revision, *, is_stand_in: bool = False) -> None:
        """Add an unplaced replica to a revision."""
        deployment = self._record.spec.name
        replica = Replica(
            id=self._cluster.next_replica_id(deployment),
            app=self._record.app,
            deployment=deployment,
            version=revision.version,
            ready_order=self._cluster.next_sequence(),
            callees=revision.spec.callees,
            is_stand_in=is_stand_in,
            is_canary=self._record.canary_id != messages.NO_CANARY,
            is_substitute=self.count("missing") > 0,
        )
        self.add(replica)

    def add(self, replica: Replica) -> None:
        """Take charge of a replica that is new, or that an earlier controller stored."""
        self._revisions.add_replica(replica)
        self._cluster.is_dirty = True
        if replica.node_id:
            self._reserve(replica)
        self._follow_state(replica)

    def take_over(self, canary: "ReplicaSet") -> None:
        """Make a canary's replicas this deployment's own. Their processes do not notice."""
        for replica in self:
            replica.can_resume = False  # It has the version or the user_config that is replaced.
        for replica in list(canary):
            canary._forget(replica)
            replica.is_canary = False
            self._revisions.add_replica(replica)
            if replica.node_id:
                self._cluster.store.put(replica)
            self._follow_state(replica)
        self.reserved_cpus += canary.reserved_cpus
        self.starts += canary.starts
        self.pending_configs.update(canary.pending_configs)

    def settle_ranks(self) -> None:
        """Close the gaps between the ranks, and tell each replica whose numbers have changed."""
        if self._ranking.is_settled(self.count("running")):
            return
        for replica in self._ranking.settle(self.in_state("running")):
            self._cluster.store.put(replica)
            self._send(replica, messages.SetRank(replica_id=replica.id, rank=replica.rank))

    def start(self, replica: Replica) -> bool:
        """Place an unplaced replica, and tell the worker to start it. False if it fits nowhere."""
        cluster = self._cluster
        spec = self._revisions.of(replica).spec
        demand = self.demand(spec)
        fit = placement.place(
            self.full_name,
            demand,
            cluster.open_capacities(),
            spec.config.max_replicas_per_node,
            templates.saved_s_by_node(cluster.nodes.values(), replica.app, spec),
        )
        if fit is None:
            return False
        capacity, gpus = fit
        config = replica_config(spec)
        replica.node_id = capacity.node_id
        replica.rank = self._ranking.next_rank(capacity.node_id)
        replica.gpus = gpus
        replica.demand = demand
        replica.started_at = cluster.now
        replica.config_id = config.id
        self._reserve(replica)
        self.starts += 1
        self._transition(replica, ReplicaEvent.PLACED)
        command = messages.StartReplica(
            replica_id=replica.id,
            app=replica.app,
            spec=spec,
            config=config,
            config_id=replica.config_id,
            cpus=demand.get("CPU", 0),
            gpus=gpus,
            rank=replica.rank,
            canary_id=self._record.canary_id,
        )
        self._send(replica, command)
        return True

    def on_ready(self, replica: Replica, report: ReplicaReport) -> None:
        if not replica.socket:  # A replica that resumes or returns keeps its place in the order.
            replica.ready_order = self._cluster.next_sequence()
        replica.socket = report.socket
        replica.port = report.port
        self._transition(replica, ReplicaEvent.READY)

    def configure(self, replica: Replica, config: ReplicaConfig, config_id: str) -> None:
        """Tell a running replica to take new options in place."""
        self.pending_configs[replica.id] = PendingConfig(replica, config_id, self._cluster.now)
        command = messages.ConfigureReplica(
            replica_id=replica.id, config=config, config_id=config_id
        )
        self._send(replica, command)

    def condemn(self, replica: Replica) -> None:
        """Mark a replica for replacement, whatever its version."""
        if not replica.is_condemned:
            replica.is_condemned = True
            self.recheck(replica)
            self._cluster.store.put(replica)

    def stop(self, replica: Replica, timeout_s: float) -> None:
        """Begin to stop a replica. A running one only leaves the route; `drain` comes next."""
        self._transition(replica, ReplicaEvent.STOP)
        if replica.state == "leaving":
            replica.dropped_in_seq = None
            replica.can_resume = True
            replica.may_wait_for_calls = True
        elif replica.state == "draining":
            replica.can_resume = False
            self._send(replica, messages.StopReplica(replica_id=replica.id, timeout_s=timeout_s))

    def drain(self, replica: Replica, timeout_s: float) -> None:
        """Tell the worker to stop a leaving replica that every router has dropped."""
        self._transition(replica, ReplicaEvent.UNROUTED)
        self._send(replica, messages.StopReplica(replica_id=replica.id, timeout_s=timeout_s))

    def resume(self, replica: Replica) -> None:
        """Take back the stop of a replica whose `can_resume` is true."""
        replica.can_resume = False
        self._transition(replica, ReplicaEvent.RESUME)
        if replica.state == "resuming":
            self._send(replica, messages.ResumeReplica(replica_id=replica.id))

    def on_worker_stops(self, replica: Replica) -> None:
        replica.can_resume = False
        self._transition(replica, ReplicaEvent.WORKER_STOPS)

    def on_node_silent(self, replica: Replica) -> None:
        replica.was_running = replica.state == "running"
        replica.can_resume = False
        self.pending_configs.pop(replica.id, None)
        self._transition(replica, ReplicaEvent.NODE_SILENT)

    def on_still_starting(self, replica: Replica) -> None:
        self._transition(replica, ReplicaEvent.STILL_STARTING)

    def keep_substitutes(self) -> None:
        """Make the substitutes ordinary replicas. Call this once none can be surplus any more."""
        for replica in self.unsteady.values():
            if replica.is_substitute:
                replica.is_substitute = False
                self._cluster.store.put(replica)

    def on_exit(self, replica: Replica) -> None:
        self._transition(replica, ReplicaEvent.EXITED)

    # Bookkeeping

    def _transition(self, replica: Replica, event: ReplicaEvent) -> None:
        """Apply an event. No other code changes a replica's state."""
        state = next_state(replica.state, event)
        self._cluster.is_dirty = True
        if state == GONE:
            self._remove(replica)
            return
        self._revisions.of(replica).set_state(replica, state)
        replica.since = self._cluster.now
        self._cluster.store.put(replica)
        self._follow_state(replica)

    def _follow_state(self, replica: Replica) -> None:
        if replica.state == "running":
            host = self._cluster.nodes[replica.node_id].record.host
            self._revisions.of(replica).add_endpoint(replica, host)
        self._ranking.follow(replica)
        self.recheck(replica)

    def _forget(self, replica: Replica) -> None:
        self._revisions.of(replica).remove(replica)
        self._ranking.release(replica)
        self.steady.pop(replica.id, None)
        self.unsteady.pop(replica.id, None)

    def _remove(self, replica: Replica) -> None:
        self._forget(replica)
        self.pending_configs.pop(replica.id, None)
        self._route.on_replica_changed(replica)
        if replica.node_id:
            self._cluster.nodes[replica.node_id].remove(replica)
            self.reserved_cpus -= replica.demand.get("CPU", 0)
            self._cluster.store.delete(replica)

    def _reserve(self, replica: Replica) -> None:
        self._cluster.nodes[replica.node_id].add(replica)
        self.reserved_cpus += replica.demand.get("CPU", 0)

    def _send(self, replica: Replica, command: Message) -> None:
        self._cluster.send(self._cluster.nodes[replica.node_id].channel, command)
