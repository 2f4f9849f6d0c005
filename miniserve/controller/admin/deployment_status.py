"""The status of one deployment, with its revisions and its replicas.

The words for statuses, triggers and replica states are those of Ray Serve's REST API.
"""

from typing import Literal, NamedTuple

from miniserve.controller import templates
from miniserve.controller.admin.shown_options import Json, redacted, with_defaults
from miniserve.controller.admin.symptoms import find_symptoms
from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.revision import Revision
from miniserve.controller.rollout.version_ids import app_version
from miniserve.wire.messages import NO_CANARY, ReplicaLoad

ShownReplicaState = Literal["STARTING", "RUNNING", "RECOVERING", "STOPPING"]


class _Condition(NamedTuple):
    status: Literal["HEALTHY", "UNHEALTHY", "UPDATING", "UPSCALING", "DOWNSCALING", "DEPLOY_FAILED"]
    trigger: str
    """What caused the status."""
    message: str = ""
    progress: str | None = None
    """While it is UPDATING, the message in one line, without version hashes or tracebacks."""


def deployment_status(cluster: Cluster, app: Application, deployment: Deployment) -> Json:
    condition = _condition(app, deployment)
    target = deployment.record.target
    replicas = sorted(deployment.replicas, key=lambda replica: replica.ready_order)
    ids = {one.version: app_version(app.record, one.version) for one in deployment.revisions}
    loads = deployment.traffic.by_replica()
    return {
        "name": deployment.spec.name,
        "status": condition.status,
        "status_trigger": condition.trigger,
        "message": condition.message,
        "progress": condition.progress,
        "problems": [problem._asdict() for problem in deployment.problems.current()],
        "symptoms": [one._asdict() for one in find_symptoms(cluster, app, deployment, loads)],
        "can_serve": can_serve(deployment),
        "version": deployment.spec.version,
        "app_version": ids[deployment.spec.version],
        "target_num_replicas": target,
        "running": deployment.traffic.running,
        "queued": deployment.traffic.queued,
        "recent": deployment.traffic.calls.recent()._asdict(),
        "why": _explain_count(deployment),
        "scalings": [
            event.model_dump(exclude={"app", "deployment"})
            for event in deployment.target_control.changes
        ],
        "warm_start": _warm_start_status(cluster, deployment),
        "deployment_config": redacted(_config_in_force(deployment)),
        "revisions": [
            _revision_status(deployment, revision, ids[revision.version])
            for revision in deployment.revisions
        ],
        "replicas": [
            _replica_status(cluster, replica, ids[replica.version], loads.get(replica.id))
            for replica in replicas
        ],
    }


def _explain_count(deployment: Deployment) -> str:
    target = deployment.record.target
    autoscaler = deployment.target_control.autoscaler
    if autoscaler is None:
        return f"num_replicas is {target}"
    if deployment.shortage:  # The autoscaler's note may name a limit that is not the one in force.
        unplaced = deployment.census.unplaced
        return f"{target} wanted, but there is no room for {unplaced}: {deployment.shortage}"
    return autoscaler.note


def can_serve(deployment: Deployment) -> bool:
    """True if a replica is running, or if the deployment is scaled to zero and a call wakes it."""
    if deployment.replicas.count("running"):
        return True
    return deployment.record.target == 0 and not deployment.is_retiring


def shown_replica_state(cluster: Cluster, replica: Replica) -> ShownReplicaState:
    if replica.state in ("leaving", "draining"):
        return "STOPPING"
    if replica.state == "missing":
        return "RECOVERING"
    if replica.state != "running":
        return "STARTING"
    if cluster.nodes[replica.node_id].channel is None:
        return "RECOVERING"
    return "RUNNING"


def _warm_start_status(cluster: Cluster, deployment: Deployment) -> Json:
    record = deployment.record
    usable = templates.templates_of(cluster.nodes.values(), record.app, record.spec)
    return {
        "mode": record.spec.config.warm_start,
        "last_start": record.last_start and record.last_start.template,
        "note": deployment.warmth.note,
        "startup_s": deployment.warmth.startup_s,
        "cold_startup_s": record.startup_s,
        "templates": [template.id for _, template in usable],
    }


def _config_in_force(deployment: Deployment) -> Json:
    spec = deployment.spec
    config = with_defaults(spec.config)
    config["name"] = spec.name
    config["max_ongoing_requests"] = spec.max_ongoing_requests
    config["rolling_update_percentage"] = deployment.pacer.percentage
    scaling = spec.config.scaling
    if scaling is not None:
        config["num_replicas"] = "auto"
        config["autoscaling_config"] = with_defaults(scaling)
        if scaling.policy is None:
            config["autoscaling_config"]["policy"] = "adaptive" if scaling.is_adaptive else "target"
    return config


def _revision_status(deployment: Deployment, revision: Revision, version_id: str | None) -> Json:
    recent = revision.calls.recent()
    return {
        "version": revision.version,
        "app_version": version_id,
        "is_current": revision is deployment.revisions.current,
        "num_replicas": len(revision.replicas),
        "running": deployment.traffic.running_on(revision.version),
        "requests": revision.calls.statuses.total(),
        "errors": revision.calls.errors,
        "recent": {
            "rps": recent.rps,
            "error_rps": recent.error_rps,
            "service_p50_s": recent.p50_s,
            "service_p99_s": recent.p99_s,
        },
    }


