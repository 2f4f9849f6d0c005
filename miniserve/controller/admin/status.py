"""The status of the instance, its nodes and its applications, as JSON.

`miniserve status`, the dashboard and the REST API all show this one document. Building it only
reads the controller's state.
"""

import math
import os
from collections import defaultdict

from miniserve import __version__
from miniserve.config import ProxyLocation
from miniserve.controller.admin.deployment_status import can_serve, deployment_status
from miniserve.controller.admin.shown_options import Json, redacted, with_defaults
from miniserve.controller.cluster import Cluster
from miniserve.controller.core import Controller
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Deploy, Phase
from miniserve.controller.rollout.application import Application
from miniserve.instance import home
from miniserve.instance.client import DEPLOY_OPTIONS_FEATURE
from miniserve.spec import HEAD_NODE
from miniserve.wire.messages import PREVIEW_PATH

# The status of a running application depends on its deployments, so that phase is not here.
_STATUS_BY_PHASE: dict[Phase, str] = {
    "deploying": "DEPLOYING",
    "rolling_back": "DEPLOYING",
    "failed": "DEPLOY_FAILED",
    "deleting": "DELETING",
}
# These are fixed when the instance starts, whatever a config file says later.
_LISTENING_OPTIONS = {"host", "port", "ssl_certfile", "ssl_keyfile"}


def instance_status(controller: Controller) -> Json:
    cluster = controller.cluster
    settings = cluster.settings
    admin_host = settings.advertise_host or settings.admin_host
    http_options = with_defaults(cluster.http_options)
    http_options.update(settings.http_options.model_dump(include=_LISTENING_OPTIONS))
    return {
        "version": __version__,
        "features": [DEPLOY_OPTIONS_FEATURE],
        "address": home.address(admin_host, settings.admin_port),
        "controller_info": {
            "pid": os.getpid(),
            "node_id": HEAD_NODE,
            "start_time_s": cluster.started_at,
        },
        "proxy_location": settings.proxy_location.value,
        "http_options": redacted(http_options),
        "grpc_options": cluster.record.grpc and with_defaults(cluster.record.grpc.options),
        "target_capacity": cluster.record.target_capacity,
        "proxies": _proxy_statuses(cluster),
        "nodes": {node_id: _node_status(node) for node_id, node in cluster.nodes.items()},
        "pending_nodes": cluster.launch_obstacles,
        "config_file": _config_file_status(cluster),
        "applications": {name: _app_status(cluster, app) for name, app in controller.apps.items()},
    }


def _config_file_status(cluster: Cluster) -> Json | None:
    if cluster.settings.config_file is None:
        return None
    return {
        "path": cluster.settings.config_file,
        "is_pending": cluster.is_config_pending,
        "error": cluster.config_error or None,
    }


def _proxy_statuses(cluster: Cluster) -> Json:
    """An entry for each node that should run proxies."""
    pids: defaultdict[str, list[int]] = defaultdict(list)
    for router in cluster.routers.by_channel.values():
        if router.hello.is_proxy:
            pids[router.hello.node_id].append(router.hello.pid)

    location = cluster.settings.proxy_location
    statuses = {}
    for node_id, node in cluster.nodes.items():
        is_head_proxy = location == ProxyLocation.HeadOnly and node_id == HEAD_NODE
        if is_head_proxy or location == ProxyLocation.EveryNode:
            statuses[node_id] = _proxy_status(cluster, node, pids[node_id])
    return statuses


def _proxy_status(cluster: Cluster, node: ClusterNode, pids: list[int]) -> Json:
    if cluster.is_closing or node.leaving_since is not None:
        status = "DRAINING"
    elif pids:
        status = "HEALTHY"
    else:
        status = "STARTING"
    first_pid = next(iter(pids), None)
    return {"status": status, "pid": first_pid, "pids": pids, "port": node.record.http_port}


def _node_status(node: ClusterNode) -> Json:
    record = node.record
    if node.channel is None:
        status = "UNREACHABLE"
    elif record.is_draining:
        status = "DRAINING"
    else:
        status = "ALIVE"
    return {
        "status": status,
        "type": record.type,
        "release": record.release or None,
        "is_outdated": node.is_outdated,
        "host": record.host,
        "pid": record.pid,
        "resources": record.resources,
        "free": dict(node.capacity.free),
        "replicas": len(node.replicas),
        "templates": [template.model_dump() for template in node.templates],
    }


def _docs_path(app: Application) -> str | None:
    spec = app.record.spec
    ingress = app.deployments.get(spec.ingress)
    if spec.docs_path is None and ingress is not None:
        return ingress.record.docs_path
    return spec.docs_path


