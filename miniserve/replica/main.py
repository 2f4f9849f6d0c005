"""A replica's life, in the order that it happens.

`main` imports the user's code. `Replica.run` then starts the replica, serves until the worker stops
it, and shuts it down. `worker/replicas.py` describes the states that a replica reports on the way.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable
from functools import partial
from typing import Literal, NoReturn

import anyio
from anyio.abc import TaskGroup

from miniserve import _context
from miniserve.app.tracebacks import user_traceback
from miniserve.instance import child, client
from miniserve.instance.settings import NodeSettings
from miniserve.replica import background, ingress, logs, methods, web
from miniserve.replica.configuring import ConfigInForce
from miniserve.replica.lifespan import Lifespan
from miniserve.replica.loading import BoundDeployment, load_deployment
from miniserve.replica.reporting import Reporter
from miniserve.replica.slots import Slots
from miniserve.replica.stuck import StuckWatch
from miniserve.replica.threads import DefaultExecutor
from miniserve.replica.user import UserObject
from miniserve.routing import current
from miniserve.routing.canary import OwnSide
from miniserve.routing.router import Router
from miniserve.wire import event_loop
from miniserve.wire.channel import Channel
from miniserve.wire.frames import HTTP, METHOD, WEBSOCKET
from miniserve.wire.messages import (
    Answer,
    CheckHealth,
    ConfigureReplica,
    Message,
    ReplicaReport,
    ResumeReplica,
    StartReplica,
    StopReplica,
)

_BACKLOG = 1024

log = logging.getLogger("miniserve")


def main(parent: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    command = launch.task
    assert isinstance(command, StartReplica)
    replica_id = _context.ReplicaID(command.replica_id)
    _context.replica = _context.ReplicaContext(command.app, command.spec.name, replica_id)
    logs.configure(command.config.logging_config, include_root=False)

    # The import comes before the loop, since a module may run a loop of its own as it is imported.
    # An error is kept until there is a link to report it on.
    loaded: BoundDeployment | BaseException
    try:
        loaded = load_deployment(command, launch)
    except BaseException as error:
        loaded = error
    event_loop.run(Replica(command, launch.settings).run(parent, loaded))


class Replica:
    """Hosts the user's object, and carries out the worker's commands."""

    def __init__(self, command: StartReplica, settings: NodeSettings) -> None:
        self._id = command.replica_id
        self._own_side = OwnSide(command.app, command.canary_id)
        self._settings = settings
        self._slots = Slots(command.config.max_ongoing_requests, settings.token)
        self._config = ConfigInForce(command, self._slots)
        self._socket_path = settings.replica_socket(os.getpid())
        self._port = 0
        self._lifespan: Lifespan | None = None
        self._drained = anyio.Event()
        self._worker: Channel
        self._reporter: Reporter
        self._user: UserObject
        self._tasks: TaskGroup

    async def run(self, parent: socket.socket, loaded: BoundDeployment | BaseException) -> NoReturn:
        self._worker = await Channel(self._handle_message, child.on_worker_lost).adopt(parent)
        self._reporter = Reporter(self._id, self._worker)
        async with anyio.create_task_group() as self._tasks:
            self._connect_to_instance()
            try:
                if isinstance(loaded, BaseException):
                    raise loaded
                await self._start_up(loaded)
            except BaseException as error:
                self._report("failed", user_traceback(error))
                await self._exit(1)
            self._report("ready")

            await self._drained.wait()

            await self._shut_down()
            await self._exit(0)
        raise AssertionError("the task group ends only with the process")

    # Start-up.

    def _connect_to_instance(self) -> None:
        """Set up what the user's code needs to call handles and the `serve` functions."""
        settings = self._settings
        router = Router(
            settings.controller_address,
            settings.credentials,
            settings.node_id,
            own_side=self._own_side,
        )
        current.use(router)
        self._tasks.start_soon(router.run)
        client.own = client.Client.of_node(settings)

    async def _start_up(self, bound: BoundDeployment) -> None:
        _context.announce_models = self._slots.announce_models
        self._slots.on_error = self._reporter.send_handler_error
        executor = DefaultExecutor()
        asyncio.get_running_loop().set_default_executor(executor)

        ingress.allow_awaiting_super(bound.func_or_class)
        self._user = UserObject(bound.func_or_class)
        await self._user.construct(bound.args, bound.kwargs)
        self._config.apply_options()
        await self._install_handlers()
        if self._config.options.user_config is not None:
            await self._user.call_hook("reconfigure", self._config.options.user_config)
        await self._user.call_hook("check_health")

        self._reporter.announce_first_call(self._slots.handlers)
        await self._listen()
        watch = StuckWatch(self._slots, executor, self._config, self._reporter.send_blockage)
        self._tasks.start_soon(watch.run)
        self._reporter.start_sending_metrics()

    async def _install_handlers(self) -> None:
        """Choose what answers each kind of call. If that is an ASGI app, start its lifespan."""
        handlers = self._slots.handlers
        handlers[METHOD] = partial(methods.answer, self._user)
        background.run_tasks_of_cut_responses()
        app = await ingress.asgi_app_of(self._user.instance)
        if app is None:
            handlers[HTTP] = web.PlainHandler(self._user).answer
            handlers[WEBSOCKET] = web.refuse_websocket
            return
        self._lifespan = Lifespan(app, self._tasks)
        await self._lifespan.start_up()
        handlers[HTTP] = partial(web.answer_with_app, app, self._lifespan.state)
        handlers[WEBSOCKET] = partial(web.answer_websocket, app, self._lifespan.state)

    async def _listen(self) -> None:
        """Accept routers' links: on a Unix socket from this node, and on TCP from other nodes."""
        loop = asyncio.get_running_loop()
        # The reference is kept because uvloop closes a Unix server that nothing refers to.
        self._unix_server = await loop.create_unix_server(
            self._slots.accept, self._socket_path, backlog=_BACKLOG
        )
        host = self._settings.admin_host
        family = socket.getaddrinfo(host, 0)[0][0]
        listener = socket.create_server((host, 0), family=family)
        self._port = listener.getsockname()[1]
        tls = self._settings.credentials.server_tls
        await loop.create_server(self._slots.accept, sock=listener, ssl=tls)

    # Serving.

    def _handle_message(self, channel: Channel, message: Message) -> None:
        match message:
            case CheckHealth():
                self._tasks.start_soon(self._check_health, message)
            case ConfigureReplica():
                self._tasks.start_soon(self._configure, message)
            case StopReplica():
                self._begin_draining()
            case ResumeReplica():
                self._resume()

    async def _check_health(self, question: CheckHealth) -> None:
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
        try:
            await self._config.update(command, self._user)
        except BaseException as error:
            self._report("configured", user_traceback(error))
        else:
            self._report("configured")

    def _report(self, state: Literal["ready", "configured", "failed"], error: str = "") -> None:
        report = ReplicaReport(
            replica_id=self._id,
            state=state,
            error=error,
            socket=self._socket_path,
            port=self._port,
            config_id=self._config.id,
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
        await self._slots.close()
        if self._lifespan:
            await _log_errors(self._lifespan.shut_down())
        await _log_errors(self._user.call_hook("__del__"))

    async def _exit(self, code: int) -> NoReturn:
        self._reporter.send_metrics()
        await self._reporter.flush()
        child.exit_now(code)


async def _log_errors(clean_up: Awaitable[None]) -> None:
    """Log an error from the user's clean-up, so that the shutdown goes on."""
    try:
        await clean_up
    except BaseException as error:
        log.error("Shutting down raised:\n%s", user_traceback(error))
