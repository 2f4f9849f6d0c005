"""One deployment: from its spec, its traffic and its replicas' reports to the next moves."""

from collections import deque
from dataclasses import dataclass, field

from miniserve.actor.messages import FAILED_CONFIG, ReplicaReport, Route
from miniserve.actor.spec import DeploymentSpec, digest
from miniserve.controller.cluster import Cluster, headline
from miniserve.controller.records import DeploymentRecord, Event, Replica
from miniserve.controller.replicas import ReplicaSet, replica_config
from miniserve.controller.traffic import Traffic
from miniserve.policy import placement, rollout
from miniserve.policy.autoscaling import Autoscaler
from miniserve.policy.signals import Fleet

# Routers need this long to find a new controller, and until then silence is not idleness.
_SETTLING_S = 1.5
# A replica that was asked to resume and has not by then is taken to be exiting.
_RESUME_S = 0.5
# So many deaths this soon after becoming ready are a loop, and further starts back off.
_CRASH_LOOP, _YOUNG_S = 5, 5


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
        self.scalings: deque[Event] = deque(maxlen=10)
        self.autoscaler: Autoscaler | None = None
        self.fallback: DeploymentSpec | None = None
        """What an update would return to."""
        self.closed_because: str | None = None
        self.retiring_since: float | None = None
        self.failures = 0
        """Failed starts in a row."""
        self.error = ""
        """Why the last replica failed to start, died or turned unhealthy."""
        self.config_error = ""
        self.shortage = ""
        self.stop_first_from: int | None = None
        """How many were serving when this update found no room for an extra replica."""
        self.census = rollout.Census()
        self.unconfigured = 0
        self.has_served = False
        """It has been settled at some time under this controller."""
        self.is_recovering = False
        """A replica died or turned unhealthy, and the count has not been reached since."""
        self.progressed_at = cluster.now
        self._cluster = cluster
        self._best_progress = -(2**31)
        self._has_let_go = False
        self._crashes = 0
        self._retry_at = 0.0
        self._route_options: tuple[object, ...] = ()
        self._published = 0
        self._config = replica_config(record.spec)
        self._config_id = self._config.id
        if scaling := record.spec.config.scaling:
            self.autoscaler = Autoscaler(scaling)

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
        needed = max(min(self.record.target, self.spec.config.first_count), self.record.needs_trial)
        return not self.census.old and not self.unconfigured and self.census.ready >= needed

    @property
    def has_retired(self) -> bool:
        return self._has_let_go and not self.replicas.by_id

    @property
    def cannot_start(self) -> bool:
        return self.failures >= self.spec.config.max_constructor_retry_count

    # What its application says.

    def adopt(self, spec: DeploymentSpec, *, is_update: bool) -> None:
        record, before = self.record, self.spec
        record.spec = spec
        if self.retiring_since is None and digest(spec.model_dump()) == digest(before.model_dump()):
            return
        if spec.version != before.version:
            record.needs_trial, record.casualties = is_update, 0
            self.stop_first_from = None
        scaling, was = spec.config.scaling, before.config.scaling
        if not scaling or self.retiring_since is not None:
            self._scale_to(spec.config.first_count, "set by a deploy")
        else:  # A redeploy keeps the present count, where the bounds allow.
            kept = min(max(record.target, scaling.min_replicas), scaling.max_replicas)
            self._scale_to(kept, f"the bounds are {scaling.min_replicas} to {scaling.max_replicas}")
        if not scaling or not was or scaling.model_dump() != was.model_dump():
            self.autoscaler = Autoscaler(scaling) if scaling else None
        self._config = replica_config(spec)
        self._config_id = self._config.id
        self.retiring_since, self.closed_because, self._has_let_go = None, None, False
        self.failures, self._crashes, self._retry_at, self.error, self.config_error = (
            0,
            0,
            0,
            "",
            "",
        )
        self.progressed_at, self._best_progress = self._cluster.now, -(2**31)
        self._cluster.store.put(record)

    def retire(self) -> None:
        if self.retiring_since is None:
            self.retiring_since = self._cluster.now

    def replace_unconfigured(self, *, only_if_busy: bool = False) -> None:
        """Where `reconfigure` hangs or cannot undo a change, only a new replica is known good."""
        self.config_error = ""
        for replica in self.replicas.in_state("running"):
            if replica.is_configuring if only_if_busy else replica.config_id == FAILED_CONFIG:
                replica.version = ""
                self._cluster.store.put(replica)

    # What workers say.

    def hear(self, replica: Replica, report: ReplicaReport) -> None:
        self._cluster.is_dirty = True
        replica.pid, replica.log_file = (
            report.pid or replica.pid,
            report.log_file or replica.log_file,
        )
        replica.config_id = report.config_id or replica.config_id
        if report.state == "exited":
            self.lose(replica, report.error or "It exited.")
        elif report.state == "configured":
            replica.is_configuring = False
            self._cluster.store.put(replica)
            if report.error:
                self.config_error = report.error
        elif report.state == "unhealthy" or (report.state, replica.state) == (
            "stopping",
            "running",
        ):
            if report.state == "unhealthy" and replica.state == "running":
                self._count_casualty(replica, "turned unhealthy", report.error)
            replica.can_resume = False
            self.replicas.move(replica, "draining")
        elif replica.state == "draining" and report.state != "stopping":
            self.replicas.stop(replica, self._drain_timeout_s())  # The command was lost.
        elif report.state == "ready" and replica.state in ("starting", "resuming"):
            self._welcome(replica, report)

    def lose(self, replica: Replica, error: str | None) -> None:
        """It is gone. Without an error, through no fault of its own."""
        if replica.state == "running":
            if error:
                self._count_casualty(replica, "died", error)
            self._stand_in_for(replica)
        elif error and replica.state == "starting" and replica.version == self.spec.version:
            self._count_failed_start(replica, error)
        self.replicas.remove(replica)

    def _welcome(self, replica: Replica, report: ReplicaReport) -> None:
        record, took_s = self.record, self._cluster.now - replica.started_at
        if replica.state == "starting" and replica.version == self.spec.version:
            if self.failures:
                self._note("health", f"{replica.id} started, after {self.failures} failed starts")
            record.startup_s = (took_s + (record.startup_s or took_s)) / 2
            record.needs_trial, self.failures = False, 0
            self._cluster.store.put(record)
        self.replicas.serve(replica, report)

    def _count_failed_start(self, replica: Replica, error: str) -> None:
        self.failures, self.error = self.failures + 1, error
        self._retry_at = self._cluster.now + rollout.retry_delay(self.failures)
        self._note("health", f"{replica.id} failed to start: {headline(error)}")

    def _count_casualty(self, replica: Replica, what: str, error: str) -> None:
        now, self.error, self.is_recovering = self._cluster.now, error, True
        if replica.version == self.spec.version:
            self.record.casualties += 1
            self._cluster.store.put(self.record)
        self._crashes = self._crashes + 1 if now - replica.since < _YOUNG_S else 0
        self._retry_at = now + rollout.retry_delay(self._crashes - _CRASH_LOOP - self.record.target)
        self._note("health", f"{replica.id} {what} and is being replaced: {headline(error)}")

    def _stand_in_for(self, replica: Replica) -> None:
        # The new version may never come up, so until it has, the old one is kept at strength.
        if self.record.needs_trial and self.fallback and replica.version == self.fallback.version:
            self.replicas.add(self.fallback, is_stand_in=True)

    # The pass.

    def autoscale(self) -> None:
        cluster, record, running = self._cluster, self.record, self.replicas.in_state("running")
        cpu = sum(cluster.nodes[replica.node_id].cpu.get(replica.id, 0) for replica in running)
        sample = self.traffic.sample(cluster.now, cpu)
        self.traffic.extend_timeline(cluster.now, len(running), record.target)
        if not self.autoscaler or self.retiring_since is not None:
            return
        if self.autoscaler.quiet and not sample.peak:
            return
        has_data = sample.peak or cluster.now - cluster.began > _SETTLING_S
        slots = self.spec.max_ongoing_requests
        fleet = Fleet(record.target, len(running), slots, record.startup_s, self._cpus())
        if decision := self.autoscaler.decide(cluster.now, sample if has_data else None, fleet):
            self._scale_to(decision.target, decision.reason)

    def _cpus(self) -> float:
        """The cores that other deployments have not reserved, here and on nodes yet to launch."""
        cluster = self._cluster
        cpus = sum(room.free.get("CPU", 0) for room in cluster.open_rooms())
        cpus += sum(replica.demand.get("CPU", 0) for replica in self.replicas.by_id.values())
        for name, kind in (
            cluster.settings.cluster.node_types if cluster.settings.cluster else {}
        ).items():
            joined = sum(node.record.type == name for node in cluster.nodes.values())
            cpus += max(0, kind.max_nodes - joined) * kind.resources.get("CPU", 0)
        return max(1, cpus)

    def _scale_to(self, target: int, reason: str) -> None:
        if target != (old := self.record.target):
            self.record.target = target
            self._cluster.store.put(self.record)
            self.scalings.append(
                self._note("scale", f"{old} → {target}: {reason}", old=old, new=target)
            )

    def reconcile(self) -> None:
        self._expire()
        groups, count = self._groups(), self._count()
        moves = self._plan(count, groups)
        newer = groups.ready + groups.starting + groups.unplaced
        stopping = self.replicas.first_to_stop(groups.old, moves.stop_old)
        for replica in stopping + self.replicas.first_to_stop(newer, moves.stop_new):
            self.replicas.stop(replica, self._drain_timeout_s())
        self._grow(moves.start, groups)
        self._place()
        groups = self._groups()
        self._configure(groups.ready)
        self._publish()
        self.census = groups.census
        self.has_served |= self.is_settled
        self.is_recovering &= len(groups.ready) < count
        progress = len(groups.ready) - self.unconfigured - len(groups.old)
        if progress > self._best_progress:
            self._best_progress, self.progressed_at = progress, self._cluster.now
        if not count:
            self.failures = 0  # So that the next request is given a fresh start.

    def _count(self) -> int:
        if self.retiring_since is None:
            return max(self.record.target, self.record.needs_trial)
        is_quiet = (
            self._route_options[-1:] == (True,)
            and self._cluster.routers.have_seen(self._published, self._cluster.now)
            and not self.traffic.queued
        )
        self._has_let_go |= is_quiet or bool(self.closed_because) or not self._drain_timeout_s()
        return 0 if self._has_let_go else self.record.target

    def _drain_timeout_s(self) -> float:
        spent_s = 0 if self.retiring_since is None else self._cluster.now - self.retiring_since
        return max(0, self.spec.config.graceful_shutdown_timeout_s - spent_s)

    def _expire(self) -> None:
        """End the waits that are over, and the starts that no longer lead anywhere."""
        now, deadline_s = self._cluster.now, self.spec.config.progress_deadline_s
        for replica in self.replicas.in_state("unplaced", "starting", "resuming", "leaving"):
            if replica.state == "leaving":
                seq = replica.dropped_at
                is_over = bool(seq) and self._cluster.routers.have_seen(seq, now)
            elif replica.state == "resuming":
                is_over = now - replica.since > _RESUME_S
            elif not self._is_current(replica):
                is_over = not self._is_needed_stand_in(replica)
            # A second's grace, so that a deploy's own deadline comes first.
            elif is_over := replica.state == "starting" and now - replica.since > deadline_s + 1:
                late = f"It was not ready within progress_deadline_s ({deadline_s:g} s)."
                self._count_failed_start(replica, late)
            if is_over:
                self.replicas.stop(replica, self._drain_timeout_s())

    def _is_current(self, replica: Replica) -> bool:
        if replica.version != self.spec.version:
            return False
        # `reconfigure` has no way to be told that there is no longer a user_config.
        if self._config_id[0] == ":" and replica.config_id[:1] not in ("", ":"):
            return False
        return not self._is_on_draining_node(replica)

    def _is_on_draining_node(self, replica: Replica) -> bool:
        return bool(replica.node_id) and self._cluster.nodes[replica.node_id].record.is_draining

    def _is_needed_stand_in(self, replica: Replica) -> bool:
        is_fallback = self.fallback is not None and replica.version == self.fallback.version
        return replica.is_stand_in and is_fallback and self.record.needs_trial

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
            if not census.draining:
                self.stop_first_from = None
            if percent != 0 or all(map(self._is_current, groups.draining)):
                return rollout.start_first(count, census, surge=count)
        step = rollout.step_size(count, self.percentage)
        surge = rollout.surge_size(count, step, percent)
        # Replicas that only have to move off a draining node all move at once.
        surge = max(surge, sum(map(self._is_on_draining_node, groups.old)))
        if self.stop_first_from is None and surge and self._has_no_room(groups):
            self.stop_first_from = census.old + census.ready
            self._note(
                "deploy", f"no room for an extra replica, so old ones stop first: {self.shortage}"
            )
        if surge and self.stop_first_from is None:
            return rollout.start_first(count, census, surge)
        return rollout.stop_first(count, census, min(count, self.stop_first_from or count) - step)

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
        for _ in range(count if self._cluster.now >= self._retry_at else 0):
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

    def _configure(self, ready: list[Replica]) -> None:
        """A new user_config reaches a step of replicas at a time. Limits reach all at once."""
        stale = [one for one in ready if one.config_id != self._config_id or one.is_configuring]
        self.unconfigured = len(stale)
        if not stale or self.config_error:
            return
        step = rollout.step_size(self.record.target, self.percentage)
        allowed = step - sum(replica.is_configuring for replica in stale)
        for replica in stale:
            is_gentle = replica.config_id.partition(":")[0] == self._config_id.partition(":")[0]
            if not replica.is_configuring and (is_gentle or allowed > 0):
                self.replicas.configure(replica, self._config)
                allowed -= not is_gentle

    def _publish(self) -> None:
        cluster, reason = self._cluster, self.closed_because
        if not reason and self.cannot_start and not self.replicas.in_state("running"):
            reason = f"Deployment {self.spec.name} cannot start: {headline(self.error)}"
        limits = self.spec.max_ongoing_requests, self.spec.config.max_queued_requests
        is_closing = self.retiring_since is not None
        options = *limits, cluster.http_options.max_queued_bytes, reason, is_closing
        if not self.replicas.has_changed and options == self._route_options:
            return
        self.replicas.has_changed, self._route_options = False, options
        draining = self.replicas.in_state("leaving", "draining", "resuming")
        route = Route(
            key=self.key,
            replicas=self.replicas.endpoints(),
            draining=[replica.id for replica in draining],
            max_ongoing_requests=limits[0],
            max_queued_requests=limits[1],
            max_queued_bytes=cluster.http_options.max_queued_bytes,
            unavailable=reason,
            is_closing=is_closing,
        )
        self._published = cluster.routers.publish(route, cluster.now)
        cluster.is_dirty = True
        for replica in draining:
            replica.dropped_at = replica.dropped_at or self._published

    def _note(self, kind: str, message: str, **details: int) -> Event:
        return self._cluster.note(kind, message, app=self.key[0], deployment=self.key[1], **details)
