"""One deployment: from its spec and its replicas' reports to the replicas to start and stop.

`Deployment.reconcile` sorts the replicas into those that are up to date and those that are old,
and starts and stops some, to approach the target count of up-to-date ones. Scaling, a rolling
update, a rollback and the replacement of a crashed replica are all this same pass.

The parts of a deployment each have a module:

    revision.py       the versions that exist, with their replicas and traffic
    target.py         how many replicas are wanted
    grouping.py       which replicas are up to date, old or sick
    pacing.py         how many to start and stop in this pass
    replicas.py       the commands that start and stop them
    ranking.py        their ranks
    reconfiguring.py  options that change without a restart
    health.py         failed starts, crashes and backoff
    sick.py           running replicas that must be replaced
    ejections.py      the outliers that routers have ejected
    problems.py       what the status lists as wrong
    warmth.py         its start-up time, with and without a template
    route.py          what the routers are told
"""

import math
from functools import partial

from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.ejections import Ejections
from miniserve.controller.rollout.faults import headline
from miniserve.controller.rollout.grouping import Grouping, ReplicaGroups
from miniserve.controller.rollout.health import Crash, Health
from miniserve.controller.rollout.pacing import Pacer
from miniserve.controller.rollout.problems import Problems
from miniserve.controller.rollout.reconfiguring import Reconfiguring
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.rollout.revision import Revisions
from miniserve.controller.rollout.route import RoutePublisher
from miniserve.controller.rollout.sick import SickReplicas
from miniserve.controller.rollout.target import TargetControl
from miniserve.controller.rollout.version_ids import FindAppVersion
from miniserve.controller.rollout.warmth import Warmth
from miniserve.controller.routers import ConnectedRouter
from miniserve.controller.totals import Totals
from miniserve.controller.traffic import Traffic
from miniserve.policy import placement
from miniserve.policy.rollout import Census, Moves
from miniserve.policy.stop_order import MAX_WAIT_FOR_CALLS_S, scale_down_waits_for_calls
from miniserve.spec import DeploymentSpec, digest
from miniserve.wire.messages import CanarySplit, DeploymentKey, DeploymentLoad, ReplicaReport, Route

# A replica that has not resumed within this time is taken to be exiting.
_RESUME_TIMEOUT_S = 0.5
# A single replica gets this much longer than progress_deadline_s. So a deploy that waits for it
# fails first, and with a message about the whole deploy.
_DEADLINE_GRACE_S = 1


