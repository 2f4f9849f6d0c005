"""The status of one deployment."""

from miniserve.controller.admin.shown_options import Json, _in_force, redacted
from miniserve.controller.core import Controller
from miniserve.controller.records import Replica
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.revision import Revision

REPLICA_STATES = ("STARTING", "RUNNING", "RECOVERING", "STOPPING")


def _deployment(controller: Controller, app: Application, deployment: Deployment) -> Json:
    spec, traffic, target = deployment.spec, deployment.traffic, deployment.record.target
    status, trigger, message = _verdict(app, deployment)
    config = _in_force(spec.config) | {
        "name": spec.name,
        "max_ongoing_requests": spec.max_ongoing_requests,
        "rolling_update_percentage": deployment.pacer.percentage,
    }
    if scaling := spec.config.scaling:
        policy = "adaptive" if scaling.is_adaptive else "target"
        config |= {
            "num_replicas": "auto",
            "autoscaling_config": _in_force(scaling) | {"policy": policy},
        }
    replicas = sorted(deployment.replicas, key=lambda replica: replica.age)
    autoscaler = deployment.target_control.autoscaler
    is_asleep = not target and deployment.retiring_since is None
    return {
        "name": spec.name,
        "status": status,
        "status_trigger": trigger,
        "message": message,
        "progress": _progress(app, deployment) if status == "UPDATING" else None,
        "can_serve": is_asleep or any(replica.state == "running" for replica in replicas),
        "version": spec.version,
        "target_num_replicas": target,
        "running": traffic.running,
        "queued": traffic.queued,
        "recent": traffic.calls.recent()._asdict(),
        "why": autoscaler.note if autoscaler else f"num_replicas is {target}",
        "scalings": [
            event.model_dump(exclude={"app", "deployment"})
            for event in deployment.target_control.changes
        ],
        "deployment_config": redacted(config),
        "revisions": [_revision(deployment, revision) for revision in deployment.revisions],
        "replicas": [_replica(controller, replica) for replica in replicas],
    }


def _revision(deployment: Deployment, revision: Revision) -> Json:
    recent = revision.calls.recent()
    return {
        "version": revision.version,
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


def _is_held(app: Application, deployment: Deployment) -> bool:
    return deployment.spec.version not in {spec.version for spec in app.record.spec.deployments}


def _is_rolling(app: Application, deployment: Deployment) -> bool:
    if deployment.census.old:
        return True
    if app.record.phase == "running":
        return False
    return _is_held(app, deployment) or not deployment.is_settled


def _rollout_steps(app: Application, deployment: Deployment, *, with_version: bool) -> list[str]:
    census = deployment.census
    ready = f"{census.ready} of {deployment.record.target} ready"
    if _is_held(app, deployment):
        steps = ["waiting for the deployments that it calls"]
    elif with_version:
        steps = [f"{ready} on {deployment.spec.version}"]
    else:
        steps = [ready]
    if census.old:
        steps.append(f"{census.old} still serving the version before")
    if census.old and deployment.spec.config.max_surge_percent == 0:
        steps.append("stop-first, as max_surge_percent is 0")
    elif deployment.record.stop_first_from is not None:
        steps.append("stop-first, as there is no room for an extra replica")
    return steps


def _shortage_remarks(deployment: Deployment) -> list[str]:
    if not deployment.shortage:
        return []
    return [f"{deployment.census.unplaced} waiting for a node: {deployment.shortage}"]


def _progress(app: Application, deployment: Deployment) -> str:
    """An update's progress in one line, without version hashes or tracebacks."""
    if deployment.retiring_since is not None:
        return "draining"
    steps = _rollout_steps(app, deployment, with_version=False)
    return "; ".join(steps + _shortage_remarks(deployment))


def _verdict(app: Application, deployment: Deployment) -> tuple[str, str, str]:
    census, target, phase = deployment.census, deployment.record.target, app.record.phase
    health, autoscaler = deployment.health, deployment.target_control.autoscaler
    scalings = deployment.target_control.changes
    remarks = _shortage_remarks(deployment)
    if health.failed_starts:
        remarks.append(f"{health.failed_starts} failed starts in a row:\n{health.error}")
    if phase == "failed":
        return "DEPLOY_FAILED", "REPLICA_STARTUP_FAILED", app.record.message
    if deployment.retiring_since is not None:
        return "UPDATING", "DELETING", "draining"
    if _is_rolling(app, deployment):
        steps = _rollout_steps(app, deployment, with_version=True)
        return "UPDATING", "CONFIG_UPDATE_STARTED", "; ".join(steps + remarks)
    if census.ready < target and (health.failed_starts or health.is_recovering):
        trigger = "REPLICA_STARTUP_FAILED" if health.failed_starts else "HEALTH_CHECK_FAILED"
        return (
            "UNHEALTHY",
            trigger,
            "; ".join(remarks) or f"replacing a replica: {health.error}",
        )
    reason = [scalings[-1].message] if scalings else []
    if census.ready < target:
        return "UPSCALING", "AUTOSCALING", "; ".join(reason + remarks)
    if census.draining and autoscaler and phase == "running":
        return "DOWNSCALING", "AUTOSCALING", "; ".join(reason)
    if not autoscaler or not scalings:
        return "HEALTHY", "CONFIG_UPDATE_COMPLETED", ""
    last = scalings[-1]
    direction = "UPSCALE" if (last.new or 0) > (last.old or 0) else "DOWNSCALE"
    return "HEALTHY", f"{direction}_COMPLETED", f"{last.message}. Now: {autoscaler.note}"


def replica_state(controller: Controller, replica: Replica) -> str:
    if replica.state == "running":
        return "RUNNING" if controller.cluster.nodes[replica.node_id].channel else "RECOVERING"
    return "STOPPING" if replica.state in ("leaving", "draining") else "STARTING"


def _replica(controller: Controller, replica: Replica) -> Json:
    node = controller.cluster.nodes.get(replica.node_id)
    return {
        "replica_id": replica.id,
        "state": replica_state(controller, replica),
        "version": "" if replica.is_condemned else replica.version,
        "node_id": replica.node_id or None,
        "node_ip": node.record.host if node else None,
        "pid": replica.pid,
        "gpus": replica.gpus,
        "start_time_s": replica.started_at or None,
        "log_file_path": replica.log_file or None,
    }
