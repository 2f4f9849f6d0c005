"""A replica's life, in the order that it happens."""

import asyncio
import logging
import os
import socket
from functools import partial
from typing import Any, NoReturn

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup

from miniserve import _context, metrics
from miniserve.app.tracebacks import user_traceback
from miniserve.instance import child, client
from miniserve.instance.child import Launch
from miniserve.replica import logs, methods, web
from miniserve.replica.configuring import _id_to_report, _user_config_json
from miniserve.replica.ingress import asgi_app_of
from miniserve.replica.lifespan import Lifespan
from miniserve.replica.loading import Recipe, _import
from miniserve.replica.slots import Slots
from miniserve.replica.threads import LoopThreads
from miniserve.replica.user import UserObject
from miniserve.routing import current
from miniserve.routing.router import Router
from miniserve.spec import ReplicaConfig
from miniserve.wire.channel import Channel
from miniserve.wire.event_loop import run
from miniserve.wire.frames import HTTP, METHOD, WEBSOCKET
from miniserve.wire.messages import (
    FAILED_CONFIG,
    Answer,
    CheckHealth,
    ConfigureReplica,
    HandlerError,
    Message,
    ReplicaMetrics,
    ReplicaReport,
    ResumeReplica,
    StartReplica,
    StopReplica,
)

_METRICS_S = 1
_ERRORS_PER_SECOND = 5
"""Reported to the controller. The log has them all."""


log = logging.getLogger("miniserve")


