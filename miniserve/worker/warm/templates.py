"""The templates of a node. Each is a child of the worker, with a socket on which it takes requests.

A template is *in use* while a process that was forked from it runs, or one waits for it. The
templates from which it was itself forked are then in use too, and so is that of the application's
builder, so that the next deploy is quick. `policy/warm.py` decides when an unused one is dropped.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Callable, Iterator
from typing import NoReturn

import anyio
import anyio.to_thread

from miniserve.policy import warm
from miniserve.wire.messages import (
    KeepTemplate,
    LibraryImport,
    Message,
    TemplateInfo,
    TemplateReady,
    TemplateRefused,
    TemplatesReport,
    WarmStart,
)
from miniserve.worker import fork_protocol, machine, memory
from miniserve.worker.fork_protocol import Forked, ForkFailed, ForkRequest
from miniserve.worker.spawner import Child
from miniserve.worker.warm.plans import BUILDER

_FORK_TIMEOUT_S = 10
_CHECK_INTERVAL_S = 0.5
_MEASURE_INTERVAL_S = 5
# A smaller change of a template's size is not reported, so that the controller can sleep.
_REPORTED_SIZE_CHANGE = 0.05
_READ_BYTES = 2**16

log = logging.getLogger("miniserve")


class TemplateGoneError(Exception):
    """The template can make no more forks."""


class Template:
    """One template, from the request for it until its process has ended."""

    _numbers = itertools.count(1)

    def __init__(self, kind: WarmStart, app: str, setup_key: str) -> None:
        self.info = TemplateInfo(id=f"template-{next(self._numbers)}", kind=kind, app=app)
        self.setup_key = setup_key
        """Equal for processes that begin with the same Python, variables and libraries."""
        self.steps: list[LibraryImport] = []
        self.parent: Template | None = None
        self.serves: set[str] = set()
        """The deployments whose next replica would come from it, and perhaps BUILDER."""
        self.users: set[object] = set()
        self.used_at = anyio.current_time()
        self.forked_at = self.used_at
        self.is_wanted = True
        self.is_ready = False
        self.is_stale = False
        self.reason = ""
        """For the template of a model: why it was not forked from all of its libraries."""
        self.refusal: TemplateRefused | None = None
        self.settled = anyio.Event()
        """Set once it is ready, or has ended."""
        self.scope = anyio.CancelScope()
        """Cancelling this ends the process."""
        self._requests: socket.socket | None = None
        self._lock = anyio.Lock()

    @property
    def can_fork(self) -> bool:
        return self.is_ready and not self.scope.cancel_called

    def new_socket(self) -> socket.socket:
        """Return the end for the template's process. Closing the other one ends that process."""
        self.close_socket()
        self._requests, template_end = socket.socketpair()
        return template_end

    def close_socket(self) -> None:
        if self._requests is not None:
            # Wakes a request that waits for its answer.
            with contextlib.suppress(OSError):
                self._requests.shutdown(socket.SHUT_RDWR)
            self._requests = None  # It closes once no request refers to it.

    def on_ready(self, child: Child, message: TemplateReady, took_s: float) -> None:
        self.is_ready = True
        self.info.pid = child.pid
        if self.info.kind == "libraries":
            self.info.saved_s = sum(filter(None, message.seconds))
        elif self.parent is None:
            self.info.saved_s = took_s
        else:
            self.info.saved_s = took_s + self.parent.info.saved_s
        self.forked_at = anyio.current_time()
        self.settled.set()

    async def fork(self, request: ForkRequest, descriptors: list[int]) -> int:
        """Return the pid of a new fork. Raises TemplateGoneError."""
        async with self._lock:
            self.forked_at = anyio.current_time()
            reply = None
            # Shielded, because an answer that is left unread would be taken for the next one's.
            with (
                contextlib.suppress(OSError),
                anyio.move_on_after(_FORK_TIMEOUT_S, shield=True),
            ):
                reply = await self._ask(request, descriptors)
        if isinstance(reply, Forked):
            return reply.pid
        if isinstance(reply, ForkFailed):
            self.is_stale = True
            log.info("A template of %s is replaced, as %s.", self.info.app, reply.error)
        self.scope.cancel()
        raise TemplateGoneError

    async def _ask(
        self, request: ForkRequest, descriptors: list[int]
    ) -> fork_protocol.Reply | None:
        requests = self._requests
        if requests is None or self.scope.cancel_called:
            return None
        fork_protocol.send_request(requests, request, descriptors)
        await anyio.wait_readable(requests)
        line = requests.recv(_READ_BYTES)
        return fork_protocol.decode_reply(line) if line else None

    def with_ancestors(self) -> Iterator["Template"]:
        yield self
        if self.parent is not None:
            yield from self.parent.with_ancestors()


