"""The worker proper: it keeps its node's processes running, and does as the controller says."""

import logging
import os
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from miniserve.exceptions import MiniserveError
from miniserve.instance.child import Launch
from miniserve.instance.settings import NodeSettings
from miniserve.policy.rollout import retry_delay
from miniserve.spec import full_name
from miniserve.wire import messages
from miniserve.wire.auth import LinkRefusedError
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Answer, Build, DrainProxy, Message, ReadLogs
from miniserve.wire.reconnect import stay_connected
from miniserve.worker.environments import Environments
from miniserve.worker.logs.store import Logs
from miniserve.worker.replicas import ReplicaProcess
from miniserve.worker.spawner import Child, Spawner

HEARTBEAT_S = 0.5
BUILD_TIMEOUT_S = 600
_JOIN_TIMEOUT_S = 60
# Restarts that follow each other within _STEADY_S back off, and after this many the node ends.
_RESTART_BUDGET = 20
_STEADY_S = 2

log = logging.getLogger("miniserve")


class Worker:
    def __init__(
        self,
        settings: NodeSettings,
        spawner: Spawner,
        logs: Logs,
        http_sockets: Sequence[socket.socket],
        controller_sockets: Sequence[socket.socket],
    ) -> None:
        self._settings = settings
        self._spawner = spawner
        self._logs = logs
        self._http_sockets = http_sockets
        self._controller_sockets = controller_sockets
        self._environments = Environments(Path(settings.folder), Path(settings.home), self._fetch)
        self._incarnation = uuid.uuid4().hex
        self._replicas: dict[str, ReplicaProcess] = {}
        self._proxies: set[Child] = set()
        self._controller: Channel | None = None
        self._has_joined = self._is_leaving = False
        self._released = anyio.Event()
        self._failure: MiniserveError | None = None
        self._on_joined: Callable[[], None]
        self._tasks: TaskGroup

    async def run(self, on_joined: Callable[[], None]) -> None:
        """Until the node has drained. Raises MiniserveError if it cannot go on."""
        self._on_joined = on_joined
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._spawner.run)
            if self._controller_sockets:
                self._tasks.start_soon(self._keep_running, "controller", self._controller_sockets)
                self._start_proxies()
            self._tasks.start_soon(self._stay_connected)
            self._tasks.start_soon(self._beat)
            await self._released.wait()
            await self._drain()
            self._tasks.cancel_scope.cancel()
        if self._failure:
            raise self._failure

    def leave(self) -> None:
        """The controller moves or stops the replicas, and then sends Shutdown."""
        self._is_leaving = True
        for proxy in self._proxies:
            proxy.channel.send(DrainProxy())
        self._tell(messages.NodeLeaving())
        if not self._has_joined:
            self._released.set()

    async def _drain(self) -> None:
        self._is_leaving = True
        for replica in self._replicas.values():
            replica.stop()
        while self._replicas:
            await anyio.sleep(0.01)
        for sock in self._http_sockets:
            sock.close()
        with anyio.move_on_after(10):
            while self._proxies:
                for proxy in self._proxies:
                    proxy.channel.send(DrainProxy(close=True))
                await anyio.sleep(0.02)

    def _fail(self, reason: str) -> None:
        self._failure = MiniserveError(reason)
        self._released.set()

    def _start_proxies(self) -> None:
        for sock in self._http_sockets:
            self._tasks.start_soon(self._keep_running, "proxy", [sock])

    async def _keep_running(self, role: str, sockets: Sequence[socket.socket]) -> None:
        failures = 0
        while not self._released.is_set():
            began, output = time.monotonic(), self._logs.of(role)
            entry, launch = f"miniserve.{role}.main:main", Launch(settings=self._settings)
            try:
                child = await self._spawner.spawn(entry, launch, output, sockets=sockets)
            except OSError as error:
                cause = f"could not start: {error}"
            else:
                if role == "proxy":
                    self._proxies.add(child)
                    if self._is_leaving:
                        child.channel.send(DrainProxy())
                await child.wait()
                self._proxies.discard(child)
                cause = child.ending
            failures = failures + 1 if time.monotonic() - began < _STEADY_S else 1
            if role == "controller" and not self._has_joined:
                self._fail("\n".join([f"the controller {cause}.", *output.tail]))
            elif failures > _RESTART_BUDGET:
                verdict = f"the {role} failed {failures} times in a row. Last, it {cause}."
                self._fail("\n".join([verdict, *output.tail]))
            elif not self._released.is_set():
                log.warning("The %s %s. It is being restarted.", role, cause)
                await anyio.sleep(min(retry_delay(failures), 1))

    # The link to the controller.

    async def _stay_connected(self) -> None:
        await stay_connected(
            self._connect, self._report_to, self._on_connect_failure, self._released.is_set
        )

    async def _connect(self) -> Channel:
        settings = self._settings
        return await Channel(self._obey).connect(settings.controller_address, settings.credentials)

    def _on_connect_failure(self, error: Exception, outage_s: float) -> None:
        join = self._settings.join
        is_final = isinstance(error, LinkRefusedError) or outage_s > _JOIN_TIMEOUT_S
        if join and not self._has_joined and is_final:
            self._fail(f"cannot join {join[0]}:{join[1]}: {error!s}")
        elif self._is_leaving and outage_s > 3:
            self._released.set()

    async def _report_to(self, channel: Channel) -> None:
        settings = self._settings
        if settings.join and not settings.admin_host:
            # Replicas listen on the address by which this node reaches the head.
            settings.admin_host = channel.link.transport.get_extra_info("sockname")[0]
        is_wildcard = settings.admin_host in ("0.0.0.0", "::")
        self._controller = channel
        hello = messages.NodeHello(
            node_id=settings.node_id,
            incarnation=self._incarnation,
            node_type=settings.node_type,
            resources=settings.resources,
            host=settings.advertise_host or ("" if is_wildcard else settings.admin_host),
            pid=os.getpid(),
            http_port=settings.http_options.port,
            is_leaving=self._is_leaving,
            replicas=[replica.report for replica in self._replicas.values()],
        )
        channel.send(hello)
        for metrics in filter(None, (replica.metrics for replica in self._replicas.values())):
            channel.send(metrics)
        await channel.closed.wait()
        self._controller = None

    async def _beat(self) -> None:
        was_busy = False
        while True:
            await anyio.sleep(HEARTBEAT_S)
            cpu: defaultdict[str, float] = defaultdict(float)
            for replica in self._replicas.values():
                if cores := replica.cores_used():
                    cpu[full_name(replica.start.app, replica.start.spec.name)] += cores
            # The head is alive while its link is, so when idle it lets the controller sleep.
            if cpu or was_busy or self._settings.join:
                self._tell(messages.Heartbeat(cpu=cpu))
            was_busy = bool(cpu)

    def _tell(self, message: Message) -> None:
        # What is lost while the controller is away, the next hello makes up for.
        if self._controller:
            self._controller.send(message)

    async def _fetch(self, digest: str) -> bytes:
        if self._controller is None:
            raise MiniserveError("the controller is away, so the code cannot be fetched.")
        data: bytes = await self._controller.ask(messages.FetchBlob(digest=digest), 300)
        return data

    def _obey(self, channel: Channel, command: Message) -> None:
        match command:
            case messages.Welcome():
                self._welcomed(command)
            case messages.StartReplica() if command.replica_id not in self._replicas:
                output = self._logs.of(command.replica_id, command.app, command.spec.name)
                replica = ReplicaProcess(command, output, self._tell)
                if not self._released.is_set():
                    self._replicas[command.replica_id] = replica
                    self._tasks.start_soon(self._host, replica)
            case messages.StopReplica() if command.replica_id in self._replicas:
                self._replicas[command.replica_id].stop(command.timeout_s)
            case messages.ConfigureReplica() | messages.ResumeReplica():
                if command.replica_id in self._replicas:
                    self._replicas[command.replica_id].obey(command)
            case Build():
                self._tasks.start_soon(self._build, channel, command)
            case ReadLogs():
                self._tasks.start_soon(self._read_logs, channel, command)
            case messages.Shutdown():
                self._released.set()

    def _welcomed(self, welcome: messages.Welcome) -> None:
        if welcome.refusal:
            self._fail(f"the head refused this node: {welcome.refusal}")
        elif not self._has_joined:
            self._has_joined = True
            if self._settings.join and welcome.has_proxy:
                self._start_proxies()
            elif self._settings.join:
                for sock in self._http_sockets:
                    sock.close()
                self._settings.http_options.port = 0
            self._on_joined()

    async def _host(self, replica: ReplicaProcess) -> None:
        await replica.run(self._spawner, self._environments, self._settings)
        del self._replicas[replica.start.replica_id]

    async def _read_logs(self, channel: Channel, wanted: ReadLogs) -> None:
        lines = await anyio.to_thread.run_sync(self._logs.read, wanted)
        channel.send(Answer(ref=wanted.ref, value=lines))

    async def _build(self, channel: Channel, build: Build) -> None:
        try:
            answer = await self._run_builder(build)
        except Exception as error:  # One application's trouble must not end the node.
            answer = Answer(ref=0, error=str(error) or repr(error))
        self._environments.release(id(build))
        channel.send(answer.model_copy(update={"ref": build.ref}))

    async def _run_builder(self, build: Build) -> Answer:
        found = await self._environments.prepare(id(build), build.source, None)
        heard: list[Message] = []
        child = await self._spawner.spawn(
            "miniserve.app.builder:main",
            Launch(settings=self._settings, task=build, archive=found.archive),
            self._logs.of("builder", build.app),
            lambda channel, message: heard.append(message),
            env=build.source.env_vars,
            python=found.python,
        )
        with anyio.move_on_after(BUILD_TIMEOUT_S) as deadline:
            await child.wait()
        child.kill()
        await child.wait()
        if heard and isinstance(heard[0], Answer):
            return heard[0]
        ending = f"took over {BUILD_TIMEOUT_S} s" if deadline.cancelled_caught else child.ending
        cause = f"the process that imports {build.source.import_path} {ending}."
        raise MiniserveError("\n".join([cause, *child.output.tail]))