def main(parent: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    task = launch.task
    assert isinstance(task, StartReplica)
    identity = _context.ReplicaID(task.replica_id)
    _context.replica = _context.ReplicaContext(task.app, task.spec.name, identity)
    logs.configure(task.config.logging_config, root_too=False)
    # Before the loop starts, since a module may run one of its own as it is imported.
    recipe: Recipe | BaseException
    try:
        recipe = _import(launch, task)
    except BaseException as error:
        recipe = error
    run(Replica(launch, task).live(parent, recipe))


class Replica:
    def __init__(self, launch: Launch, task: StartReplica) -> None:
        self._settings = launch.settings
        self._id = task.replica_id
        self._config = task.config
        self._config_id = _id_to_report(task)
        self._applied_user_config: str | None = _user_config_json(task.config)
        """None after `reconfigure` has raised, so that the next one runs whatever its value."""
        self._socket = f"{launch.settings.folder}/{os.getpid()}"
        self._port = 0
        self._slots = Slots(task.config.max_ongoing_requests, launch.settings.token)
        self._lifespan: Lifespan | None = None
        self._configuring = anyio.Lock()
        self._drained = anyio.Event()
        self._errors_second = self._errors_sent = 0
        self._worker: Channel
        self._user: UserObject
        self._tasks: TaskGroup

    async def live(self, parent: socket.socket, recipe: Recipe | BaseException) -> NoReturn:
        self._worker = await Channel(self._obey, child.on_worker_lost).adopt(parent)
        settings = self._settings
        router = Router(settings.controller_address, settings.credentials, settings.node_id)
        current.use(router)
        head = settings.join or (settings.admin_host, settings.admin_port)
        tls_ca = settings.tls_ca or settings.tls_cert
        client.own = client.Client(*head, settings.token, tls_ca, uses_tls=bool(tls_ca))
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(router.run)
            try:
                if isinstance(recipe, BaseException):
                    raise recipe
                await self._start(*recipe)
            except BaseException as error:
                self._report("failed", user_traceback(error))
                await self._exit(1)
            self._report("ready")
            await self._drained.wait()
            await self._slots.close()
            await self._destroy()
            await self._exit(0)
        raise AssertionError("the task group ends only with the process")

    async def _start(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _context.announce_models = self._slots.announce_models
        loop = asyncio.get_running_loop()
        loop.set_default_executor(LoopThreads(thread_name_prefix="asyncio"))
        self._slots.on_error = self._report_error
        self._user = UserObject(target)
        await self._user.construct(args, kwargs)
        self._apply(self._config)

        handlers = self._slots.handlers
        handlers[METHOD] = partial(methods.answer, self._user)
        if app := asgi_app_of(self._user.instance):
            web.answer_overloads(app)
            self._lifespan = Lifespan(app, self._tasks)
            await self._lifespan.announce("startup")
            handlers[HTTP] = partial(web.answer_with_app, app, self._lifespan.state)
            handlers[WEBSOCKET] = handlers[HTTP]
        else:
            handlers[HTTP] = web.PlainHandler(self._user).answer
            handlers[WEBSOCKET] = web.refuse_websocket
        if self._config.user_config is not None:
            await self._user.hook("reconfigure", self._config.user_config)
        await self._user.hook("check_health")

        accept = self._slots.accept
        # Kept, since uvloop closes a Unix server that nothing refers to.
        self._server = await loop.create_unix_server(accept, self._socket, backlog=1024)
        host = self._settings.admin_host
        listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        self._port = listener.getsockname()[1]
        await loop.create_server(accept, sock=listener, ssl=self._settings.credentials.server_tls)
        send_soon = partial(loop.call_later, _METRICS_S, self._send_metrics)
        _context.announce_metrics = partial(loop.call_soon_threadsafe, send_soon)
        self._send_metrics()

    async def _destroy(self) -> None:
        steps = [partial(self._lifespan.announce, "shutdown")] if self._lifespan else []
        for step in [*steps, partial(self._user.hook, "__del__")]:
            try:
                await step()
            except BaseException as error:
                log.error("Shutting down raised:\n%s", user_traceback(error))

    async def _exit(self, code: int) -> NoReturn:
        self._send_metrics()
        self._worker.link.flush()
        await anyio.sleep(0)
        while self._worker.link.transport.get_write_buffer_size():
            await anyio.sleep(0.005)
        child.exit_now(code)

    def _obey(self, channel: Channel, message: Message) -> None:
        if isinstance(message, CheckHealth):
            self._tasks.start_soon(self._check_health, message.ref)
        elif isinstance(message, ConfigureReplica):
            self._tasks.start_soon(self._configure, message)
        elif isinstance(message, StopReplica):
            self._slots.on_idle = self._end_work
            if not self._slots.running:
                self._end_work()
        elif isinstance(message, ResumeReplica) and not self._slots.is_closed:
            self._slots.on_idle = None
            self._report("ready")

    def _end_work(self) -> None:
        self._slots.stop_accepting()
        self._drained.set()

    async def _check_health(self, ref: int) -> None:
        # A check in a thread cannot be cancelled, so the deadline is kept from outside it.
        answer = partial(Answer, ref=ref)
        timeout_s = self._config.health_check_timeout_s
        too_slow = answer(error=f"check_health took over {timeout_s:g} s")
        timer = asyncio.get_running_loop().call_later(timeout_s, self._worker.send, too_slow)
        try:
            await self._user.hook("check_health")
            self._worker.send(answer())
        except BaseException as error:
            self._worker.send(answer(error=user_traceback(error)))
        timer.cancel()

    async def _configure(self, command: ConfigureReplica) -> None:
        config = command.config
        # Both are read first, since `reconfigure` may mutate its argument.
        config_id = _id_to_report(command)
        user_config = _user_config_json(config)
        async with self._configuring:
            try:
                if user_config != self._applied_user_config:
                    await self._user.hook("reconfigure", config.user_config)
            except BaseException as error:
                self._config_id = FAILED_CONFIG
                self._applied_user_config = None
                self._report("configured", user_traceback(error))
            else:
                self._config_id = config_id
                self._applied_user_config = user_config
                self._apply(config)
                self._report("configured")

    def _apply(self, config: ReplicaConfig) -> None:
        self._config = config
        self._slots.set_limit(config.max_ongoing_requests)
        threads = anyio.to_thread.current_default_thread_limiter()
        threads.total_tokens = max(threads.total_tokens, config.max_ongoing_requests)
        logs.configure(config.logging_config, root_too=True)

    def _report(self, state: Any, error: str = "") -> None:
        where: Any = {"socket": self._socket, "port": self._port, "config_id": self._config_id}
        self._worker.send(ReplicaReport(replica_id=self._id, state=state, error=error, **where))

    def _report_error(self, request_id: str, traceback: str) -> None:
        if (second := int(anyio.current_time())) != self._errors_second:
            self._errors_second, self._errors_sent = second, 0
        self._errors_sent += 1
        if self._errors_sent <= _ERRORS_PER_SECOND:
            text = traceback[-8000:].encode(errors="replace").decode()
            self._worker.send(
                HandlerError(replica_id=self._id, request_id=request_id[:200], traceback=text)
            )

    def _send_metrics(self) -> None:
        if families := metrics.snapshot():
            self._worker.send(ReplicaMetrics(replica_id=self._id, families=families))
