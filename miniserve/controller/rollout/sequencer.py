"""Which spec each deployment of one application runs, and in what order they change.

In an update, a caller waits until its callees have settled, since its new code may need theirs.
Deployments that are not in the spec retire in the opposite order, callers first.

While the spec runs as a canary, the deployments keep the stable spec, and `canary.py` runs the new
one beside them.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import NO_GENERATION, AppRecord, DeploymentRecord
from miniserve.controller.rollout.canary import Canary
from miniserve.controller.rollout.canary_side import CanarySide
from miniserve.controller.rollout.canary_stages import scaled_stable
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import headline
from miniserve.controller.rollout.version_ids import app_version
from miniserve.spec import AppSpec, DeploymentSpec
from miniserve.wire.messages import NO_CANARY, CanarySplit


class Sequencer:
    """Owns an application's deployments, and hands the specs of its record to them."""

    def __init__(self, cluster: Cluster, record: AppRecord) -> None:
        self.record = record
        """The application replaces this together with its own."""
        self.name = record.spec.name
        self.deployments: dict[str, Deployment] = {}
        self._cluster = cluster
        self._canary_side = CanarySide(cluster, self.name, self.deployments, self._app_version)
        self.canary_deployments = self._canary_side.deployments
        self._canary: Canary | None = None
        self._stable_generation = NO_GENERATION
        """The generation at which a canary last returned the deployments to the stable spec."""

    @property
    def canary(self) -> Canary | None:
        state = self.record.canary
        if state is None:
            self._canary = None
        elif self._canary is None or self._canary.state is not state:
            self._canary = Canary(self._cluster, self.record, self.deployments, self._canary_side)
        return self._canary

    @property
    def all_deployments(self) -> list[Deployment]:
        return [*self.deployments.values(), *self.canary_deployments.values()]

    def has_adopted_spec(self, deployment: Deployment) -> bool:
        return deployment.record.generation == self.record.generation

    def has_settled(self, name: str) -> bool:
        deployment = self.deployments.get(name)
        if deployment is None:
            return False
        return self.has_adopted_spec(deployment) and deployment.is_settled

    def add_deployment(self, record: DeploymentRecord) -> Deployment:
        if record.canary_id != NO_CANARY:
            return self._canary_side.add(record)
        deployment = Deployment(self._cluster, record, app_version=self._app_version)
        self.deployments[record.spec.name] = deployment
        return deployment

    def _app_version(self, deployment_version: str) -> str | None:
        return app_version(self.record, deployment_version)

    # The pass without a canary

    def reconcile(self) -> None:
        self._canary_side.retire()
        wanted = self._wanted_deployments()
        for spec in wanted.values():
            self._roll_out(spec)
        for name, deployment in list(self.deployments.items()):
            if name not in wanted:
                self._retire(deployment)

    def _wanted_deployments(self) -> dict[str, DeploymentSpec]:
        """The deployments that should run, callees first."""
        if self._cluster.is_closing or self.record.phase in ("failed", "deleting"):
            return {}
        return {spec.name: spec for spec in self.record.spec.deployments}

    def _roll_out(self, spec: DeploymentSpec) -> None:
        """Give a deployment its spec once its turn has come, and reconcile it."""
        # Only an update waits for callees. A first deploy and a rollback start everything at once.
        is_update = self.record.stable_in_update is not None
        must_wait = is_update and not all(self.has_settled(callee) for callee in spec.callees)
        if is_update and self.canary_deployments:
            must_wait = True  # A canary that has ended still holds room that the update may need.
        deployment = self.deployments.get(spec.name)
        if deployment is None:
            if must_wait:
                return
            deployment = self._create_deployment(spec, is_update=is_update)

        is_due = not must_wait and not self.has_adopted_spec(deployment)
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
            target=spec.initial_count,
            needs_trial=is_update,
        )
        self._cluster.store.put(record)
        return self.add_deployment(record)

    def _leave_superseded_version(self, deployment: Deployment, spec: DeploymentSpec) -> None:
        """Return a deployment to its stable spec, if it still has a superseded deploy's version.

        For example, v1 is stable, v2 was rolling out, and v3 waits for its callees: go back to v1.
        """
        stable = _find_deployment(self.record.stable_in_update, spec.name)
        if stable and deployment.spec.version not in (spec.version, stable.version):
            deployment.adopt(stable, NO_GENERATION, is_update=False)

    def _reconcile_deployment(self, deployment: Deployment) -> None:
        name = deployment.spec.name
        deployment.revisions.set_rollback_targets(
            stable=_find_deployment(self.record.stable_in_update, name),
            previous_stable=_find_deployment(self.record.previous_stable, name),
        )
        deployment.split = self._split_for(name)
        deployment.count_limit = None
        deployment.cpu_share = 1.0
        if self.canary is not None:
            self.canary.limit_stable(deployment)
        deployment.reconcile()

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
        if self._cluster.is_finishing_requests:
            return True
        if not self._cluster.is_closing and _find_deployment(self.record.stable_in_update, name):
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

    # The pass with a canary

    def reconcile_with_canary(self, canary: Canary) -> None:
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
            elif deployment.is_retiring or not self.has_adopted_spec(deployment):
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

    def end_promotion(self) -> None:
        """Take over the canary's replicas. The rest of the rollout is an ordinary update."""
        record = self.record
        record.canary = None
        self._cluster.store.put(record)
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


def _by_name(spec: AppSpec | None) -> dict[str, DeploymentSpec]:
    if spec is None:
        return {}
    return {deployment.name: deployment for deployment in spec.deployments}


def _find_deployment(spec: AppSpec | None, name: str) -> DeploymentSpec | None:
    if spec is None:
        return None
    return spec.find(name)
