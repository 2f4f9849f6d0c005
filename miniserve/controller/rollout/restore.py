"""Rebuilding an application from the store, when a controller starts."""

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import NO_GENERATION, AppRecord, DeploymentRecord, Replica
from miniserve.controller.rollout.application import Application
from miniserve.wire.messages import NO_CANARY


def restore_application(
    cluster: Cluster,
    record: AppRecord,
    deployments: list[DeploymentRecord],
    replicas: list[Replica],
) -> Application:
    """The application with its stored deployments and replicas.

    A record that makes the controller raise is contained like any other exception. What is then
    left without an owner is deleted from the store.
    """
    app = Application(cluster, record)
    for deployment in deployments:
        with app.containment.guard():
            app.add_deployment(deployment)
    app.recover()
    if record.phase == "rolling_back":
        _retry_with_rollback_spec(app, deployments)

    for replica in replicas:
        if replica.deployment in app.side_of(replica):
            with app.containment.guard(can_roll_back=False):
                app.side_of(replica)[replica.deployment].replicas.add(replica)
    app.recover()

    restored = {deployment.key for deployment in app.all_deployments}
    for deployment in deployments:
        if deployment.route_key not in restored:
            cluster.store.delete(deployment)
    for replica in replicas:
        if replica.deployment not in app.side_of(replica):
            cluster.store.delete(replica)  # When its node reports it, it is stopped as an orphan.
    return app


def _retry_with_rollback_spec(app: Application, deployments: list[DeploymentRecord]) -> None:
    """Load again each deployment whose new spec raised, so that its old replicas keep serving."""
    for deployment in deployments:
        spec = app.record.spec.find(deployment.spec.name)
        if spec is None or spec.name in app.deployments or deployment.canary_id != NO_CANARY:
            continue
        deployment.spec = spec
        deployment.generation = NO_GENERATION
        deployment.target = spec.initial_count
        with app.containment.guard():
            app.add_deployment(deployment)
