"""Running builders: children that import an application and return its spec.

The builder's own side is `replica/builder.py`.
"""

import dataclasses
from collections.abc import Callable

import anyio

from miniserve.exceptions import MiniserveError
from miniserve.instance import entry_points
from miniserve.spec import Source
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Answer, Build, BuilderStays, Message
from miniserve.worker.environments import Environment, Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.spawner import Child
from miniserve.worker.warm.building import WarmStarts
from miniserve.worker.warm.starts import Start

_BUILD_TIMEOUT_S = 600
# A deploy starts its first replica at once, unless it waits for its callees or needs none.
_SPARE_S = 5
_MAX_SPARES = 2
_EXIT_TIMEOUT_S = 6
# The limit on the imports of all deploys together. `controller/admin/builds.py` limits each deploy.
_MAX_BUILDERS = 6
_SLOT_S = 60
"""A builder that runs for longer gives up its slot, so that hung imports cannot block deploys."""


class Builders:
    """Answers each of the controller's Build questions with a new builder."""

    def __init__(self, warm_starts: WarmStarts, environments: Environments, logs: NodeLogs) -> None:
        self._warm_starts = warm_starts
        self._environments = environments
        self._logs = logs
        self._slots = anyio.Semaphore(_MAX_BUILDERS)

    async def answer(self, build: Build, reply: Callable[[Answer], None]) -> None:
        """Reply with the builder's answer, or with an answer that says why it gave none."""
        has_answered = anyio.Event()

        def reply_and_free_slot(answer: Answer) -> None:
            reply(answer)
            has_answered.set()

        async with anyio.create_task_group() as tasks, self._slots:
            tasks.start_soon(self._build, build, reply_and_free_slot)
            with anyio.move_on_after(_SLOT_S):
                await has_answered.wait()

    async def _build(self, build: Build, reply: Callable[[Answer], None]) -> None:
        owner = object()
        try:
            environment = await self._environments.prepare(owner, build, reservation=None)
            while not await _Builder(self._warm_starts, environment, self._logs).run(build, reply):
                pass
        except Exception as error:  # One application's failure must not end the node.
            reply(Answer(ref=build.ref, error=str(error) or repr(error)))
        finally:
            self._environments.release(owner)


class _Builder:
    """One builder's process."""

    def __init__(self, warm_starts: WarmStarts, environment: Environment, logs: NodeLogs) -> None:
        self._warm_starts = warm_starts
        self._start = Start(warm_starts, environment)
        self._output = logs.for_process("builder", self._start.app)
        self._answer: Answer | None = None
        self._stays = False
        self._waiting = anyio.CancelScope()

    async def run(self, build: Build, reply: Callable[[Answer], None]) -> bool:
        """Return False if another builder is to take its place. Raises MiniserveError."""
        start = self._start
        try:
            with anyio.move_on_after(_BUILD_TIMEOUT_S) as timeout:
                child = await start.spawn_after_libraries(
                    entry_points.BUILDER, self._output, self._handle_message
                )
                with self._waiting:
                    await child.wait()
            if self._answer is not None:
                start.on_ready()
                self._answer = self._answer.model_copy(update={"ref": build.ref})
            if self._answer is not None and self._stays:
                await self._offer_as_replica(child, self._answer, reply)
                return True
        finally:
            start.close()
            if start.child is not None and not start.claimed.is_set():
                start.child.kill()
        if start.child is not None:
            await start.child.wait()

        if self._answer is not None:
            reply(self._answer)
            return True
        if start.has_diverged:
            return False
        cause = f"took over {_BUILD_TIMEOUT_S} s"
        if start.child is not None and not timeout.cancelled_caught:
            cause = start.child.describe_exit()
        reason = f"the process that imports {build.source.import_path} {cause}."
        raise MiniserveError(self._output.with_last_lines(reason))

    def _handle_message(self, channel: Channel, message: Message) -> None:
        if isinstance(message, BuilderStays):
            self._stays = True
        elif isinstance(message, Answer):
            self._answer = message
            if self._stays:
                self._waiting.cancel()

    async def _offer_as_replica(
        self, child: Child, answer: Answer, reply: Callable[[Answer], None]
    ) -> None:
        start = self._start
        # The builder has completed the source, and a replica's spec will have it in that form.
        source = Source.model_validate(answer.value["spec"]["deployments"][-1]["source"])
        launch = start.environment.launch
        task = Build(app=start.app, source=source)
        launch = launch.model_copy(update={"task": task})
        start.environment = dataclasses.replace(start.environment, launch=launch)

        spares = self._warm_starts.spare_builders
        is_kept = start.app in spares or len(spares) < _MAX_SPARES
        if is_kept:
            spares[start.app] = start
        reply(answer)
        with anyio.move_on_after(_SPARE_S if is_kept else 0):
            await start.claimed.wait()
        if start.claimed.is_set():
            return
        if spares.get(start.app) is start:
            del spares[start.app]
        child.channel.close()
        with anyio.move_on_after(_EXIT_TIMEOUT_S):
            await child.wait()
        child.kill()
        await child.wait()