class Templates:
    """Drops the templates that are no longer worth their memory, and reports the others."""

    def __init__(self, send_to_controller: Callable[[Message], None]) -> None:
        self.apps_in_use: dict[object, str] = {}
        """The application of each running replica that may use templates."""
        self._all: list[Template] = []
        self._send_to_controller = send_to_controller
        self._reported = TemplatesReport()
        self._is_not_empty = asyncio.Event()

    def of_app(self, app: str) -> list[Template]:
        """Those that are ready or being built."""
        return [one for one in self._all if one.info.app == app and not one.scope.cancel_called]

    def add(self, template: Template) -> None:
        self._all.append(template)
        self._is_not_empty.set()

    def remove(self, template: Template) -> None:
        self._all.remove(template)
        if not self._all:
            self._is_not_empty.clear()
        self.report_changes()

    def assign(self, template: Template, deployment: str) -> None:
        """Note that the deployment's replicas now come from this template."""
        for other in self.of_app(template.info.app):
            is_alike = other.info.kind == template.info.kind
            if is_alike and (deployment == BUILDER or other.setup_key == template.setup_key):
                other.serves.discard(deployment)
        template.serves.add(deployment)
        self.report_changes()

    def keep(self, command: KeepTemplate) -> None:
        for template in self._all:
            if template.info.id == command.template_id:
                template.info.keep_s = command.keep_s
                template.is_wanted = command.is_wanted
        self._drop_unneeded()
        self.report_changes()

    def report(self) -> TemplatesReport:
        infos = []
        for template in self._all:
            if template.can_fork and not self._is_cheap(template):
                update = {"deployments": sorted(template.serves - {BUILDER})}
                infos.append(template.info.model_copy(update=update))
        return TemplatesReport(templates=infos)

    def report_changes(self) -> None:
        report = self.report()
        if report != self._reported:
            self._reported = report
            self._send_to_controller(report)

    def _is_cheap(self, template: Template) -> bool:
        return template.info.kind == "libraries" and template.info.saved_s < warm.MIN_SAVED_S

    async def run(self) -> NoReturn:
        measured_at = 0.0
        while True:
            await self._is_not_empty.wait()
            await anyio.sleep(_CHECK_INTERVAL_S)
            self._drop_unneeded()
            if anyio.current_time() - measured_at >= _MEASURE_INTERVAL_S:
                measured_at = anyio.current_time()
                for template in list(self._all):
                    await self.measure(template)
            self.report_changes()

    async def measure(self, template: Template) -> None:
        if not template.is_ready or self._is_cheap(template):
            return
        size = await anyio.to_thread.run_sync(memory.proportional_size, template.info.pid)
        if abs(size - template.info.memory_bytes) > _REPORTED_SIZE_CHANGE * size:
            template.info.memory_bytes = size

    def _drop_unneeded(self) -> None:
        now = anyio.current_time()
        ready = [one for one in self._all if one.can_fork]
        with_replicas: set[Template] = set()
        for template in self._all:
            is_for_deploys = BUILDER in template.serves
            is_app_in_use = template.info.app in self.apps_in_use.values()
            if template.users:
                with_replicas.update(template.with_ancestors())
            if template.users or (is_for_deploys and is_app_in_use):
                for one in template.with_ancestors():
                    one.used_at = now
        candidates = [
            warm.Candidate(
                idle_s=now - template.used_at,
                since_fork_s=now - template.forked_at,
                keep_s=template.info.keep_s,
                is_wanted=template.is_wanted,
                is_cheap=self._is_cheap(template),
                has_replicas=template in with_replicas,
            )
            for template in ready
        ]
        for index, cause in warm.to_drop(candidates, machine.free_memory_share()):
            if cause == "memory":
                log.warning("Dropping a template of %s: memory is short.", ready[index].info.app)
            ready[index].scope.cancel()
