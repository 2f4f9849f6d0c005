"""The controller's state as `status --json` and the REST API show it."""

import os

from miniserve import __version__
from miniserve.config import ProxyLocation
from miniserve.controller.admin.deployment_status import _deployment
from miniserve.controller.admin.shown_options import Json, _in_force, redacted
from miniserve.controller.cluster import Cluster
from miniserve.controller.core import Controller
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import Deploy
from miniserve.controller.rollout.application import Application
from miniserve.instance import home
from miniserve.spec import HEAD_NODE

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
