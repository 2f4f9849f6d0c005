"""One deployment: from its spec and its replicas' reports to the replicas to start and stop."""

import math
from dataclasses import dataclass, field
from functools import partial

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.faults import headline
from miniserve.controller.rollout.health import Health
from miniserve.controller.rollout.lifecycle import ReplicaEvent
from miniserve.controller.rollout.reconfiguring import Reconfiguring
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.rollout.target import Scaling
from miniserve.controller.traffic import Traffic
from miniserve.policy import placement, rollout
from miniserve.spec import DeploymentSpec, digest
from miniserve.wire.messages import ReplicaReport, Route

# A replica that was asked to resume and has not by then is taken to be exiting.
_RESUME_S = 0.5


@dataclass
class Groups:
    """A deployment's replicas, as `rollout.Census` counts them."""

    old: list[Replica] = field(default_factory=list)
    ready: list[Replica] = field(default_factory=list)
    starting: list[Replica] = field(default_factory=list)
    unplaced: list[Replica] = field(default_factory=list)
    draining: list[Replica] = field(default_factory=list)

    @property
    def census(self) -> rollout.Census:
        return rollout.Census(*map(len, vars(self).values()))


class Deployment:
    def __init__(self, cluster: Cluster, record: DeploymentRecord) -> None:
        self.record = record
        self.key = record.app, record.spec.name
        self.replicas = ReplicaSet(cluster, self.key)
        self.traffic = Traffic(cluster.now)
        self.fallback: DeploymentSpec | None = None
        """What an update would return to."""
        self.closed_because: str | None = None
        self.retiring_since: float | None = None
        self.shortage = ""
        self.census = rollout.Census()
        self.has_served = False
        """It has been settled at some time under this controller."""
        self.progressed_at: float | None = None
        self._cluster = cluster
        self._note = partial(cluster.record_event, app=record.app, deployment=record.spec.name)
        self.scaling = Scaling(cluster, record, self._note)
        self.health = Health(cluster, self._note)
        self.reconfiguring = Reconfiguring(self.replicas, record.spec)
        self._best_progress = -math.inf
        self._has_let_go = False

    @property
    def spec(self) -> DeploymentSpec:
        return self.record.spec

    @property
    def percentage(self) -> float:
        config, default = self.spec.config, self._cluster.settings.rolling_update_percentage
        is_set = "rolling_update_percentage" in config.model_fields_set
        return config.rolling_update_percentage if is_set or default is None else default

    @property
    def is_settled(self) -> bool:
        """Its spec is in force. An autoscaler's wish for more does not hold up a deploy."""
        needed = max(
            min(self.record.target, self.spec.config.initial_count), self.record.needs_trial
        )
        return not (self.census.old or self.reconfiguring.behind) and self.census.ready >= needed

    @property
    def is_at_rest(self) -> bool:
        """Time alone gives a pass nothing to do here."""
        is_whole = self.census == rollout.Census(ready=self.record.target)
        return is_whole and self.is_settled and self.retiring_since is None

    @property
    def is_quiet(self) -> bool:
        """It has no load to sample, and no count that may fall."""
        return self.traffic.is_quiet and (self.scaling.is_quiet or self.retiring_since is not None)

    @property
    def has_retired(self) -> bool:
        return self._has_let_go and not self.replicas.by_id

    @property
    def cannot_start(self) -> bool:
        return self.health.failures >= self.spec.config.max_constructor_retry_count

    # What its application says.

    def adopt(self, spec: DeploymentSpec, generation: int, *, is_update: bool) -> None:
        record, before, was_retiring = self.record, self.spec, self.retiring_since is not None
        record.spec = spec
        record.generation = generation
        self._cluster.store.put(record)
        self.progressed_at, self._best_progress = self._cluster.now, -math.inf
        if not was_retiring and digest(spec.model_dump()) == digest(before.model_dump()):
            return
        if spec.version != before.version:
            record.needs_trial, record.crashes = is_update, 0
        self.scaling.adopt(before.config, is_afresh=was_retiring)
        self.health = Health(self._cluster, self._note)
        self.reconfiguring = Reconfiguring(self.replicas, spec)
        self.retiring_since, self.closed_because, self._has_let_go = None, None, False

    def retire(self) -> None:
        if self.retiring_since is None:
            self.retiring_since = self._cluster.now

    # What workers say.

    def hear(self, replica: Replica, report: ReplicaReport) -> None:
        self._cluster.is_dirty = True
        replica.pid = report.pid or replica.pid
        replica.log_file = report.log_file or replica.log_file
        replica.config_id = report.config_id or replica.config_id
        match replica.state, report.state:
            case _, "exited":
                self.lose(replica, report.error or "It exited.")
            case _, "configured":
                self.reconfiguring.hear(replica, report.error)
                self._cluster.store.put(replica)
            case (_, "unhealthy") | ("starting" | "running" | "leaving", "stopping"):
                # Its worker is stopping it unasked.
                if (replica.state, report.state) == ("running", "unhealthy"):
                    self._count_casualty(replica, "turned unhealthy", report.error)
                replica.can_resume = False
                self.replicas.move(replica, ReplicaEvent.WORKER_STOPS)
            case "draining", "starting" | "ready":
                self.replicas.stop(replica, self._drain_timeout_s())  # The command was lost.
            case "starting" | "resuming", "ready":
                self._welcome(replica, report)

    def lose(self, replica: Replica, error: str | None) -> None:
        """It is gone. Without an error, through no fault of its own."""
        if replica.state == "running" and error:
            self._count_casualty(replica, "died", error)
        elif replica.state == "running":
            self._stand_in_for(replica)
        elif replica.state == "starting" and error:
            self._count_failed_start(replica, error)
        self.replicas.remove(replica)

    def _welcome(self, replica: Replica, report: ReplicaReport) -> None:
        record, took_s = self.record, self._cluster.now - replica.started_at
        if replica.state == "starting" and replica.version == self.spec.version:
            self.health.started(replica)
            record.startup_s = (took_s + (record.startup_s or took_s)) / 2
            self._cluster.store.put(record)
        self.replicas.serve(replica, report)

    def _count_failed_start(self, replica: Replica, error: str) -> None:
        if replica.version == self.spec.version and self.reconfiguring.has_user_config(replica):
            self.health.failed_to_start(replica, error)

    def _count_casualty(self, replica: Replica, what: str, error: str) -> None:
        if replica.version == self.spec.version:
            self.record.crashes += 1
            self._cluster.store.put(self.record)
        self.health.lost(replica, what, error, self.record.target)
        self._stand_in_for(replica)

    def _stand_in_for(self, replica: Replica) -> None:
        if self.fallback and self._is_still_relied_on(replica):
            self.replicas.add(self.fallback, is_stand_in=True)

    def _is_still_relied_on(self, replica: Replica) -> bool:
        """The new version may never come up, so until it has, the old one is kept at strength."""
        is_fallback = self.fallback is not None and replica.version == self.fallback.version
        return is_fallback and self.record.needs_trial

    # The pass.

    def autoscale(self, cpu: float) -> None:
        now = self._cluster.now
        sample = self.traffic.sample(now, cpu)
        self.traffic.extend_timeline(now, self.replicas.count("running"), self.record.target)
        if self.retiring_since is None:
            self.scaling.decide(sample, self.replicas)

    def reconcile(self) -> None:
        self._expire()
        groups = self._groups()
        if groups.ready and self.record.needs_trial:
            self.record.needs_trial, self._cluster.is_dirty = False, True
            self._cluster.store.put(self.record)
        count = self._count()
        moves = self._plan(count, groups)
        newer = groups.ready + groups.starting + groups.unplaced
        stopping = self.replicas.first_to_stop(groups.old, moves.stop_old)
        for replica in stopping + self.replicas.first_to_stop(newer, moves.stop_new):
            self.replicas.stop(replica, self._drain_timeout_s())
        self._grow(moves.start, groups)
        self._place()
        if self._cluster.is_dirty:  # Most passes move nothing.
            groups = self._groups()
        step = rollout.step_size(count, self.percentage)
        self.reconfiguring.advance(groups.ready, step, self._cluster.now)
        self._take_stock(groups.census, count)
        self._publish()

    def _take_stock(self, census: rollout.Census, count: int) -> None:
        self.census = census
        self.has_served |= self.is_settled
        self.health.is_recovering &= census.ready < count
        progress = census.ready - self.reconfiguring.behind - census.old
        if progress > self._best_progress or self.is_settled:
            self._best_progress, self.progressed_at = progress, self._cluster.now
        if not count:
            self.health.failures = 0  # So that the next request is given a fresh start.

    def _count(self) -> int:
        if self.retiring_since is None:
            return max(self.record.target, self.record.needs_trial)
        is_quiet = self.replicas.is_closed and not self.traffic.queued
        self._has_let_go |= is_quiet or bool(self.closed_because) or not self._drain_timeout_s()
        return 0 if self._has_let_go else self.record.target

    def _drain_timeout_s(self) -> float:
        spent_s = 0 if self.retiring_since is None else self._cluster.now - self.retiring_since
        return max(0, self.spec.config.graceful_shutdown_timeout_s - spent_s)

    def _expire(self) -> None:
        """End the waits that are over, and the starts that no longer lead anywhere."""
        now, deadline_s = self._cluster.now, self.spec.config.progress_deadline_s
        overdue = now - deadline_s - 1  # A second's grace, so that a deploy's deadline comes first.
        self.reconfiguring.replace_hung(asked_before=overdue)
        for replica in self.replicas.in_state("unplaced", "starting", "resuming", "leaving"):
            if replica.state == "leaving":
                if self.replicas.is_dropped(replica):
                    self.replicas.drain(replica, self._drain_timeout_s())
                continue
            if replica.state == "resuming":
                is_over = now - replica.since > _RESUME_S or not self._is_current(replica)
            elif not self._is_current(replica):
                is_over = not (replica.is_stand_in and self._is_still_relied_on(replica))
            elif is_over := replica.state == "starting" and replica.since < overdue:
                late = f"It was not ready within progress_deadline_s ({deadline_s:g} s)."
                self._count_failed_start(replica, late)
            if is_over:
                self.replicas.stop(replica, self._drain_timeout_s())

    def _is_current(self, replica: Replica) -> bool:
        return (
            replica.version == self.spec.version
            and self.reconfiguring.can_reach(replica)
            and not self.replicas.must_move(replica)
        )

    def _groups(self) -> Groups:
        groups = Groups()
        for replica in self.replicas.by_id.values():
            if replica.state in ("leaving", "draining"):
                groups.draining.append(replica)
            elif not self._is_current(replica):
                groups.old.append(replica)
            elif replica.state == "running":
                groups.ready.append(replica)
            else:
                (groups.starting if replica.node_id else groups.unplaced).append(replica)
        return groups

    def _plan(self, count: int, groups: Groups) -> rollout.Moves:
        census, percent = groups.census, self.spec.config.max_surge_percent
        if not census.old:
            if all(map(self._is_current, groups.draining)):
                self._stop_first(None)
                return rollout.start_first(count, census, surge=count)
            if percent != 0:
                return rollout.start_first(count, census, surge=count)
        step = rollout.step_size(count, self.percentage)
        surge = rollout.surge_size(count, step, percent)
        # Replicas that only have to move off a draining node all move at once.
        surge = max(surge, sum(map(self.replicas.must_move, groups.old)))
        if self.record.stop_first_from is None and surge and self._has_no_room(groups):
            self._stop_first(census.old + census.ready)
            news = f"no room for an extra replica, so old ones stop first: {self.shortage}"
            self._note("deploy", news)
        if surge and self.record.stop_first_from is None:
            return rollout.start_first(count, census, surge)
        if self.record.stop_first_from is not None:
            # Where the target does not fit, floor and step go by the most that have served.
            self._stop_first(max(self.record.stop_first_from, self.replicas.count("running")))
        most = min(count, self.record.stop_first_from or count)
        return rollout.stop_first(count, census, most - rollout.step_size(most, self.percentage))

    def _stop_first(self, serving: int | None) -> None:
        """It outlasts later deploys and controllers, or each would lower the floor by a step."""
        if serving != self.record.stop_first_from:
            self.record.stop_first_from = serving
            self._cluster.store.put(self.record)

    def _has_no_room(self, groups: Groups) -> bool:
        is_blocked = groups.unplaced and self.shortage and not (groups.starting or groups.draining)
        if not is_blocked or self._cluster.can_supply(self.replicas.demand(self.spec)):
            return False
        has_room = self.replicas.would_fit_without([], self.spec)
        return not has_room and self.replicas.would_fit_without(groups.old, self.spec)

    def _grow(self, count: int, groups: Groups) -> None:
        spare = [one for one in groups.draining if one.can_resume and self._is_current(one)]
        spare = sorted(spare, key=lambda replica: replica.age)[:count]
        for replica in spare:
            self.replicas.take_back(replica)
        count -= len(spare)
        if self.cannot_start:  # One at a time is enough to find out when the cause has gone.
            count = min(count, not (groups.starting or groups.unplaced))
        for _ in range(count if self._cluster.now >= self.health.retry_at else 0):
            self.replicas.add(self.spec)

    def _place(self) -> None:
        before, self.shortage = self.shortage, ""
        unplaced = self.replicas.in_state("unplaced")
        for replica in sorted(unplaced, key=lambda replica: not replica.is_stand_in):
            spec = self.fallback if self.fallback and not self._is_current(replica) else self.spec
            if not self.replicas.start(replica, spec):
                rooms, per_node = self._cluster.open_rooms(), spec.config.max_replicas_per_node
                self.shortage = placement.shortage(self.replicas.demand(spec), rooms, per_node)
                if not before:
                    self._note("node", f"{replica.id} is waiting for a node: {self.shortage}")
                return

    def _publish(self) -> None:
        reason = self.closed_because
        if not reason and self.cannot_start and not self.replicas.count("running"):
            reason = f"Deployment {self.spec.name} cannot start: {headline(self.health.error)}"
        terms = Route(
            key=self.key,
            max_ongoing_requests=self.spec.max_ongoing_requests,
            max_queued_requests=self.spec.config.max_queued_requests,
            max_queued_bytes=self._cluster.http_options.max_queued_bytes,
            unavailable=reason,
            is_closing=self.retiring_since is not None,
        )
        self.replicas.publish(terms)
