"""The controller's loop: it takes messages in, and then makes a step.

`receive` only updates what the controller knows, and marks the cluster as dirty. `step` acts on it:

1. A tick, at most four times a second, finds silent nodes and runs the autoscalers.
2. While the cluster is dirty, a pass reconciles every application with its spec.
3. What has changed is committed to the store, and only then are the commands sent.

`Controller` opens no socket and reads no clock. `main.py` feeds it, and tests can do the same.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from miniserve.config.suggestions import name_hint_with_list
from miniserve.controller import closing
from miniserve.controller.cluster import Cluster
from miniserve.controller.control_channel import ControlChannel
from miniserve.controller.eviction import Evictions
from miniserve.controller.membership import NODE_SILENCE_S, Membership
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.replica_reports import ReplicaReports
from miniserve.controller.rollout import canary_requests
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.registry import AppRegistry
from miniserve.controller.router_reports import RouterReports
from miniserve.controller.routers import ConnectedRouter
from miniserve.controller.store import Store, StoreError
from miniserve.controller.telemetry import UserTelemetry
from miniserve.exceptions import MiniserveError
from miniserve.instance.settings import NodeSettings
from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.spec import HEAD_NODE, AppSpec
from miniserve.wire import messages
from miniserve.wire.messages import Message

RECOVERY_S = 5
"""How long a new controller waits for the stored nodes before it acts without them."""

# One pass can enable the next, as when a callee settles and its caller may begin. Past this many,
# the rest waits for the next step, so that messages are read in between.
_MAX_PASSES_PER_STEP = 8
# A step that comes this little before a tick is due makes the tick.
_TICK_TOLERANCE_S = 0.002
# The timer is a little late. So under traffic a router's report causes the step that ticks, and the
# sample is fresh.
_BUSY_TICK_S = TICK_S + 0.02
# An idle controller ticks only to extend the timeline.
_IDLE_TICK_S = 1.0
# A longer gap between two steps means that this process was paused.
_PAUSE_S = NODE_SILENCE_S / 2


class UnknownNameError(MiniserveError):
    """A request names an application, a deployment or a deploy that does not exist."""


class Controller:
    """Hands each message to the part that handles it, and decides when to make a pass."""

    def __init__(
        self, settings: NodeSettings, store: Store, now: float, clock_offset_s: float = 0
    ) -> None:
        """`clock_offset_s` is `now` less the machine's monotonic clock."""
        self.cluster = Cluster(settings, store, now, clock_offset_s)
        self.registry = AppRegistry(self.cluster)
        self.telemetry = UserTelemetry(self.cluster)
        self._replica_reports = ReplicaReports(self.cluster, self.registry)
        self._router_reports = RouterReports(self.cluster, self.registry)
        self.membership = Membership(self.cluster, self._replica_reports)
        self._evictions = Evictions(self.cluster, self.registry)
        self.is_recovering = True
        """True while a new controller waits for the stored nodes. Until then it makes no pass."""
        self.is_finished = False
        """True once the controller is closing and no replica is left."""
        self._ticked_at = now
        self._stepped_at = now
        self._awake_since = now
        """The end of the last pause. Waits count from here, since messages may be unread."""

    # What the admin API uses

    @property
    def apps(self) -> dict[str, Application]:
        return self.registry.apps

    def app(self, name: str) -> Application:
        if name not in self.apps:
            hint = name_hint_with_list(name, self.apps)
            raise UnknownNameError(f"there is no application {name!r}. {hint}")
        return self.apps[name]

    def deployments(self) -> Iterator[Deployment]:
        return self.registry.deployments()

    def apply(self, specs: Sequence[AppSpec], remove: Sequence[str] = ()) -> None:
        """Deploy `specs` and delete the applications named in `remove`, all or nothing."""
        if self.cluster.is_closing:
            raise MiniserveError("the instance is shutting down.")
        self.registry.apply(specs, remove)

    def promote(self, app_name: str) -> None:
        """Have an application's canary take over every request."""
        canary_requests.promote(self.app(app_name))

    def pass_check(self, app_name: str, deploy_number: int) -> None:
        """Let a deploy go on from its preview."""
        canary_requests.pass_check(self.app(app_name), deploy_number)

    def abort(self, app_name: str, deploy_number: int, reason: str) -> None:
        """Give up a deploy whose canary has not been promoted."""
        canary_requests.abort(self.app(app_name), deploy_number, reason)

    def close(self) -> None:
        """Finish the requests, then stop every replica and node. The stored applications stay."""
        self.cluster.begin_closing()

    # Messages

    def receive(self, channel: ControlChannel, message: Message) -> None:
        """Handle one message. A channel's first message says whether it is a node or a router."""
        node = self.membership.nodes_by_channel.get(channel)
        router = self.cluster.routers.by_channel.get(channel)
        if node is not None:
            self._handle_node_message(node, channel, message)
        elif router is not None:
            self._handle_router_message(router, message)
        elif isinstance(message, messages.NodeHello):
            self.membership.admit(channel, message)
        elif isinstance(message, messages.RouterHello):
            self.cluster.routers.join(channel, message)

    def on_disconnect(self, channel: ControlChannel) -> None:
        self.cluster.is_dirty = True
        if channel in self.membership.nodes_by_channel:
            self.membership.on_disconnect(channel)
        elif channel in self.cluster.routers.by_channel:
            self._router_reports.on_disconnect(self.cluster.routers.by_channel[channel])

    def _handle_node_message(
        self, node: ClusterNode, channel: ControlChannel, message: Message
    ) -> None:
        node.last_message_at = self.cluster.now
        match message:
            case messages.Heartbeat():
                node.cpu = message.cpu
            case messages.ReplicaReport():
                self._replica_reports.handle(node, message)
            case messages.BatchReport():
                self._replica_reports.handle_batches(node, message)
            case messages.TemplatesReport():
                node.templates = message.templates
                self.cluster.is_dirty = True
            case messages.NodeLeaving():
                self.membership.on_leaving(node)
            case messages.NodeEvent():
                self.cluster.record_event("node", f"node {node.record.id}: {message.message}")
                self.cluster.send(channel, messages.Answer(ref=message.ref))
            case messages.Ping():
                channel.send(message)
            case messages.FetchBlob():
                channel.send(self._read_blob(message))
            case messages.ReplicaMetrics():
                self.telemetry.update_metrics(node, message)
            case messages.AutoscalingStats():
                self._add_stats(node, message)
            case messages.UsageReport():
                self.telemetry.update_usage(node, message)
            case messages.HandlerError():
                self.telemetry.add_error(node, message)

    def _handle_router_message(self, router: ConnectedRouter, message: Message) -> None:
        match message:
            case messages.RouterReport():
                self._router_reports.handle(router, message, may_scale=not self.is_recovering)
            case messages.Subscribe():
                self.cluster.routers.subscribe(router, message.key)

    def _read_blob(self, question: messages.FetchBlob) -> messages.Answer:
        try:
            data = self.cluster.store.blob(question.digest)
        except StoreError as error:
            return messages.Answer(ref=question.ref, error=str(error))
        if data is None:
            reason = f"the code {question.digest} was never uploaded."
            return messages.Answer(ref=question.ref, error=reason)
        return messages.Answer(ref=question.ref, value=data)

    # The step

    def step(self) -> float:
        """Act on what has happened. Returns the most seconds to wait for the next step."""
        cluster = self.cluster
        now = cluster.now
        if now - self._stepped_at > _PAUSE_S:
            self._awake_since = now
        self._stepped_at = now
        if self.is_recovering:
            if not self.membership.is_complete and now - self._awake_since < RECOVERY_S:
                return TICK_S
            self.is_recovering = False

        if now - self._ticked_at >= TICK_S - _TICK_TOLERANCE_S:
            self._tick()
        for _ in range(_MAX_PASSES_PER_STEP):
            if not cluster.is_dirty:
                break
            cluster.is_dirty = False
            self._reconcile()
        self.registry.cut_off_calls.record_events()
        cluster.routers.send_initial_state(now)
        cluster.flush()
        self.registry.blobs.collect_if_due(now)

        tick_s = _IDLE_TICK_S if self._is_idle() else _BUSY_TICK_S
        if cluster.is_dirty:
            return 0
        return max(0, self._ticked_at + tick_s - now)

    @property
    def is_at_rest(self) -> bool:
        """True if no deadline is pending, so passes can be skipped until the next event."""
        if self.membership.has_leaving_node or self.cluster.is_finishing_requests:
            return False
        return all(self.registry.map_apps(lambda app: app.is_at_rest))

    def _is_idle(self) -> bool:
        """True if there is no heartbeat to miss, no load to sample and no deadline to meet."""
        if self.cluster.nodes.keys() != {HEAD_NODE}:
            return False
        is_quiet = all(self.registry.map_deployments(lambda deployment: deployment.is_quiet))
        return is_quiet and self.is_at_rest

    def _add_stats(self, node: ClusterNode, stats: messages.AutoscalingStats) -> None:
        replica = node.replicas.get(stats.replica_id)
        if replica is None or replica.app not in self.apps:
            return
        deployment = self.apps[replica.app].deployments.get(replica.deployment)
        if deployment is not None and deployment.target_control.custom is not None:
            deployment.target_control.custom.add_stats(replica.id, stats.values, self.cluster.now)

    def _tick(self) -> None:
        cluster = self.cluster
        self._ticked_at = cluster.now
        self.membership.check_nodes(self._awake_since)
        cpu: Counter[str] = Counter()
        for node in cluster.nodes.values():
            cpu.update(node.cpu)
        self.registry.map_deployments(
            lambda deployment: deployment.autoscale(cpu[deployment.replicas.full_name])
        )
        if not self.is_at_rest:
            cluster.is_dirty = True

    def _reconcile(self) -> None:
        """Make one pass."""
        closing.finish_requests(self.cluster, self.registry)
        self.registry.reconcile()
        self.registry.keep_templates()
        self._evictions.reconcile()
        directory = self.registry.directory()
        self.cluster.routers.publish_directory(directory)
        self.telemetry.forget_errors_outside(directory)
        if not self._awaits_first_app():
            self._publish_prefixes()
        if self.cluster.is_closing:
            self.is_finished = not (self.cluster.is_finishing_requests or self._has_replicas())

    def _awaits_first_app(self) -> bool:
        """True if the instance was started for an application that has not been deployed yet.

        The proxies get no table of prefixes until then. An empty one would have them answer 404.
        """
        cluster = self.cluster
        if self.apps or cluster.events or cluster.is_closing:
            return False
        return cluster.settings.expects_app

    def _publish_prefixes(self) -> None:
        cluster = self.cluster
        ingresses = self.registry.route_prefixes()
        guarded = {}
        for prefix, key in list(ingresses.items()):
            api_keys = self.apps[key[0]].record.api_keys
            if api_keys is not None:
                guarded[prefix] = messages.GuardedPrefix(
                    key=ingresses.pop(prefix), api_keys=api_keys
                )
        prefixes = messages.Prefixes(
            prefixes=ingresses,
            guarded=guarded,
            grpc=cluster.record.grpc,
            grpc_apps=self.registry.ingresses() if cluster.record.grpc else {},
            previews=self.registry.previews(),
            http_options=cluster.http_options,
            is_closing=cluster.is_closing,
            unready_apps=self.registry.unready_apps(),
            awaited_apps=[name for name in cluster.awaited_apps if name not in self.apps],
        )
        cluster.routers.publish_prefixes(prefixes, cluster.now)

    def _has_replicas(self) -> bool:
        if any(deployment.replicas for deployment in self.deployments()):
            return True
        return any(node.count_reserving_orphans() for node in self.cluster.nodes.values())
