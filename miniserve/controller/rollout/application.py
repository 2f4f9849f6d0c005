"""One application: the order in which its deployments change, and its rollback.

`phases.py` explains the life of an application. This module drives it. In each pass,
`Application.reconcile` does four things:

1. It checks whether the spec has failed, and if so rolls back or fails.
2. It hands the spec to the deployments. In an update, a caller waits until its callees have
   settled, since its new code may need theirs.
3. It retires the deployments that are not in the spec, callers first.
4. It ends the rollout when every deployment has settled and the routers have acked.

While the spec runs as a canary, steps 2 and 4 wait, and `canary.py` is in charge.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import NO_GENERATION, AppRecord, DeploymentRecord, Replica
from miniserve.controller.rollout.canary import Canary
from miniserve.controller.rollout.canary_side import CanarySide
from miniserve.controller.rollout.canary_stages import scaled_stable
from miniserve.controller.rollout.containment import Containment
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.failure_checks import (
    crash_fault,
    error_fault,
    stall_fault,
    window_end_after_crashes,
)
from miniserve.controller.rollout.faults import Fault, headline
from miniserve.controller.rollout.history import record_outcome
from miniserve.controller.rollout.phases import AppEvent, next_phase
from miniserve.controller.rollout.version_ids import app_version
from miniserve.controller.rollout.watch import Watch
from miniserve.spec import AppSpec, DeploymentSpec
from miniserve.wire.messages import NO_CANARY, CanarySplit


class Application:
    """An application's record and its deployments, and the pass that makes them agree."""

    def __init__(self, cluster: Cluster, record: AppRecord) -> None:
        self.record = record
        self.name = record.spec.name
        self.deployments: dict[str, Deployment] = {}
        self.containment = Containment(cluster, self.name)
        self.watch = Watch(cluster, self)
        self._cluster = cluster
        self._canary_side = CanarySide(cluster, self.name, self.deployments, self._app_version)
        self._canary: Canary | None = None
        self._stable_generation = NO_GENERATION
        """The generation at which a canary last returned the deployments to the stable spec."""
        self._rollout_began_at = cluster.now
        self._settled_seq: int | None = None
        """The number of the last route that had been sent when every deployment settled.

        None except while the rollout waits for the routers to ack that route.
        """

    @property
    def canary(self) -> Canary | None:
        state = self.record.canary
        if state is None:
            self._canary = None
        elif self._canary is None or self._canary.state is not state:
            self._canary = Canary(self._cluster, self.record, self.deployments, self._canary_side)
        return self._canary

    @property
    def canary_deployments(self) -> dict[str, Deployment]:
        """By name. They remain for a while after their canary has been rolled back."""
        return self._canary_side.deployments

    @property
    def all_deployments(self) -> list[Deployment]:
        return [*self.deployments.values(), *self.canary_deployments.values()]

    def side_of(self, replica: Replica) -> dict[str, Deployment]:
        """The deployments among which the replica's owner is."""
        if replica.is_canary:
            return self.canary_deployments
        return self.deployments

    @property
    def serving_spec(self) -> AppSpec | None:
        """The spec whose ingress and route prefix take HTTP.

        During an update that is the stable spec, until every deployment has settled.
        """
        if self.record.phase == "deleting":
            return None
        if self.record.canary is not None:
            return self.record.stable
        if self._stable_in_update is not None and self._settled_seq is None:
            return self._stable_in_update
        return self.record.spec

    @property
    def is_deleted(self) -> bool:
        return self.record.phase == "deleting" and not self.all_deployments

    @property
    def is_replacing_replicas(self) -> bool:
        return any(
            deployment.census.old or deployment.census.stopping
            for deployment in self.deployments.values()
        )

    @property
    def is_at_rest(self) -> bool:
        """True if no deadline is pending, so `reconcile` can be skipped until the next event."""
        if self.canary_deployments:
            return False
        deployments = self.deployments.values()
        if self.record.phase == "failed":
            return all(deployment.has_retired for deployment in deployments)
        if self.record.phase != "running" or self.record.previous_stable or self.record.watch:
            return False
        return all(deployment.is_at_rest for deployment in deployments)

    @property
    def _stable_in_update(self) -> AppSpec | None:
        """The spec that the update in progress would return to. None if there is no such update."""
        if self.record.phase == "deploying":
            return self.record.stable
        return None

    # Changes that users ask for

    def replace_record(self, record: AppRecord) -> None:
        """Begin a deploy or a delete, with a record from `history.py` that has been stored."""
        self.record = record
        self._restart_rollout()
        self.containment.reset()
        self._cluster.is_dirty = True

    def confirm(self, spec: AppSpec) -> None:
        """Note a deploy that changes nothing, although its config may be written differently."""
        self.record.spec.config = spec.config
        if self.canary and spec.deploy_options and spec.deploy_options.canary:
            self.canary.change_steps(spec.deploy_options.canary)
        if self.record.phase == "running":
            self.record.message = ""
        self._cluster.store.put(self.record)

    # The pass

    def reconcile(self) -> None:
        if not self._cluster.is_closing and self.record.phase != "deleting":
            self._end_rollback_window_if_over()
            self._check_for_failure()
            self._check_requests()
        canary = self.canary
        if canary is not None and not self._cluster.is_closing:
            if not canary.is_complete:
                self._reconcile_with_canary(canary)
                return
            self._end_promotion()
        self._canary_side.retire()
        wanted = self._wanted_deployments()
        for spec in wanted.values():
            self._roll_out(spec)
        for name, deployment in list(self.deployments.items()):
            if name not in wanted:
                self._retire(deployment)
        if wanted and self.record.phase in ("deploying", "rolling_back"):
            self._finish_rollout_if_settled()

    def add_deployment(self, record: DeploymentRecord) -> Deployment:
        if record.canary_id != NO_CANARY:
            return self._canary_side.add(record)
        deployment = Deployment(self._cluster, record, app_version=self._app_version)
        self.deployments[record.spec.name] = deployment
        return deployment

    def _wanted_deployments(self) -> dict[str, DeploymentSpec]:
        """The deployments that should run, callees first."""
        if self._cluster.is_closing or self.record.phase in ("failed", "deleting"):
            return {}
        return {spec.name: spec for spec in self.record.spec.deployments}

    def _roll_out(self, spec: DeploymentSpec) -> None:
        """Give a deployment its spec once its turn has come, and reconcile it."""
        # Only an update waits for callees. A first deploy and a rollback start everything at once.
        is_update = self._stable_in_update is not None
        must_wait = is_update and not all(self._has_settled(callee) for callee in spec.callees)
        if is_update and self.canary_deployments:
            must_wait = True  # A canary that has ended still holds room that the update may need.
        deployment = self.deployments.get(spec.name)
        if deployment is None:
            if must_wait:
                return
            deployment = self._create_deployment(spec, is_update=is_update)

        is_due = not must_wait and not self._has_adopted_spec(deployment)
        if is_due or deployment.is_retiring:
            deployment.adopt(spec, self.record.generation, is_update=is_update)
        elif must_wait:
            self._leave_superseded_version(deployment, spec)
        self._reconcile_deployment(deployment)

    def _create_deployment(self, spec: DeploymentSpec, *, is_update: bool) -> Deployment:
        record = DeploymentRecord(
            app=self.name,
            spec=spec,
            generation=self.record.generation,
            target=spec.config.initial_count,
            needs_trial=is_update,
        )
        self._cluster.store.put(record)
        return self.add_deployment(record)

    def _leave_superseded_version(self, deployment: Deployment, spec: DeploymentSpec) -> None:
        """Return a deployment to its stable spec, if it still has a superseded deploy's version.

        For example, v1 is stable, v2 was rolling out, and v3 waits for its callees: go back to v1.
        """
        stable = _find_deployment(self._stable_in_update, spec.name)
        if stable and deployment.spec.version not in (spec.version, stable.version):
            deployment.adopt(stable, NO_GENERATION, is_update=False)

    def _reconcile_deployment(self, deployment: Deployment) -> None:
        name = deployment.spec.name
        deployment.revisions.set_rollback_targets(
            stable=_find_deployment(self._stable_in_update, name),
            previous_stable=_find_deployment(self.record.previous_stable, name),
        )
        deployment.split = self._split_for(name)
        deployment.count_limit = None
        deployment.cpu_share = 1.0
        if self.canary is not None:
            self.canary.limit_stable(deployment)
        deployment.reconcile()

    def _has_adopted_spec(self, deployment: Deployment) -> bool:
        return deployment.record.generation == self.record.generation

    def _has_settled(self, name: str) -> bool:
        deployment = self.deployments.get(name)
        if deployment is None:
            return False
        return self._has_adopted_spec(deployment) and deployment.is_settled

    def _retire(self, deployment: Deployment) -> None:
        """Stop a deployment that is not wanted, and remove it when its last replica has exited."""
        name = deployment.spec.name
        has_failed = self.record.phase == "failed"
        if has_failed:
            cause = self.record.failure_summary or headline(self.record.message)
            deployment.retire(f"{self.name} failed to deploy: {cause}")
        elif not self._is_still_needed(name):
            deployment.retire()
        self._reconcile_deployment(deployment)

        # A failed application keeps its deployments, so that their routes tell callers the cause.
        is_kept = has_failed and self.record.spec.find(name) is not None
        if deployment.has_retired and not is_kept:
            self._remove_deployment(deployment)

    def _is_still_needed(self, name: str) -> bool:
        """True if a rollback would want the deployment back, or if a replica may still call it."""
        if not self._cluster.is_closing and _find_deployment(self._stable_in_update, name):
            return True
        for deployment in self.all_deployments:
            if any(name in replica.callees for replica in deployment.replicas):
                return True
        return False

    def _remove_deployment(self, deployment: Deployment) -> None:
        cluster = self._cluster
        del self.deployments[deployment.spec.name]
        cluster.routers.withdraw(deployment.key, cluster.now)
        cluster.is_dirty = True
        # After a shutdown the record stays, so that the next start has the same target.
        if not cluster.is_closing or self.record.phase == "deleting":
            cluster.store.delete(deployment.record)

    def _finish_rollout_if_settled(self) -> None:
        """End a rollout in two steps: the deployments settle, and then the routers ack."""
        cluster = self._cluster
        record = self.record
        if self._settled_seq is None:
            if all(self._has_settled(spec.name) for spec in record.spec.deployments):
                self._settled_seq = cluster.routers.seq
                cluster.is_dirty = True
            return
        # Settling changes `serving_spec`, so a new table of prefixes may have gone out since.
        seq = max(self._settled_seq, cluster.routers.prefixes_seq)
        if not cluster.routers.have_acked(seq, cluster.now):
            return

        self._settled_seq = None
        if record.phase == "rolling_back":
            self._transition(AppEvent.FINISH, f"{record.spec.version} is serving again")
            return
        self._transition(AppEvent.FINISH, f"{record.spec.version} is running")
        if record.stable and record.stable.version != record.spec.version:
            window_s = max(spec.config.rollback_window_s for spec in record.spec.deployments)
            record.previous_stable = record.stable
            record.watch_until = cluster.now + window_s
        record.stable = record.spec
        record_outcome(record, "succeeded")

    # The canary

    def _reconcile_with_canary(self, canary: Canary) -> None:
        """Keep the stable spec running, with the deployments that only the new spec has."""
        record = self.record
        stable = _by_name(record.stable)
        added = [spec for spec in record.spec.deployments if spec.name not in stable]
        for spec in stable.values():
            self._keep_stable(scaled_stable(spec, canary.state))
        self._stable_generation = record.generation
        for spec in added:
            deployment = self.deployments.get(spec.name)
            if deployment is None:
                self._create_deployment(spec, is_update=True)
            elif deployment.is_retiring or not self._has_adopted_spec(deployment):
                deployment.adopt(spec, record.generation, is_update=True)

        # The canary's routes go out first, so that a router has them when it is told to use them.
        canary.reconcile_side()
        for name, deployment in list(self.deployments.items()):
            if name in stable or record.spec.find(name):
                self._reconcile_deployment(deployment)
            else:
                self._retire(deployment)
        canary.advance()
        if canary.is_complete:
            self._cluster.is_dirty = True

    def _keep_stable(self, spec: DeploymentSpec) -> None:
        deployment = self.deployments.get(spec.name)
        if deployment is None:
            deployment = self._create_deployment(spec, is_update=False)
        elif self._stable_generation == self.record.generation:
            return
        deployment.adopt(spec, NO_GENERATION, is_update=False)

    def _end_promotion(self) -> None:
        """Take over the canary's replicas. The rest of the rollout is an ordinary update."""
        record = self.record
        record.canary = None
        self._cluster.store.put(record)
        self._restart_rollout()
        promoted = dict(self.canary_deployments)
        self.canary_deployments.clear()
        for name, spec in _by_name(record.spec).items():
            if name in promoted:
                self.deployments[name].take_over(promoted[name], spec, record.generation)
                self._reconcile_deployment(self.deployments[name])
        # Routers keep their links only if the new routes reach them before the old ones end.
        for deployment in promoted.values():
            self._canary_side.withdraw(deployment)

    def _split_for(self, name: str) -> CanarySplit | None:
        side = self._canary_side
        if side.deployments and (self.canary is None or self.canary.has_leftovers):
            # Requests that are still running in a canary that has ended finish there.
            return CanarySplit(id=side.canary_id, share=0, has_replicas=name in side.deployments)
        if self.canary is not None:
            return self.canary.split_for(name)
        return None

    def _canary_fault(self, canary: Canary) -> Fault | None:
        for deployment in canary.deployments:
            if deployment.census.ready and canary.is_blocked(deployment):
                continue  # It goes on with the replicas that fit.
            fault = self._check_rollout(deployment)
            if fault:
                return fault.with_prefix(f"Deployment {deployment.spec.name}:")
        if self.record.stable is not None:
            fault = crash_fault(canary.deployments, self.record.stable)
            if fault:
                return fault
        return canary.fault()

    # Failures

    def _end_rollback_window_if_over(self) -> None:
        record = self.record
        if record.previous_stable is None:
            return
        until = window_end_after_crashes(self.deployments.values(), record.watch_until)
        if until > record.watch_until:
            record.watch_until = until
            self._cluster.store.put(record)
        if self._cluster.now > record.watch_until:
            record.previous_stable = None
            self._cluster.store.put(record)

    def _check_for_failure(self) -> None:
        record = self.record
        if self.canary is not None:
            fault = self._canary_fault(self.canary)
            if fault:
                self.give_up(fault)
                return
        for deployment in self.deployments.values():
            if not self._has_adopted_spec(deployment):
                continue
            if record.phase == "deploying":
                fault = self._check_rollout(deployment)
                if fault:
                    self.give_up(fault.with_prefix(f"Deployment {deployment.spec.name}:"))
                    return
            if deployment.reconfiguring.error:
                # Outside a deploy there is no spec to return to, so the replicas start afresh.
                deployment.reconfiguring.condemn_failed()
            if record.phase == "rolling_back":
                self._check_for_stalled_rollback(deployment)

        for rollback_target in (self._stable_in_update, record.previous_stable):
            if rollback_target is None:
                continue
            fault = crash_fault(self.deployments.values(), rollback_target)
            if fault:
                self._roll_back(rollback_target, fault)
                return

    def _check_requests(self) -> None:
        verdict = self.watch.check()
        if verdict:
            self._roll_back(verdict.rollback_target, verdict.fault)

    def _check_rollout(self, deployment: Deployment) -> Fault | None:
        """Return why the deployment cannot reach its spec. A stall also condemns hung replicas."""
        fault = error_fault(deployment)
        if fault:
            return fault
        fault = stall_fault(deployment, self._rollout_began_at, self._cluster.now)
        if fault:
            # A replica that is stuck in `reconfigure` could not receive the old options either.
            deployment.reconfiguring.condemn_hung()
        return fault

    def _check_for_stalled_rollback(self, deployment: Deployment) -> None:
        fault = self._check_rollout(deployment)
        if fault:
            message = f"{self.record.spec.version} has not come back either: {fault.summary}"
            self._transition(AppEvent.ROLLBACK_STALLED, message)
            self.record.message += f"\nVersion {message}"

    def give_up(self, fault: Fault) -> None:
        """End the deploy in progress: roll back an update, and fail a first deploy."""
        if self._stable_in_update is not None:
            self._roll_back(self._stable_in_update, fault)
            return
        self._transition(AppEvent.FAIL, f"failed: {fault.summary}")
        self._record_failure(
            fault.with_prefix("The deploy failed, and there is nothing to return to.")
        )

    def _roll_back(self, spec: AppSpec, fault: Fault) -> None:
        record = self.record
        self._transition(AppEvent.ROLL_BACK, f"rolling back to {spec.version}: {fault.summary}")
        record.message = f"The update failed and was rolled back to {spec.version}. {fault.text}"
        record.spec = spec
        record.generation += 1
        record.stable = spec
        record.canary = None
        if record.previous_stable and record.previous_stable.version == spec.version:
            record.previous_stable = None
        record_outcome(record, "rolled_back")
        self._restart_rollout()

    def _record_failure(self, fault: Fault) -> None:
        record = self.record
        record.message = fault.text
        record.failure_summary = fault.summary
        record.stable = None
        record.canary = None
        record.previous_stable = None
        record_outcome(record, "failed")

    # Exceptions in the controller

    def recover(self) -> None:
        """Act on an exception that was contained, as `containment.py` describes."""
        caught = self.containment.take_exception()
        if caught is None:
            return
        cause = f"The controller raised {headline(caught.traceback)}"
        spec = self._spec_to_recover_with()
        if spec is not None and caught.can_roll_back:
            self._roll_back(spec, Fault(cause))
            return
        self._abandon()
        if self.record.phase not in ("failed", "deleting") and not self._cluster.is_closing:
            self._transition(AppEvent.FAIL, f"failed: {cause}")
            advice = "The application is stopped. Its events have the traceback."
            self._record_failure(Fault(cause, advice))

    def _spec_to_recover_with(self) -> AppSpec | None:
        """The spec before an update that is in progress, or that is in its rollback window."""
        if self._cluster.is_closing:
            return None
        if self.record.phase == "running" and self._cluster.now <= self.record.watch_until:
            return self.record.previous_stable
        return self._stable_in_update

    def _abandon(self) -> None:
        """Drop the deployments and stop their replicas. A normal drain could raise again."""
        cluster = self._cluster
        cluster.orphan_replicas(self.name)
        for deployment in self.all_deployments:
            cluster.routers.withdraw(deployment.key, cluster.now)
            cluster.store.delete(deployment.record)
        self.deployments.clear()
        self.canary_deployments.clear()
        self.containment.is_abandoned = True
        cluster.is_dirty = True

    # Bookkeeping

    def _app_version(self, deployment_version: str) -> str | None:
        return app_version(self.record, deployment_version)

    def _restart_rollout(self) -> None:
        self._rollout_began_at = self._cluster.now
        self._settled_seq = None

    def _transition(self, event: AppEvent, message: str) -> None:
        """Change the phase. Call this before other changes, so that an illegal event makes none."""
        self.record.phase = next_phase(self.record.phase, event)
        self._cluster.store.put(self.record)
        self._cluster.record_event("deploy", message, app=self.name)
        self._cluster.is_dirty = True


def _by_name(spec: AppSpec | None) -> dict[str, DeploymentSpec]:
    if spec is None:
        return {}
    return {deployment.name: deployment for deployment in spec.deployments}


def _find_deployment(spec: AppSpec | None, name: str) -> DeploymentSpec | None:
    if spec is None:
        return None
    return spec.find(name)
