"""What routers report: which routes they have acted on, each deployment's load, and outliers."""

from miniserve.controller.cluster import Cluster
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.controller.rollout.version_ids import app_version
from miniserve.controller.routers import ConnectedRouter
from miniserve.policy.autoscaling.signals import CalleeLoad
from miniserve.wire.messages import DeploymentLoad, Ejection, RouterReport, ordinary_key


class RouterReports:
    """Passes routers' acks to `Routers`, and their loads and ejections to the deployments."""

    def __init__(self, cluster: Cluster, registry: AppRegistry) -> None:
        self._cluster = cluster
        self._registry = registry

    def handle(self, router: ConnectedRouter, report: RouterReport, *, may_scale: bool) -> None:
        """Act on a report. With `may_scale`, a queued call wakes a deployment without replicas."""
        cluster = self._cluster
        if cluster.routers.handle_ack(router, report.acked):
            cluster.is_dirty = True

        self._handle_ejections(router, report.ejections)

        # A router leaves idle deployments out, so one that was in its last report has no load now.
        busy_keys = {load.key for load in report.loads}
        empty_loads = [DeploymentLoad(key=key) for key in router.busy_keys - busy_keys]
        router.busy_keys = busy_keys
        for load in report.loads:
            self._add_to_totals(load)
            self._registry.cut_off_calls.handle_load(load)
        caller = self._find_deployment_of(router)
        if caller is not None:
            router.is_in_replica = True
            caller.called_keys.update(busy_keys)
        for load in report.loads + empty_loads:
            deployment = self._registry.find(load.key)
            if deployment is None:
                continue
            with self._registry.guard(deployment.record.app):
                deployment.handle_load(router, load, report.span_s)
                self._registry.apps[deployment.record.app].watch.handle_load(deployment, load)
                if caller is not None and caller is not deployment:
                    self._tell_caller(caller, deployment, router, load)
                if may_scale and load.queued and deployment.record.target == 0:
                    deployment.autoscale(cpu=0)  # A cold start should not wait for the next tick.
                    cluster.is_dirty = True

    def _find_deployment_of(self, router: ConnectedRouter) -> Deployment | None:
        """The deployment in one of whose replicas the router runs, if there is one."""
        node = self._cluster.nodes.get(router.hello.node_id)
        if node is None or router.hello.is_proxy:
            return None
        for replica in node.replicas.values():
            if replica.pid == router.hello.pid:
                return self._registry.owner_of(replica)
        return None

    def _tell_caller(
        self, caller: Deployment, callee: Deployment, router: ConnectedRouter, load: DeploymentLoad
    ) -> None:
        """Let the caller's autoscaler know how much its requests depend on the callee."""
        if caller.target_control.autoscaler is None:
            return
        slots = callee.replicas.count("running") * callee.spec.max_ongoing_requests
        is_full = False
        if load.running + load.queued and not callee.target_control.may_get_more_replicas:
            is_full = callee.traffic.running + callee.traffic.queued >= slots
        app_name, name = load.key
        if app_name != caller.record.app:
            name = f"{name} of {app_name}"
        ended = sum(load.statuses.values())
        callee_load = CalleeLoad(load.running + load.queued, ended, slots, is_full)
        caller.traffic.callees.add(router, name, callee_load, self._cluster.now)

    def _handle_ejections(self, router: ConnectedRouter, ejections: list[Ejection]) -> None:
        keys = {ejection.key for ejection in ejections}
        for key in keys | router.keys_with_ejections:
            deployment = self._registry.find(key)
            if deployment is not None:
                own = [ejection for ejection in ejections if ejection.key == key]
                deployment.ejections.handle_report(router, own)
        router.keys_with_ejections = keys

    def _add_to_totals(self, load: DeploymentLoad) -> None:
        """A canary's last calls may be reported after it has ended, and they count too."""
        deployment = self._registry.find(ordinary_key(load.key))
        if deployment is None:
            return
        app = self._registry.apps[deployment.record.app]
        with self._registry.guard(app.name):
            ids = {part.version: app_version(app.record, part.version) for part in load.revisions}
            deployment.totals.add(load, ids)

    def on_disconnect(self, router: ConnectedRouter) -> None:
        self._cluster.routers.leave(router)
        self._handle_ejections(router, [])
        for key in router.subscribed_keys:
            deployment = self._registry.find(key)
            if deployment is not None:
                with self._registry.guard(deployment.record.app):
                    deployment.traffic.forget(router)
