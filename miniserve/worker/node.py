"""A node's start-up, its shutdown, and the controller's commands in between.

The methods of `Worker` from `run` to `_shut_down` are in the order in which they happen.
"""

from collections.abc import Callable

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from miniserve.instance.settings import NodeSettings
from miniserve.wire import messages
from miniserve.wire.channel import Channel
from miniserve.worker.builders import Builders
from miniserve.worker.claims import Listeners
from miniserve.worker.controller_link import ControllerLink
from miniserve.worker.environments import Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.memory import MemoryWatch
from miniserve.worker.replicas import ReplicaProcess
from miniserve.worker.spawner import Spawner
from miniserve.worker.state import NodeState
from miniserve.worker.supervisor import Supervisor
from miniserve.worker.warm.building import WarmStarts

_POLL_S = 0.01


class Worker:
    """Keeps a node's processes running, and carries out the controller's commands."""

    def __init__(
        self,
        settings: NodeSettings,
        spawner: Spawner,
        logs: NodeLogs,
        listeners: Listeners,
        on_ready: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._spawner = spawner
        self._logs = logs
        self._listeners = listeners
        self._on_ready = on_ready
        self._state = NodeState()
        self._replicas: dict[str, ReplicaProcess] = {}
        self._memory_watch = MemoryWatch()
        self._supervisor = Supervisor(settings, self._state, spawner, logs)
        self._link = ControllerLink(settings, self._state, self._replicas, self._handle_message)
        self._environments = Environments(settings, self._link.fetch_blob)
        self._warm_starts = WarmStarts(spawner, self._environments, logs, self._link.send)
        self._builders = Builders(self._warm_starts, self._environments, logs)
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
        self._tasks.start_soon(self._spawner.run)
        self._tasks.start_soon(self._warm_starts.run)
        if self._settings.is_head:
            self._tasks.start_soon(self._supervisor.run_controller, self._listeners.controller)
            self._start_proxies()
        self._tasks.start_soon(self._link.run)
        self._tasks.start_soon(self._link.send_heartbeats)
        self._tasks.start_soon(self._memory_watch.run)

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
                self._close_http_port()
                self._settings.http_options.port = 0
        self._on_ready()

    def _start_proxies(self) -> None:
        for listener in self._listeners.proxies:
            self._tasks.start_soon(self._supervisor.run_proxy, listener)

    # Shutdown.

    def leave(self) -> None:
        """Begin to drain, on a signal. The controller moves the replicas, then sends Shutdown."""
        self._state.is_leaving = True
        self._supervisor.drain_proxies()
        self._link.send(messages.NodeLeaving())
        if not self._state.has_joined:
            self._state.stop()

    async def _shut_down(self) -> None:
        """Stop the replicas, and then the proxies, which carry the replicas' last responses."""
        self._state.is_leaving = True
        for replica in self._replicas.values():
            replica.stop()
        while self._replicas:  # Each is killed at its graceful_shutdown_timeout_s.
            await anyio.sleep(_POLL_S)
        self._close_http_port()
        await self._supervisor.close_proxies()

    def _close_http_port(self) -> None:
        for listener in self._listeners.proxies:
            listener.close()

    # The controller's commands. Each may arrive more than once.

    def _handle_message(self, channel: Channel, message: messages.Message) -> None:
        match message:
            case messages.Welcome():
                self._on_welcome(message)
            case messages.StartReplica():
                self._start_replica(message)
            case messages.ConfigureReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].configure(message)
            case messages.StopReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].stop(message.timeout_s)
            case messages.ResumeReplica() if message.replica_id in self._replicas:
                self._replicas[message.replica_id].resume(message)
            case messages.Build():
                self._tasks.start_soon(self._builders.answer, message, channel.send)
            case messages.KeepTemplate():
                self._warm_starts.templates.keep(message)
            case messages.ReadLogs():
                self._tasks.start_soon(self._answer_read_logs, channel, message)
            case messages.Shutdown():
                self._state.stop()

    def _start_replica(self, command: messages.StartReplica) -> None:
        if command.replica_id in self._replicas or self._state.is_stopping:
            return
        output = self._logs.for_process(command.replica_id, command.app, command.spec.name)
        replica = ReplicaProcess(
            command, self._settings, output, self._memory_watch, self._link.send
        )
        self._replicas[command.replica_id] = replica
        self._tasks.start_soon(self._run_replica, replica)

    async def _run_replica(self, replica: ReplicaProcess) -> None:
        await replica.run(self._warm_starts, self._environments)
        del self._replicas[replica.id]

    async def _answer_read_logs(self, channel: Channel, query: messages.ReadLogs) -> None:
        lines = await anyio.to_thread.run_sync(self._logs.read, query)
        channel.send(messages.Answer(ref=query.ref, value=lines))
