"""One application: the order of its deployments' updates, and the way back from a bad one."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import NO_GENERATION, AppRecord, DeploymentRecord, Replica
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import headline
from miniserve.controller.rollout.history import record_outcome
from miniserve.controller.rollout.phases import AppEvent, next_phase
from miniserve.spec import AppSpec, DeploymentSpec

_CASUALTIES_THAT_FAIL = 2


class Application:
    def __init__(self, cluster: Cluster, record: AppRecord) -> None:
        self.record = record
        self.name = record.spec.name
        self.deployments: dict[str, Deployment] = {}
        self._cluster = cluster
        self._settled_at: int | None = None
        """The `seq` of the routes at the end of a rollout, until the routers have confirmed it."""
        self._rolling_since = cluster.now
        self._exception: str | None = None
        """The traceback that `contained` caught, until `recover` acts on it."""
        self._can_roll_back = True
        self._is_abandoned = False
        """Its deployments were dropped after an exception. Later exceptions are ignored."""

    @property
    def serving(self) -> AppSpec | None:
        """The spec whose ingress and prefix take HTTP. They change only when an update is done."""
        record = self.record
        if record.phase == "deleting":
            return None
        is_waiting = record.phase == "deploying" and self._settled_at is None
        return record.stable if is_waiting and record.stable else record.spec

    @property
    def is_gone(self) -> bool:
        return self.record.phase == "deleting" and not self.deployments

    @property
    def is_at_rest(self) -> bool:
        """Time alone gives a pass nothing to do here."""
        record, deployments = self.record, self.deployments.values()
        if record.phase == "failed":
            return all(one.has_retired for one in deployments)
        is_steady = record.phase == "running" and not record.previous
        return is_steady and all(one.is_at_rest for one in deployments)

    def begin(self, record: AppRecord) -> None:
        """Go by a record that `history.py` made and that has been stored."""
        self.record, self._settled_at, self._rolling_since = record, None, self._cluster.now
        self._is_abandoned = False
        self._cluster.is_dirty = True

    def confirm(self, spec: AppSpec) -> None:
        """The running version was deployed again, perhaps in other words."""
        self.record.spec.config = spec.config
        if self.record.phase == "running":
            self.record.message = ""
        self._cluster.store.put(self.record)

    @contextmanager
    def contained(self, *, can_roll_back: bool = True) -> Iterator[None]:
        """Run this application's logic, and keep an exception from ending the controller.

        The exception is only noted here, since the caller may be iterating over replicas.
        `recover` acts on it in the next pass. Pass `can_roll_back=False` where an exception leaves
        the deployments with a wrong list of replicas.
        """
        try:
            yield
        except Exception:
            if self._is_abandoned:
                return
            self._exception = self._exception or traceback.format_exc()
            self._can_roll_back &= can_roll_back
            self._cluster.is_dirty = True

    def recover(self) -> None:
        """Act on a contained exception: roll back an update, or else fail the application."""
        if self._exception is None:
            return
        # A lone surrogate cannot be stored.
        exception = self._exception.encode(errors="backslashreplace").decode().rstrip()
        earlier = self._rollback_target()
        self._exception = None
        self._can_roll_back = True
        self._cluster.record_event("health", f"the controller raised:\n{exception}", app=self.name)
        cause = f"The controller raised {headline(exception)}"
        if earlier:
            self._fail(cause, earlier)
            return
        self._abandon()
        record = self.record
        if record.phase in ("failed", "deleting") or self._cluster.is_closing:
            return
        record.message = f"{cause}\nThe application is stopped. Its events have the traceback."
        record.stable = record.previous = None
        record_outcome(record, "failed")
        self._enter(AppEvent.FAIL, f"failed: {cause}")

    def _rollback_target(self) -> AppSpec | None:
        """The version before an update that is in progress, or is within its rollback window."""
        if self._cluster.is_closing or not self._can_roll_back:
            return None
        if self.record.phase == "deploying":
            return self.record.stable
        if self.record.phase == "running" and self._cluster.now <= self.record.watch_until:
            return self.record.previous
        return None

    def _abandon(self) -> None:
        """Drop the deployments and stop their replicas. A normal drain could raise again."""
        cluster = self._cluster
        cluster.abandon_replicas(self.name)
        for deployment in self.deployments.values():
            cluster.routers.withdraw(deployment.key, cluster.now)
            cluster.store.delete(deployment.record)
        self.deployments = {}
        self._is_abandoned = True
        cluster.is_dirty = True

    def restore(self, records: list[DeploymentRecord], replicas: list[Replica]) -> None:
        """Load the stored deployments and replicas. Those that cannot be loaded are deleted."""
        for record in records:
            with self.contained():
                self.deployments[record.spec.name] = Deployment(self._cluster, record)
        self.recover()
        for record in records:
            spec = self.record.spec.find(record.spec.name)
            if spec and spec.name not in self.deployments and self.record.phase == "rolling_back":
                record.spec = spec
                record.generation = NO_GENERATION
                record.target = spec.config.initial_count
                with self.contained():
                    self.deployments[spec.name] = Deployment(self._cluster, record)
        for replica in replicas:
            if deployment := self.deployments.get(replica.deployment):
                with self.contained(can_roll_back=False):
                    deployment.replicas.add(replica)
        self.recover()
        for record in records:
            if record.spec.name not in self.deployments:
                self._cluster.store.delete(record)
        for replica in replicas:
            if replica.deployment not in self.deployments:
                self._cluster.store.delete(replica)  # Once its node reports it, it is stopped.

    def reconcile(self) -> None:
        if not self._cluster.is_closing and self.record.phase != "deleting":
            self._check()
        wanted = self._wanted()
        for spec in wanted.values():
            self._assign(spec, wanted)
        for name in [name for name in self.deployments if name not in wanted]:
            self._wind_down(self.deployments[name])
        if wanted and self.record.phase in ("deploying", "rolling_back"):
            self._finish_if_settled(wanted)

    def _wanted(self) -> dict[str, DeploymentSpec]:
        if self._cluster.is_closing or self.record.phase in ("failed", "deleting"):
            return {}
        return {spec.name: spec for spec in self.record.spec.deployments}

    def _assign(self, spec: DeploymentSpec, wanted: dict[str, DeploymentSpec]) -> None:
        good = self.record.stable
        is_update = self.record.phase == "deploying" and good is not None
        # A new caller may need its new callees, so they go first. Going back does not wait.
        is_held = is_update and not all(self._has_settled(wanted[one]) for one in spec.callees)
        if (deployment := self.deployments.get(spec.name)) is None:
            if is_held:
                return
            record = DeploymentRecord(
                app=self.name,
                spec=spec,
                generation=self.record.generation,
                target=spec.config.initial_count,
                needs_trial=is_update,
            )
            self._cluster.store.put(record)
            deployment = self.deployments[spec.name] = Deployment(self._cluster, record)
        fallback = good.find(spec.name) if good and is_update else None
        if deployment.retiring_since is not None or not (
            is_held or self._is_up_to_date(deployment)
        ):
            deployment.adopt(spec, self.record.generation, is_update=is_update)
        elif fallback and deployment.spec.version not in (spec.version, fallback.version):
            # While it waits, it must not go on with a deploy that has been replaced.
            deployment.adopt(fallback, NO_GENERATION, is_update=False)
        self._reconcile_deployment(deployment)

    def _reconcile_deployment(self, deployment: Deployment) -> None:
        record = self.record
        name = deployment.spec.name
        rollback = record.stable if record.phase == "deploying" else None
        deployment.revisions.set_rollback_targets(
            rollback.find(name) if rollback else None,
            record.previous.find(name) if record.previous else None,
        )
        deployment.reconcile()

    def _has_settled(self, spec: DeploymentSpec) -> bool:
        deployment = self.deployments.get(spec.name)
        return deployment is not None and self._is_up_to_date(deployment) and deployment.is_settled

    def _is_up_to_date(self, deployment: Deployment) -> bool:
        return deployment.record.generation == self.record.generation

    def _wind_down(self, deployment: Deployment) -> None:
        """Callers stop first, so that their last requests still find their callees."""
        name, cluster = deployment.spec.name, self._cluster
        is_needed = self.record.phase == "deploying" and not cluster.is_closing
        is_needed = is_needed and bool(self.record.stable and self.record.stable.find(name))
        has_callers = any(
            name in replica.callees
            for other in self.deployments.values()
            for replica in other.replicas
        )
        if self.record.phase == "failed":
            deployment.retire(f"{self.name} failed to deploy: {headline(self.record.message)}")
        elif not is_needed and not has_callers:
            deployment.retire()
        self._reconcile_deployment(deployment)
        is_kept = self.record.phase == "failed" and self.record.spec.find(name)
        if deployment.has_retired and not is_kept:
            del self.deployments[name]
            cluster.routers.withdraw(deployment.key, cluster.now)
            cluster.is_dirty = True
            if not cluster.is_closing or self.record.phase == "deleting":
                cluster.store.delete(deployment.record)

    def _finish_if_settled(self, wanted: dict[str, DeploymentSpec]) -> None:
        cluster, record = self._cluster, self.record
        if self._settled_at is None:
            if all(map(self._has_settled, wanted.values())):
                self._settled_at, cluster.is_dirty = cluster.routers.seq, True
            return
        seq = max(self._settled_at, cluster.routers.prefixes_seq)
        if not cluster.routers.have_acked(seq, cluster.now):
            return
        self._settled_at = None
        if record.phase == "rolling_back":
            self._enter(AppEvent.SETTLED, f"{record.spec.version} is serving again")
            return
        self._enter(AppEvent.SETTLED, f"{record.spec.version} is running")
        if record.stable and record.stable.version != record.spec.version:
            window_s = max(spec.config.rollback_window_s for spec in wanted.values())
            record.previous, record.watch_until = record.stable, cluster.now + window_s
        record.stable = record.spec
        record_outcome(record, "succeeded")

    def _check(self) -> None:
        record = self.record
        if record.previous and self._cluster.now > record.watch_until:
            record.previous = None
            self._cluster.store.put(record)
        for deployment in self.deployments.values():
            if not self._is_up_to_date(deployment):
                continue
            if record.phase == "deploying" and (fault := self._rollout_fault(deployment)):
                self._fail(f"Deployment {deployment.spec.name}: {fault}", record.stable)
                return
            if deployment.reconfiguring.error:  # With nothing to go back to, it starts afresh.
                deployment.reconfiguring.replace_failed()
            if record.phase == "rolling_back" and (fault := self._rollout_fault(deployment)):
                # The replicas are still tried again, but nobody should wait for that.
                news = f"{record.spec.version} has not come back either: {headline(fault)}"
                record.message += f"\nVersion {news}"
                self._enter(AppEvent.ROLLBACK_STALLED, news)
        for earlier in (record.stable if record.phase == "deploying" else None, record.previous):
            if earlier and (hurt := self._hurt_since(earlier)):
                count = sum(deployment.record.crashes for deployment in hurt)
                last = hurt[-1].health.error
                fault = f"{count} new replicas died or turned unhealthy. The last:\n{last}"
                self._fail(f"Deployment {hurt[-1].spec.name}: {fault}", earlier)
                return

    def _rollout_fault(self, deployment: Deployment) -> str | None:
        deadline_s, health = deployment.spec.config.progress_deadline_s, deployment.health
        if deployment.cannot_start:
            return f"it failed to start {health.failed_starts} times in a row:\n{health.error}"
        if deployment.reconfiguring.error:
            return f"reconfigure failed:\n{deployment.reconfiguring.error}"
        if deployment.progressed_at is None:
            return None
        # A deployment that this deploy leaves as it is last made progress long ago.
        stalled_s = self._cluster.now - max(deployment.progressed_at, self._rolling_since)
        if not deployment.is_settled and stalled_s > deadline_s:
            deployment.reconfiguring.replace_hung()
            cause = f": {deployment.shortage}" if deployment.shortage else "."
            return f"no progress within progress_deadline_s ({deadline_s:g} s){cause}"
        return None

    def _hurt_since(self, earlier: AppSpec) -> list[Deployment]:
        """The changed deployments that have lost replicas, if they have lost too many."""
        versions = {spec.version for spec in earlier.deployments}
        changed = [one for one in self.deployments.values() if one.spec.version not in versions]
        hurt = [one for one in changed if one.record.crashes and one.retiring_since is None]
        return hurt if sum(one.record.crashes for one in hurt) >= _CASUALTIES_THAT_FAIL else []

    def _fail(self, cause: str, earlier: AppSpec | None) -> None:
        record = self.record
        self._settled_at, self._rolling_since = None, self._cluster.now
        if earlier is None:
            record.message = f"The deploy failed, and there is nothing to return to. {cause}"
            record_outcome(record, "failed")
            self._enter(AppEvent.FAIL, f"failed: {headline(cause)}")
            return
        record.message = f"The update failed and was rolled back to {earlier.version}. {cause}"
        record.spec = record.stable = earlier
        record.generation += 1
        record_outcome(record, "rolled_back")
        if record.previous and record.previous.version == earlier.version:
            record.previous = None
        self._enter(AppEvent.ROLL_BACK, f"rolling back to {earlier.version}: {headline(cause)}")

    def _enter(self, event: AppEvent, news: str) -> None:
        self.record.phase = next_phase(self.record.phase, event)
        self._cluster.store.put(self.record)
        self._cluster.record_event("deploy", news, app=self.name)
        self._cluster.is_dirty = True
