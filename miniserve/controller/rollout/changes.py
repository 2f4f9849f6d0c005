"""Which deployments an update can make answer differently."""

from collections.abc import Mapping

from miniserve.controller.rollout.deployment import Deployment
from miniserve.spec import AppSpec, DeploymentSpec, digest


def behaviour_of(app: AppSpec) -> str:
    """A hash of each deployment's version and user_config."""
    return digest([(spec.version, spec.config.user_config) for spec in app.deployments])


def affected_by_update(old_app: AppSpec, new_app: AppSpec) -> set[str]:
    """The deployments that change, and those that call them, directly or not."""
    affected: set[str] = set()
    for new in new_app.deployments:  # Callees come first.
        if has_changed(old_app.find(new.name), new) or not affected.isdisjoint(new.callees):
            affected.add(new.name)
    return affected


def reached_by_rollout(
    old_app: AppSpec, new_app: AppSpec, deployments: Mapping[str, Deployment]
) -> set[str]:
    """Those of the affected deployments whose answers may already depend on the update."""
    reached: set[str] = set()
    for new in new_app.deployments:
        deployment = deployments.get(new.name)
        if deployment is None:
            continue
        is_adopted = not has_changed(deployment.spec, new)
        is_in_force = is_adopted and is_serving(deployment, new.version)
        is_changed = has_changed(old_app.find(new.name), new)
        if (is_changed and is_in_force) or not reached.isdisjoint(new.callees):
            reached.add(new.name)
    return reached


def is_serving(deployment: Deployment, version: str) -> bool:
    revision = deployment.revisions.get(version)
    return revision is not None and revision.count("running") > 0


def has_changed(old: DeploymentSpec | None, new: DeploymentSpec) -> bool:
    if old is None or old.version != new.version:
        return True
    # As JSON, in which 1 and true differ.
    return digest(old.config.user_config) != digest(new.config.user_config)
