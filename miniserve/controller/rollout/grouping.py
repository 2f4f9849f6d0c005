"""Sorting a deployment's replicas into the groups that a pass acts on.

Most replicas need nothing in most passes. Such a replica is *steady*: it runs, is up to date and
healthy, and has the wanted options. A pass only counts those, so its cost does not grow with their
number. Whatever may end a replica's steadiness calls `ReplicaSet.recheck`.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from miniserve.controller.records import Replica
from miniserve.controller.rollout.reconfiguring import Reconfiguring
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.rollout.revision import Revision
from miniserve.policy.rollout import Census


@dataclass
class ReplicaGroups:
    """A deployment's replicas, in the groups that `Census` counts."""

    old: list[Replica] = field(default_factory=list)
    """Not up to date, and not stopping yet."""

    # The replicas of these five groups are up to date.
    steady: Collection[Replica] = ()
    """A live view, so read it before stopping any replica."""
    other_ready: list[Replica] = field(default_factory=list)
    sick: list[Replica] = field(default_factory=list)
    starting: list[Replica] = field(default_factory=list)
    unplaced: list[Replica] = field(default_factory=list)

    stopping_old: list[Replica] = field(default_factory=list)
    """These include the sick ones, which must not be resumed either."""
    stopping_up_to_date: list[Replica] = field(default_factory=list)

    def count(self) -> Census:
        return Census(
            old=len(self.old),
            ready=len(self.steady) + len(self.other_ready),
            starting=len(self.starting),
            unplaced=len(self.unplaced),
            stopping=len(self.stopping_old) + len(self.stopping_up_to_date),
            sick=len(self.sick),
        )

    @property
    def configurable(self) -> list[Replica]:
        """The up-to-date replicas that answer calls, and that may lack the wanted options."""
        return self.other_ready + [one for one in self.sick if not one.is_out_of_service]


class Grouping:
    """Judges replicas against one spec. A deployment makes a new one for each spec."""

    def __init__(
        self, replicas: ReplicaSet, current: Revision, reconfiguring: Reconfiguring
    ) -> None:
        self._replicas = replicas
        self._current = current
        self._reconfiguring = reconfiguring
        replicas.recheck_all()

    def is_up_to_date(self, replica: Replica) -> bool:
        """True if the replica can stay. Any other replica is old, and will be replaced."""
        return (
            self._current.can_keep(replica)
            and self._reconfiguring.can_update_in_place(replica)
            and not self._replicas.is_on_draining_node(replica)
        )

    def is_steady(self, replica: Replica) -> bool:
        if replica.state != "running" or replica.is_substitute:
            return False
        if replica.sickness or replica.memory_warning:
            return False
        return self.is_up_to_date(replica) and not self._reconfiguring.is_behind(replica)

    def group(self) -> ReplicaGroups:
        groups = ReplicaGroups(steady=self._replicas.steady.values())
        for replica in list(self._replicas.unsteady.values()):
            if self.is_steady(replica):
                self._replicas.mark_steady(replica)
            elif replica.state != "missing":
                self._group_of(replica, groups).append(replica)
        return groups

    def _group_of(self, replica: Replica, groups: ReplicaGroups) -> list[Replica]:
        is_up_to_date = self.is_up_to_date(replica)
        if replica.state in ("leaving", "draining"):
            if is_up_to_date and not replica.sickness:
                return groups.stopping_up_to_date
            return groups.stopping_old
        if not is_up_to_date:
            return groups.old
        if replica.sickness:
            return groups.sick
        if replica.state == "running":
            return groups.other_ready
        if replica.node_id:
            return groups.starting
        return groups.unplaced
