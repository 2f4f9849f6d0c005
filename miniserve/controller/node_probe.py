"""Finding out that a silent node has died, so that its grace period need not be waited for.

If its machine refuses connections to all of its replicas, nothing is left to adopt. Without an
answer nothing is known: the node may be paused, or cut off.
"""

import asyncio
from functools import partial
from typing import NoReturn

import anyio

from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.nodes import ClusterNode
from miniserve.spec import HEAD_NODE

_INTERVAL_S = 0.5
_CONNECT_TIMEOUT_S = 1


async def drop_dead_nodes(controller: Controller, mailbox: Mailbox) -> NoReturn:
    while True:
        await mailbox.next_step()
        silent = [node for node in controller.cluster.nodes.values() if node.is_silent]
        for node in silent:
            if node.record.id != HEAD_NODE and await _refuses_connections(node):
                mailbox.tell(partial(controller.membership.drop_if_silent, node, "it has died"))
        if silent:
            await anyio.sleep(_INTERVAL_S)


async def _refuses_connections(node: ClusterNode) -> bool:
    ports = [replica.port for replica in node.replicas.values() if replica.port]
    for port in ports:
        if not await _is_refused(node.record.host, port):
            return False
    return bool(ports)


async def _is_refused(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(host, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
