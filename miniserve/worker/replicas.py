"""One replica as its worker sees it: starting it, watching it, stopping it, and reporting on it.

The worker keeps the controller informed with `ReplicaReport`s, in these states:

    starting    The worker is preparing the code, or the process is running the constructor.
    ready       The replica accepts calls. It reports this after its first health check, and
                again if it takes back a stop.
    stopping    The replica was told to stop, and is finishing its calls. One that was starting is
                interrupted (`replica/interruption.py`), and confirms that with the same report.
    unhealthy   The replica failed its health checks, or it alone got SIGTERM. So the worker is
                stopping it. Only `exited` can follow.
    exited      The process has ended, or could not be started. This is always the last report.

Two more come from the replica, and are events that leave the state as it is:

    configured  The replica has applied a `ConfigureReplica`, or reports the error that this
                raised. The worker passes it on.
    failed      The import, the constructor or the first health check raised. The process exits
                next, and the worker puts the error in its `exited` report.

The worker repeats its report, in the same state, when the replica has its first call, is blocked
(`replica/stuck.py`) or has outgrown its memory limit (`memory.py`).

In the controller, `Deployment.handle_report` turns these reports into the events of
`controller/rollout/lifecycle.py`.
"""

import contextlib
import math
import os
from collections.abc import Callable

import anyio

from miniserve.instance.settings import NodeSettings
from miniserve.spec import full_name
from miniserve.wire.channel import Channel
from miniserve.wire.messages import (
    FAILED_CLEAN_UP_S,
    AutoscalingStats,
    BatchReport,
    BlockageReport,
    ConfigureReplica,
    FirstCall,
    HandlerError,
    Message,
    ReplicaMetrics,
    ReplicaReport,
    RestoreFiles,
    ResumeReplica,
    SetRank,
    StartReplica,
    StopReplica,
    Terminated,
)
from miniserve.worker import stacks
from miniserve.worker.cpu import CPUMeter
from miniserve.worker.environments import Environments
from miniserve.worker.health import HealthChecker
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.memory import MemoryFindings, MemoryGuard, MemoryWatch
from miniserve.worker.spawner import Child
from miniserve.worker.state import NodeState
from miniserve.worker.variables import Reservation
from miniserve.worker.warm.building import WarmStarts
from miniserve.worker.warm.starts import Start

# A start-up that does not react to its interruption within this time is killed.
_INTERRUPT_TIMEOUT_S = 1.0


