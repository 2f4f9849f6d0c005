"""One deployment's target: the replica count that a deploy or the autoscaler asks for."""

from collections import deque
from typing import TYPE_CHECKING

from miniserve.config import DeploymentConfig
from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import DeploymentRecord, Event
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.policy.autoscaling.signals import ReplicaCapacity, Sample
from miniserve.spec import DeploymentSpec

if TYPE_CHECKING:
    from miniserve.policy.autoscaling.autoscaler import Autoscaler
    from miniserve.policy.autoscaling.custom import CustomPolicy

_KEPT_CHANGES = 10


class TargetControl:
    """Sets the `target` of a deployment's record, and records an event for each change."""

    def __init__(
        self,
        cluster: Cluster,
        record: DeploymentRecord,
        replicas: ReplicaSet,
        record_event: RecordEvent,
    ) -> None:
        self.autoscaler = _create_autoscaler(record.spec)
        self.changes: deque[Event] = deque(maxlen=_KEPT_CHANGES)
        """The latest changes of the target, for the status."""
        self.is_giving_way = False
        """True while another deployment waits for its room. The autoscaler then rests."""
        self._cluster = cluster
        self._record = record
        self._replicas = replicas
        self._record_event = record_event

    @property
    def custom(self) -> "CustomPolicy | None":
        """Set if the user's own policy decides."""
        return self.autoscaler.custom if self.autoscaler else None

    @property
    def is_quiet(self) -> bool:
        """True if the target cannot change without new traffic."""
        return self.autoscaler is None or self.autoscaler.quiet

    @property
    def may_get_more_replicas(self) -> bool:
        """True if replicas are on their way, or more traffic could raise the target."""
        if self._replicas.count("running") < self._record.target:
            return True
        scaling = self._record.spec.config.scaling
        if scaling is None or self.autoscaler is None:
            return False
        return self._record.target < scaling.max_replicas and not self.autoscaler.is_held_back

    def reset(self) -> None:
        """Return to the spec's initial count, with an autoscaler that remembers nothing."""
        self._set(self._record.spec.initial_count, "set by a deploy")
        self.autoscaler = _create_autoscaler(self._record.spec)

    def on_new_spec(self, old_config: DeploymentConfig) -> None:
        """Follow the record's new spec.

        An autoscaled count is kept, within the new bounds, unless `initial_replicas` has risen.
        """
        scaling = self._record.spec.config.scaling
        if scaling is None or self._record.spec.is_paused:
            self.reset()
            return
        low = scaling.min_replicas
        high = scaling.max_replicas
        self._set(min(max(self._record.target, low), high), f"the bounds are {low} to {high}")
        if self._record.spec.initial_count > old_config.initial_count:
            self.raise_to(self._record.spec.initial_count, "set by a deploy")
        old_scaling = old_config.scaling
        if (
            not (old_scaling and self.autoscaler)
            or scaling.model_dump() != old_scaling.model_dump()
        ):
            self.autoscaler = _create_autoscaler(self._record.spec)

    def raise_to(self, count: int, reason: str) -> None:
        """Raise an autoscaled target ahead of a load that is known to be coming."""
        scaling = self._record.spec.config.scaling
        if scaling is not None and self._record.target < min(count, scaling.max_replicas):
            self._set(min(count, scaling.max_replicas), reason)
            # A quiet one would never lower the target again.
            self.autoscaler = _create_autoscaler(self._record.spec)

    def give_way(self, count: int, reason: str) -> None:
        """Lower the target for another deployment's sake. See `on_demand.py`."""
        self.is_giving_way = True
        self._set(count, reason)
        # Otherwise the load that it remembers would bring the replicas back.
        self.autoscaler = _create_autoscaler(self._record.spec)

    def autoscale(self, sample: Sample, startup_s: float | None) -> None:
        if self.autoscaler is None or self.is_giving_way:
            return
        if self.is_quiet and not sample.peak:
            return
        cluster = self._cluster
        record = self._record
        cpus = round(cluster.spare_cpus() + self._replicas.reserved_cpus, 6)
        capacity = ReplicaCapacity(
            record.target,
            self._replicas.count("running"),
            record.spec.max_ongoing_requests,
            startup_s,
            max(1, cpus),
        )
        # Until the routers have found a new controller, a sample without load proves nothing.
        is_valid = sample.peak > 0 or cluster.have_routers_reconnected
        decision = self.autoscaler.decide(cluster.now, sample if is_valid else None, capacity)
        if decision:
            self._set(decision.target, decision.reason)

    def _set(self, target: int, reason: str) -> None:
        old = self._record.target
        if target == old:
            return
        self._record.target = target
        self._cluster.store.put(self._record)
        self._cluster.is_dirty = True
        event = self._record_event("scale", f"{old} → {target}: {reason}", old=old, new=target)
        self.changes.append(event)


def _create_autoscaler(spec: DeploymentSpec) -> "Autoscaler | None":
    config = spec.config
    if config.scaling is None or spec.is_paused:
        return None
    from miniserve.policy.autoscaling.autoscaler import Autoscaler

    return Autoscaler(config.scaling)
