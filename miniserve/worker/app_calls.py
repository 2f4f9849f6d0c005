"""The processes that answer the controller's `CallInApp` questions. One that hangs is killed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import entry_points
from miniserve.wire.messages import Answer, Build, CallInApp
from miniserve.worker.environments import Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.spawner import Child, Spawner

_FIRST_TIMEOUT_S = 120
"""The first answer includes the import."""
_TIMEOUT_S = 5
_IDLE_S = 15


@dataclass
class _Process:
    child: Child
    lifetime: anyio.CancelScope
    timeout_s: float = _FIRST_TIMEOUT_S


class AppCalls:
    def __init__(self, spawner: Spawner, environments: Environments, logs: NodeLogs) -> None:
        self._spawner = spawner
        self._environments = environments
        self._logs = logs
        self._idle: dict[str, _Process] = {}
        """By key. A process is taken out while it works."""

    async def answer(
        self, question: CallInApp, reply: Callable[[Answer], None], tasks: TaskGroup
    ) -> None:
        try:
            process = self._idle.pop(question.key, None) or await self._start(question, tasks)
            reply(Answer(ref=question.ref, value=await self._ask(process, question)))
        except Exception as error:  # One application's failure must not end the node.
            is_bad_input = isinstance(error, ConfigError)
            reply(
                Answer(ref=question.ref, error=str(error) or repr(error), is_bad_input=is_bad_input)
            )

    async def _start(self, question: CallInApp, tasks: TaskGroup) -> _Process:
        owner = object()
        task = Build(app=question.app, source=question.source)
        try:
            environment = await self._environments.prepare(owner, task, reservation=None)
            output = self._logs.for_process("builder", question.app)
            child = await self._spawner.spawn(
                entry_points.APP_CALLS, environment.launch, output, setup=environment.setup
            )
        except BaseException:
            self._environments.release(owner)
            raise
        process = _Process(child, anyio.CancelScope())
        tasks.start_soon(self._watch, process, question.key, owner)
        return process

    async def _watch(self, process: _Process, key: str, owner: object) -> None:
        with process.lifetime:
            await process.child.wait()
        if self._idle.get(key) is process:
            del self._idle[key]
        process.child.kill()
        await process.child.wait()
        self._environments.release(owner)

    async def _ask(self, process: _Process, question: CallInApp) -> object:
        process.lifetime.deadline = math.inf
        is_reusable = bool(question.key) and question.key not in self._idle
        try:
            return await process.child.channel.ask(question, process.timeout_s)
        except TimeoutError:
            is_reusable = False
            raise MiniserveError(f"it did not return within {process.timeout_s:g} s") from None
        except OSError:
            is_reusable = False
            raise MiniserveError("its process died") from None
        finally:
            process.timeout_s = _TIMEOUT_S
            if is_reusable:
                self._idle[question.key] = process
                process.lifetime.deadline = anyio.current_time() + _IDLE_S
            else:
                process.lifetime.cancel()
