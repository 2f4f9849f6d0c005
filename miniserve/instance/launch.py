"""Starting a node, from the command line or from `serve.start`.

The process that does this is the node's launcher. It starts the worker as a subprocess, and talks
to it as `launch_protocol.py` describes. This module imports little, so that the worker can be
started before the launcher's own slow imports.
"""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import entry_points, home, launch_protocol
from miniserve.instance.launch_protocol import Failed, Ready

_START_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 5
"""How long a worker has to exit after its socket closes, before it gets SIGKILL."""
_PING_TIMEOUT_S = 1


class _Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    messages: socket.socket
    pings: socket.socket


_started_ahead: list[_Spawned] = []
"""The worker from `start_ahead`, until a WorkerProcess takes it."""


def start_ahead() -> None:
    """Start the next WorkerProcess's subprocess early, so that it imports while this one does."""
    if not home.is_claimed(home.path()):
        _started_ahead.append(_spawn_worker(stderr=None))
        atexit.register(_kill_unused_workers)


def _kill_unused_workers() -> None:
    for worker in _started_ahead:
        worker.process.kill()


def _spawn_worker(stderr: int | None) -> _Spawned:
    """Start a worker, which then waits for its settings."""
    messages, worker_messages = socket.socketpair()
    pings, worker_pings = socket.socketpair()
    pings.settimeout(_PING_TIMEOUT_S)
    with worker_messages, worker_pings:
        descriptors = [worker_messages.fileno(), worker_pings.fileno()]
        process = subprocess.Popen(
            [*entry_points.python_command(entry_points.WORKER), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C reaches only the launcher, which then calls `stop`.
        )
    return _Spawned(process, messages, pings)


class WorkerProcess:
    """A worker that this process has started. Unless detached, it ends when this process does."""

    def __init__(self, **settings: Any) -> None:
        """Start a worker with these fields of `NodeSettings`, where None means the default.

        This returns at once, so that the caller can do other work while the worker starts.
        """
        self.port = 0
        """The node's HTTP port, which is known after `wait_until_ready`."""
        if settings.get("detached"):
            worker = _spawn_worker(stderr=subprocess.DEVNULL)
        elif _started_ahead:
            worker = _started_ahead.pop()
        else:
            worker = _spawn_worker(stderr=None)
        self._process, self._socket, self._pings = worker
        self._ping_lock = threading.Lock()
        self._hang_timeout_s = settings.get("hang_timeout_s") or launch_protocol.HANG_TIMEOUT_S
        self._replies = self._socket.makefile()

        fields = {"home": home.path(), "cwd": os.getcwd()}
        fields.update((name, value) for name, value in settings.items() if value is not None)
        self._socket.sendall(launch_protocol.encode_settings(fields))

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._process.pid

    def answers_ping(self) -> bool:
        """False if the worker has ended, or its event loop has not run for about a second."""
        with self._ping_lock, contextlib.suppress(OSError):
            self._pings.send(b"?")
            return bool(self._pings.recv(4096))  # With the answers that came too late.
        return False

    def wait_until_ready(self) -> None:
        """Wait until the node has joined its cluster. Raises MiniserveError if it cannot."""
        self._socket.settimeout(_START_TIMEOUT_S)
        try:
            with self.aborted_on_failure():
                ready = self._read_reply()
        except TimeoutError:
            raise MiniserveError(f"the worker did not start in {_START_TIMEOUT_S} s.") from None
        if ready is None:
            code = self._process.wait()
            raise MiniserveError(f"the worker ended with code {code} as it started.")
        self._socket.settimeout(None)
        self.port = ready.port

    def wait(self) -> None:
        """Wait until the worker ends. Raises MiniserveError unless it was asked to end."""
        code = self._process.wait()
        if code != 0:
            self._read_reply()  # Raises the worker's own error, if it sent one.
            raise MiniserveError(f"the worker ended with code {code}.")

    def stop(self) -> None:
        """Drain the node and wait for it to end. If the wait is interrupted, end it at once."""
        try:
            self._process.send_signal(signal.SIGTERM)
            self._process.send_signal(signal.SIGCONT)  # A paused worker could not drain.
            self._wait_unless_hung()
        finally:
            self.kill()

    def _wait_unless_hung(self) -> None:
        silent_s = 0
        while silent_s < self._hang_timeout_s:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_PING_TIMEOUT_S)
                return
            if self.answers_ping():
                silent_s = 0
            else:
                silent_s += 2 * _PING_TIMEOUT_S

    @contextlib.contextmanager
    def aborted_on_failure(self) -> Iterator[None]:
        """End the node if the block raises, so that a failed command leaves nothing running."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        """End the node within a few seconds. A detached node is asked to end too."""
        self._process.send_signal(signal.SIGTERM)
        self.kill()

    def kill(self) -> None:
        """End the node without draining it, by closing the worker's socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        self._socket.close()
        self._pings.close()
        try:
            self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_reply(self) -> Ready | None:
        """Read the worker's next reply, and raise it if it is an error. None if there is none."""
        try:
            line = self._replies.readline()
        except ConnectionError:
            return None
        if not line:
            return None
        reply = launch_protocol.decode_reply(line)
        if isinstance(reply, Failed):
            if reply.is_bad_input:
                raise ConfigError(reply.error)
            raise MiniserveError(reply.error)
        return reply
