"""Running builders: short-lived children that import an application and return its spec.

The builder's own side is `app/builder.py`.
"""

import anyio

from miniserve.exceptions import MiniserveError
from miniserve.instance import entry_points
from miniserve.wire.messages import Answer, Build, Message
from miniserve.worker.environments import Environment, Environments
from miniserve.worker.logs import NodeLogs
from miniserve.worker.spawner import Spawner

_BUILD_TIMEOUT_S = 600


class Builders:
    """Answers each of the controller's Build questions with a new builder."""

    def __init__(self, spawner: Spawner, environments: Environments, logs: NodeLogs) -> None:
        self._spawner = spawner
        self._environments = environments
        self._logs = logs

    async def answer(self, build: Build) -> Answer:
        """Return the builder's answer, or an answer that says why it gave none."""
        owner = object()
        try:
            environment = await self._environments.prepare(owner, build, reservation=None)
            answer = await self._run_builder(build, environment)
        except Exception as error:  # One application's failure must not end the node.
            return Answer(ref=build.ref, error=str(error) or repr(error))
        finally:
            self._environments.release(owner)
        return answer.model_copy(update={"ref": build.ref})

    async def _run_builder(self, build: Build, environment: Environment) -> Answer:
        received: list[Message] = []
        builder = await self._spawner.spawn(
            entry_points.BUILDER,
            environment.launch,
            self._logs.for_process("builder", build.app),
            on_message=lambda channel, message: received.append(message),
            setup=environment.setup,
        )
        with anyio.move_on_after(_BUILD_TIMEOUT_S) as timeout:
            await builder.wait()
        builder.kill()
        await builder.wait()
        if received and isinstance(received[0], Answer):
            return received[0]

        cause = builder.describe_exit()
        if timeout.cancelled_caught:
            cause = f"took over {_BUILD_TIMEOUT_S} s"
        reason = f"the process that imports {build.source.import_path} {cause}."
        raise MiniserveError(builder.output.with_last_lines(reason))
