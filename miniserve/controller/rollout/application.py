"""One application: its phase, the end of its rollout, and its rollback.

`phases.py` explains the life of an application. This module drives it. In each pass,
`Application.reconcile` does three things:

1. It checks whether the spec has failed, and if so rolls back or fails.
2. It has `sequencer.py` hand the spec to the deployments, or run it as a canary.
3. It ends the rollout when every deployment has settled and the routers have acked.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import AppRecord, DeploymentRecord, Replica
from miniserve.controller.rollout.canary import Canary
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
from miniserve.controller.rollout.sequencer import Sequencer
from miniserve.controller.rollout.watch import Watch
from miniserve.spec import AppSpec


class Application:
    """An application's record and its deployments, and the pass that makes them agree."""

    def __init__(self, cluster: Cluster, record: AppRecord) -> None:
        self.record = record
        self.name = record.spec.name
        self._sequencer = Sequencer(cluster, record)
        self.deployments = self._sequencer.deployments
        self.canary_deployments = self._sequencer.canary_deployments
        """By name. They remain for a while after their canary has been rolled back."""
        self.containment = Containment(cluster, self.name)
        self.watch = Watch(cluster, self)
        self._cluster = cluster
        self._rollout_began_at = cluster.now
        self._settled_seq: int | None = None
        """The number of the last route that had been sent when every deployment settled.

        None except while the rollout waits for the routers to ack that route.
        """

    @property
    def canary(self) -> Canary | None:
        return self._sequencer.canary

    @property
    def all_deployments(self) -> list[Deployment]:
        return self._sequencer.all_deployments

    def add_deployment(self, record: DeploymentRecord) -> None:
        """Take charge of a deployment that an earlier controller stored."""
        self._sequencer.add_deployment(record)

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
        if self.record.stable_in_update is not None and self._settled_seq is None:
            return self.record.stable_in_update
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

    # Changes that users ask for

    def replace_record(self, record: AppRecord) -> None:
        """Begin a deploy or a delete, with a record from `history.py` that has been stored."""
        self.record = record
        self._sequencer.record = record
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
                self._sequencer.reconcile_with_canary(canary)
                return
            self._sequencer.end_promotion()
            self._restart_rollout()
        self._sequencer.reconcile()
        if self.record.phase in ("deploying", "rolling_back") and not self._cluster.is_closing:
            self._finish_rollout_if_settled()

    def _finish_rollout_if_settled(self) -> None:
        """End a rollout in two steps: the deployments settle, and then the routers ack."""
        cluster = self._cluster
        record = self.record
        if self._settled_seq is None:
            if all(self._sequencer.has_settled(spec.name) for spec in record.spec.deployments):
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
            if not self._sequencer.has_adopted_spec(deployment):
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

        for rollback_target in (self.record.stable_in_update, record.previous_stable):
            if rollback_target is None:
                continue
            fault = crash_fault(self.deployments.values(), rollback_target)
            if fault:
                self._roll_back(rollback_target, fault)
                return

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
        if self.record.stable_in_update is not None:
            self._roll_back(self.record.stable_in_update, fault)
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
        return self.record.stable_in_update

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

    def _restart_rollout(self) -> None:
        self._rollout_began_at = self._cluster.now
        self._settled_seq = None

    def _transition(self, event: AppEvent, message: str) -> None:
        """Change the phase. Call this before other changes, so that an illegal event makes none."""
        self.record.phase = next_phase(self.record.phase, event)
        self._cluster.store.put(self.record)
        self._cluster.record_event("deploy", message, app=self.name)
        self._cluster.is_dirty = True
