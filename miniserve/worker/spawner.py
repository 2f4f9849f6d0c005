"""The worker's side of the fork server: starting children, and learning of their exits."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import anyio

from miniserve.instance import entry_points
from miniserve.instance.child import Launch
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Message
from miniserve.worker import fork_protocol, forkserver
from miniserve.worker.fork_protocol import Exited, Forked, ForkFailed, ForkRequest, Pong
from miniserve.worker.hangs import HangWatch
from miniserve.worker.logs.capture import ProcessLog

_LINK_CLOSE_TIMEOUT_S = 0.5
_RESTART_PAUSE_S = 0.1
_READ_BYTES = 2**16
_FIRST_DESCRIPTOR_AFTER_STDERR = 3
_DESCRIPTORS_TO_CLOSE = 256
"""The worker has only just started when it forks, so its descriptors are all below this."""


class ProcessSetup(NamedTuple):
    """All that a child has from its first instruction, and that it cannot change in time later."""

    python: str | None = None
    """The interpreter to start, or None if the child can be a fork of the fork server."""
    folder: str | None = None
    """The working folder, or None for that of the node."""
    variables: Mapping[str, str] = {}
    """Environment variables to add to the node's. The values may be secrets."""


_AS_THE_NODE = ProcessSetup()


class Child:
    """A process that the fork server started for this worker."""

    def __init__(self, output: ProcessLog, on_message: Callable[[Channel, Message], None]) -> None:
        self.output = output
        self.on_message = on_message
        self.pid = 0
        self.channel: Channel
        self._exit_code: int | None = None
        self._exited = anyio.Event()

    @property
    def has_exited(self) -> bool:
        return self._exit_code is not None

    def deliver(self, channel: Channel, message: Message) -> None:
        self.on_message(channel, message)

    def kill(self) -> None:
        """Kill the child and its process group, unless it has already exited."""
        if self.pid and self._exit_code is None:
            forkserver.kill_group(self.pid)

    def interrupt(self) -> None:
        """Send SIGINT to the child alone."""
        if self.pid and self._exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)

    def on_exit(self, code: int) -> None:
        self._exit_code = code
        self._exited.set()

    async def wait(self) -> None:
        """Wait until the child has exited, and its last messages and output have been read."""
        await self._exited.wait()
        # A process that the child forked, and that left its group, can hold the link open.
        with anyio.move_on_after(_LINK_CLOSE_TIMEOUT_S):
            await self.channel.closed.wait()
        self.channel.link.abort()
        self.output.close()

    def describe_exit(self) -> str:
        """How the child ended, as the rest of a sentence that begins "The process"."""
        if self._exit_code is None or self._exit_code >= 0:
            return f"exited with code {self._exit_code}"
        number = -self._exit_code
        text = f"was killed by signal {number}, {signal.strsignal(number)}"
        if number == signal.SIGKILL:
            text += " (was it out of memory?)"
        return text


class _PendingFork(NamedTuple):
    child: Child
    answered: asyncio.Future[None]


