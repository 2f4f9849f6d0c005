"""`serve.status`: a summary of the admin API's status JSON, in the types that Ray Serve returns."""

import enum
from collections import Counter
from typing import Any

from miniserve import schema
from miniserve.instance.client import Client

_STATES = (
    schema.ApplicationStatus,
    schema.DeploymentStatus,
    schema.ProxyStatus,
    schema.ReplicaState,
)
Status = enum.StrEnum("Status", {state.name: state.value for kind in _STATES for state in kind})  # type: ignore[misc]
"""Stored pickles may hold its members."""


def status() -> schema.ServeStatus:
    """Return the status of every proxy and application. Both are empty if no instance is running.

    For example, `serve.status().applications["default"].status == "RUNNING"`.
    """
    client = Client.find()
    if client is None:
        return schema.ServeStatus()
    instance = client.status()
    proxies = instance["proxies"]
    return schema.ServeStatus(
        proxies={node: schema.ProxyStatus(proxy["status"]) for node, proxy in proxies.items()},
        applications={name: _parse_app(app) for name, app in instance["applications"].items()},
    )


def _parse_app(app: dict[str, Any]) -> schema.ApplicationStatusOverview:
    return schema.ApplicationStatusOverview(
        status=schema.ApplicationStatus(app["status"]),
        message=app["message"],
        last_deployed_time_s=app["last_deployed_time_s"],
        deployments={
            name: _parse_deployment(deployment) for name, deployment in app["deployments"].items()
        },
    )


def _parse_deployment(deployment: dict[str, Any]) -> schema.DeploymentStatusOverview:
    states = Counter(schema.ReplicaState(replica["state"]) for replica in deployment["replicas"])
    problems = deployment.get("problems", [])
    return schema.DeploymentStatusOverview(
        status=schema.DeploymentStatus(deployment["status"]),
        status_trigger=schema.DeploymentStatusTrigger(deployment["status_trigger"]),
        replica_states=dict(states),
        message=deployment["message"],
        problems=[schema.Problem(problem["kind"], problem["message"]) for problem in problems],
    )
