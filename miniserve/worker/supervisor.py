"""Keeping a node's controller and proxies running.

The worker restarts these by itself, when they exit, hang or get a SIGTERM of their own. A replica
is replaced by the controller instead.
"""

import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio
from anyio.abc import TaskGroup

from miniserve.instance import entry_points
from miniserve.instance.child import Launch
from miniserve.instance.settings import NodeSettings
from miniserve.policy.rollout import retry_delay
from miniserve.spec import GrpcSpec
from miniserve.wire.channel import Channel
from miniserve.wire.messages import DrainProxy, Message, Ping, Terminated
from miniserve.worker.hangs import HangWatch
from miniserve.worker.logs import NodeLogs
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.spawner import Child, Spawner
from miniserve.worker.state import NodeState

_STABLE_AFTER_S = 2
"""A process that exits sooner than this continues a series of failures."""
_MAX_FAILURES_IN_A_ROW = 20
"""One more than this ends the node."""
_MAX_RESTART_DELAY_S = 1
_GRPC_RESTART_DELAY_S = 2
_POLL_S = 0.02


class _Service:
    """One process of the controller or of a proxy."""

    def __init__(self, hang_timeout_s: float, state: NodeState) -> None:
        self.child: Child
        self.cause = ""
        """Why it must be replaced, as the rest of a sentence that begins "The proxy"."""
        self.needs_successor = anyio.Event()
        self._hang_timeout_s = hang_timeout_s
        self._hang_watch = HangWatch(hang_timeout_s)
        self._state = state
        self._terminated = anyio.Event()

    def handle_message(self, channel: Channel, message: Message) -> None:
        if isinstance(message, Ping):
            self._hang_watch.on_answer()
        elif isinstance(message, Terminated):
            self._terminated.set()

    async def watch(self, end: Callable[[], None]) -> None:
        """Return once the process has exited. `end` makes it exit after a SIGTERM of its own."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._kill_when_hung)
            tasks.start_soon(self._end_when_terminated, end)
            await self.child.wait()
            tasks.cancel_scope.cancel()
        self.cause = self.cause or self.child.describe_exit()
        self.needs_successor.set()

    async def _kill_when_hung(self) -> None:
        await self._hang_watch.wait_until_hung(partial(self.child.channel.send, Ping()))
        self.cause = f"hung: it did not answer for {self._hang_timeout_s:g} s"
        self.child.kill()

    async def _end_when_terminated(self, end: Callable[[], None]) -> None:
        await self._terminated.wait()
        if await self._state.is_signalled_too():
            return
        self.cause = "got SIGTERM"
        end()


class Supervisor:
    """Runs the controller and the proxies, and replaces each one that has stopped working."""

    def __init__(
        self,
        settings: NodeSettings,
        state: NodeState,
        spawner: Spawner,
        logs: NodeLogs,
        record_event: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._state = state
        self._spawner = spawner
        self._logs = logs
        self._record_event = record_event
        self._controller: Child | None = None
        self._proxies: set[Child] = set()
        self._are_proxies_draining = False
        self._grpc: GrpcSpec | None = None
        self._grpc_changed = anyio.Event()

    async def run_controller(self, get_listeners: Callable[[], Sequence[socket.socket]]) -> None:
        await self._keep_running("controller", partial(self._run_controller_once, get_listeners))

    async def run_proxy(self, listener: socket.socket, tasks: TaskGroup) -> None:
        """A proxy that is finishing its requests beside its successor is watched in `tasks`."""
        await self._keep_running("proxy", partial(self._run_proxy_once, listener, tasks))

    def set_grpc(self, spec: GrpcSpec | None) -> None:
        if spec != self._grpc:
            self._grpc = spec
            self._grpc_changed.set()

    async def run_grpc(self, tasks: TaskGroup) -> None:
        """Once there is a spec, keep a gRPC server running. Its failures never end the node."""
        await self._grpc_changed.wait()
        while not self._state.is_stopping:
            self._grpc_changed = anyio.Event()
            output = self._logs.for_process("proxy")
            try:
                cause = await self._run_grpc_once(tasks, output)
            except OSError as error:
                cause = f"could not start: {error}"
            if cause and not self._state.is_stopping:
                self._record_event(
                    f"The gRPC server {cause}. `miniserve logs proxy` has its output."
                )
                await anyio.sleep(_GRPC_RESTART_DELAY_S)

    async def _run_grpc_once(self, tasks: TaskGroup, output: ProcessLog) -> str:
        """Return why it needs a successor, which is nothing if the spec has changed."""
        server = await self._start(entry_points.GRPC_SERVER, [], output, self._grpc)
        self._adopt_proxy(server, tasks)

        async def close_when_outdated() -> None:
            await self._grpc_changed.wait()
            server.child.channel.send(DrainProxy(close=True))
            server.needs_successor.set()

        async with anyio.create_task_group() as watching:
            watching.start_soon(close_when_outdated)
            await server.needs_successor.wait()
            watching.cancel_scope.cancel()
        return server.cause

    def send_to_controller(self, message: Message) -> None:
        """Send a message to the controller's process, if this node has one at present."""
        if self._controller is not None:
            self._controller.channel.send(message)

    def drain_proxies(self) -> None:
        """Have the proxies fail health checks, while they go on serving requests."""
        self._are_proxies_draining = True
        for proxy in self._proxies:
            proxy.channel.send(DrainProxy())

    async def close_proxies(self) -> None:
        """Have the proxies finish their requests and exit. Each limits the time that this takes."""
        told: set[Child] = set()
        while self._proxies:
            for proxy in self._proxies - told:  # One may have been starting.
                proxy.channel.send(DrainProxy(close=True))
            told |= self._proxies
            await anyio.sleep(_POLL_S)

    async def _keep_running(
        self, role: str, run_once: Callable[[ProcessLog], Awaitable[str]]
    ) -> None:
        """Run a process again and again, with backoff, until the node stops."""
        failures = 0
        while not self._state.is_stopping:
            started_at = time.monotonic()
            output = self._logs.for_process(role)
            try:
                cause = await run_once(output)
            except OSError as error:
                cause = f"could not start: {error}"
            if time.monotonic() - started_at >= _STABLE_AFTER_S:
                failures = 0
            failures += 1

            if self._state.is_stopping:
                return
            if role == "controller" and not self._state.has_joined:
                # A controller that has never worked would fail in the same way again.
                self._state.fail(output.with_last_lines(f"the controller {cause}."))
            elif failures > _MAX_FAILURES_IN_A_ROW:
                reason = f"the {role} failed {failures} times in a row. Last, it {cause}."
                self._state.fail(output.with_last_lines(reason))
            else:
                self._record_event(f"The {role} {cause}. It is being restarted.")
                await anyio.sleep(min(retry_delay(failures), _MAX_RESTART_DELAY_S))

    async def _run_controller_once(
        self, get_listeners: Callable[[], Sequence[socket.socket]], output: ProcessLog
    ) -> str:
        controller = await self._start(entry_points.CONTROLLER, get_listeners(), output)
        self._controller = controller.child
        await controller.watch(end=controller.child.kill)
        self._controller = None
        return controller.cause

    async def _run_proxy_once(
        self, listener: socket.socket, tasks: TaskGroup, output: ProcessLog
    ) -> str:
        proxy = await self._start(entry_points.PROXY, [listener], output)
        self._adopt_proxy(proxy, tasks)
        await proxy.needs_successor.wait()
        return proxy.cause

    def _adopt_proxy(self, proxy: _Service, tasks: TaskGroup) -> None:
        self._proxies.add(proxy.child)
        if self._are_proxies_draining:
            proxy.child.channel.send(DrainProxy())
        tasks.start_soon(self._watch_proxy, proxy)

    async def _watch_proxy(self, proxy: _Service) -> None:
        def hand_over() -> None:
            proxy.child.channel.send(DrainProxy(close=True))
            proxy.needs_successor.set()

        await proxy.watch(end=hand_over)
        self._proxies.discard(proxy.child)

    async def _start(
        self,
        entry: str,
        listeners: Sequence[socket.socket],
        output: ProcessLog,
        grpc: GrpcSpec | None = None,
    ) -> _Service:
        service = _Service(self._settings.hang_timeout_s, self._state)
        service.child = await self._spawner.spawn(
            entry,
            Launch(settings=self._settings, grpc=grpc),
            output,
            on_message=service.handle_message,
            sockets=listeners,
        )
        return service