class ReplicaProcess:
    """Runs the process of one replica, and reports each change through `send_to_controller`."""

    def __init__(
        self,
        command: StartReplica,
        settings: NodeSettings,
        state: NodeState,
        output: ProcessLog,
        memory_watch: MemoryWatch,
        send_to_controller: Callable[[Message], None],
    ) -> None:
        self.id = command.replica_id
        self.deployment_full_name = full_name(command.app, command.spec.name)
        self.callee_full_names = [full_name(command.app, name) for name in command.spec.callees]
        self.report = ReplicaReport(replica_id=self.id, state="starting", log_file=str(output.path))
        self.metrics: ReplicaMetrics | None = None
        """The latest metrics, for a new controller. A replica sends them only when they change."""
        self._command = command
        self._settings = settings
        self._node_state = state
        self._terminated = anyio.Event()
        self._output = output
        self._send_to_controller = send_to_controller
        self._start: Start
        self._child: Child | None = None
        self._kill_scope = anyio.CancelScope()
        """The process is killed at this scope's deadline, which `stop` sets."""
        self._clean_up_deadline = math.inf
        """Replaces the deadline of a replica that has left its start-up when it was interrupted."""
        self._has_been_ready = False
        self._health = HealthChecker(command.config, lambda: self.report.state == "ready")
        self._cpu: CPUMeter | None = None
        self._memory_watch = memory_watch
        self._memory_limit = command.config.max_replica_memory
        self._memory: MemoryGuard | None = None

    async def run(self, warm_starts: WarmStarts, environments: Environments) -> None:
        """Start the process, watch it until it exits or must be killed, and report the exit."""
        error = ""
        try:
            with self._kill_scope:
                reservation = Reservation(self._command.cpus, self._command.gpus)
                environment = await environments.prepare(self, self._command, reservation)
                while await self._run_process(Start(warm_starts, environment)):
                    self._child = None
        except Exception as failure:  # One replica's failure must not end its node.
            error = str(failure) or repr(failure)
        if self._child:
            await self._clean_up(self._child)
            error = self._output.with_last_lines(f"The process {self._child.describe_exit()}.")
        environments.release(self)
        self._report_exit(error)

    async def _run_process(self, start: Start) -> bool:
        """Return True if the process has given up its template, and another is to replace it."""
        self._start = start
        try:
            self._child = await start.spawn_replica(self._output, self._handle_message)
            self._update_report(pid=self._child.pid)
            await self._watch(self._child)
        finally:
            start.close()
        return start.has_diverged and self.report.state == "starting"

    async def _watch(self, child: Child) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._stop_when_unhealthy, child)
            tasks.start_soon(self._stop_when_terminated)
            await child.wait()
            tasks.cancel_scope.cancel()

    async def _stop_when_unhealthy(self, child: Child) -> None:
        verdict = await self._health.wait_until_unhealthy(child.channel)
        self._update_report(state="unhealthy", error=verdict.error)
        self._output.write(f"ERROR {verdict.error}", echo=False)
        if verdict.is_stuck:
            self._output.write(await self.read_stacks())
            self.stop(timeout_s=0)
        else:
            self.stop(is_routed=True)

    async def _stop_when_terminated(self) -> None:
        await self._terminated.wait()
        if not await self._node_state.is_signalled_too() and self.report.state != "unhealthy":
            self._update_report(state="unhealthy", error="It got SIGTERM.")
            self.stop(is_routed=True)

    async def _clean_up(self, child: Child) -> None:
        child.kill()
        await child.wait()
        self._stop_guarding_memory()
        stacks.remove_files(self._settings, child.pid)
        with contextlib.suppress(OSError):
            os.unlink(self._settings.replica_socket(child.pid))

    def _report_exit(self, error: str) -> None:
        was_draining = self._has_been_ready and self.report.state == "stopping"
        if was_draining and self._kill_scope.cancelled_caught:
            self._output.write(
                "WARNING Killed at graceful_shutdown_timeout_s, with work unfinished."
            )
            error = "It was killed at graceful_shutdown_timeout_s."
        if self.metrics:
            # Sent again because, of exited replicas, the controller keeps the latest to report.
            self._send_to_controller(self.metrics)
        # An error that the report already has is the cause of the exit, and says more.
        self._update_report(state="exited", error=self.report.error or error)

    # Commands from the controller and the worker.

    def set_rank(self, command: SetRank) -> None:
        self._send_to_replica(command)

    def configure(self, command: ConfigureReplica) -> None:
        self._health.configure(command.config)
        if command.config.max_replica_memory != self._memory_limit:
            self._memory_limit = command.config.max_replica_memory
            self._stop_guarding_memory()
            self._report_memory(MemoryFindings())
            self._guard_memory()
        self._send_to_replica(command)

    def stop(self, timeout_s: float | None = None, *, is_routed: bool = False) -> None:
        """Have the replica finish its calls and exit. It is killed if that exceeds the timeout.

        `is_routed` is as in `StopReplica`.
        """
        if timeout_s is None:
            timeout_s = self._command.spec.config.graceful_shutdown_timeout_s
        if self._has_been_ready:
            self._kill_within(timeout_s)
        elif self._child is None:
            self._kill_within(0)
        elif self.report.state == "starting" and not self.report.error:
            self._clean_up_deadline = anyio.current_time() + timeout_s
            self._kill_within(min(timeout_s, _INTERRUPT_TIMEOUT_S))
            self._child.interrupt()
        else:
            self._clean_up_deadline = min(self._clean_up_deadline, anyio.current_time() + timeout_s)
            self._kill_within(timeout_s)
        command = StopReplica(replica_id=self.id, timeout_s=timeout_s, is_routed=is_routed)
        self._send_to_replica(command)
        if self.report.state != "unhealthy":
            self._update_report(state="stopping")

    def _kill_within(self, timeout_s: float) -> None:
        deadline = anyio.current_time() + timeout_s
        self._kill_scope.deadline = min(self._kill_scope.deadline, deadline)

    def resume(self, command: ResumeReplica) -> None:
        """Ask the replica to take back a stop. If it still can, it reports `ready` again."""
        self._send_to_replica(command)

    def restore_files(self) -> None:
        self._send_to_replica(RestoreFiles())

    async def read_stacks(self) -> str:
        if self._child is None:
            return "It has no process yet. Its code, environment or template is being prepared."
        return await stacks.read_stacks(self._settings, self._child.pid)

    def sample_cores(self) -> float:
        """The mean number of cores in use since the last sample. Zero unless the state is ready."""
        if self._cpu is None or self.report.state != "ready":
            return 0.0
        return self._cpu.sample_cores()

    def _send_to_replica(self, message: Message) -> None:
        if self._child:
            self._child.channel.send(message)

    # The memory limit.

    def _guard_memory(self) -> None:
        if self._memory_limit is not None and self._child and self._has_been_ready:
            self._memory = MemoryGuard(
                self._memory_watch,
                self._child.pid,
                self._command.spec.version,
                self._memory_limit,
                self._report_memory,
            )

    def _stop_guarding_memory(self) -> None:
        if self._memory:
            self._memory.close()
            self._memory = None

    def _report_memory(self, findings: MemoryFindings) -> None:
        for sentence in filter(None, findings):
            self._output.write(f"WARNING {sentence}")
        self._update_report(**findings._asdict())

    # Messages from the replica.

    def _handle_message(self, channel: Channel, message: Message) -> None:
        match message:
            case ReplicaMetrics():
                self.metrics = message
                self._send_to_controller(message)
            case HandlerError() | BatchReport() | AutoscalingStats():
                self._send_to_controller(message)
            case FirstCall():
                if self._memory:
                    self._memory.budget.on_first_call(anyio.current_time())
                self._update_report(has_had_call=True)
            case Terminated():
                self._terminated.set()
            case BlockageReport():
                self._update_report(blockage=message.blockage)
            case ReplicaReport(state="ready"):
                self._on_ready(message)
            case ReplicaReport(state="configured"):
                self.report.config_id = message.config_id
                self._send_to_controller(message)
            case ReplicaReport(state="failed"):
                self._output.write(f"ERROR It could not start:\n{message.error}", echo=False)
                self.report.error = message.error
                self._kill_within(FAILED_CLEAN_UP_S)
            case ReplicaReport(state="stopping"):
                self._kill_scope.deadline = self._clean_up_deadline

    def _on_ready(self, report: ReplicaReport) -> None:
        if self.report.state == "unhealthy" or self._kill_scope.cancel_called:
            return  # It is too late to keep this replica.
        if self._clean_up_deadline < math.inf:  # It became ready as it was being interrupted.
            self._kill_scope.deadline = self._clean_up_deadline
            return
        self._kill_scope.deadline = math.inf  # A resumed replica has a deadline from its stop.
        if not self._has_been_ready:
            self._has_been_ready = True
            self.report.start = self._start.on_ready(
                report.start.constructor_s if report.start else 0
            )
            self._guard_memory()
            if self._memory:
                self._memory.measure_fresh_replica()
        # Metering begins here, so that the work of starting does not count as load.
        self._cpu = CPUMeter(self.report.pid)
        self._update_report(
            state="ready",
            socket=report.socket,
            port=report.port,
            config_id=report.config_id,
            docs_path=report.docs_path,
        )

    def _update_report(self, **changes: object) -> None:
        self.report = self.report.model_copy(update=changes)
        self._send_to_controller(self.report)
