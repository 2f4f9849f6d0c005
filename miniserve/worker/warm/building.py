"""Finds the template that a start needs, or builds it and runs its process."""

import math
import socket
from collections import defaultdict
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from miniserve.instance import entry_points
from miniserve.policy import warm
from miniserve.spec import digest
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    FAILED_CLEAN_UP_S,
    LibraryImport,
    Message,
    StartReplica,
    TemplateReady,
    TemplateRefused,
)
from miniserve.worker.environments import Environment, Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.spawner import Child, Spawner
from miniserve.worker.warm import plans
from miniserve.worker.warm.plans import BUILDER, AppPlans
from miniserve.worker.warm.starts import Start
from miniserve.worker.warm.templates import Template, TemplateGoneError, Templates

_LIBRARIES_TIMEOUT_S = 600


class WarmStarts:
    """What all starts on a node share."""

    def __init__(
        self,
        spawner: Spawner,
        environments: Environments,
        logs: NodeLogs,
        send_to_controller: Callable[[Message], None],
    ) -> None:
        self.spawner = spawner
        self.templates = Templates(send_to_controller)
        self.plans: defaultdict[str, AppPlans] = defaultdict(AppPlans)
        self.spare_builders: dict[str, Start] = {}
        """By application, a builder that waits to become a replica."""
        self._environments = environments
        self._logs = logs
        self._tasks: TaskGroup

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            await self.templates.run()

    def note_restarts(self, command: StartReplica) -> None:
        """`miniserve restart` promises new processes, whatever has changed on the disk."""
        app_plans = self.plans[command.app]
        if command.spec.restarts > app_plans.restarts.get(command.spec.name, 0):
            app_plans.forget_refusals()
            self.spare_builders.pop(command.app, None)
            for template in self.templates.of_app(command.app):
                if template.info.kind == "libraries":
                    template.scope.cancel()
        app_plans.restarts[command.spec.name] = command.spec.restarts

    def libraries_template(self, start: Start, steps: list[LibraryImport]) -> Template | None:
        """The template for these steps, or for enough of them. It may not be ready yet."""
        best = self.longest_template(start, steps)
        missing = steps[len(best.steps) :] if best else steps
        missing_s = sum(math.inf if step.seconds is None else step.seconds for step in missing)
        if missing_s < (warm.MIN_EXTRA_SAVED_S if best else warm.MIN_SAVED_S):
            return best
        template = Template("libraries", start.app, start.setup_key)
        template.steps = steps
        template.parent = best
        template.info.libraries = list(dict.fromkeys(one.module.split(".")[0] for one in steps))
        self._launch(template, start.environment, BUILDER)
        return template

    def longest_template(self, start: Start, steps: list[LibraryImport]) -> Template | None:
        key = plans.key_of(steps)
        usable = [
            template
            for template in self.templates.of_app(start.app)
            if template.info.kind == "libraries"
            and template.setup_key == start.setup_key
            and plans.key_of(template.steps) == key[: len(template.steps)]
        ]
        return max(usable, key=lambda template: len(template.steps), default=None)

    def model_template(self, start: Start) -> Template:
        setup_key = digest(start.setup_key, start.deployment, start.version)
        for template in self.templates.of_app(start.app):
            if template.setup_key == setup_key and template.is_wanted:
                return template
        template = Template("model", start.app, setup_key)
        template.info.version = start.version
        self._launch(template, start.environment, start.deployment)
        return template

    def _launch(self, template: Template, environment: Environment, deployment: str) -> None:
        self.templates.add(template)
        self._environments.share(template, environment)
        output = self._logs.for_process(template.info.id, template.info.app, deployment)
        self._tasks.start_soon(self._run_template, template, environment, output)

    async def _run_template(
        self, template: Template, environment: Environment, output: ProcessLog
    ) -> None:
        try:
            with template.scope:
                while await _TemplateProcess(self, template, environment, output).run():
                    pass
                if template.info.kind == "libraries" and template.refusal is not None:
                    self._replace_refused(template, environment)
        except (OSError, TemplateGoneError) as error:
            output.write(f"WARNING The template could not start: {error!r}")
        finally:
            template.scope.cancel()
            template.close_socket()
            template.settled.set()
            self._environments.release(template)
            self.templates.remove(template)

    def _replace_refused(self, refused: Template, environment: Environment) -> None:
        """Build a template for the steps before the refused one, without waiting for a start."""
        assert refused.refusal is not None
        refused.scope.cancel()
        steps = refused.steps[: refused.refusal.position]
        shorter = self.libraries_template(Start(self, environment), steps)
        if shorter is not None:
            shorter.serves |= refused.serves


