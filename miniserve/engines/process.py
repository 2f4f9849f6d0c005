"""An engine's process. It is in the replica's process group, so it cannot outlive the replica."""

import asyncio
import codecs
import os
import shlex
import socket
import sys
from collections.abc import Sequence

from miniserve.exceptions import MiniserveError

PORT_PLACEHOLDER = "{port}"
HOST = "127.0.0.1"

_READ_BYTES = 2**16
_KEPT_CHARACTERS = 4000
_SHOWN_LINES = 20
# A child of the engine may keep its output open after it has exited.
_LAST_OUTPUT_WAIT_S = 0.2


class EngineProcess:
    def __init__(self, command: Sequence[str]) -> None:
        self.port = _free_port()
        self.command = [word.replace(PORT_PLACEHOLDER, str(self.port)) for word in command]
        self._last_output = ""
        self._process: asyncio.subprocess.Process | None = None
        self._copying: asyncio.Task[None]

    @property
    def name(self) -> str:
        return os.path.basename(self.command[0])

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self) -> None:
        print(f"Running {shlex.join(self.command)}", flush=True)
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self.command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1", **os.environ, "PATH": search_path()},
            )
        except OSError as error:
            raise MiniserveError(
                f"The program {self.command[0]!r} cannot be run: {error.strerror}. "
                "Install it on this node, or give its full path."
            ) from None
        assert self._process.stdout is not None
        self._copying = asyncio.create_task(self._copy_output(self._process.stdout))

    async def _copy_output(self, output: asyncio.StreamReader) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := await output.read(_READ_BYTES):
            text = decoder.decode(data)
            self._last_output = (self._last_output + text)[-_KEPT_CHARACTERS:]
            print(text, end="", flush=True)

    async def wait(self) -> str:
        """Wait for the exit, and describe it."""
        assert self._process is not None
        code = await self._process.wait()
        await asyncio.wait([self._copying], timeout=_LAST_OUTPUT_WAIT_S)
        if code < 0:
            return f"{self.name} was killed by signal {-code}"
        return f"{self.name} exited with code {code}"

    async def stop(self) -> None:
        """The worker kills both processes if this outlasts `graceful_shutdown_timeout_s`."""
        if self._process is not None and self.is_running:
            self._process.terminate()
            await self.wait()

    def describe_output(self) -> str:
        lines = self._last_output.strip().splitlines()[-_SHOWN_LINES:]
        if not lines:
            return "It wrote nothing."
        return "\n    ".join([f"Its last line: {lines[-1].strip()}", *lines])


def search_path() -> str:
    """PATH, and then this Python's scripts, so that its environment need not be activated."""
    return os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port
