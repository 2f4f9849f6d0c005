"""The worker's side of the fork server: starting children, and hearing of their ends."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import anyio

from miniserve.instance.child import Launch
from miniserve.instance.entry_points import python_command
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Message
from miniserve.worker import forkserver
from miniserve.worker.logs.capture import ProcessLog

log = logging.getLogger("miniserve")


class Child:
    def __init__(self, output: ProcessLog) -> None:
        self.output = output
        self.pid = 0
        self.code: int | None = None
        self.channel: Channel
        self._exited = anyio.Event()

    def kill(self) -> None:
        if self.pid and self.code is None:
            forkserver.kill_group(self.pid)

    def has_exited(self, code: int) -> None:
        self.code = code
        self._exited.set()

    async def wait(self) -> None:
        """Until it has exited, and its last messages and output have been read."""
        await self._exited.wait()
        # A process that it forked and that left its group can hold the link open.
        with anyio.move_on_after(0.5):
            await self.channel.closed.wait()
        self.channel.link.abort()
        self.output.close()

    @property
    def ending(self) -> str:
        if self.code is None or self.code >= 0:
            return f"exited with code {self.code}"
        hint = " (was it out of memory?)" if self.code == -signal.SIGKILL else ""
        return f"was killed by signal {-self.code}, {signal.strsignal(-self.code)}{hint}"


class Spawner:
    def __init__(self) -> None:
        """Call it before any loop, thread or other socket exists: it forks."""
        self._children: dict[int, Child] = {}
        self._asked: deque[tuple[Child, asyncio.Future[None]]] = deque()
        self._sending = anyio.Lock()
        forkserver.preload()
        self._socket, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            kept = theirs.detach()
            os.closerange(3, kept)
            os.closerange(kept + 1, 256)
            forkserver.serve(str(kept))
        theirs.close()

    async def spawn(
        self,
        entry: str,
        launch: Launch,
        output: ProcessLog,
        on_message: Callable[[Channel, Message], None] = lambda channel, message: None,
        *,
        sockets: Sequence[socket.socket] = (),
        env: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> Child:
        """With `python`, the child is a fresh interpreter. Raises OSError."""
        child = Child(output)
        wish = {"entry": entry, "env": dict(env or {}), "python": python}
        request = json.dumps(wish | {"folder": launch.settings.folder}).encode()
        ours, theirs = socket.socketpair()
        try:
            with theirs, output.open() as pipe:
                descriptors = [pipe.fileno(), *(sock.fileno() for sock in (theirs, *sockets))]
                # One at a time, so that neither side's socket buffer can fill and block it.
                async with self._sending:
                    header = forkserver.LENGTH.pack(len(request))
                    socket.send_fds(self._socket, [header], descriptors)
                    self._socket.sendall(request)
                    self._asked.append((child, forked := asyncio.Future[None]()))
                    with anyio.CancelScope(shield=True):
                        await forked
            child.channel = await Channel(on_message).adopt(ours)
        except BaseException:
            child.kill()
            ours.close()
            output.close()
            raise
        child.channel.send(launch)
        child.channel.link.flush()
        return child

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._listen()
                log.error("The fork server died. Its children are stopped, and started again.")
                self._abandon_children()
                self._restart()
                await anyio.sleep(0.1)
        finally:
            self._abandon_children()

    async def _listen(self) -> None:
        unread = b""
        with contextlib.suppress(ConnectionError):
            while True:
                await anyio.wait_readable(self._socket)
                if not (data := self._socket.recv(65536)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for news in map(json.loads, lines):
                    self._hear(**news)

    def _hear(self, pid: int = 0, error: str = "", exited: int = 0, code: int = 0) -> None:
        if exited:
            self._children.pop(exited).has_exited(code)
            return
        child, forked = self._asked.popleft()
        if error:
            forked.set_exception(OSError(error))
        else:
            child.pid, self._children[pid] = pid, child
            forked.set_result(None)

    def _abandon_children(self) -> None:
        self._socket.close()
        for child in self._children.values():
            child.kill()
            child.has_exited(-signal.SIGKILL)
        self._children.clear()
        while self._asked:
            self._hear(error="the fork server died")
        with contextlib.suppress(OSError):
            os.kill(self._pid, signal.SIGCONT)
            os.waitpid(self._pid, 0)

    def _restart(self) -> None:
        # By now this process has a loop and threads, so the new server is a fresh interpreter.
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [*python_command(f"{forkserver.__name__}:serve"), str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._pid = self._process.pid