def _replica_status(
    cluster: Cluster, replica: Replica, version_id: str | None, load: ReplicaLoad | None
) -> Json:
    status: Json = {
        "replica_id": replica.id,
        "state": shown_replica_state(cluster, replica),
        "version": replica.version,
        "app_version": version_id,
        "node_id": None,
        "node_ip": None,
        "pid": replica.pid,
        "gpus": replica.gpus,
        "start_time_s": replica.started_at or None,
        "log_file_path": replica.log_file or None,
        "memory_bytes": replica.usage and replica.usage.memory_bytes,
        "cpu": replica.usage and replica.usage.cpu,
        "running": load.running if load else 0,
        "oldest_request_s": load and round(load.oldest_s, 3),
    }
    if replica.node_id:
        status["node_id"] = replica.node_id
        status["node_ip"] = cluster.nodes[replica.node_id].record.host
    if replica.is_condemned:
        status["version"] = ""  # So that clients count it as old.
    return status


def _condition(app: Application, deployment: Deployment) -> _Condition:
    """The first condition that applies, from the most to the least urgent."""
    if app.record.phase == "failed":
        return _Condition("DEPLOY_FAILED", "REPLICA_STARTUP_FAILED", app.record.message)
    if deployment.is_retiring:
        return _Condition("UPDATING", "DELETING", "draining", progress="draining")
    if _is_rolling_out(app, deployment):
        return _rollout_condition(app, deployment)
    if deployment.census.ready < deployment.record.target:
        return _below_target_condition(deployment)

    autoscaler = deployment.target_control.autoscaler
    changes = deployment.target_control.changes
    if autoscaler and deployment.census.stopping and app.record.phase == "running":
        return _Condition("DOWNSCALING", "AUTOSCALING", "; ".join(_scaling_remarks(deployment)))
    if not autoscaler or not changes:
        return _Condition("HEALTHY", "CONFIG_UPDATE_COMPLETED")
    last = changes[-1]
    message = f"{last.message}. Now: {autoscaler.note}"
    if (last.new or 0) > (last.old or 0):
        return _Condition("HEALTHY", "UPSCALE_COMPLETED", message)
    return _Condition("HEALTHY", "DOWNSCALE_COMPLETED", message)


def _is_rolling_out(app: Application, deployment: Deployment) -> bool:
    if deployment.census.old:
        return True
    if app.record.phase == "running":
        return False
    if app.record.canary is not None:
        return not deployment.is_settled
    return _waits_for_callees(app, deployment) or not deployment.is_settled


def _waits_for_callees(app: Application, deployment: Deployment) -> bool:
    if app.record.canary is not None or deployment.record.canary_id != NO_CANARY:
        return False
    wanted_versions = {spec.version for spec in app.record.spec.deployments}
    return deployment.spec.version not in wanted_versions


def _rollout_condition(app: Application, deployment: Deployment) -> _Condition:
    census = deployment.census
    if _waits_for_callees(app, deployment):
        stage = "waiting for the deployments that it calls"
        stage_with_version = stage
    else:
        stage = f"{census.ready} of {deployment.record.target} ready"
        stage_with_version = f"{stage} on {deployment.spec.version}"

    remarks = []
    if census.old:
        remarks.append(f"{census.old} still serving the version before")
    if census.old and deployment.spec.config.max_surge_percent == 0:
        remarks.append("stop-first, as max_surge_percent is 0")
    elif deployment.record.stop_first_from is not None:
        remarks.append("stop-first, as there is no room for an extra replica")
    remarks += _shortage_remarks(deployment)
    return _Condition(
        "UPDATING",
        "CONFIG_UPDATE_STARTED",
        message="; ".join([stage_with_version, *remarks, *_failed_start_remarks(deployment)]),
        progress="; ".join([stage, *remarks]),
    )


def _below_target_condition(deployment: Deployment) -> _Condition:
    health = deployment.health
    remarks = _shortage_remarks(deployment) + _failed_start_remarks(deployment)
    if health.failed_starts:
        return _Condition("UNHEALTHY", "REPLICA_STARTUP_FAILED", "; ".join(remarks))
    if health.is_recovering:
        if not remarks:
            remarks = [f"replacing a replica: {health.error}"]
        return _Condition("UNHEALTHY", "HEALTH_CHECK_FAILED", "; ".join(remarks))
    return _Condition("UPSCALING", "AUTOSCALING", "; ".join(_scaling_remarks(deployment) + remarks))


# Each of these gives one part of a message, or none.


def _shortage_remarks(deployment: Deployment) -> list[str]:
    if not deployment.shortage:
        return []
    return [f"{deployment.census.unplaced} waiting for a node: {deployment.shortage}"]


def _failed_start_remarks(deployment: Deployment) -> list[str]:
    health = deployment.health
    if not health.failed_starts:
        return []
    return [f"{health.failed_starts} failed starts in a row:\n{health.error}"]


def _scaling_remarks(deployment: Deployment) -> list[str]:
    changes = deployment.target_control.changes
    if not changes:
        return []
    return [changes[-1].message]
