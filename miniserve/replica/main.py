"""A replica's life, in the order that it happens.

`main` imports the user's code. `Replica.run` then starts the replica, serves until the worker stops
it, and shuts it down. `exiting.py` ends the process. `worker/replicas.py` describes the states that
a replica reports on the way.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from typing import Literal, NoReturn

import anyio
from anyio.abc import TaskGroup

from miniserve import _context, tracing
from miniserve.app import graph
from miniserve.app.tracebacks import user_traceback
from miniserve.instance import child, client, termination
from miniserve.instance.settings import NodeSettings
from miniserve.replica import background, exiting, ingress, logs, methods, web
from miniserve.replica.batch_reports import BatchReporter
from miniserve.replica.configuring import ConfigInForce, set_rank
from miniserve.replica.exchange import Exchange
from miniserve.replica.interruption import Interruption
from miniserve.replica.lifespan import Lifespan
from miniserve.replica.loading import Loader
from miniserve.replica.reporting import Reporter
from miniserve.replica.slots import Slots
from miniserve.replica.stack_server import StackServer
from miniserve.replica.stuck import StuckWatch
from miniserve.replica.threads import DefaultExecutor
from miniserve.replica.user import UserObject
from miniserve.routing import current, route_cache
from miniserve.routing.canary import OwnSide
from miniserve.routing.router import Router
from miniserve.wire import event_loop
from miniserve.wire.channel import Channel
from miniserve.wire.frames import GRPC, HTTP, METHOD, WEBSOCKET
from miniserve.wire.messages import (
    FAILED_CLEAN_UP_S,
    Answer,
    CheckHealth,
    ConfigureReplica,
    Message,
    ReplicaReport,
    RestoreFiles,
    ResumeReplica,
    SetRank,
    StartReplica,
    StartReport,
    StopReplica,
)
from miniserve.wire.sockets import listen_on

_BACKLOG = 1024

log = logging.getLogger("miniserve")


def main(parent: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    set_up_process(launch)
    serve(parent, launch, Loader(parent, launch))


def set_up_process(launch: child.Launch) -> None:
    """Do what must come before any of the user's code."""
    assert isinstance(launch.task, StartReplica)
    set_context(launch.task)
    find_instance(launch.settings)
    logs.configure_for_start_up(launch.task.config.logging_config)
    exiting.register_last_steps()


def find_instance(settings: NodeSettings) -> None:
    """Let the `serve` functions find the instance, whose head may be another machine."""
    client.own = client.Client.of_node(settings)
    route_cache.of_node = route_cache.RouteCache(settings.routes_folder)


def set_context(command: StartReplica) -> None:
    replica_id = _context.ReplicaID(command.replica_id)
    _context.start_deadline = monotonic() + command.spec.config.progress_deadline_s
    _context.replica = _context.ReplicaContext(command.app, command.spec.name, replica_id)
    set_rank(command.rank)


def serve(parent: socket.socket, launch: child.Launch, loader: Loader) -> NoReturn:
    # The replica is made in another function, so that no frame holds its objects at the exit.
    code, deadline = _load_and_run(parent, launch, loader)
    exiting.exit_process(code, deadline)


def _load_and_run(parent: socket.socket, launch: child.Launch, loader: Loader) -> tuple[int, float]:
    """Return the exit code, and the time by which the process must have ended."""
    assert isinstance(launch.task, StartReplica)
    interruption = Interruption()
    stack_server = StackServer(launch.settings)
    stack_server.open()
    # The import comes before the loop, since a module may run a loop of its own as it is imported.
    # An error is kept until there is a link to report it on.
    loaded: Loader | BaseException = loader
    try:
        with interruption.allowed():
            loader.load()
    except BaseException as error:
        loaded = error
    replica = Replica(launch.task, launch.settings, interruption, stack_server)
    code = event_loop.run_without_waiting(replica.run(parent, loaded))
    return code, replica.deadline


def own_side_of(command: StartReplica) -> OwnSide:
    return OwnSide(command.app, command.canary_id)


def connect_to_instance(settings: NodeSettings, own_side: OwnSide, tasks: TaskGroup) -> None:
    """Start the router that the user's handles use."""
    router = Router(
        settings.controller_address,
        settings.credentials,
        settings.node_id,
        own_side=own_side,
        cache=route_cache.of_node,
    )
    current.use(router)
    tasks.start_soon(router.run)


