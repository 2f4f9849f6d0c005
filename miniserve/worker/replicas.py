"""The worker's care of one replica: its start, its health checks and its stop."""

import contextlib
import math
import os
import time
from collections.abc import Callable

import anyio
import psutil

from miniserve.exceptions import MiniserveError
from miniserve.instance.child import Launch
from miniserve.instance.settings import NodeSettings
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    CheckHealth,
    ConfigureReplica,
    HandlerError,
    Message,
    ReplicaMetrics,
    ReplicaReport,
    ResumeReplica,
    StartReplica,
)
from miniserve.wire.messages import StopReplica as Stop
from miniserve.worker import machine
from miniserve.worker.environments import Environments
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.spawner import Child, Spawner

_UNHEALTHY_AFTER = 3
_THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")]


class ReplicaProcess:
    def __init__(
        self, start: StartReplica, output: ProcessLog, tell: Callable[[Message], None]
    ) -> None:
        self.start = start
        self.report = ReplicaReport(
            replica_id=start.replica_id, state="starting", log_file=str(output.path)
        )
        self.metrics: ReplicaMetrics | None = None
        """The latest, for a new controller: a replica sends them only when they change."""
        self._config = start.config
        self._output = output
        self._tell = tell
        self._child: Child | None = None
        self._life = anyio.CancelScope()
        """Its deadline is when the process is killed."""
        self._pause = anyio.CancelScope()
        self._has_served = False
        self._cpu: tuple[psutil.Process, float, float] | None = None

    async def run(
        self, spawner: Spawner, environments: Environments, settings: NodeSettings
    ) -> None:
        error = ""
        try:
            with self._life:
                await self._spawn(spawner, environments, settings)
                assert self._child
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._check_health, self._child)
                    await self._child.wait()
                    tasks.cancel_scope.cancel()
        except Exception as failure:  # One replica's trouble must not end its node.
            error = str(failure) or repr(failure)
        if child := self._child:
            child.kill()
            await child.wait()
            error = "\n".join([f"The process {child.ending}.", *self._output.tail])
            with contextlib.suppress(OSError):
                os.unlink(f"{settings.folder}/{child.pid}")
        environments.release(self)
        if self._life.cancelled_caught and self._has_served and self.report.state == "stopping":
            self._output.write(
                "WARNING Killed at graceful_shutdown_timeout_s, with work unfinished."
            )
        if self.metrics:
            self._tell(self.metrics)  # The controller keeps those that it was sent last.
        self._update(state="exited", error=self.report.error or error)

    async def _spawn(
        self, spawner: Spawner, environments: Environments, settings: NodeSettings
    ) -> None:
        start, spec = self.start, self.start.spec
        found = await environments.prepare(self, spec.source, spec.pickled)
        env: dict[str, str] = {}
        if start.cpus:
            env |= dict.fromkeys(_THREAD_VARIABLES, str(max(1, math.floor(start.cpus))))
        if start.gpus:
            names = machine.gpu_ids()
            devices = (names[gpu] if gpu < len(names) else str(gpu) for gpu in start.gpus)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        launch = Launch(settings=settings, task=start, archive=found.archive, pickled=found.pickled)
        self._child = await spawner.spawn(
            "miniserve.replica.main:main",
            launch,
            self._output,
            self._hear,
            env=env | spec.source.env_vars,
            python=found.python,
        )
        self._update(pid=self._child.pid)

    def obey(self, command: ConfigureReplica | ResumeReplica) -> None:
        if isinstance(command, ConfigureReplica):
            self._config = command.config
            self._pause.cancel()
        if self._child:
            self._child.channel.send(command)

    def stop(self, timeout_s: float | None = None) -> None:
        """A replica that serves nothing yet has nothing to finish, and is killed at once."""
        if timeout_s is None:
            timeout_s = self.start.spec.config.graceful_shutdown_timeout_s
        timeout_s = timeout_s if self._has_served else 0
        self._life.deadline = min(self._life.deadline, anyio.current_time() + timeout_s)
        if self._child:
            self._child.channel.send(Stop(replica_id=self.start.replica_id, timeout_s=timeout_s))
        if self.report.state != "unhealthy":
            self._update(state="stopping")

    def cores_used(self) -> float:
        """Since the last call, and not counting its start."""
        if self._cpu is None or self.report.state != "ready":
            return 0.0
        process, then, used_then = self._cpu
        with contextlib.suppress(psutil.Error):
            self._cpu = process, time.monotonic(), sum(process.cpu_times()[:4])
            return round((self._cpu[2] - used_then) / max(0.25, self._cpu[1] - then), 3)
        return 0.0

    def _hear(self, channel: Channel, message: Message) -> None:
        if isinstance(message, ReplicaMetrics):
            self.metrics = message
            self._tell(message)
        elif isinstance(message, HandlerError):
            self._tell(message)
        elif not isinstance(message, ReplicaReport):
            return
        elif message.state == "failed":
            self._output.write(f"ERROR It could not start:\n{message.error}", echo=False)
            self.report.error = message.error
        elif message.state == "configured":
            self.report.config_id = message.config_id
            self._tell(message)
        elif self.report.state != "unhealthy" and not self._life.cancel_called:
            self._become_ready(message)

    def _become_ready(self, message: ReplicaReport) -> None:
        self._life.deadline, self._has_served = math.inf, True
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.report.pid)
            self._cpu = process, time.monotonic(), sum(process.cpu_times()[:4])
        self._update(**message.model_dump(include={"state", "socket", "port", "config_id"}))

    async def _check_health(self, child: Child) -> None:
        failures = 0
        while failures < _UNHEALTHY_AFTER:
            with anyio.CancelScope() as self._pause:
                await anyio.sleep(self._config.health_check_period_s)
            if self.report.state != "ready" or self._pause.cancelled_caught:
                continue
            # A replica whose loop turns reports a slow check itself, just before this deadline.
            timeout_s = self._config.health_check_timeout_s
            try:
                await child.channel.ask(CheckHealth(), timeout_s + 0.5)
                failures = 0
            except MiniserveError as error:
                failures, cause, is_stuck = failures + 1, str(error), False
            except OSError:
                cause = f"Its event loop is stuck: it did not answer in {timeout_s:g} s."
                failures, is_stuck = failures + 1, True
        self._update(
            state="unhealthy", error=f"It failed {failures} health checks in a row.\n{cause}"
        )
        self._output.write(f"ERROR {self.report.error}", echo=False)
        self.stop(0 if is_stuck else None)

    def _update(self, **changes: object) -> None:
        self.report = self.report.model_copy(update=changes)
        self._tell(self.report)
