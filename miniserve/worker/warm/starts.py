"""Starts a replica or a builder from the best template that is safe.

A replica comes from the first of these that applies:

1. With `warm_start="model"`, the template of its model. That is itself started as in 3.
2. The builder that has just imported its version, if that was slow and had the same setup.
3. The template of its libraries, unless `warm_start` is "off". If the plan has no slow step that
   an existing template lacks, that one serves. Otherwise a longer one is forked from it.
4. The fork server.
"""

import socket
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import anyio

from miniserve.app.snapshot.activation import library_path
from miniserve.exceptions import MiniserveError
from miniserve.instance import entry_points
from miniserve.policy import warm
from miniserve.spec import digest
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    ImportsDiverged,
    ImportsSeen,
    LibraryImport,
    Message,
    StartReplica,
    StartReport,
    WarmStart,
)
from miniserve.worker.environments import Environment
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.spawner import Child
from miniserve.worker.warm import plans
from miniserve.worker.warm.plans import BUILDER, Plan
from miniserve.worker.warm.templates import Template, TemplateGoneError

if TYPE_CHECKING:
    from miniserve.worker.warm.building import WarmStarts

OnMessage = Callable[[Channel, Message], None]

_IS_SUPPORTED = sys.platform == "linux"
# A start goes without a template after so many have died or gone stale under it.
_MAX_TEMPLATE_LOSSES = 3


