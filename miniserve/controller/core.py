"""The controller's logic. It does no I/O of its own and is told the time, so tests can drive it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from miniserve.config import ProxyLocation
from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller.cluster import Cluster
from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.records import AppRecord, DeploymentRecord, NodeRecord, Replica
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.history import after_delete, after_deploy
from miniserve.controller.rollout.restore import restore_application
from miniserve.controller.routers import ConnectedRouter
from miniserve.controller.store import Store, StoreError
from miniserve.exceptions import MiniserveError
from miniserve.instance.settings import NodeSettings
from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.spec import HEAD_NODE, AppSpec
from miniserve.wire import messages
from miniserve.wire.messages import (
    DeploymentKey,
    DeploymentLoad,
    Message,
    NodeHello,
    ReplicaReport,
    RouterReport,
)

RECOVERY_S = 5
"""How long a new controller waits for the stored nodes before it acts without them."""
NODE_SILENCE_S = 3
MIGRATION_S = 20
"""How long the replicas of a node that is told to end may wait for their successors."""
_KEPT_EXITED_METRICS = 100
# One event can unlock the next, such as a ready callee its caller. More waits for the next step.
_PASSES_A_STEP = 8
# The timer comes a little late, so that under traffic a tick falls just after a router's report.
_BUSY_TICK_S = TICK_S + 0.02
_IDLE_TICK_S = 1.0  # For the timeline.

T = TypeVar("T")


class UnknownNameError(MiniserveError):
    pass


class Controller:
    def __init__(self, settings: NodeSettings, store: Store, now: float) -> None:
        self.cluster = cluster = Cluster(settings, store, now)
        records = store.load(DeploymentRecord)
        replicas = store.load(Replica)
        self.apps = {
            app.key: restore_application(
                cluster,
                app,
                [record for record in records if record.app == app.key],
                [replica for replica in replicas if replica.app == app.key],
            )
            for app in store.load(AppRecord)
        }
        self.errors: deque[dict[str, Any]] = deque(maxlen=50)
        """The latest exceptions of handlers."""
        self.metrics: dict[str, list[dict[str, Any]]] = {}
        """The users' own metrics, by replica."""
        self.is_recovering = True
        self.is_finished = False
        """It is closing, and no replica is left."""
        self._nodes_by_channel: dict[ControlChannel, ClusterNode] = {}
        self._ticked_at = self._stepped_at = now
        self._awake_since = now
        """What was sent while this process was paused has yet to be read, so waits start again."""

    def deployments(self) -> Iterator[Deployment]:
        return (one for app in self.apps.values() for one in app.deployments.values())

    def map_apps(self, function: Callable[[Application], T]) -> list[T]:
        """The function's result for each application. An exception is contained, and gives none."""
        results = []
        for app in self.apps.values():
            with app.containment.guard():
                results.append(function(app))
        return results

    def map_deployments(self, function: Callable[[Deployment], T]) -> list[T]:
        """Like `map_apps`, for each deployment."""
        by_app = self.map_apps(lambda app: [function(one) for one in app.deployments.values()])
        return [result for results in by_app for result in results]

    def app(self, name: str) -> Application:
        if name not in self.apps:
            raise UnknownNameError(
                f"there is no application {name!r}. {name_hint_with_list(name, self.apps)}"
            )
        return self.apps[name]

    def _find(self, key: DeploymentKey) -> Deployment | None:
        return self.apps[key[0]].deployments.get(key[1]) if key[0] in self.apps else None

    def _owner(self, replica: Replica) -> Deployment:
        return self.apps[replica.app].deployments[replica.deployment]

    # What the admin API asks.

    def apply(self, specs: Sequence[AppSpec], remove: Sequence[str] = ()) -> None:
        """Store the change whole, and only then act on it."""
        cluster = self.cluster
        if cluster.is_closing:
            raise MiniserveError("the instance is shutting down.")
        for app in self.apps.values():
            app.recover()  # An earlier exception must not count against this change.
        present = {name: app.record for name, app in self.apps.items()}
        records = [after_deploy(present.get(spec.name), spec, cluster.now) for spec in specs]
        records += [after_delete(present[name]) for name in remove]
        cluster.store.write_now(records)
        for record in records:
            name = record.spec.name
            self.apps.setdefault(name, Application(cluster, record)).replace_record(record)
            news = "deleting" if name in remove else f"deploying {record.spec.version}"
            cluster.record_event("deploy", news, app=name)
        cluster.store.keep_only_blobs(self._blobs_in_use())

    def close(self) -> None:
        """Stop every replica, callers first, and then every node. What is stored stays."""
        self.cluster.is_closing = self.cluster.is_dirty = True

    def _blobs_in_use(self) -> set[str | None]:
        specs = [deployment.spec for deployment in self.deployments()]
        for record in (app.record for app in self.apps.values()):
            kept = [
                record.spec,
                record.stable,
                record.previous,
                *(one.spec for one in record.history),
            ]
            specs += [spec for app in kept if app for spec in app.deployments]
        return {name for spec in specs for name in (spec.source.archive, spec.pickled)}

    # What comes over links.

    def receive(self, channel: ControlChannel, message: Message) -> None:
        cluster = self.cluster
        if node := self._nodes_by_channel.get(channel):
            node.last_message_at = cluster.now
            self._hear_node(node, channel, message)
        elif router := cluster.routers.by_channel.get(channel):
            if isinstance(message, RouterReport):
                self._hear_router(router, message)
            elif isinstance(message, messages.Subscribe):
                cluster.routers.subscribe(router, message.key)
        elif isinstance(message, NodeHello):
            self._admit(channel, message)
        elif isinstance(message, messages.RouterHello):
            cluster.routers.join(channel, message)

    def disconnected(self, channel: ControlChannel) -> None:
        self.cluster.is_dirty = True
        if node := self._nodes_by_channel.pop(channel, None):
            node.channel = None
        elif router := self.cluster.routers.by_channel.get(channel):
            self.cluster.routers.leave(router)
            for deployment in filter(None, map(self._find, router.keys)):
                with self.apps[deployment.record.app].containment.guard():
                    deployment.traffic.forget(router)

    def _hear_router(self, router: ConnectedRouter, report: RouterReport) -> None:
        cluster = self.cluster
        cluster.is_dirty |= cluster.routers.confirm(router, report.acked)
        busy = {load.key for load in report.loads}
        for load in [*report.loads, *(DeploymentLoad(key=key) for key in router.busy_keys - busy)]:
            if deployment := self._find(load.key):
                with self.apps[deployment.record.app].containment.guard():
                    deployment.handle_load(router, load, report.span_s)
                    if load.queued and not deployment.record.target and not self.is_recovering:
                        deployment.autoscale(cpu=0)
                        cluster.is_dirty = True
        router.busy_keys = busy

    def _hear_node(self, node: ClusterNode, channel: ControlChannel, message: Message) -> None:
        match message:
            case messages.Heartbeat():
                node.cpu = message.cpu
            case ReplicaReport():
                self._hear_replica(node, message)
            case messages.NodeLeaving():
                self._let_leave(node)
            case messages.FetchBlob():
                channel.send(self._blob(message))
            case messages.ReplicaMetrics() if message.replica_id in node.replicas:
                self._keep_metrics(message)
            case messages.HandlerError() if replica := node.replicas.get(message.replica_id):
                where = {"time": self.cluster.now, "app": replica.app}
                self.errors.append(
                    where | {"deployment": replica.deployment} | message.model_dump()
                )

    def _keep_metrics(self, message: messages.ReplicaMetrics) -> None:
        """Those of the latest replicas to exit stay, so that their counts are not lost."""
        if self.metrics.pop(message.replica_id, None) is None:
            alive = {name for node in self.cluster.nodes.values() for name in node.replicas}
            for name in [one for one in self.metrics if one not in alive][:-_KEPT_EXITED_METRICS]:
                del self.metrics[name]
        self.metrics[message.replica_id] = message.families

    def _blob(self, wanted: messages.FetchBlob) -> messages.Answer:
        try:
            data = self.cluster.store.blob(wanted.digest)
        except StoreError as error:
            return messages.Answer(ref=wanted.ref, error=str(error))
        missing = None if data is not None else f"the code {wanted.digest} was never uploaded."
        return messages.Answer(ref=wanted.ref, value=data, error=missing)

    def _hear_replica(self, node: ClusterNode, report: ReplicaReport) -> None:
        if replica := node.replicas.get(report.replica_id):
            with self.apps[replica.app].containment.guard():
                self._owner(replica).handle_report(replica, report)
            if report.state == "exited":
                self._ensure_removed(node, replica)
        elif report.state == "exited":
            node.remove_orphan(report.replica_id)
            self.cluster.is_dirty = True
        else:
            node.orphans.setdefault(report.replica_id, None)
            if report.state in ("starting", "ready"):
                self.cluster.stop_orphan(node, report.replica_id)

    def _lose(self, node: ClusterNode, replica: Replica) -> None:
        with self.apps[replica.app].containment.guard():
            self._owner(replica).handle_exit(replica, None)
        self._ensure_removed(node, replica)

    def _ensure_removed(self, node: ClusterNode, replica: Replica) -> None:
        """Release a replica that is gone, even if its deployment raised on the news."""
        if replica.id not in node.replicas:
            return
        with self.apps[replica.app].containment.guard(can_roll_back=False):
            self._owner(replica).replicas.on_exit(replica)
        node.remove(replica)
        self.cluster.store.delete(replica)

    def _admit(self, channel: ControlChannel, hello: NodeHello) -> None:
        cluster, name = self.cluster, hello.node_id
        node = cluster.nodes.get(name)
        if node and node.record.incarnation != hello.incarnation:
            if node.channel:
                taken = f"a node with the id {name!r} has already joined. Choose another --node-id."
                channel.send(messages.Welcome(refusal=taken))
                return
            self._drop(node, "its worker was restarted" if name != HEAD_NODE else None)
            node = None
        if node is None:
            facts = hello.model_dump(
                include={"incarnation", "resources", "host", "pid", "http_port"}
            )
            age = 0 if name == HEAD_NODE else cluster.next_age()
            record = NodeRecord(id=name, seq=age, type=hello.node_type, **facts)
            node = cluster.nodes[name] = ClusterNode(record, cluster.now)
            cluster.store.put(record)
            if name != HEAD_NODE:
                cluster.record_event("node", f"node {name} joined")
        self._hang_up(node)
        node.channel, node.last_message_at, self._nodes_by_channel[channel] = (
            channel,
            cluster.now,
            node,
        )
        cluster.is_dirty = True
        channel.send(
            messages.Welcome(has_proxy=cluster.settings.proxy_location == ProxyLocation.EveryNode)
        )

        reported = {report.replica_id for report in hello.replicas}
        for replica in list(node.replicas.values()):
            self._owner(replica).replicas.pending_configs.pop(
                replica.id, None
            )  # The answer may be lost.
            if replica.id not in reported:
                self._lose(node, replica)
        for replica_id in node.orphans.keys() - reported:
            node.remove_orphan(replica_id)
        for report in hello.replicas:
            self._hear_replica(node, report)
        if hello.is_leaving:
            self._let_leave(node)

    def _let_leave(self, node: ClusterNode) -> None:
        cluster, settings = self.cluster, self.cluster.settings
        # Nodes that outlive the head keep serving, and are found again when it returns.
        others_stay = settings.lasting and len(cluster.nodes) > 1
        others_stay &= not settings.cluster or settings.cluster.provider != "local"
        if node.record.id == HEAD_NODE and not others_stay:
            self.close()
        elif node.leaving_since is None:
            node.leaving_since = cluster.now
            self.drain(node, "it was told to end")

    def drain(self, node: ClusterNode, reason: str | None = None) -> None:
        if reason and not node.record.is_draining:
            self.cluster.record_event("node", f"node {node.record.id} is draining: {reason}")
        node.record.is_draining = self.cluster.is_dirty = True
        self.cluster.store.put(node.record)

    def _drop(self, node: ClusterNode, reason: str | None) -> None:
        if reason:
            lost = f", with {len(node.replicas)} replicas" if node.replicas else ""
            self.cluster.record_event("node", f"node {node.record.id} is gone{lost}: {reason}")
        for replica in list(node.replicas.values()):
            self._lose(node, replica)
        self._hang_up(node)
        del self.cluster.nodes[node.record.id]
        self.cluster.store.delete(node.record)

    def _hang_up(self, node: ClusterNode) -> None:
        if node.channel:
            del self._nodes_by_channel[node.channel]
            node.channel.close()

    # The pass.

    def step(self) -> float:
        """Act on what has happened. Returns the seconds until time alone may decide something."""
        cluster = self.cluster
        now = cluster.now
        if now - self._stepped_at > NODE_SILENCE_S / 2:
            self._awake_since = now
        self._stepped_at = now
        if self.is_recovering:
            has_all = HEAD_NODE in cluster.nodes and all(
                one.channel for one in cluster.nodes.values()
            )
            self.is_recovering = not has_all and now - self._awake_since < RECOVERY_S
            if self.is_recovering:
                return TICK_S
        if now - self._ticked_at >= TICK_S - 0.002:
            self._tick()
        for _ in range(_PASSES_A_STEP):
            if not cluster.is_dirty:
                break
            cluster.is_dirty = False
            self._reconcile()
        cluster.routers.greet_newcomers(now)
        cluster.flush()
        tick_s = _IDLE_TICK_S if self._is_idle() else _BUSY_TICK_S
        return 0 if cluster.is_dirty else max(0, self._ticked_at + tick_s - now)

    def _tick(self) -> None:
        cluster = self.cluster
        self._ticked_at = cluster.now
        for node in list(cluster.nodes.values()):
            if node.record.id == HEAD_NODE and node.channel:
                node.last_message_at = cluster.now  # When idle it sends no heartbeat.
            elif not node.channel and node.leaving_since is not None:
                self._drop(node, "it has left")
            elif cluster.now - max(node.last_message_at, self._awake_since) > NODE_SILENCE_S:
                self._drop(node, f"no heartbeat for {NODE_SILENCE_S} s")
        cpu: Counter[str] = Counter()
        for node in cluster.nodes.values():
            cpu.update(node.cpu)
        self.map_deployments(lambda one: one.autoscale(cpu[one.replicas.full_name]))
        cluster.is_dirty |= not self.is_at_rest

    @property
    def is_at_rest(self) -> bool:
        """Time alone gives a pass nothing to do."""
        is_leaving = any(node.leaving_since is not None for node in self.cluster.nodes.values())
        return not is_leaving and all(self.map_apps(lambda app: app.is_at_rest))

    def _is_idle(self) -> bool:
        """Nothing needs a tick, and there is no heartbeat to miss."""
        is_quiet = self.map_deployments(lambda one: one.is_quiet)
        return self.cluster.nodes.keys() == {HEAD_NODE} and all(is_quiet) and self.is_at_rest

    def _reconcile(self) -> None:
        cluster = self.cluster
        # The room that an update frees is for its own successors, ahead of others that wait.
        for app in sorted(self.apps.values(), key=lambda app: not app.is_replacing_replicas):
            app.recover()
            with app.containment.guard():
                app.reconcile()
            if app.is_deleted:
                del self.apps[app.name]
                cluster.store.delete(app.record)
                cluster.record_event("deploy", "deleted", app=app.name)
        for node in cluster.nodes.values():
            if node.leaving_since is not None:
                self._see_off(node, node.leaving_since)
        if self.apps or cluster.events or cluster.is_closing or not cluster.settings.expects_app:
            specs = filter(None, self.map_apps(lambda app: app.serving_spec))
            table = {one.route_prefix: (one.name, one.ingress) for one in specs if one.route_prefix}
            prefixes = messages.Prefixes(
                prefixes=table, http_options=cluster.http_options, is_closing=cluster.is_closing
            )
            cluster.routers.publish_prefixes(prefixes, cluster.now)
        if cluster.is_closing:
            has_owned = any(one.replicas for one in self.deployments())
            has_abandoned = any(node.count_reserving_orphans() for node in cluster.nodes.values())
            self.is_finished = not (has_owned or has_abandoned)

    def _see_off(self, node: ClusterNode, since: float) -> None:
        """Its replicas wait for their successors, unless none is coming or the time is up."""
        for replica in [one for one in node.replicas.values() if one.state == "running"]:
            with self.apps[replica.app].containment.guard():
                owner = self._owner(replica)
                is_stuck = owner.shortage and not (
                    owner.census.starting or self.cluster.can_launch_node_for(replica.demand)
                )
                if is_stuck or self.cluster.now - since > MIGRATION_S:
                    owner.replicas.stop(replica, owner.spec.config.graceful_shutdown_timeout_s)
        if not node.replicas and not node.count_reserving_orphans():
            self.cluster.send(node.channel, messages.Shutdown())

    def dismiss_nodes(self) -> None:
        """The last act of a controller that has finished closing. The head goes last."""
        for node in sorted(self.cluster.nodes.values(), key=lambda node: -node.record.seq):
            self.cluster.store.delete(node.record)
            self.cluster.send(node.channel, messages.Shutdown())
        self.cluster.flush()