class Spawner:
    """Starts children through the fork server, and replaces that server if it dies or hangs."""

    def __init__(self) -> None:
        """Fork the fork server. Call this before any event loop, thread or other socket exists."""
        self._children: dict[int, Child] = {}
        self._pending: deque[_PendingFork] = deque()
        self._request_lock = anyio.Lock()
        self._hang_watch: HangWatch
        forkserver.preload()
        self._socket, server_end = socket.socketpair()
        self._server_pid = os.fork()
        if self._server_pid == 0:
            descriptor = server_end.detach()
            os.closerange(_FIRST_DESCRIPTOR_AFTER_STDERR, descriptor)
            os.closerange(descriptor + 1, _DESCRIPTORS_TO_CLOSE)
            forkserver.serve(str(descriptor))
        server_end.close()

    async def spawn(
        self,
        entry: str,
        launch: Launch,
        output: ProcessLog,
        *,
        on_message: Callable[[Channel, Message], None] = lambda channel, message: None,
        sockets: Sequence[socket.socket] = (),
        setup: ProcessSetup = _AS_THE_NODE,
        fork_elsewhere: Callable[[ForkRequest, list[int]], Awaitable[int]] | None = None,
    ) -> Child:
        """Start a child at an entry point, and send it `launch`. Raises OSError.

        The child gets its link to the worker, followed by `sockets`. `fork_elsewhere` has a
        template make the process, and returns its pid.
        """
        child = Child(output, on_message)
        request = ForkRequest(
            entry, dict(setup.variables), setup.python, setup.folder, launch.settings.folder
        )
        worker_end, child_end = socket.socketpair()
        try:
            with child_end, output.open_pipe() as pipe:
                descriptors = [pipe.fileno(), child_end.fileno()]
                descriptors += [sock.fileno() for sock in sockets]
                if fork_elsewhere is not None:
                    pid = await fork_elsewhere(request, descriptors)
                    request = request._replace(env={}, adopted_pid=pid)
                await self._request_fork(child, request, descriptors)
            child.channel = await Channel(child.deliver).adopt(worker_end)
        except BaseException:
            child.kill()
            worker_end.close()
            output.close()
            raise
        child.channel.send(launch)
        child.channel.link.flush()
        return child

    async def _request_fork(
        self, child: Child, request: ForkRequest, descriptors: list[int]
    ) -> None:
        # One request at a time, so that neither side's socket buffer can fill and block it.
        async with self._request_lock:
            fork_protocol.send_request(self._socket, request, descriptors)
            answered = asyncio.Future[None]()
            self._pending.append(_PendingFork(child, answered))
            # Shielded, because a cancelled caller needs the pid to kill the child.
            with anyio.CancelScope(shield=True):
                await answered

    async def run(self, hang_timeout_s: float, record_event: Callable[[str], None]) -> NoReturn:
        """Read the fork server's replies. When this is cancelled, every child is killed."""
        try:
            while True:
                self._hang_watch = HangWatch(hang_timeout_s)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._cancel_when_hung, tasks.cancel_scope)
                    await self._read_replies()
                    tasks.cancel_scope.cancel()
                cause = "hung" if self._hang_watch.has_found_hang else "died"
                record_event(
                    f"The fork server {cause}. It is being restarted, and so are its children."
                )
                # If it ran again and found its socket closed, it would remove the node's folder.
                os.kill(self._server_pid, signal.SIGKILL)
                self._stop_server_and_children()
                self._restart_server()
                await anyio.sleep(_RESTART_PAUSE_S)
        finally:
            self._stop_server_and_children()

    async def _cancel_when_hung(self, scope: anyio.CancelScope) -> None:
        def send_ping() -> None:
            with contextlib.suppress(OSError):  # `_read_replies` notices that the server has died.
                fork_protocol.send_request(self._socket, fork_protocol.PING, [])

        await self._hang_watch.wait_until_hung(send_ping)
        scope.cancel()

    async def _read_replies(self) -> None:
        """Handle replies until the fork server's socket closes."""
        partial_line = b""
        with contextlib.suppress(ConnectionError):
            while True:
                await anyio.wait_readable(self._socket)
                data = self._socket.recv(_READ_BYTES)
                if not data:
                    return
                *lines, partial_line = (partial_line + data).split(b"\n")
                for line in lines:
                    self._handle_reply(fork_protocol.decode_reply(line))

    def _handle_reply(self, reply: fork_protocol.Reply) -> None:
        match reply:
            case Forked(pid):
                child, answered = self._pending.popleft()
                child.pid = pid
                self._children[pid] = child
                answered.set_result(None)
            case ForkFailed(error):
                self._pending.popleft().answered.set_exception(OSError(error))
            case Exited(pid, code):
                self._children.pop(pid).on_exit(code)
            case Pong():
                self._hang_watch.on_answer()

    def _stop_server_and_children(self) -> None:
        self._socket.close()  # A fork server that is still alive exits on this.
        for child in self._children.values():
            child.kill()
            child.on_exit(-signal.SIGKILL)
        self._children.clear()
        while self._pending:
            self._handle_reply(ForkFailed("the fork server died"))
        with contextlib.suppress(OSError):
            os.kill(self._server_pid, signal.SIGCONT)  # A paused server would never exit.
            os.waitpid(self._server_pid, 0)

    def _restart_server(self) -> None:
        # This process has a loop and threads by this time, so the server is a fresh interpreter.
        self._socket, server_end = socket.socketpair()
        with server_end:
            descriptor = server_end.fileno()
            command = [*entry_points.python_command(entry_points.FORK_SERVER), str(descriptor)]
            # Kept, because a Popen that is collected while its process runs gives a warning.
            self._server = subprocess.Popen(command, pass_fds=[descriptor])
        self._server_pid = self._server.pid
