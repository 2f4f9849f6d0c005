"""All applications of the instance, and the work that spans them.

Whatever runs here on one application runs under that application's guard, so an exception in one
never keeps the others from their turn. See `containment.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from miniserve.controller import stored_times
from miniserve.controller.blobs import BlobCollector
from miniserve.controller.cluster import Cluster
from miniserve.controller.records import AppRecord, DeploymentRecord, Replica
from miniserve.controller.rollout import readiness, warmth
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.cut_off_calls import CutOffCalls
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.history import after_delete, after_deploy
from miniserve.controller.rollout.on_demand import OnDemand
from miniserve.controller.rollout.prefixes import assign_prefixes
from miniserve.controller.rollout.restore import restore_application
from miniserve.controller.rollout.scale_down import give_way_to
from miniserve.spec import AppSpec, DeploymentSpec
from miniserve.wire.messages import DeploymentKey, Directory, GuardedPrefix, Preview

T = TypeVar("T")


class AppRegistry:
    """The applications by name. It begins with those in the store."""

    def __init__(self, cluster: Cluster) -> None:
        self.apps = _restore_applications(cluster)
        self._cluster = cluster
        self._on_demand = OnDemand(cluster)
        self.cut_off_calls = CutOffCalls(cluster)
        self.blobs = BlobCollector(cluster.store, self._blobs_in_use, cluster.now)

    # Looking up

    def deployments(self) -> Iterator[Deployment]:
        for app in self.apps.values():
            yield from app.all_deployments

    def find(self, key: DeploymentKey) -> Deployment | None:
        app_name, deployment_name = key
        if app_name not in self.apps:
            return None
        app = self.apps[app_name]
        for deployment in app.canary_deployments.values():
            if deployment.key == key:
                return deployment
        return app.deployments.get(deployment_name)

    def owner_of(self, replica: Replica) -> Deployment:
        return self.apps[replica.app].side_of(replica)[replica.deployment]

    # Running code under the guards

    def guard(self, app_name: str, *, can_roll_back: bool = True) -> AbstractContextManager[None]:
        return self.apps[app_name].containment.guard(can_roll_back=can_roll_back)

    # These two run at every step. Entering `guard` would be much of an idle controller's cost.

    def map_apps(self, function: Callable[[Application], T]) -> list[T]:
        """The function's result for each application, leaving out those for which it raises."""
        results: list[T] = []
        for app in self.apps.values():
            try:
                results.append(function(app))
            except Exception:
                app.containment.note_exception()
        return results

    def map_deployments(self, function: Callable[[Deployment], T]) -> list[T]:
        """The function's result for each deployment. An exception skips the rest of its app."""
        results: list[T] = []
        for app in self.apps.values():
            try:
                results += map(function, app.all_deployments)
            except Exception:
                app.containment.note_exception()
        return results

    # Changes

    def apply(self, specs: Sequence[AppSpec], remove: Sequence[str]) -> None:
        """Deploy and delete applications. The whole change is stored before any of it is begun."""
        cluster = self._cluster
        for app in self.apps.values():
            app.recover()  # An earlier exception must not count against this change.
        present = {name: app.record for name, app in self.apps.items()}
        deployed = [after_deploy(present.get(spec.name), spec, cluster.now) for spec in specs]
        deleted = [after_delete(present[name]) for name in remove]
        cluster.store.write_now(deployed + deleted)
        for record in deployed:
            self._begin_change(record, f"deploying {record.spec.version}")
        for record in deleted:
            self._begin_change(record, "deleting")
        self.blobs.collect_soon()

    def _begin_change(self, record: AppRecord, message: str) -> None:
        name = record.spec.name
        if name not in self.apps:
            self.apps[name] = Application(self._cluster, record)
        self.apps[name].replace_record(record)
        self._cluster.record_event("deploy", message, app=name)

    def _blobs_in_use(self) -> set[str]:
        """The blobs of every spec that runs, or that a rollback could return to."""
        specs = [revision.spec for one in self.deployments() for revision in one.revisions]
        for app in self.apps.values():
            record = app.record
            app_specs = [record.spec, record.stable, record.previous_stable]
            app_specs += [deploy.spec for deploy in record.history]
            for app_spec in app_specs:
                if app_spec is not None:
                    specs += app_spec.deployments
        return {name for spec in specs for name in spec.blobs}

    # The pass

    def reconcile(self) -> None:
        for receiver in self._on_demand.receivers:
            receiver.place_replicas()
        # Updates go next, so that the room which one frees goes to its own new replicas.
        for app in sorted(self.apps.values(), key=lambda app: not app.is_replacing_replicas):
            app.recover()
            with app.containment.guard():
                app.reconcile()
        self._on_demand.reconcile(self.map_deployments(lambda deployment: deployment))
        self.map_deployments(self._hurry_scale_downs_for)
        assign_prefixes(self._cluster, list(self.apps.values()))
        for app in list(self.apps.values()):
            if app.is_deleted:
                del self.apps[app.name]
                self._cluster.store.delete(app.record)
                self._cluster.record_event("deploy", "deleted", app=app.name)
                self.blobs.collect_soon()

    def keep_templates(self) -> None:
        """Tell each node how long its templates may stay, where that has changed."""
        for node in self._cluster.nodes.values():
            for template in list(node.templates):
                command = warmth.keep_command(template, self._specs_in_use(template.app))
                if command is not None:
                    self._cluster.send(node.channel, command)
                    template.keep_s = command.keep_s
                    if not command.is_wanted:
                        node.templates.remove(template)

    def _specs_in_use(self, app_name: str) -> list[DeploymentSpec] | None:
        app = self.apps.get(app_name)
        if app is None or app.record.phase == "deleting":
            return None
        specs = list(app.record.spec.deployments)
        wanted_versions = {spec.version for spec in specs}
        for deployment in app.deployments.values():
            for revision in deployment.revisions:
                is_serving = revision.replicas or revision is deployment.revisions.current
                if is_serving and revision.version not in wanted_versions:
                    specs.append(revision.spec)
        return specs

    def _hurry_scale_downs_for(self, deployment: Deployment) -> None:
        if deployment not in self._on_demand.receivers:  # A change of turns cuts no call short.
            give_way_to(deployment, self._cluster)

    def route_prefixes(self) -> dict[str, DeploymentKey]:
        """The ingress that serves each route prefix."""
        prefixes = {}
        for app in self.apps.values():
            spec = app.serving_spec
            if spec is None:
                continue
            for prefix in app.record.held_prefixes or ():
                prefixes[prefix] = (spec.name, spec.ingress)
        return prefixes

    def ingresses(self) -> dict[str, GuardedPrefix]:
        """By the application's name."""
        return {
            name: GuardedPrefix(key=(name, app.serving_spec.ingress), api_keys=app.record.api_keys)
            for name, app in self.apps.items()
            if app.serving_spec is not None
        }

    def directory(self) -> Directory:
        directory = Directory()
        for name, app in self.apps.items():
            spec = app.record.spec
            directory.ingresses[name] = spec.ingress
            wanted = [deployment.name for deployment in spec.deployments]
            directory.deployments[name] = list(dict.fromkeys([*wanted, *app.deployments]))
        return directory

    def unready_apps(self) -> list[str]:
        """The applications that should answer HTTP, and cannot."""
        return [
            name
            for name, app in self.apps.items()
            if app.serving_spec and app.serving_spec.route_prefix and not readiness.is_ready(app)
        ]

    def previews(self) -> dict[str, Preview]:
        """The versions that wait for their checks, by the secret in their paths."""
        previews = {}
        for app in self.apps.values():
            spec = app.record.spec
            canary = app.record.canary
            if canary is not None and canary.stage == "preview" and spec.route_prefix:
                previews[canary.preview_secret] = Preview(
                    key=(spec.name, spec.ingress),
                    route_prefix=spec.route_prefix,
                    canary_id=canary.id,
                )
        return previews


def _restore_applications(cluster: Cluster) -> dict[str, Application]:
    deployments: defaultdict[str, list[DeploymentRecord]] = defaultdict(list)
    for deployment in cluster.store.load(DeploymentRecord):
        stored_times.align_deployment(deployment)
        deployments[deployment.app].append(deployment)
    replicas: defaultdict[str, list[Replica]] = defaultdict(list)
    for replica in cluster.store.load(Replica):
        stored_times.align_replica(replica, cluster.clock_shift_s, cluster.now)
        cluster.store.put(replica)
        replicas[replica.app].append(replica)
    apps = {}
    for record in cluster.store.load(AppRecord):
        stored_times.align_app(record, cluster.clock_shift_s, cluster.now)
        cluster.store.put(record)
        name = record.spec.name
        apps[name] = restore_application(cluster, record, deployments[name], replicas[name])
    return apps
