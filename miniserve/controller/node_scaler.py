"""Launching and removing nodes, for an instance that was started with --cluster.

`policy/node_scaling.py` decides, and a provider acts. This module connects the two: it tells the
policy what the deployments need, and runs the provider's slow calls outside the controller's steps.
"""

import logging
import traceback
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from miniserve.config import ClusterConfig
from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.nodes import ClusterNode
from miniserve.controller.rollout.deployment import Deployment
from miniserve.instance import home
from miniserve.policy.node_scaling import Demand, NodeActions, NodeScaler, NodeView
from miniserve.policy.resources import reserved
from miniserve.policy.rollout import replicas_for_backlog
from miniserve.policy.stop_order import MAX_WAIT_FOR_CALLS_S
from miniserve.providers import create_provider
from miniserve.providers.joining import Join
from miniserve.providers.listing import ListedNode

_DECIDE_INTERVAL_S = 0.25
_LIST_INTERVAL_S = 5
_FIRST_LIST_RETRY_S = 1
_PROVIDER_TIMEOUT_S = 30

log = logging.getLogger("miniserve")


class NodeScalerDriver:
    """Runs the node policy four times a second, and has the provider carry out its actions."""

    def __init__(self, config: ClusterConfig, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = controller.cluster
        self._mailbox = mailbox
        self._is_policy_failing = False
        self._listed: dict[str, ListedNode] = {}
        self._has_listed = anyio.Event()
        self._policy = NodeScaler(config, self._cluster.record.node_number)
        self._cluster.can_launch_node_for = lambda demand: self._policy.can_supply(reserved(demand))
        settings = self._cluster.settings
        join = Join(
            address=home.address(settings.admin_host, settings.admin_port),
            token=settings.token,
            lock_file=settings.lock_file,
            **settings.model_dump(include={"tls_cert", "tls_key", "tls_ca"}),
        )
        self._provider = create_provider(config, join)

    async def run(self, tasks: TaskGroup) -> NoReturn:
        # Launching before it is known which nodes exist would duplicate them.
        while not await self._sync_with_provider():
            await anyio.sleep(_FIRST_LIST_RETRY_S)
        tasks.start_soon(self._keep_in_sync)
        while True:
            actions = await self._mailbox.ask(self._decide)
            for node_id, node_type in actions.launch:
                tasks.start_soon(self._launch, node_id, node_type)
            for node_id in actions.terminate:
                tasks.start_soon(self._terminate, node_id)
            await anyio.sleep(_DECIDE_INTERVAL_S)

    async def wait_for_first_list(self) -> None:
        """Wait until it is known which nodes are outdated, unless the provider stays away."""
        with anyio.move_on_after(_PROVIDER_TIMEOUT_S):
            await self._has_listed.wait()

    async def remove_all(self) -> None:
        """Terminate every node of the provider, when the instance shuts down."""
        with anyio.move_on_after(_PROVIDER_TIMEOUT_S):
            existing = await self._list_nodes()
            if existing is None:
                return
            async with anyio.create_task_group() as tasks:
                for node_id in existing:
                    tasks.start_soon(self._terminate, node_id)

    def _decide(self) -> NodeActions:
        """Ask the policy, and do the part of its answer that needs no provider."""
        cluster = self._cluster
        if self._controller.is_recovering or cluster.is_closing:
            return NodeActions()
        demands = self._controller.registry.map_deployments(self._demand)
        self._mark_outdated_nodes()
        views = [self._node_view(node) for node in cluster.nodes.values()]
        try:
            actions = self._policy.decide(cluster.now, demands, views)
        except Exception:
            self._report_policy_exception()
            return NodeActions()
        self._is_policy_failing = False
        cluster.launch_obstacles = self._policy.obstacles()
        cluster.are_launches_failing = self._policy.are_launches_failing
        for message in actions.events:
            cluster.record_event("node", message)
        for node_id in actions.drain:
            if node_id in cluster.nodes:
                self._controller.membership.drain(cluster.nodes[node_id])
        if actions.launch:
            cluster.record.node_number = self._policy.next_number
            cluster.store.put(cluster.record)
        return actions

    def _mark_outdated_nodes(self) -> None:
        for node_id, node in self._cluster.nodes.items():
            if node_id in self._listed:
                node.is_outdated = self._listed[node_id].is_outdated

    def _node_view(self, node: ClusterNode) -> NodeView:
        cluster = self._cluster
        record = node.record
        may_wait = record.is_draining and cluster.now - node.draining_since < MAX_WAIT_FOR_CALLS_S
        return NodeView(
            record.id,
            record.type,
            node.capacity.usable,
            len(node.replicas) + node.count_reserving_orphans(),
            record.seq,
            record.is_draining,
            takes_replicas=not node.is_silent and not cluster.is_avoided(node),
            is_outdated=node.is_outdated,
            carries_requests=may_wait and cluster.routers.has_busy_proxy(record.id),
        )

    def _report_policy_exception(self) -> None:
        """The policy sees the demand of all applications at once, so none of them is failed."""
        if not self._is_policy_failing:
            cause = traceback.format_exc().rstrip()
            self._cluster.record_event("node", f"planning the nodes raised:\n{cause}")
        self._is_policy_failing = True

    def _demand(self, deployment: Deployment) -> Demand:
        """The replicas that a deployment needs room for: those unplaced, and those soon to come."""
        spec = deployment.spec
        traffic = deployment.traffic
        scaling = spec.config.scaling
        count = deployment.census.unplaced
        if scaling and traffic.queued and not deployment.cannot_start:
            count += replicas_for_backlog(
                traffic.running + traffic.queued,
                spec.max_ongoing_requests,
                deployment.record.target,
                scaling.max_replicas,
            )
        max_per_node = spec.config.max_replicas_per_node
        replicas_by_node = {}
        if max_per_node and count:
            for node_id, node in self._cluster.nodes.items():
                replicas_by_node[node_id] = node.capacity.replicas[deployment.replicas.full_name]
        resources = reserved(deployment.replicas.demand(spec))
        return Demand(resources, count, max_per_node, replicas_by_node)

    async def _keep_in_sync(self) -> NoReturn:
        while True:
            await anyio.sleep(_LIST_INTERVAL_S)
            await self._sync_with_provider()

    async def _sync_with_provider(self) -> bool:
        """Tell the policy which nodes exist. False if the provider could not list them."""
        existing = await self._list_nodes()
        if existing is None:
            return False
        await self._mailbox.ask(lambda: self._adopt(existing))
        self._has_listed.set()
        return True

    def _adopt(self, existing: dict[str, ListedNode]) -> None:
        self._listed = existing
        self._mark_outdated_nodes()
        self._policy.adopt(self._cluster.now, {name: one.type for name, one in existing.items()})
        self._policy.note_obstacles(
            {name: one.obstacle for name, one in existing.items() if one.obstacle}
        )
        for node_id, node in list(self._cluster.nodes.items()):
            if node.record.type is not None and node_id not in existing:
                self._controller.membership.drop_if_silent(node, "its provider no longer has it")

    # A provider's failure must not end the controller, so these three catch every exception.

    async def _list_nodes(self) -> dict[str, ListedNode] | None:
        try:
            with anyio.fail_after(_PROVIDER_TIMEOUT_S):
                return await self._provider.list()
        except Exception as error:
            log.error("Cannot list the provider's nodes: %s", _describe(error))
            return None

    async def _launch(self, node_id: str, node_type: str) -> None:
        try:
            with anyio.fail_after(_PROVIDER_TIMEOUT_S):
                await self._provider.launch(node_id, node_type)
        except Exception as error:
            cause = _describe(error)
            self._mailbox.tell(
                lambda: self._policy.launch_failed(self._cluster.now, node_id, cause)
            )

    async def _terminate(self, node_id: str) -> None:
        try:
            with anyio.fail_after(_PROVIDER_TIMEOUT_S):
                await self._provider.terminate(node_id)
        except Exception as error:
            log.error("Cannot remove node %s, and will try again: %s", node_id, _describe(error))


def _describe(error: Exception) -> str:
    """The error's message. A timeout has none, so it is described by its type."""
    return str(error) or repr(error)