def _app_status(cluster: Cluster, app: Application) -> Json:
    """If building the details raises, the application is shown without them, and with the cause."""
    record = app.record
    spec = record.spec
    status: Json = {
        "name": app.name,
        "status": _STATUS_BY_PHASE.get(record.phase, "UNHEALTHY"),
        "message": record.message,
        "can_serve": _can_app_serve(app),
        "version": spec.version,
        "watched_for_s": _rollback_window_left_s(cluster, app),
        "is_watched": _is_watched(app),
        "watches_errors": record.watch is not None and record.watch.is_judged,
        "warnings": list(record.warnings.values()),
        "route_prefix": spec.route_prefix,
        "api_keys": record.api_keys and len(record.api_keys.by_hash),
        "ingress": spec.ingress,
        "docs_path": _docs_path(app),
        "last_deployed_time_s": record.history[-1].time,
        "deployed_app_config": None,
        "source": "declarative" if spec.config else "imperative",
        "deploys": [_deploy_status(deploy) for deploy in record.history],
        "deployments": {},
        "canary": None,
    }
    with app.containment.guard_view("status"):
        status.update(_app_details(cluster, app))
    for view, error in app.containment.view_errors.items():
        remark = f"The controller cannot show this application's {view}: {error}"
        status["message"] = _append_line(status["message"], remark)
    return status


def _app_details(cluster: Cluster, app: Application) -> Json:
    """The fields of an application's status that depend on its deployments and its config."""
    record = app.record
    deployments = {
        name: deployment_status(cluster, app, deployment)
        for name, deployment in app.deployments.items()
    }
    for name, status in deployments.items():
        status["canary"] = None
        if name in app.canary_deployments:
            status["canary"] = deployment_status(cluster, app, app.canary_deployments[name])
    unhealthy = [status for status in deployments.values() if status["status"] == "UNHEALTHY"]
    message = record.message
    for status in unhealthy:
        message = _append_line(message, f"{status['name']}: {status['message']}")

    details: Json = {"message": message, "deployments": deployments}
    details["canary"] = _canary_status(app)
    if record.phase in _STATUS_BY_PHASE:
        details["status"] = _STATUS_BY_PHASE[record.phase]
    elif unhealthy:
        details["status"] = "UNHEALTHY"
    elif _is_being_restored(app):
        details["status"] = "DEPLOYING"
    else:
        details["status"] = "RUNNING"
    if record.spec.config is not None:
        details["deployed_app_config"] = redacted(record.spec.config.model_dump(mode="json"))
    return details


def _canary_status(app: Application) -> Json | None:
    canary = app.canary
    if canary is None:
        return None
    state = canary.state
    status: Json = {
        "stage": state.stage,
        "percent": round(100 * state.share, 6),
        "steps": state.steps,
        "step": state.step,
        "step_duration_s": state.step_duration_s,
        "next_step_in_s": None,
        "stable_version": None,
        "preview_path": None,
    }
    if app.record.stable is not None:
        status["stable_version"] = app.record.stable.version
    if state.stage == "serving" and canary.seconds_left is not None:
        status["next_step_in_s"] = round(canary.seconds_left, 1)
    route_prefix = app.record.spec.route_prefix
    if state.stage == "preview" and route_prefix:
        status["preview_path"] = PREVIEW_PATH + state.preview_secret + route_prefix
    return status


def _is_being_restored(app: Application) -> bool:
    """True after a restart of the instance, until a stored application has its replicas back."""
    if len(app.deployments) < len(app.record.spec.deployments):
        return True
    return not all(
        deployment.has_settled_once or deployment.is_settled
        for deployment in app.deployments.values()
    )


def _can_app_serve(app: Application) -> bool:
    if app.record.phase == "deleting" or not app.deployments:
        return False
    return all(can_serve(deployment) for deployment in app.deployments.values())


def _is_watched(app: Application) -> bool:
    """True while crashes, errors or latency can still roll the last update back."""
    record = app.record
    if record.phase not in ("deploying", "running"):
        return False
    if record.watch is not None and record.watch.is_judged:
        return True
    return record.previous_stable is not None


def _rollback_window_left_s(cluster: Cluster, app: Application) -> float:
    if app.record.previous_stable is None:
        return 0
    left_s = max(0, app.record.watch_until - cluster.now)
    return math.ceil(10 * left_s) / 10  # Rounded up, so that 0 means that the window has ended.


def _deploy_status(deploy: Deploy) -> Json:
    return deploy.model_dump(exclude={"spec", "options"}) | {
        "version": deploy.spec.version,
        "description": deploy.options.message,
        "git_commit": deploy.options.git_commit or None,
        "returns_to": deploy.options.returns_to,
    }


def _append_line(text: str, line: str) -> str:
    if not text:
        return line
    return f"{text}\n{line}"
