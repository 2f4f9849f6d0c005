"""Making room for a deployment that has no replica, by stopping others that may scale to zero.

`policy/turns.py` chooses them. A *handover* lasts from that choice until the waiting deployment
has been placed. Meanwhile the givers cannot grow, and the receiver is the first to be placed.
The givers' replicas finish their calls, and their queued calls wait for the next turn.
"""

from collections.abc import Iterable
from typing import NamedTuple

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica
from miniserve.controller.rollout.deployment import Deployment
from miniserve.policy import turns
from miniserve.wire.messages import NO_CANARY


class _Handover(NamedTuple):
    givers: list[Deployment]
    replicas: list[Replica]
    """Those whose room the receiver gets."""


class OnDemand:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: dict[Deployment, _Handover | None] = {}
        """The deployments that have no room, the one that has waited longest first."""

    @property
    def receivers(self) -> list[Deployment]:
        return [deployment for deployment, handover in self._waiting.items() if handover]

    def reconcile(self, deployments: list[Deployment]) -> None:
        waiting = [deployment for deployment in deployments if _has_no_room(deployment)]
        for deployment, handover in list(self._waiting.items()):
            if handover and (deployment not in waiting or not _is_under_way(handover)):
                self._end(deployment, handover)
            if deployment not in waiting:
                del self._waiting[deployment]
        for deployment in waiting:
            self._waiting.setdefault(deployment, None)
        for deployment, handover in self._waiting.items():
            if handover is None:
                self._waiting[deployment] = self._begin(deployment, deployments)

    def _end(self, receiver: Deployment, handover: _Handover) -> None:
        self._waiting[receiver] = None
        for giver in handover.givers:
            giver.target_control.is_giving_way = False

    def _begin(self, receiver: Deployment, deployments: list[Deployment]) -> _Handover | None:
        replicas = receiver.replicas
        if self._cluster.can_launch_node_for(replicas.demand(receiver.spec)):
            return None
        promised = [one for other in self._waiting.values() if other for one in other.replicas]
        stopping = [one for one in _stopping_replicas(deployments) if one not in promised]
        if stopping and replicas.would_fit(receiver.spec, without=stopping):
            return None
        holders = [one for one in deployments if _may_give_way(one, receiver)]

        def replicas_of(stops: turns.Stops) -> list[Replica]:
            return [one for index, count in stops.items() for one in _first(holders[index], count)]

        stops = turns.choose_stops(
            [self._describe(holder) for holder in holders],
            lambda stops: replicas.would_fit(receiver.spec, without=stopping + replicas_of(stops)),
        )
        if not stops:
            return None
        handover = _Handover([holders[index] for index in stops], replicas_of(stops))
        for index, count in stops.items():
            holder = holders[index]
            why = "it is idle" if self._describe(holder).is_idle else "its turn is over"
            needer = f"{receiver.record.app}/{receiver.spec.name}"
            remaining = holder.replicas.count("running") - count
            holder.target_control.give_way(remaining, f"{why}, and {needer} needs its room")
        return handover

    def _describe(self, holder: Deployment) -> turns.Holder:
        now = self._cluster.now
        running = holder.replicas.in_state("running")
        ready_s = now - min(replica.since for replica in running)
        idle_s = min(ready_s, now - holder.traffic.active_at)
        if holder.traffic.running or holder.traffic.queued:
            idle_s = 0
        return turns.Holder(len(running), idle_s, ready_s, holder.warmth.startup_s or 0)


def _is_under_way(handover: _Handover) -> bool:
    """True while some giver still has more replicas than its target."""
    return any(len(list(giver.replicas)) > giver.record.target for giver in handover.givers)


def _has_no_room(deployment: Deployment) -> bool:
    if not deployment.shortage or deployment.is_retiring:
        return False
    return not any(replica.node_id for replica in deployment.replicas)


def _may_give_way(holder: Deployment, receiver: Deployment) -> bool:
    scaling = holder.spec.config.scaling
    if scaling is None or scaling.min_replicas > 0 or not holder.replicas.count("running"):
        return False
    is_in_canary = holder.split is not None or holder.record.canary_id != NO_CANARY
    if is_in_canary or not holder.is_settled or holder.target_control.is_giving_way:
        return False
    # Its calls could not end before the receiver has answered them.
    return not (holder.traffic.running and receiver.key in holder.called_keys)


def _first(holder: Deployment, count: int) -> list[Replica]:
    running = holder.replicas.in_state("running")
    return holder.replicas.first_to_stop(running, count, holder.traffic)


def _stopping_replicas(deployments: Iterable[Deployment]) -> list[Replica]:
    return [
        replica
        for deployment in deployments
        for replica in deployment.replicas.in_state("leaving")
        + deployment.replicas.in_state("draining")
    ]
