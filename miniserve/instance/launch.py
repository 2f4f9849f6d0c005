"""Starting a node, from the command line or from `serve.start`."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
from typing import Any

from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import home
from miniserve.instance.entry_points import python_command

_START_TIMEOUT_S = 120

_ahead: list[tuple[socket.socket, subprocess.Popen[bytes]]] = []


def _spawn(output: int | None) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    with theirs:
        return ours, subprocess.Popen(
            [*python_command("miniserve.worker.main:main"), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then drains.
        )


def start_ahead() -> None:
    """Begin the next WorkerProcess's process now, so that it imports while this one does."""
    if not home.is_locked(os.path.join(home.path(), "instance.lock")):
        _ahead.append(_spawn(None))
        atexit.register(lambda: _ahead[0][1].kill() if _ahead else None)  # It was not needed.


class WorkerProcess:
    """A worker that this process has started. Unless detached, it ends when this process does."""

    def __init__(self, **settings: Any) -> None:
        """Returns at once, so that the caller can work while the worker starts."""
        self.port = 0
        output = subprocess.DEVNULL if settings.get("detached") else None
        self._socket, self._process = _ahead.pop() if _ahead and not output else _spawn(output)
        self._lines = self._socket.makefile()
        given = {key: value for key, value in settings.items() if value is not None}
        line = json.dumps({"home": home.path(), "cwd": os.getcwd(), **given})
        self._socket.sendall(line.encode() + b"\n")

    def wait_until_ready(self) -> None:
        self._socket.settimeout(_START_TIMEOUT_S)
        try:
            news = self._hear()
        except BaseException:
            self.kill()
            raise
        if "port" not in news:
            raise MiniserveError(
                f"the worker ended with code {self._process.wait()} as it started."
            )
        self._socket.settimeout(None)
        self.port = news["port"]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> None:
        """Until it ends. Raises MiniserveError if it did not end by being asked to."""
        if code := self._process.wait():
            self._hear()
            raise MiniserveError(f"the worker ended with code {code}.")

    def stop(self) -> None:
        """Drain. If that is interrupted, end it at once."""
        try:
            self._process.send_signal(signal.SIGTERM)
            self._process.wait()
        finally:
            self.kill()

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._socket.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _hear(self) -> dict[str, Any]:
        news: dict[str, Any] = {}
        with contextlib.suppress(ConnectionError):
            news = json.loads(self._lines.readline() or "{}")
        if "error" in news:
            raise (ConfigError if news["code"] == 2 else MiniserveError)(news["error"])
        return news
