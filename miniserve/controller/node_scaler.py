"""Under --cluster: gives the node policy its demand, and its actions to a provider."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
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
from miniserve.providers import create_provider
from miniserve.providers.joining import Join

_DECIDE_S = 0.25
_LIST_S = 5
_PROVIDER_TIMEOUT_S = 30

log = logging.getLogger("miniserve")


class Scaler:
    def __init__(self, config: ClusterConfig, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._cluster = cluster = controller.cluster
        self._mailbox = mailbox
        self._policy = NodeScaler(config, cluster.record.node_number)
        cluster.can_launch_node_for = lambda demand: self._policy.can_supply(reserved(demand))
        settings = cluster.settings
        join = Join(
            address=home.address(settings.admin_host, settings.admin_port),
            token=settings.token,
            lock_file=settings.lock_file,
            **settings.model_dump(include={"tls_cert", "tls_key", "tls_ca"}),
        )
        self._provider = create_provider(config, join)

    async def run(self, tasks: TaskGroup) -> NoReturn:
        while not await self._list():  # Launching without knowing what exists would double it.
            await anyio.sleep(1)
        tasks.start_soon(self._keep_listing)
        while True:
            actions = await self._mailbox.ask(self._decide)
            for node_id, node_type in actions.launch:
                tasks.start_soon(self._launch, node_id, node_type)
            for node_id in actions.terminate:
                tasks.start_soon(self._terminate, node_id)
            await anyio.sleep(_DECIDE_S)

    async def remove_all(self) -> None:
        with anyio.move_on_after(_PROVIDER_TIMEOUT_S):
            async with anyio.create_task_group() as tasks:
                for node_id in await self._existing() or ():
                    tasks.start_soon(self._terminate, node_id)

    def _decide(self) -> NodeActions:
        cluster = self._cluster
        if self._controller.is_recovering or cluster.is_closing:
            return NodeActions()
        demand = self._controller.registry.map_deployments(self._demand)
        views = [_view(node) for node in cluster.nodes.values()]
        actions = self._policy.decide(cluster.now, demand, views)
        for event in actions.events:
            cluster.record_event("node", event)
        for node in filter(None, map(cluster.nodes.get, actions.drain)):
            self._controller.membership.drain(node)
        if actions.launch:
            cluster.record.node_number = self._policy.next_number
            cluster.store.put(cluster.record)
        return actions

    def _demand(self, deployment: Deployment) -> Demand:
        spec, traffic, name = deployment.spec, deployment.traffic, deployment.replicas.full_name
        count = deployment.census.unplaced
        if (scaling := spec.config.scaling) and traffic.queued and not deployment.cannot_start:
            in_flight, slots = traffic.running + traffic.queued, spec.max_ongoing_requests
            count += replicas_for_backlog(
                in_flight, slots, deployment.record.target, scaling.max_replicas
            )
        per_node = spec.config.max_replicas_per_node
        nodes = self._cluster.nodes if per_node and count else {}
        placed = {node_id: node.capacity.replicas[name] for node_id, node in nodes.items()}
        return Demand(reserved(deployment.replicas.demand(spec)), count, per_node, placed)

    async def _keep_listing(self) -> None:
        while True:
            await anyio.sleep(_LIST_S)
            await self._list()

    async def _list(self) -> bool:
        if (existing := await self._existing()) is not None:
            await self._mailbox.ask(lambda: self._policy.adopt(self._cluster.now, existing))
        return existing is not None

    async def _existing(self) -> dict[str, str] | None:
        try:
            with anyio.fail_after(_PROVIDER_TIMEOUT_S):
                return await self._provider.list()
        except Exception as error:
            log.error("Cannot list the provider's nodes: %s", str(error) or repr(error))
            return None

    async def _launch(self, node_id: str, node_type: str) -> None:
        if cause := await _attempt(partial(self._provider.launch, node_id, node_type)):
            self._mailbox.tell(
                lambda: self._policy.launch_failed(self._cluster.now, node_id, cause)
            )

    async def _terminate(self, node_id: str) -> None:
        if cause := await _attempt(partial(self._provider.terminate, node_id)):
            log.error("Cannot remove node %s, and will try again: %s", node_id, cause)


async def _attempt(action: Callable[[], Awaitable[None]]) -> str | None:
    """Why it failed, if it did. A provider's trouble must not end the controller."""
    try:
        with anyio.fail_after(_PROVIDER_TIMEOUT_S):
            await action()
    except Exception as error:
        return str(error) or repr(error)
    return None


def _view(node: ClusterNode) -> NodeView:
    record = node.record
    replicas = len(node.replicas) + node.count_reserving_orphans()
    return NodeView(
        record.id, record.type, node.capacity.usable, replicas, record.seq, record.is_draining
    )
