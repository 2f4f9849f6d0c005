"""Letting running requests finish in an automatic scale-down.

Nobody asked for such a stop, so it should cut nothing off. Unless `graceful_shutdown_timeout_s` is
set, the replica stays `leaving` for as long as a router reports a call there whose caller still
waits. Only then is its worker told to stop it, with the usual time limit. Meanwhile it keeps its
resources, and can return to the route at once.

The wait ends as soon as the replica must go for another reason: see `Deployment._waits_for_calls`.
"""

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import Replica
from miniserve.controller.rollout.deployment import Deployment


def give_way_to(deployment: Deployment, cluster: Cluster) -> None:
    """End the wait of those replicas whose resources a deployment cannot do without.

    That is a deployment that has no replica, or has not settled. One that only wants more waits.
    """
    if not deployment.shortage:
        return
    if deployment.is_settled and deployment.replicas.count("running"):
        return
    replicas = deployment.replicas
    if cluster.can_launch_node_for(replicas.demand(deployment.spec)):
        return

    stopping: list[Replica] = []
    for node in cluster.nodes.values():
        stopping += [one for one in node.replicas.values() if one.state in ("leaving", "draining")]
    if not replicas.would_fit(deployment.spec, without=stopping):
        return
    # Drop each replica that is not needed for the fit, so that as few as possible are hurried.
    for waiting in [one for one in stopping if one.may_wait_for_calls]:
        others = [one for one in stopping if one is not waiting]
        if replicas.would_fit(deployment.spec, without=others):
            stopping = others
        else:
            waiting.may_wait_for_calls = False
            cluster.is_dirty = True
