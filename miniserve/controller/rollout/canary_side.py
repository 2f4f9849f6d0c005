"""The deployments that run an application's canary, beside its ordinary ones.

Each deployment that the canary changes has a second `Deployment` object here, with its own
replicas, autoscaler and route. A deployment that the canary does not change is shared.
"""

from collections.abc import Mapping

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import DeploymentRecord
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.version_ids import FindAppVersion
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import NO_CANARY


class CanarySide:
    """Creates, sizes and removes the canary's deployments. They all belong to one canary."""

    def __init__(
        self,
        cluster: Cluster,
        app_name: str,
        own: Mapping[str, Deployment],
        app_version: FindAppVersion,
    ) -> None:
        """`own` holds the application's own deployments."""
        self.deployments: dict[str, Deployment] = {}
        self._cluster = cluster
        self._app_name = app_name
        self._own = own
        self._app_version = app_version

    @property
    def canary_id(self) -> int:
        """The canary that the deployments were made for. It may have ended since."""
        for deployment in self.deployments.values():
            return deployment.record.canary_id
        return NO_CANARY

    def add(self, record: DeploymentRecord) -> Deployment:
        deployment = Deployment(self._cluster, record, app_version=self._app_version)
        self.deployments[record.spec.name] = deployment
        return deployment

    def run(self, spec: DeploymentSpec, canary_id: int, generation: int, count: int) -> Deployment:
        """Have the canary run `spec` on `count` replicas, or on more if it autoscales."""
        spec = _with_count(spec, count)
        deployment = self.deployments.get(spec.name)
        if deployment is None:
            record = DeploymentRecord(
                app=self._app_name,
                spec=spec,
                generation=generation,
                target=count,
                canary_id=canary_id,
            )
            self._cluster.store.put(record)
            return self.add(record)
        is_resized = deployment.spec.initial_count != count
        if is_resized or deployment.record.generation != generation:
            deployment.adopt(spec, generation, is_update=False)
        return deployment

    def retire(self) -> None:
        """Stop the deployments, callers first, so that a running request stays in its version."""
        for name, deployment in list(self.deployments.items()):
            if not self.calls(name):
                deployment.retire()
            deployment.reconcile()
            if deployment.has_retired:
                del self.deployments[name]
                self.withdraw(deployment)
                if name in self._own:  # The count is a metric, and must not fall.
                    self._own[name].replicas.starts += deployment.replicas.starts

    def calls(self, name: str) -> bool:
        """True if a replica of the canary may call the deployment of this name."""
        for deployment in self.deployments.values():
            if any(name in replica.callees for replica in deployment.replicas):
                return True
        return False

    def withdraw(self, deployment: Deployment) -> None:
        """Remove the route and the record of a deployment that has left `deployments`."""
        cluster = self._cluster
        cluster.routers.withdraw(deployment.key, cluster.now)
        cluster.store.delete(deployment.record)
        cluster.is_dirty = True


def _with_count(spec: DeploymentSpec, count: int) -> DeploymentSpec:
    """The spec with a fixed count, or with this minimum. Neither is part of its version."""
    scaling = spec.config.scaling
    options: dict[str, object] = {"num_replicas": count}
    if scaling is not None:
        bounds = scaling.model_dump(exclude={"initial_replicas"}) | {"min_replicas": count}
        options = {"autoscaling_config": bounds}
    return spec.model_copy(update={"config": spec.config.with_overrides(options)})
