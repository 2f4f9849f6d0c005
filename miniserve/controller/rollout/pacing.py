"""How many replicas one deployment starts and stops in a pass.

`policy/rollout.py` has the arithmetic of the two strategies. Start-first runs extra replicas (the
surge), and stops an old one only when a new one is ready. Stop-first stops old replicas to make
room, down to a floor. This module chooses between them.
"""

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.grouping import ReplicaGroups
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.policy import rollout


class Pacer:
    """Plans the starts and stops of one deployment's next pass."""

    def __init__(
        self,
        cluster: Cluster,
        record: DeploymentRecord,
        replicas: ReplicaSet,
        record_event: RecordEvent,
    ) -> None:
        self._cluster = cluster
        self._record = record
        self._replicas = replicas
        self._record_event = record_event

    @property
    def percentage(self) -> float:
        """The `rolling_update_percentage` in force: the deployment's, or else the instance's."""
        config = self._record.spec.config
        instance_default = self._cluster.settings.rolling_update_percentage
        if instance_default is None or "rolling_update_percentage" in config.model_fields_set:
            return config.rolling_update_percentage
        return instance_default

    def step_size(self, count: int) -> int:
        """How many of `count` replicas an update replaces or reconfigures at a time."""
        return rollout.step_size(count, self.percentage)

    def plan(self, count: int, groups: ReplicaGroups, shortage: str) -> rollout.Moves:
        """The next moves toward `count` up-to-date replicas.

        `shortage` says why a replica could not be placed in the last pass, if one could not.
        """
        moves = self._plan_versions(count, groups, shortage)
        if not groups.sick:
            return moves
        step = self.step_size(count)
        surge = rollout.surge_size(count, step, self._record.spec.config.max_surge_percent)
        if shortage and self._do_replicas_block_the_surge(groups.sick, groups.count()):
            surge = 0
        out_of_service = sum(replica.is_out_of_service for replica in groups.sick)
        # The other stopping replicas may be resumed as successors, so they must not delay those.
        census = groups.count()._replace(stopping=len(groups.stopping_old))
        return rollout.replace_sick(
            count, census, moves, out_of_service=out_of_service, surge=surge, step=step
        )

    def _plan_versions(self, count: int, groups: ReplicaGroups, shortage: str) -> rollout.Moves:
        record = self._record
        census = groups.count()
        max_surge_percent = record.spec.config.max_surge_percent
        if not groups.old:
            if not groups.stopping_old:
                self._set_stop_first_from(None)
            # With no surge allowed, an old replica must have exited before its successor starts.
            if not groups.stopping_old or max_surge_percent != 0:
                # No replica is left to replace, so this is plain scaling, with no limit on starts.
                return rollout.start_first(count, census, surge=count)

        surge = rollout.surge_size(count, self.step_size(count), max_surge_percent)
        # The replicas of a draining node all move at once.
        moving = [replica for replica in groups.old if self._replicas.is_on_draining_node(replica)]
        surge = max(surge, len(moving))
        if surge and record.stop_first_from is None:
            if not (shortage and self._do_replicas_block_the_surge(groups.old, census)):
                return rollout.start_first(count, census, surge)
            self._set_stop_first_from(census.old + census.ready)
            self._record_event(
                "deploy", f"no room for an extra replica, so old ones stop first: {shortage}"
            )
        return self._plan_stop_first(count, census)

    def _plan_stop_first(self, count: int, census: rollout.Census) -> rollout.Moves:
        # The floor is the fewest replicas that may be serving. It is computed from the highest
        # count that has served, because the target may not fit on the nodes.
        full_strength = count
        if self._record.stop_first_from is not None:
            most_serving = max(self._record.stop_first_from, self._replicas.count("running"))
            self._set_stop_first_from(most_serving)
            if most_serving:
                full_strength = min(count, most_serving)
        floor = full_strength - self.step_size(full_strength)
        return rollout.stop_first(count, census, floor)

    def _set_stop_first_from(self, serving: int | None) -> None:
        """Store the most replicas that have served since stop-first began.

        Counting them again after some have stopped, as a new controller would, lowers the floor.
        """
        if serving != self._record.stop_first_from:
            self._record.stop_first_from = serving
            self._cluster.store.put(self._record)

    def _do_replicas_block_the_surge(self, replicas: list[Replica], census: rollout.Census) -> bool:
        """True if only stopping some of these replicas can make room for a new one."""
        spec = self._record.spec
        if not census.unplaced or census.starting or census.stopping:
            return False
        if self._cluster.can_launch_node_for(self._replicas.demand(spec)):
            return False
        if self._replicas.would_fit(spec):
            return False
        return self._replicas.would_fit(spec, without=replicas)
