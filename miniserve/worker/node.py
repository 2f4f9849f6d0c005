"""A node's start-up, its shutdown, and the controller's commands in between.

The methods of `Worker` from `run` to `_stop_replicas` are in the order in which they happen.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from miniserve.exceptions import MiniserveError
from miniserve.instance.settings import NodeSettings
from miniserve.wire import messages
from miniserve.wire.channel import Channel
from miniserve.worker.app_calls import AppCalls
from miniserve.worker.builders import Builders
from miniserve.worker.claims import Claims
from miniserve.worker.controller_link import ControllerLink
from miniserve.worker.environments import Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.memory import MemoryWatch
from miniserve.worker.replicas import ReplicaProcess
from miniserve.worker.route_mirror import RouteMirror
from miniserve.worker.spawner import Spawner
from miniserve.worker.state import NodeState
from miniserve.worker.supervisor import Supervisor
from miniserve.worker.usage import UsageWatch
from miniserve.worker.warm.building import WarmStarts

_POLL_S = 0.01
_FOLDER_CHECK_S = 2
_FOLDER_TOUCH_S = 3600


class Worker:
    """Keeps a node's processes running, and carries out the controller's commands."""

    def __init__(
        self,
        settings: NodeSettings,
        spawner: Spawner,
        logs: NodeLogs,
        claims: Claims,
        on_ready: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._spawner = spawner
        self._logs = logs
        self._claims = claims
        self._on_ready = on_ready
        self._state = NodeState()
        self._replicas: dict[str, ReplicaProcess] = {}
        self._memory_watch = MemoryWatch()
        self._usage_watch = UsageWatch()
        self._routes = RouteMirror(Path(settings.routes_folder))
        self._link = ControllerLink(settings, self._state, self._replicas, self._handle_message)
        self._supervisor = Supervisor(settings, self._state, spawner, logs, self._link.record_event)
        self._environments = Environments(settings, self._link.fetch_blob)
        self._warm_starts = WarmStarts(spawner, self._environments, logs, self._link.send)
        self._builders = Builders(self._warm_starts, self._environments, logs)
        self._app_calls = AppCalls(spawner, self._environments, logs)
        self._is_folder_broken = False
        self._tasks: TaskGroup

    async def run(self) -> None:
        """Run the node until it has shut down. Raises MiniserveError if it could not go on."""
        async with anyio.create_task_group() as self._tasks:
            self._start_up()
            await self._state.wait_until_stopping()
            await self._shut_down()
            # The spawner kills any child that remains. On the head, the controller is among them.
            self._tasks.cancel_scope.cancel()
        if self._state.failure:
            raise self._state.failure

    # Start-up.

    def _start_up(self) -> None:
        """Start the head's own processes, and connect to the controller, which sends Welcome."""
        tasks = self._tasks
        tasks.start_soon(self._spawner.run, self._settings.hang_timeout_s, self._link.record_event)
        tasks.start_soon(self._warm_starts.run)
        if self._settings.is_head:
            tasks.start_soon(self._supervisor.run_controller, self._claims.controller_listeners)
            self._start_proxies()
        tasks.start_soon(self._link.run)
        tasks.start_soon(self._link.send_heartbeats)
        tasks.start_soon(self._link.send_events)
        tasks.start_soon(self._link.stop_if_left_alone)
        tasks.start_soon(self._memory_watch.run)
        tasks.start_soon(self._usage_watch.run, self._find_replica_pids, self._link.send)
        tasks.start_soon(self._keep_folder)

    def _on_welcome(self, welcome: messages.Welcome) -> None:
        """Finish the start-up. The controller also sends Welcome after each reconnection."""
        if welcome.refusal:
            self._state.fail(f"the head refused this node: {welcome.refusal}")
            return
        if self._state.has_joined:
            self._link.send(self._warm_starts.templates.report())
            return
        self._state.has_joined = True
        # The head decides whether other nodes have proxies.
        if not self._settings.is_head:
            if welcome.has_proxy:
                self._start_proxies()
            else:
                self._claims.close_http_port()
                self._settings.http_options.port = 0
        try:
            self._on_ready()
        except MiniserveError as error:
            self._state.fail(str(error))

    def _start_proxies(self) -> None:
        for listener in self._claims.proxy_listeners:
            self._tasks.start_soon(self._supervisor.run_proxy, listener, self._tasks)
        if self._claims.proxy_listeners:
            self._tasks.start_soon(self._supervisor.run_grpc, self._tasks)

    # Shutdown.

    def leave(self) -> None:
        """Begin to drain, on a signal. The controller moves the replicas, then sends Shutdown."""
        self._state.leave()
        self._supervisor.drain_proxies()
        self._link.send(messages.NodeLeaving())
        if not self._state.has_joined:
            self._state.stop()

    async def _shut_down(self) -> None:
        """Finish the proxies' requests, and then stop any replica that the controller has not."""
        self._state.leave()
        self._claims.close_http_port()
        await self._supervisor.close_proxies()
        await self._stop_replicas()

    async def _stop_replicas(self) -> None:
        """Stop callers before their callees. Each is killed at its graceful_shutdown_timeout_s."""
        while self._replicas:
            replicas = list(self._replicas.values())
            needed = {callee for replica in replicas for callee in replica.callee_full_names}
            unneeded = [one for one in replicas if one.deployment_full_name not in needed]
            stopping = unneeded or replicas  # Two versions may call each other.
            for replica in stopping:
                replica.stop(is_routed=True)
            while any(replica.id in self._replicas for replica in stopping):
                await anyio.sleep(_POLL_S)

    # The node's folder.

    async def _keep_folder(self) -> NoReturn:
        while True:
            for _ in range(_FOLDER_TOUCH_S // _FOLDER_CHECK_S):
                await anyio.sleep(_FOLDER_CHECK_S)
                self._restore_folder()
                await self._environments.remove_unused_files()
            await anyio.to_thread.run_sync(self._claims.folder.touch_files)

    def _restore_folder(self) -> None:
        """Restore the folder if a cleaner has removed files. The lock file is the oldest."""
        if os.path.exists(self._settings.lock_file):
            return
        try:
            self._claims.folder.claim()
        except (OSError, MiniserveError) as error:
            if not self._is_folder_broken:
                self._link.record_event(f"The node's folder cannot be restored: {error}")
            self._is_folder_broken = True
            return
        self._is_folder_broken = False
        self._link.record_event(f"Files were removed from {self._settings.folder}, and restored.")
        self._tasks.start_soon(self._restore_files)

    async def _restore_files(self) -> None:
        for _ in range(2):  # The cleaner may still be at work the first time.
            self._routes.write_all()
            self._supervisor.send_to_controller(messages.RestoreFiles())
            for replica in self._replicas.values():
                replica.restore_files()
            await self._environments.restore_files()
            await anyio.sleep(_FOLDER_CHECK_S)

    # The controller's commands. Each may arrive more than once.

    def _handle_message(self, channel: Channel, message: messages.Message) -> None:
        match message:
            case messages.Welcome():
                self._settings.tracing_config = message.tracing_config
                channel.send(self._usage_watch.full_report())
                self._on_welcome(message)
            case messages.Route():
                self._routes.update(message)
            case messages.RouteChange():
                self._routes.apply(message)
            case messages.Prefixes():
                self._routes.update(message)
                self._supervisor.set_grpc(message.grpc)
            case messages.CallInApp():
                self._tasks.start_soon(self._app_calls.answer, message, channel.send, self._tasks)
            case messages.Directory():
                self._routes.update(message)
                self._environments.keep_only_apps(message.deployments)
            case messages.StartReplica():
                self._start_replica(message)
            case messages.ConfigureReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].configure(message)
            case messages.SetRank() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].set_rank(message)
            case messages.StopReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].stop(message.timeout_s)
            case messages.ResumeReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].resume(message)
            case messages.Build():
                self._restore_folder()
                self._tasks.start_soon(self._builders.answer, message, channel.send)
            case messages.KeepTemplate():
                self._warm_starts.templates.keep(message)
            case messages.ReadLogs():
                self._tasks.start_soon(self._answer_read_logs, channel, message)
            case messages.ReadStacks():
                self._tasks.start_soon(self._answer_read_stacks, channel, message)
            case messages.DrainProxy():
                self._supervisor.drain_proxies()
            case messages.Shutdown():
                self._state.stop()

    def _start_replica(self, command: messages.StartReplica) -> None:
        if command.replica_id in self._replicas or self._state.is_stopping:
            return
        self._restore_folder()
        output = self._logs.for_process(command.replica_id, command.app, command.spec.name)
        replica = ReplicaProcess(
            command, self._settings, self._state, output, self._memory_watch, self._link.send
        )
        self._replicas[command.replica_id] = replica
        self._tasks.start_soon(self._run_replica, replica)

    async def _run_replica(self, replica: ReplicaProcess) -> None:
        await replica.run(self._warm_starts, self._environments)
        del self._replicas[replica.id]

    async def _answer_read_logs(self, channel: Channel, query: messages.ReadLogs) -> None:
        lines = await anyio.to_thread.run_sync(self._logs.read, query)
        channel.send(messages.Answer(ref=query.ref, value=lines))

    async def _answer_read_stacks(self, channel: Channel, query: messages.ReadStacks) -> None:
        text = "It has exited."
        if query.replica_id in self._replicas:
            text = await self._replicas[query.replica_id].read_stacks()
        channel.send(messages.Answer(ref=query.ref, value=text))

    def _find_replica_pids(self) -> dict[str, int]:
        return {name: one.report.pid for name, one in self._replicas.items() if one.report.pid}
