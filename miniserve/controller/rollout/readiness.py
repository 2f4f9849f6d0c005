"""Whether an application can serve a request now. The proxies answer `/-/readyz` from this."""

from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment


def is_ready(app: Application) -> bool:
    """True if every deployment that a request may reach can serve it."""
    spec = app.serving_spec
    if spec is None or app.record.phase == "failed" or not app.record.held_prefixes:
        return False
    deployments = [app.deployments.get(one.name) for one in spec.deployments]
    return all(deployment and _can_serve(deployment) for deployment in deployments)


def _can_serve(deployment: Deployment) -> bool:
    if deployment.replicas.count("running") or deployment.replicas.count("missing"):
        return True
    config = deployment.spec.config
    may_be_at_zero = config.scaling is not None and config.scaling.min_replicas == 0
    # While it wakes, a request waits for the replica, as it does at zero.
    has_worked = deployment.has_settled_once and not deployment.cannot_start
    return may_be_at_zero and has_worked and not deployment.is_retiring
