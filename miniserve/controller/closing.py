"""The first stage of an instance's shutdown, in which its running requests end.

The proxies refuse new requests at once. But a running request may call any application, even one
that is scaled to zero. So every deployment works as usual until the calls from outside have ended,
and only then do the deployments retire. Each call gets its own deployment's
`graceful_shutdown_timeout_s`.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.policy.autoscaling.signals import TICK_S

_FIRST_REPORT_S = 1.5 * TICK_S
"""A router that was idle reports a new call within this time."""


def finish_requests(cluster: Cluster, registry: AppRegistry) -> None:
    """Call this before each pass. It clears `is_finishing_requests` when the stage is over."""
    if not cluster.is_finishing_requests:
        return
    is_waited_for = registry.map_deployments(lambda one: _is_waited_for(cluster, one))
    if not any(is_waited_for) and _are_reports_fresh(cluster):
        cluster.is_finishing_requests = False


def _is_waited_for(cluster: Cluster, deployment: Deployment) -> bool:
    """True if it has calls from outside. If their time is up, it is retired instead."""
    if not deployment.traffic.has_outside_call_from_before(cluster.closing_since):
        return False
    if cluster.now - cluster.closing_since < deployment.spec.config.graceful_shutdown_timeout_s:
        return True
    deployment.retire(since=cluster.closing_since)
    return False


def _are_reports_fresh(cluster: Cluster) -> bool:
    """True if every call that began before the shutdown has been reported."""
    replicas = [replica for node in cluster.nodes.values() for replica in node.replicas.values()]
    has_inherited = any(replica.started_at < cluster.started_at for replica in replicas)
    if has_inherited and not cluster.have_routers_reconnected:
        return False
    routers = cluster.routers.by_channel.values()
    has_script = any(not router.hello.is_proxy and not router.is_in_replica for router in routers)
    if has_script and cluster.now - cluster.closing_since < _FIRST_REPORT_S:
        return False
    return cluster.routers.have_proxies_acked_closing(cluster.now)