class _TemplateProcess:
    """One attempt to run a template."""

    def __init__(
        self, node: WarmStarts, template: Template, environment: Environment, output: ProcessLog
    ) -> None:
        self._node = node
        self._template = template
        self._environment = environment
        self._output = output
        self._start: Start | None = None
        self._outcome: TemplateReady | TemplateRefused | None = None
        self._has_outcome = anyio.Event()

    async def run(self) -> bool:
        """Return once the process has ended: True if it is to be started again."""
        child = None
        try:
            with self._template.new_socket() as requests:
                child = await self._spawn(requests)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._await_outcome, child)
                await child.wait()
                tasks.cancel_scope.cancel()
        finally:
            if self._start is not None:
                self._start.close()
            if child is not None:
                child.kill()
                child.channel.link.abort()
                self._output.close()
        if self._start is not None and self._start.has_diverged:
            return True
        if not self._template.is_ready:
            self._on_refusal(child)
        return False

    async def _spawn(self, requests: socket.socket) -> Child:
        template = self._template
        if template.info.kind == "model":
            launch = self._environment.launch
            assert launch.task is not None
            task = launch.task.model_copy(update={"replica_id": template.info.id})
            launch = launch.model_copy(update={"task": task})
            self._start = Start(self._node, Environment(launch, self._environment.setup))
            return await self._start.spawn_after_libraries(
                entry_points.MODEL_TEMPLATE, self._output, self._handle_message, [requests]
            )

        template.scope.deadline = anyio.current_time() + _LIBRARIES_TIMEOUT_S
        parent = template.parent
        steps = template.steps
        if parent is not None:
            await parent.settled.wait()
            steps = steps[len(parent.steps) :]
        return await self._node.spawner.spawn(
            entry_points.LIBRARIES_TEMPLATE,
            self._environment.launch.model_copy(update={"imports": steps}),
            self._output,
            on_message=self._handle_message,
            sockets=[requests],
            setup=self._environment.setup,
            fork_elsewhere=parent.fork if parent else None,
        )

    def _handle_message(self, channel: Channel, message: Message) -> None:
        if isinstance(message, TemplateReady | TemplateRefused):
            self._outcome = message
            self._has_outcome.set()

    async def _await_outcome(self, child: Child) -> None:
        await self._has_outcome.wait()
        template = self._template
        if not isinstance(self._outcome, TemplateReady):
            await anyio.sleep(FAILED_CLEAN_UP_S)
            child.kill()
            return
        took_s = 0.0
        if self._start is not None:
            template.parent = self._start.template
            took_s = self._start.on_ready().own_s
            template.reason = self._start.reason
            self._start.close()
        template.scope.deadline = math.inf
        template.on_ready(child, self._outcome, took_s)
        await self._node.templates.measure(template)
        self._node.templates.report_changes()

    def _on_refusal(self, child: Child) -> None:
        template = self._template
        refusal = self._outcome
        if not isinstance(refusal, TemplateRefused):
            cause = f"The process {child.describe_exit()}."
            if template.info.kind == "model":
                refusal = TemplateRefused(error=self._output.with_last_lines(cause))
            else:
                position = len(template.parent.steps) if template.parent else 0
                reason = f"the template of its libraries {child.describe_exit()}"
                refusal = TemplateRefused(position=position, reason=reason)
        template.refusal = refusal
        if template.info.kind == "libraries":
            steps = template.steps[: refusal.position + 1]
            self._node.plans[template.info.app].refuse(template.setup_key, steps, refusal.reason)
        if refusal.reason:
            self._output.write(f"INFO No template is kept, as {refusal.reason}.", echo=False)
