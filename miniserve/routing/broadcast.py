"""Sending one call to every replica of a deployment.

Each call gets a queue of its own, whose route has only its replica. So it waits for a slot there as
any router's call would, and no limit of the deployment's queue applies.
"""

import asyncio
from collections.abc import Callable

from miniserve import _context
from miniserve.exceptions import DeploymentUnavailableError
from miniserve.routing.method_call import MethodCall
from miniserve.routing.queue import DeploymentQueue
from miniserve.routing.router import Router
from miniserve.wire.messages import DeploymentKey, Endpoint

_ROUTE_POLL_S = 0.01
_ROUTE_TIMEOUT_S = 30
_CHECK_INTERVAL_S = 0.25


async def broadcast(
    router: Router, key: DeploymentKey, make_call: Callable[[], MethodCall]
) -> list[MethodCall]:
    """Return the calls once all have ended. A replica that leaves before its call has none."""
    queue = router.queue(key)
    deadline = router.loop.time() + _ROUTE_TIMEOUT_S
    while queue.route.seq == 0 and router.loop.time() < deadline:
        await asyncio.sleep(_ROUTE_POLL_S)
    sides: list[DeploymentQueue] = [queue]
    if queue.route.canary is not None:
        sides += router.canary_queues(key)
    sent = [_call(router, side, one, make_call()) for side in sides for one in side.route.replicas]
    calls = [call for call in await asyncio.gather(*sent) if call is not None]
    if not calls:
        raise DeploymentUnavailableError(f"Deployment {key[1]} has no running replica.")
    return calls


async def _call(
    router: Router, shared: DeploymentQueue, endpoint: Endpoint, call: MethodCall
) -> MethodCall | None:
    own = router.private_queue(shared.key)
    limits = {"max_queued_requests": -1, "max_wait_s": None, "canary": None}
    own.update(shared.route.model_copy(update={"replicas": [endpoint], **limits}))
    call.own_queue = own
    call.begin(shared.key, _context.RequestContext())
    waiting = asyncio.create_task(call.wait())
    try:
        while not waiting.done():
            await asyncio.wait([waiting], timeout=_CHECK_INTERVAL_S)
            if not call.sent_at and (waiting.done() or endpoint not in shared.route.replicas):
                return None
        return call
    finally:
        waiting.cancel()
        own.close()
