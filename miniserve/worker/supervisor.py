"""Keeping a node's controller and proxies running.

The worker restarts these by itself. A replica that exits is replaced by the controller instead.
"""

import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio

from miniserve.instance import entry_points
from miniserve.instance.child import Launch
from miniserve.instance.settings import NodeSettings
from miniserve.policy.rollout import retry_delay
from miniserve.wire.messages import DrainProxy
from miniserve.worker.logs import NodeLogs
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.spawner import Child, Spawner
from miniserve.worker.state import NodeState

_STABLE_AFTER_S = 2
"""A process that exits sooner than this continues a series of failures."""
_MAX_FAILURES_IN_A_ROW = 20
"""One more than this ends the node."""
_MAX_RESTART_DELAY_S = 1
_PROXY_CLOSE_TIMEOUT_S = 10
_POLL_S = 0.02

log = logging.getLogger("miniserve")


class Supervisor:
    """Runs the controller and the proxies, and restarts each one when it exits."""

    def __init__(
        self, settings: NodeSettings, state: NodeState, spawner: Spawner, logs: NodeLogs
    ) -> None:
        self._settings = settings
        self._state = state
        self._spawner = spawner
        self._logs = logs
        self._proxies: set[Child] = set()

    async def run_controller(self, listeners: Sequence[socket.socket]) -> None:
        await self._keep_running("controller", partial(self._run_controller_once, listeners))

    async def run_proxy(self, listener: socket.socket) -> None:
        await self._keep_running("proxy", partial(self._run_proxy_once, listener))

    def drain_proxies(self) -> None:
        """Have the proxies fail health checks, while they go on serving requests."""
        for proxy in self._proxies:
            proxy.channel.send(DrainProxy())

    async def close_proxies(self) -> None:
        """Have the proxies finish their connections and exit, and wait a limited time for that."""
        with anyio.move_on_after(_PROXY_CLOSE_TIMEOUT_S):
            while self._proxies:
                # Sent on every round, so that a proxy that has only just started also gets it.
                for proxy in self._proxies:
                    proxy.channel.send(DrainProxy(close=True))
                await anyio.sleep(_POLL_S)

    async def _keep_running(
        self, role: str, run_once: Callable[[ProcessLog], Awaitable[Child]]
    ) -> None:
        """Run a process again and again, with backoff, until the node stops."""
        failures = 0
        while not self._state.is_stopping:
            started_at = time.monotonic()
            output = self._logs.for_process(role)
            try:
                child = await run_once(output)
            except OSError as error:
                cause = f"could not start: {error}"
            else:
                cause = child.describe_exit()
            if time.monotonic() - started_at >= _STABLE_AFTER_S:
                failures = 0
            failures += 1

            if role == "controller" and not self._state.has_joined:
                # A controller that has never worked would fail in the same way again.
                self._state.fail(output.with_last_lines(f"the controller {cause}."))
            elif failures > _MAX_FAILURES_IN_A_ROW:
                reason = f"the {role} failed {failures} times in a row. Last, it {cause}."
                self._state.fail(output.with_last_lines(reason))
            elif not self._state.is_stopping:
                log.warning("The %s %s. It is being restarted.", role, cause)
                await anyio.sleep(min(retry_delay(failures), _MAX_RESTART_DELAY_S))

    async def _run_controller_once(
        self, listeners: Sequence[socket.socket], output: ProcessLog
    ) -> Child:
        launch = Launch(settings=self._settings)
        controller = await self._spawner.spawn(
            entry_points.CONTROLLER, launch, output, sockets=listeners
        )
        await controller.wait()
        return controller

    async def _run_proxy_once(self, listener: socket.socket, output: ProcessLog) -> Child:
        launch = Launch(settings=self._settings)
        proxy = await self._spawner.spawn(entry_points.PROXY, launch, output, sockets=[listener])
        self._proxies.add(proxy)
        if self._state.is_leaving:
            proxy.channel.send(DrainProxy())
        await proxy.wait()
        self._proxies.discard(proxy)
        return proxy
