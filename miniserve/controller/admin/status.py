"""The controller's state as `status --json` and the REST API show it."""

import os
from typing import Any

from miniserve import __version__
from miniserve.config import ProxyLocation
from miniserve.config.base import Options
from miniserve.controller.cluster import Cluster
from miniserve.controller.core import Controller
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Deploy, Replica
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.revision import Revision
from miniserve.instance import home
from miniserve.spec import HEAD_NODE

Json = dict[str, Any]

REPLICA_STATES = ("STARTING", "RUNNING", "RECOVERING", "STOPPING")
_APP_STATUS = {
    "deploying": "DEPLOYING",
    "rolling_back": "DEPLOYING",
    "failed": "DEPLOY_FAILED",
    "deleting": "DELETING",
}


def instance_status(controller: Controller) -> Json:
    cluster, settings = controller.cluster, controller.cluster.settings
    fixed = settings.http_options.model_dump(
        include={"host", "port", "ssl_certfile", "ssl_keyfile"}
    )
    return {
        "version": __version__,
        "address": home.address(
            settings.advertise_host or settings.admin_host, settings.admin_port
        ),
        "controller_info": {"pid": os.getpid(), "node_id": HEAD_NODE},
        "proxy_location": settings.proxy_location.value,
        "http_options": redacted(_in_force(cluster.http_options) | fixed),
        "target_capacity": None,
        "proxies": _proxies(cluster),
        "nodes": {name: _node(node) for name, node in cluster.nodes.items()},
        "applications": {name: _app(controller, app) for name, app in controller.apps.items()},
    }


def redacted(value: Any) -> Any:
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, dict):
        return value
    shown = {key: redacted(item) for key, item in value.items()}
    if isinstance(value.get("env_vars"), dict):
        shown["env_vars"] = dict.fromkeys(value["env_vars"], "(hidden)")
    if value.get("ssl_keyfile_password"):
        shown["ssl_keyfile_password"] = "(hidden)"
    return shown


def _in_force(options: Options) -> Json:
    """Every option, the unset ones with their defaults."""
    return {
        key: _in_force(value) if isinstance(value, Options) else value for key, value in options
    }


def _proxies(cluster: Cluster) -> Json:
    pids: dict[str, list[int]] = {}
    for router in cluster.routers.by_channel.values():
        if router.hello.is_proxy:
            pids.setdefault(router.hello.node_id, []).append(router.hello.pid)
    location, found = cluster.settings.proxy_location, {}
    for name, node in cluster.nodes.items():
        is_head = name == HEAD_NODE
        if location == ProxyLocation.EveryNode or (is_head and location == ProxyLocation.HeadOnly):
            is_draining = cluster.is_closing or node.leaving_since is not None
            found[name] = {
                "status": "DRAINING" if is_draining else "HEALTHY" if name in pids else "STARTING",
                "pid": pids.get(name, [None])[0],
                "pids": pids.get(name, []),
                "port": node.record.http_port,
            }
    return found


def _node(node: ClusterNode) -> Json:
    record = node.record
    return {
        "status": "UNREACHABLE"
        if not node.channel
        else "DRAINING"
        if record.is_draining
        else "ALIVE",
        "type": record.type,
        "host": record.host,
        "pid": record.pid,
        "resources": record.resources,
        "free": dict(node.capacity.free),
        "replicas": len(node.replicas),
    }


def _app(controller: Controller, app: Application) -> Json:
    """If the details raise, the application is shown with the plain fields of its record."""
    record = app.record
    spec = record.spec
    shown: Json = {
        "name": app.name,
        "status": _APP_STATUS.get(record.phase, "UNHEALTHY"),
        "message": record.message,
        "can_serve": False,
        "version": spec.version,
        "watched_for_s": 0,
        "route_prefix": spec.route_prefix,
        "ingress": spec.ingress,
        "docs_path": spec.docs_path,
        "last_deployed_time_s": record.history[-1].time,
        "deployed_app_config": None,
        "source": "declarative" if spec.config else "imperative",
        "deploys": [_deploy(deploy) for deploy in record.history],
        "deployments": {},
    }
    with app.containment.guard_view("status"):
        shown |= _app_details(controller, app)
    for view, error in app.containment.view_errors.items():
        remark = f"The controller cannot show this application's {view}: {error}"
        shown["message"] = "\n".join(filter(None, [shown["message"], remark]))
    return shown


def _app_details(controller: Controller, app: Application) -> Json:
    record, spec = app.record, app.record.spec
    deployments = {name: _deployment(controller, app, one) for name, one in app.deployments.items()}
    sick = [
        f"{one['name']}: {one['message']}"
        for one in deployments.values()
        if one["status"] == "UNHEALTHY"
    ]
    # After a restart of the instance, a stored app runs only once its replicas are back.
    is_restoring = len(deployments) < len(spec.deployments) or not all(
        one.has_settled_once or one.is_settled for one in app.deployments.values()
    )
    steady = "UNHEALTHY" if sick else "DEPLOYING" if is_restoring else "RUNNING"
    watched_s = record.watch_until - controller.cluster.now if record.previous else 0
    return {
        "status": _APP_STATUS.get(record.phase, steady),
        "message": "\n".join(filter(None, [record.message, *sick])),
        "can_serve": record.phase != "deleting"
        and all(one["can_serve"] for one in deployments.values())
        and bool(deployments),
        "watched_for_s": round(max(0, watched_s), 1),
        "deployed_app_config": spec.config and redacted(spec.config.model_dump(mode="json")),
        "deployments": deployments,
    }


def _deploy(deploy: Deploy) -> Json:
    return deploy.model_dump(exclude={"spec"}) | {"version": deploy.spec.version}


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