class Deployment:
    """A deployment's record and its revisions, and the pass that makes them agree."""

    def __init__(
        self, cluster: Cluster, record: DeploymentRecord, *, app_version: FindAppVersion
    ) -> None:
        self._cluster = cluster
        self._app_version = app_version
        self._record_event: RecordEvent = partial(
            cluster.record_event, app=record.app, deployment=record.spec.name
        )
        self.record = record
        self.key = record.route_key
        self.revisions = Revisions(record.spec)
        self._route = RoutePublisher(cluster, self.revisions)
        self.replicas = ReplicaSet(cluster, record, self.revisions, self._route)
        self.warmth = Warmth(cluster, record, self._record_event)
        self.target_control = TargetControl(cluster, record, self.replicas, self._record_event)
        self.pacer = Pacer(cluster, record, self.replicas, self._record_event)
        self.reconfiguring = Reconfiguring(self.replicas, record.spec)
        self.grouping = Grouping(self.replicas, self.revisions.current, self.reconfiguring)
        self.health = Health(cluster, self._record_event)
        self.sick = SickReplicas(cluster, self.replicas, self._record_event)
        self.ejections = Ejections(cluster, self.replicas, self.sick, self._record_event)
        self.problems = Problems(cluster, self.replicas, self._record_event)
        self.traffic = Traffic(cluster.now)
        self.totals = Totals()
        """Empty for a canary, whose calls count in the application's own deployment."""
        self.called_keys: set[DeploymentKey] = set()
        """The deployments that its replicas have been seen to call."""

        # The application sets these three in each pass, for its canary.
        self.split: CanarySplit | None = None
        self.count_limit: int | None = None
        """The most replicas that it should have, whatever its target."""
        self.cpu_share = 1.0
        """Its part of the cores that workers report, which count both sides together."""

        # What the last pass found.
        self.census = Census()
        self.shortage = ""
        """Why a replica could not be placed. Empty if all were."""
        self.has_settled_once = False
        self.progressed_at: float | None = None
        """When the rollout last came closer to its end. None until the first pass."""
        self._best_progress = -math.inf

        # A deployment retires when its application no longer wants it.
        self.retiring_since: float | None = None
        self._failure_reason: str | None = None
        self._has_stopped_serving = False

    @property
    def spec(self) -> DeploymentSpec:
        """The spec of the current revision."""
        return self.record.spec

    @property
    def is_retiring(self) -> bool:
        return self.retiring_since is not None

    @property
    def has_retired(self) -> bool:
        return self._has_stopped_serving and not self.replicas

    @property
    def is_settled(self) -> bool:
        """True if the spec is in force: no replica is old, and enough are ready.

        The initial count is enough, so an autoscaler's wish for more does not hold up a deploy.
        """
        if self.census.old or self.reconfiguring.behind:
            return False
        needed = min(self.record.target, self.spec.initial_count)
        if self.record.needs_trial:
            needed = max(needed, 1)
        return self.census.ready + self.census.sick >= needed

    @property
    def is_at_rest(self) -> bool:
        """True if no deadline is pending, so `reconcile` can be skipped until the next event."""
        if self.ejections or self.replicas.count("missing"):
            return False
        is_at_target = self.census == Census(ready=self.record.target)
        return is_at_target and self.is_settled and not self.is_retiring

    @property
    def is_quiet(self) -> bool:
        """True if there is no load to sample, and the target cannot change without some."""
        return self.traffic.is_quiet and (self.target_control.is_quiet or self.is_retiring)

    @property
    def cannot_start(self) -> bool:
        return self.health.failed_starts >= self.spec.config.max_constructor_retry_count

    # Orders from the application

    def adopt(self, spec: DeploymentSpec, generation: int, *, is_update: bool) -> None:
        """Follow a new spec. With `is_update`, a new version must prove that it can start."""
        record = self.record
        old_spec = record.spec
        record.spec = spec
        record.generation = generation
        self._cluster.store.put(record)
        self.revisions.make_current(spec)
        self.progressed_at = self._cluster.now
        self._best_progress = -math.inf
        if not self.is_retiring and digest(spec.model_dump()) == digest(old_spec.model_dump()):
            return

        if spec.version != old_spec.version:
            record.needs_trial = is_update
            record.crashes = 0
        if self.is_retiring:
            self.target_control.reset()
        else:
            self.target_control.on_new_spec(old_spec.config)
        self.health = Health(self._cluster, self._record_event)
        self.problems.outcomes.end_streak()
        self.problems.set_policy_error(None)
        self.reconfiguring = Reconfiguring(self.replicas, spec)
        self.grouping = Grouping(self.replicas, self.revisions.current, self.reconfiguring)
        self.retiring_since = None
        self._failure_reason = None
        self._has_stopped_serving = False

    def take_over(self, canary: "Deployment", spec: DeploymentSpec, generation: int) -> None:
        """End a promotion: follow the new spec, with the replicas that ran it as the canary."""
        self.adopt(spec, generation, is_update=False)
        self.target_control.raise_to(canary.record.target, "as the canary had")
        self.record.crashes = canary.record.crashes
        self.record.startup_s = canary.record.startup_s
        self.record.warm_startup_s = canary.record.warm_startup_s
        self.record.last_start = canary.record.last_start
        self.record.docs_path = canary.record.docs_path
        self.replicas.take_over(canary.replicas)
        self.sick.may_have_blockage |= canary.sick.may_have_blockage

    def retire(self, failure_reason: str | None = None, since: float | None = None) -> None:
        """Stop queueing new calls, serve those that are queued, and then stop every replica.

        A new call that finds a free slot still runs. With a `failure_reason`, the queued calls
        fail with that text. The time to drain counts from `since`, or else from now.
        """
        if self.retiring_since is None:
            self.retiring_since = since or self._cluster.now
        if failure_reason:
            self._failure_reason = failure_reason

    # Reports from routers

    def handle_load(self, router: ConnectedRouter, load: DeploymentLoad, span_s: float) -> None:
        self.traffic.add(router, load, span_s, self._cluster.now)
        self.sick.handle_load(load)
        self.problems.handle_load(load)
        for part in load.revisions:
            revision = self.revisions.get(part.version)
            # A revision can be dropped before its last calls are reported.
            if revision is not None:
                revision.calls.add(part.statuses, part.service_times, part.service_s)

    def autoscale(self, cpu: float) -> None:
        """Sample the traffic, and let the autoscaler act on it. `cpu` is the cores in use."""
        now = self._cluster.now
        sample = self.traffic.sample(now, cpu * self.cpu_share)
        span_s = self.traffic.extend_timeline(
            now, self.replicas.count("running"), self.record.target
        )
        if span_s is not None:
            for revision in self.revisions:
                revision.calls.end_second(span_s)
        self.problems.tick()
        if not self.is_retiring:
            self.target_control.autoscale(sample, self.warmth.startup_s)

    # Reports from workers

    def handle_report(self, replica: Replica, report: ReplicaReport) -> None:
        """Act on a worker's report. A report that tells nothing new matches no case."""
        self._cluster.is_dirty = True
        self.replicas.recheck(replica)
        replica.pid = report.pid or replica.pid
        replica.log_file = report.log_file or replica.log_file
        replica.config_id = report.config_id or replica.config_id
        replica.has_had_call = report.has_had_call or replica.has_had_call
        match replica.state, report.state:
            case _, "exited":
                self.handle_exit(replica, report.error or "It exited.")
            case _, "configured":
                self.reconfiguring.handle_answer(replica, report.error)
                self._cluster.store.put(replica)
            case "running", "unhealthy":
                self._on_crash(replica, "turned unhealthy", report.error)
                self.replicas.on_worker_stops(replica)
            case (_, "unhealthy") | ("starting" | "running" | "leaving" | "missing", "stopping"):
                self.replicas.on_worker_stops(replica)
            case "draining", "starting" | "ready":
                self._stop(replica)  # The first command was lost.
            case "starting" | "resuming" | "missing", "ready":
                self._on_ready(replica, report)
            case "missing", "starting":
                self.replicas.on_still_starting(replica)
        if report.state == "ready":
            self.sick.handle_report(replica, report)

    def handle_exit(self, replica: Replica, error: str | None) -> None:
        """Remove a replica whose process is gone. `error` is None if it was lost with its node."""
        if replica.state == "running" and error:
            self._on_crash(replica, "died", error)
        elif replica.state == "running":
            self._create_stand_in_if_needed(replica)
        elif replica.state == "starting" and error:
            self._on_failed_start(replica, error)
        self.replicas.on_exit(replica)

    def handle_silence(self, replica: Replica) -> None:
        """The replica's node has fallen silent."""
        was_running = replica.state == "running"
        self.replicas.on_node_silent(replica)
        if was_running:
            self._create_stand_in_if_needed(replica)

    def _on_ready(self, replica: Replica, report: ReplicaReport) -> None:
        record = self.record
        if replica.state == "starting" and self.revisions.current.can_keep(replica):
            self.health.on_started(replica)
            self.warmth.on_started(self._cluster.now - replica.started_at, report.start)
            record.docs_path = report.docs_path
            self._cluster.store.put(record)
        self.replicas.on_ready(replica, report)

    def _on_failed_start(self, replica: Replica, error: str) -> None:
        """Count the failure, unless it is one of a version or a user_config that was replaced."""
        is_current = self.revisions.current.can_keep(replica)
        if is_current and self.reconfiguring.has_wanted_user_config(replica):
            self.health.on_failed_start(replica, error)

    def _on_crash(self, replica: Replica, crash: Crash, error: str) -> None:
        if self.revisions.current.can_keep(replica):
            self.record.crashes += 1
            self._cluster.store.put(self.record)
        self.health.on_crash(replica, crash, error, self.record.target)
        self._create_stand_in_if_needed(replica)

    def _create_stand_in_if_needed(self, lost: Replica) -> None:
        if self._is_needed_for_rollback(lost):
            self.replicas.create(self.revisions.of(lost), is_stand_in=True)

    def _is_needed_for_rollback(self, replica: Replica) -> bool:
        """Until the current revision has started once, the stable revision keeps its size."""
        stable = self.revisions.stable_in_update
        return self.record.needs_trial and stable is not None and stable.can_keep(replica)

    # The pass

    def reconcile(self) -> None:
        """Make one pass toward the wanted count of up-to-date replicas, and publish the route."""
        self._end_waits()
        self._give_up_missing_replicas()
        self.ejections.reconcile(may_replace=self.is_settled and not self.is_retiring)
        groups = self.grouping.group()
        census = groups.count()
        if census.ready and self.record.needs_trial:
            self.record.needs_trial = False
            self._cluster.store.put(self.record)
            self._cluster.is_dirty = True
        if self.is_retiring and self._can_stop_serving():
            self._has_stopped_serving = True

        count = self._wanted_count()
        moves = self.pacer.plan(count, groups, self.shortage)
        for replica in self._choose_to_stop(groups, moves):
            self._stop(replica)
        if not self.replicas.count("missing") and census == Census(ready=count):
            self.replicas.keep_substitutes()
        self._grow(moves.start, groups)
        self.place_replicas()

        if self._cluster.is_dirty:  # Otherwise no replica has moved, as in most passes.
            groups = self.grouping.group()
            census = groups.count()
        self.reconfiguring.advance(groups.configurable, self.pacer.step_size(count))
        if census != self.census and census == Census(ready=count):
            self.replicas.settle_ranks()
        self._record_progress(census, count)
        self.problems.follow_starts(self.health, self.shortage)
        self.problems.follow_replicas(self.ejections)
        self.revisions.drop_unused()
        self._publish_route()

    def _choose_to_stop(self, groups: ReplicaGroups, moves: Moves) -> list[Replica]:
        chosen = self.replicas.first_to_stop(groups.old, moves.stop_old, self.traffic)
        if moves.stop_new:
            up_to_date = [*groups.steady, *groups.other_ready, *groups.starting, *groups.unplaced]
            chosen += self.replicas.first_to_stop(up_to_date, moves.stop_new, self.traffic)
        return chosen + self.replicas.first_to_stop(groups.sick, moves.stop_sick, self.traffic)

    def _end_waits(self) -> None:
        """Move on each replica whose wait is over, or whose start has become pointless."""
        now = self._cluster.now
        deadline_s = self.spec.config.progress_deadline_s
        overdue_before = now - deadline_s - _DEADLINE_GRACE_S
        self.reconfiguring.condemn_hung(sent_before=overdue_before)

        for replica in self.replicas.in_state("unplaced") + self.replicas.in_state("starting"):
            if not self.grouping.is_up_to_date(replica):
                if not (replica.is_stand_in and self._is_needed_for_rollback(replica)):
                    self._stop(replica)
            elif replica.state == "starting" and replica.since < overdue_before:
                error = f"It was not ready within progress_deadline_s ({deadline_s:g} s)."
                self._on_failed_start(replica, error)
                self._stop(replica)
        for replica in list(self.replicas.unsteady.values()):
            is_useless = replica.state == "running" and replica.is_out_of_service
            if is_useless and not self.grouping.is_up_to_date(replica):
                # An update would count it as serving, and might reach it only much later.
                self._create_stand_in_if_needed(replica)
                self._stop(replica)
        for replica in self.replicas.in_state("resuming"):
            if now - replica.since > _RESUME_TIMEOUT_S or not self.grouping.is_up_to_date(replica):
                self._stop(replica)
        for replica in self.replicas.in_state("leaving"):
            if not self._route.has_dropped(replica) or self._waits_for_calls(replica):
                continue
            if replica.sickness and replica.blockage and replica.blockage.holds_every_slot:
                self.replicas.drain(replica, timeout_s=0)  # Nobody waits for its calls.
            else:
                self.replicas.drain(replica, self._drain_timeout_s())

    def _give_up_missing_replicas(self) -> None:
        """Forget those that would not be adopted. If their node returns, they are orphans."""
        for replica in self.replicas.in_state("missing"):
            is_outdated = not self.grouping.is_up_to_date(replica)
            is_outdated = is_outdated or not self.reconfiguring.has_wanted_user_config(replica)
            is_replaced = is_outdated and self.replicas.count("running") > 0
            is_unwanted = is_replaced or self._has_stopped_serving
            if is_unwanted and replica.id not in self.traffic.awaited_s():
                self.replicas.on_exit(replica)

    def _waits_for_calls(self, replica: Replica) -> bool:
        """True if only the autoscaler stops the replica, and a caller waits. See scale_down.py."""
        is_only_surplus = (
            not self.is_retiring
            and self.count_limit is None
            and self.grouping.is_up_to_date(replica)
            and replica.sickness is None
        )
        return (
            is_only_surplus
            and scale_down_waits_for_calls(self.spec.config)
            and replica.may_wait_for_calls
            and self._cluster.now - replica.since < MAX_WAIT_FOR_CALLS_S
            and replica.id in self.traffic.awaited_s()
        )

    def _can_stop_serving(self) -> bool:
        """True if a retiring deployment has no calls left that it should wait for."""
        if self._failure_reason or not self._drain_timeout_s():
            return True
        return self._route.is_closed and not self.traffic.queued

    def _wanted_count(self) -> int:
        if self._has_stopped_serving:
            return 0
        if self.count_limit is not None:
            return min(self.record.target, self.count_limit)
        if self.record.needs_trial and not self.is_retiring:
            return max(self.record.target, 1)
        return self.record.target

    def _stop(self, replica: Replica) -> None:
        self.replicas.stop(replica, self._drain_timeout_s())

    def _drain_timeout_s(self) -> float:
        """How long a replica may take to drain. The time since retirement began counts too."""
        timeout_s = self.spec.config.graceful_shutdown_timeout_s
        if self.retiring_since is not None:
            timeout_s -= self._cluster.now - self.retiring_since
        return max(0, timeout_s)

    def _grow(self, count: int, groups: ReplicaGroups) -> None:
        """Add up to `count` replicas. Resuming is faster than starting, so it comes first."""
        resumable = [replica for replica in groups.stopping_up_to_date if replica.can_resume]
        resumable.sort(key=lambda replica: replica.ready_order)
        for replica in resumable[:count]:
            self.replicas.resume(replica)
            count -= 1

        if self._cluster.now < self.health.retry_at:
            return
        if self.cannot_start:
            # One attempt at a time is enough to find out when the cause has gone.
            if groups.starting or groups.unplaced:
                return
            count = min(count, 1)
        for _ in range(count):
            self.replicas.create(self.revisions.current)

    def place_replicas(self) -> None:
        """Start the unplaced replicas, stand-ins first, until one fits nowhere."""
        had_shortage = bool(self.shortage)
        self.shortage = ""
        unplaced = self.replicas.in_state("unplaced")
        if not unplaced:
            return
        unplaced.sort(key=lambda replica: not replica.is_stand_in)
        for replica in unplaced:
            if not self.replicas.start(replica):
                self.shortage = self._describe_shortage(self.revisions.of(replica).spec)
                if not had_shortage:
                    message = f"{replica.id} is waiting for a node: {self.shortage}"
                    self._record_event("node", message)
                return

    def _describe_shortage(self, spec: DeploymentSpec) -> str:
        shortage = placement.shortage(
            self.replicas.demand(spec),
            self._cluster.open_capacities(),
            spec.config.max_replicas_per_node,
        )
        for node_id, obstacle in self._cluster.launch_obstacles.items():
            return f"{shortage.rstrip('.')}. Node {node_id} has not joined: {obstacle}"
        return shortage

    def _record_progress(self, census: Census, count: int) -> None:
        self.census = census
        is_settled = self.is_settled
        if is_settled:
            self.has_settled_once = True
        # Only a new best counts, so replicas that crash and return in turn are no progress.
        progress = census.ready - self.reconfiguring.behind - census.old
        if progress > self._best_progress or is_settled:
            self._best_progress = progress
            self.progressed_at = self._cluster.now
        if census.ready >= count:
            self.health.is_recovering = False
        if count == 0:
            self.health.failed_starts = 0  # So that the next call gets a fresh attempt.

    def _publish_route(self) -> None:
        unavailable = self._failure_reason
        if not unavailable and self.cannot_start and not self.replicas.count("running"):
            unavailable = f"Deployment {self.spec.name} cannot start: {headline(self.health.error)}"
        limits = Route(
            key=self.key,
            max_ongoing_requests=self.spec.max_ongoing_requests,
            max_queued_requests=self.spec.config.max_queued_requests,
            max_queued_bytes=self._cluster.http_options.max_queued_bytes,
            drain_timeout_s=self.spec.config.graceful_shutdown_timeout_s,
            backpressure=self.spec.config.backpressure_config,
            max_wait_s=self.spec.config.max_wait_s,
            unavailable=unavailable,
            is_closing=self.is_retiring,
            canary=self.split,
            app_versions={
                revision.version: self._app_version(revision.version)
                for revision in self.revisions
                if revision.replicas
            },
        )
        self._route.publish(limits)