class Replica:
    """Hosts the user's object, and carries out the worker's commands."""

    def __init__(
        self,
        command: StartReplica,
        settings: NodeSettings,
        interruption: Interruption,
        stack_server: StackServer,
    ) -> None:
        self.deadline = monotonic()
        """When the worker kills the process. Set once the replica is stopping."""
        self._interruption = interruption
        self._stack_server = stack_server
        self._tracer: tracing.ProcessTracer | None = None
        self._stop_timeout_s = command.spec.config.graceful_shutdown_timeout_s
        self._is_shutting_down = False
        self._has_ended = False
        self._id = command.replica_id
        self._own_side = own_side_of(command)
        self._settings = settings
        self._slots = Slots(command.config.max_ongoing_requests, settings.token)
        self._config = ConfigInForce(command, self._slots)
        self._socket_path = settings.replica_socket(os.getpid())
        self._unix_servers: list[asyncio.Server] = []
        """Kept, because uvloop closes a Unix server that nothing refers to."""
        self._port = 0
        self._docs_path: str | None = None
        self._start = StartReport()
        # A class that was written before the hook existed may have a method of that name.
        self._calls_after_fork = "warm_start" in command.spec.config.model_fields_set
        self._user: UserObject | None = None
        self._lifespan: Lifespan | None = None
        self._drained = anyio.Event()
        self._worker: Channel
        self._reporter: Reporter
        self._tasks: TaskGroup

    async def run(self, parent: socket.socket, loaded: Loader | BaseException) -> int:
        """Return the exit code."""
        self._stack_server.loop = asyncio.get_running_loop()
        self._worker = await Channel(self._handle_message, self._on_worker_lost).adopt(parent)
        self._reporter = Reporter(self._id, self._worker)
        async with anyio.create_task_group() as self._tasks:
            connect_to_instance(self._settings, self._own_side, self._tasks)
            is_ready = await self._try_to_start(loaded)
            if is_ready:
                await self._drained.wait()
            await self._shut_down()
            self._tasks.cancel_scope.cancel()
        await exiting.cancel_other_tasks(self.deadline)
        self._reporter.send_metrics()
        await self._reporter.flush()
        if self._tracer is not None:
            self._tracer.flush()
        self._has_ended = True
        return 0 if is_ready else 1

    # Start-up.

    async def _try_to_start(self, loaded: Loader | BaseException) -> bool:
        """Report how the start has ended, and return True if the replica is ready."""
        try:
            if isinstance(loaded, BaseException):
                raise loaded
            with self._interruption.allowed(asyncio.current_task()):
                await self._start_up(loaded)
        except BaseException as error:
            if self._interruption.is_requested:
                self.deadline = monotonic() + self._stop_timeout_s
                self._report("stopping")
            else:
                self.deadline = monotonic() + FAILED_CLEAN_UP_S
                self._report("failed", user_traceback(error))
            return False
        self._interruption.close()
        termination.report_sigterm_to(self._worker)
        self._report("ready")
        return True

    async def _start_up(self, loader: Loader) -> None:
        _context.announce_models = self._slots.announce_models
        self._slots.on_error = self._reporter.errors.record
        executor = DefaultExecutor()
        asyncio.get_running_loop().set_default_executor(executor)

        user = loader.new_user_object()
        self._user = user
        await loader.construct(user)
        self._start.constructor_s = loader.constructor_s
        if self._calls_after_fork:
            await user.call_on_loop("after_fork")
        self._config.apply_options()
        await self._install_handlers(user)
        # After the user's code, which may set up OpenTelemetry in its own way.
        self._tracer = tracing.start(self._settings, self._id)
        if self._tracer is not None:
            self._tracer.wrap_handlers(self._slots.handlers)
        if self._config.options.user_config is not None or user.takes_rank:
            await user.reconfigure(self._config.options.user_config)
        await user.call_hook("check_health")

        self._reporter.announce_first_call(self._slots.handlers)
        await self._listen()
        watch = StuckWatch(self._slots, executor, self._config, self._reporter.send_blockage)
        self._tasks.start_soon(watch.run)
        self._reporter.start_sending_metrics()
        if hasattr(type(user.instance), "record_autoscaling_stats"):
            self._tasks.start_soon(
                self._reporter.send_stats, user.method("record_autoscaling_stats")
            )
        # Only now, so that a batch which warms up the model is not taken as typical.
        _context.announce_batch = BatchReporter(self._id, self._worker).record

    async def _install_handlers(self, user: UserObject) -> None:
        """Choose what answers each kind of call. If that is an ASGI app, start its lifespan."""
        handlers = self._slots.handlers
        handlers[METHOD] = partial(methods.answer, user)
        handlers[GRPC] = partial(_answer_grpc, user)
        background.run_tasks_of_cut_responses()
        app = await ingress.asgi_app_of(user.instance)
        if app is None:
            handlers[HTTP] = web.PlainHandler(user).answer
            handlers[WEBSOCKET] = web.refuse_websocket
            return
        self._docs_path = graph.docs_path_of(app)
        lifespan = Lifespan(app, self._tasks)
        await lifespan.start_up()
        self._lifespan = lifespan
        handlers[HTTP] = partial(web.answer_with_app, app, lifespan.state)
        handlers[WEBSOCKET] = partial(web.answer_websocket, app, lifespan.state)

    async def _listen(self) -> None:
        """Accept routers' links: on a Unix socket from this node, and on TCP from other nodes."""
        await self._listen_on_node()
        listener = listen_on(self._settings.admin_host, 0, _BACKLOG)
        self._port = listener.getsockname()[1]
        tls = self._settings.credentials.server_tls
        await asyncio.get_running_loop().create_server(self._slots.accept, sock=listener, ssl=tls)

    async def _listen_on_node(self) -> None:
        server = await asyncio.get_running_loop().create_unix_server(
            self._slots.accept, self._socket_path, backlog=_BACKLOG
        )
        self._unix_servers.append(server)

    async def _restore_socket(self) -> None:
        if self._unix_servers and not os.path.exists(self._socket_path):
            await _log_errors("Restoring the socket", self._listen_on_node())

    # Serving.

    def _handle_message(self, channel: Channel, message: Message) -> None:
        if self._is_shutting_down:
            return
        match message:
            case CheckHealth():
                self._tasks.start_soon(self._check_health, message)
            case ConfigureReplica():
                self._tasks.start_soon(self._configure, message)
            case SetRank() if self._user is not None:
                update = self._config.update_rank(message.rank, self._user)
                self._tasks.start_soon(_log_errors, "reconfigure", update)
            case StopReplica():
                self._stop_timeout_s = message.timeout_s
                self.deadline = monotonic() + message.timeout_s
                self._interruption.on_stop_message()
                if message.is_routed:
                    self._slots.set_limit(0)  # Or it might never be without a call.
                self._begin_draining()
            case ResumeReplica():
                self._resume()
            case RestoreFiles():
                self._stack_server.open()
                self._tasks.start_soon(self._restore_socket)

    async def _check_health(self, question: CheckHealth) -> None:
        assert self._user is not None
        # A check that runs in a thread cannot be cancelled, so a timer answers at the deadline.
        # The worker takes the first answer and ignores the other.
        timeout_s = self._config.options.health_check_timeout_s
        too_slow = Answer(ref=question.ref, error=f"check_health took over {timeout_s:g} s")
        timer = asyncio.get_running_loop().call_later(timeout_s, self._worker.send, too_slow)
        try:
            await self._user.call_hook("check_health")
        except BaseException as error:
            self._worker.send(Answer(ref=question.ref, error=user_traceback(error)))
        else:
            self._worker.send(Answer(ref=question.ref))
        timer.cancel()

    async def _configure(self, command: ConfigureReplica) -> None:
        assert self._user is not None
        try:
            await self._config.update(command, self._user)
        except BaseException as error:
            self._report("configured", user_traceback(error))
        else:
            self._report("configured")

    def _report(
        self, state: Literal["ready", "configured", "failed", "stopping"], error: str = ""
    ) -> None:
        report = ReplicaReport(
            replica_id=self._id,
            state=state,
            error=error,
            socket=self._socket_path,
            port=self._port,
            config_id=self._config.id,
            docs_path=self._docs_path,
            start=self._start,
        )
        self._worker.send(report)

    # Shutdown.

    def _begin_draining(self) -> None:
        """Go on serving until no call is running. The worker enforces the time limit."""
        self._slots.on_idle = self._on_drained
        if not self._slots.running:
            self._on_drained()

    def _resume(self) -> None:
        """Take back a stop, unless the replica has already drained."""
        if not self._slots.is_closed:
            self._slots.on_idle = None
            self._report("ready")

    def _on_drained(self) -> None:
        # Synchronous, so that no call can begin between the last one's end and the shutdown.
        self._slots.stop_accepting()
        self._drained.set()

    async def _shut_down(self) -> None:
        self._is_shutting_down = True
        await self._slots.close()
        if self._lifespan:
            await _log_errors("Shutting down", self._lifespan.shut_down())
        if self._user:
            await _log_errors("Shutting down", self._user.destroy())

    def _on_worker_lost(self, channel: Channel) -> None:
        if not self._has_ended:  # Otherwise the link closes with the loop.
            child.on_worker_lost(channel)


async def _answer_grpc(user: UserObject, exchange: Exchange) -> object:
    from miniserve.replica import grpc_calls

    return await grpc_calls.answer(user, exchange)


async def _log_errors(activity: str, work: Awaitable[None]) -> None:
    """Log an error, such as one from the user's clean-up, so that the replica goes on."""
    try:
        await work
    except BaseException as error:
        log.error("%s raised:\n%s", activity, user_traceback(error))