class Start:
    """The start of one process for an application. Call `close` once that has ended."""

    def __init__(self, node: "WarmStarts", environment: Environment) -> None:
        task = environment.launch.task
        assert task is not None
        self.environment = environment
        self.app = task.app
        self.version = plans.version_of(environment)
        self.setup_key = _setup_key(environment)
        self.deployment = BUILDER
        self.mode: WarmStart = "libraries"
        if isinstance(task, StartReplica):
            self.deployment = task.spec.name
            self.mode = task.spec.config.warm_start
        self.template: Template | None = None
        self.reason = ""
        self.has_diverged = False
        """If true once the process has exited, another is to be started in its place."""
        self.child: Child | None = None
        self.elapsed_s: float | None = None
        """From the beginning of the process until `on_ready`."""
        self.claimed = anyio.Event()
        """For a builder: set when it has become a replica."""
        self._node = node
        self._plans = node.plans[task.app]
        self._plan: Plan | None = None
        self._began_at = 0.0
        self._saved_s = 0.0

    async def spawn_replica(self, output: ProcessLog, on_message: OnMessage) -> Child:
        """Raises MiniserveError if the constructor has failed in the model's template."""
        assert isinstance(self.environment.launch.task, StartReplica)
        self._node.note_restarts(self.environment.launch.task)
        if self.mode == "off" or not _IS_SUPPORTED:
            if self.mode != "off":
                self.reason = "templates need Linux"
            return await self._spawn(entry_points.REPLICA, output, on_message)

        self._node.templates.apps_in_use[self] = self.app
        child = None
        if self.mode == "model":
            child = await self._fork_from_model(output, on_message)
        else:
            child = self._claim_builder(output, on_message)
        return child or await self.spawn_after_libraries(entry_points.REPLICA, output, on_message)

    async def spawn_after_libraries(
        self,
        entry: str,
        output: ProcessLog,
        on_message: OnMessage,
        sockets: Sequence[socket.socket] = (),
    ) -> Child:
        losses = 0
        while _IS_SUPPORTED and losses < _MAX_TEMPLATE_LOSSES:
            steps = self._usable_steps()
            template = self._node.libraries_template(self, steps)
            if template is None:
                break
            try:
                await self._wait_for(template)
                return await self._spawn(entry, output, on_message, sockets, template)
            except TemplateGoneError:
                if template.is_stale:
                    self._plans.forget_refusals()
                if template.refusal is None:  # A refusal shortens the steps, so it cannot recur.
                    losses += 1
        self._use(None)
        return await self._spawn(entry, output, on_message, sockets)

    def _usable_steps(self) -> list[LibraryImport]:
        self._plan = self._plans.plan_for(self.deployment, self.version, self.environment)
        steps, self.reason = self._plans.usable_steps(self._plan, self.setup_key)
        return steps

    async def _fork_from_model(self, output: ProcessLog, on_message: OnMessage) -> Child | None:
        for attempt in range(_MAX_TEMPLATE_LOSSES):
            if (self.deployment, self.version) in self._plans.model_refusals:
                break
            template = self._node.model_template(self)
            try:
                await self._wait_for(template)
                self.reason = template.reason
                entry = entry_points.REPLICA_OF_MODEL
                return await self._spawn(entry, output, on_message, template=template)
            except TemplateGoneError:
                refusal = template.refusal
                if refusal is not None and refusal.error:
                    output.write(f"ERROR It could not start:\n{refusal.error}", echo=False)
                    raise MiniserveError(refusal.error) from None
                if refusal is not None and (attempt or not refusal.may_pass):
                    self._plans.refuse_model(self.deployment, self.version, refusal.reason)
        return None

    def _claim_builder(self, output: ProcessLog, on_message: OnMessage) -> Child | None:
        builder = self._node.spare_builders.get(self.app)
        if builder is None or builder.child is None or builder.child.has_exited:
            return None
        launch = self.environment.launch
        assert isinstance(launch.task, StartReplica)
        is_alike = (
            builder.environment.setup == self.environment.setup
            and builder.environment.launch.source == launch.source
            and launch.task.config.logging_config is None
        )
        # A longer template would also save the imports of the constructor.
        best = self._node.longest_template(self, self._usable_steps())
        if not is_alike or best not in (None, builder.template):
            return None
        del self._node.spare_builders[self.app]
        self._use(builder.template)
        self._began_at = anyio.current_time() - (builder.elapsed_s or 0)
        self._saved_s = builder._saved_s
        child = builder.child
        child.output.hand_over(output)
        child.output = output
        child.on_message = self._intercepting(on_message)
        child.channel.send(launch)
        child.channel.link.flush()
        builder.claimed.set()
        return child

    async def _wait_for(self, template: Template) -> None:
        self._use(template)
        await template.settled.wait()
        if not template.is_ready:
            raise TemplateGoneError

    def _use(self, template: Template | None) -> None:
        previous = self.template
        self.template = template
        if template is not None:
            template.users.add(self)
            self._node.templates.assign(template, self.deployment)
        if previous is not None and previous is not template:
            previous.users.discard(self)
            previous.used_at = anyio.current_time()
            if not previous.is_ready and not previous.users:
                previous.scope.cancel()  # It may be stuck in an import, or in the constructor.

    async def _spawn(
        self,
        entry: str,
        output: ProcessLog,
        on_message: OnMessage,
        sockets: Sequence[socket.socket] = (),
        template: Template | None = None,
    ) -> Child:
        should_record = self._plan is not None and self._plan.version != self.version
        self._began_at = anyio.current_time()
        self._saved_s = template.info.saved_s if template else 0
        self.child = await self._node.spawner.spawn(
            entry,
            self.environment.launch.model_copy(update={"records_imports": should_record}),
            output,
            on_message=self._intercepting(on_message),
            sockets=sockets,
            setup=self.environment.setup,
            fork_elsewhere=template.fork if template else None,
        )
        return self.child

    def _intercepting(self, on_message: OnMessage) -> OnMessage:
        def handle(channel: Channel, message: Message) -> None:
            if isinstance(message, ImportsSeen) and self._plan is not None:
                self._plan = self._plans.learn(self.deployment, self.version, self._plan, message)
                _, self.reason = self._plans.usable_steps(self._plan, self.setup_key)
            elif isinstance(message, ImportsDiverged) and self._plan is not None:
                self._plans.shorten(self.deployment, self.version, self._plan, message)
                self.has_diverged = True
                assert self.child is not None
                self.child.output.write(f"INFO Starting again, as {message.reason}.", echo=False)
            else:
                on_message(channel, message)

        return handle

    def on_ready(self, constructor_s: float = 0) -> StartReport:
        """The process has started. Prepares a template for the next, if its plan calls for one."""
        self.elapsed_s = anyio.current_time() - self._began_at
        kind = self.template.info.kind if self.template else "off"
        if kind == "libraries" and self._saved_s < warm.MIN_SAVED_S:
            kind = "off"
        if self._plan is not None and self.deployment != BUILDER:
            steps, _ = self._plans.usable_steps(self._plan, self.setup_key)
            successor = self._node.libraries_template(self, steps)
            if successor is not None:
                # Whatever the replica was forked from, the template for the next stays beside it.
                self._use(successor)
        return StartReport(
            template=kind,
            reason=self._plans.model_refusals.get((self.deployment, self.version), self.reason),
            own_s=self.elapsed_s,
            saved_s=self._saved_s,
            constructor_s=constructor_s,
        )

    def close(self) -> None:
        self._node.templates.apps_in_use.pop(self, None)
        if self.template is not None and self.elapsed_s is not None:
            self.template.users.discard(self)  # One that is being built for later goes on.
            self.template.used_at = anyio.current_time()
            self.template = None
        self._use(None)


def _setup_key(environment: Environment) -> str:
    setup = environment.setup
    source = environment.launch.source
    variables = dict(setup.variables)
    folder = setup.folder
    if source.is_working_dir:  # Each version has a copy of its own, which a fork changes to.
        variables.pop("PWD", None)
        folder = None
    return digest(setup.python, folder, variables, library_path(source), source.pip)
