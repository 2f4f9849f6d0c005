"""One deployment's target count: set by a deploy, or by the autoscaler from the traffic."""

from collections import deque

from miniserve.config import DeploymentConfig
from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import DeploymentRecord, Event
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import ReplicaCapacity, Sample


class Scaling:
    def __init__(self, cluster: Cluster, record: DeploymentRecord, note: RecordEvent) -> None:
        scaling = record.spec.config.scaling
        self.autoscaler = Autoscaler(scaling) if scaling else None
        self.events: deque[Event] = deque(maxlen=10)
        self._cluster = cluster
        self._record = record
        self._note = note

    @property
    def is_quiet(self) -> bool:
        """The count cannot change without new traffic."""
        return not self.autoscaler or self.autoscaler.quiet

    def adopt(self, before: DeploymentConfig, *, is_afresh: bool) -> None:
        """The record's spec has changed. A redeploy keeps the count, where the bounds allow."""
        config = self._record.spec.config
        scaling, was = config.scaling, before.scaling
        if is_afresh or not scaling:
            self._set(config.initial_count, "set by a deploy")
        else:
            low, high = scaling.min_replicas, scaling.max_replicas
            self._set(min(max(self._record.target, low), high), f"the bounds are {low} to {high}")
        if is_afresh or not scaling or not was or scaling.model_dump() != was.model_dump():
            self.autoscaler = Autoscaler(scaling) if scaling else None

    def decide(self, sample: Sample, replicas: ReplicaSet) -> None:
        cluster, record = self._cluster, self._record
        if not self.autoscaler or (self.is_quiet and not sample.peak):
            return
        cpus = round(cluster.spare_cpus() + replicas.reserved_cpus, 6)
        ready, slots = replicas.count("running"), record.spec.max_ongoing_requests
        fleet = ReplicaCapacity(record.target, ready, slots, record.startup_s, max(1, cpus))
        has_data = sample.peak or cluster.has_routers_back
        if decision := self.autoscaler.decide(cluster.now, sample if has_data else None, fleet):
            self._set(decision.target, decision.reason)

    def _set(self, target: int, reason: str) -> None:
        if target != (old := self._record.target):
            self._record.target, self._cluster.is_dirty = target, True
            self._cluster.store.put(self._record)
            news = f"{old} → {target}: {reason}"
            self.events.append(self._note("scale", news, old=old, new=target))
