"""The fork server: the parent process of every controller, proxy, replica and builder.

It has imported the framework and nothing else, and it has no threads. A child therefore costs only
a fork, and shares this process's memory. The worker asks for children by `fork_protocol.py`.

Each child leads a process group, and the rest of the group ends with the child. When the worker
ends, for whatever reason, the fork server kills those groups and removes the node's folder.

On Linux it is a subreaper. So it becomes the parent of a template's forks, and it reaps whatever a
replica leaves behind, which the first process of a container might not do.
"""

import contextlib
import functools
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from typing import NoReturn

from miniserve.instance import entry_points
from miniserve.worker import fork_protocol
from miniserve.worker.fork_protocol import Exited, Forked, ForkFailed, ForkRequest, Pong

_FORK_IS_SAFE = sys.platform != "darwin"
"""The system libraries of macOS are not safe to use after a fork, so there every child execs."""
_IMPORTED_ON_FIRST_USE = ("anyio._backends._asyncio", "encodings.idna", "encodings.cp437")
"""Importing these in each child would take half of its start-up time."""
_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM)
_GROUP_GRACE_S = 1.0
"""The time between SIGTERM and SIGKILL for the processes that a child has left behind.

One of those may be multiprocessing's resource tracker, which then removes the shared memory.
"""
_GROUP_POLL_S = 0.01
_PR_SET_CHILD_SUBREAPER = 36
_REAP_TIMEOUT_S = 2
_REAP_POLL_S = 0.002
_REMOVE_ATTEMPTS = 20
_REMOVE_RETRY_S = 0.05


def preload() -> None:
    """Import all that children need. The worker calls this too, to share the memory."""
    if _FORK_IS_SAFE:
        for entry in entry_points.PRELOADED:
            entry_points.resolve(entry)
    for module in _IMPORTED_ON_FIRST_USE:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # A collection writes to every object that it looks at, which would unshare their pages.
    gc.freeze()


def serve(worker_descriptor: str) -> NoReturn:
    """The fork server's entry point."""
    worker = socket.socket(fileno=int(worker_descriptor))
    os.setpgid(0, 0)  # In a group of its own, it survives a signal to the worker's whole group.
    preload()
    ForkServer(worker).run()


def kill_group(pid: int) -> None:
    """Kill a child and every process that it started."""
    _signal_group(pid, signal.SIGKILL)


def _signal_group(pid: int, number: int) -> bool:
    """Return False if the group has no process left."""
    try:
        os.killpg(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class ForkServer:
    """Forks a child for each of the worker's requests, and reports each exit."""

    def __init__(self, worker: socket.socket) -> None:
        self._worker = worker
        self._children: set[int] = set()
        self._unreported: dict[Exited, float] = {}
        """The exits of the children whose groups are ending, and when each group is killed."""
        self._node_folder = ""
        # A signal does nothing but write to this pipe, which wakes `select`. SIGINT and SIGTERM
        # must not end this process, since it has to outlive the worker.
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in _HANDLED_SIGNALS:
            signal.signal(number, lambda number, frame: None)

    def run(self) -> NoReturn:
        worker_has_gone = False
        try:
            while True:
                self._handle_events()
        except ConnectionError:
            worker_has_gone = True
        finally:
            for pid in self._children:
                kill_group(pid)
            for pid, _ in self._unreported:
                kill_group(pid)
            _wait_for_children(self._children)
            # After any other error the worker starts a new fork server, and needs the folder.
            if worker_has_gone and self._node_folder:
                _remove_folder(self._node_folder)
            os._exit(0)

    def _handle_events(self) -> None:
        timeout_s = _GROUP_POLL_S if self._unreported else None
        readable, _, _ = select.select(
            [self._worker.fileno(), self._wakeup_reader], [], [], timeout_s
        )
        if self._wakeup_reader in readable:
            os.read(self._wakeup_reader, 4096)
            self._reap()
        self._report_exits()
        if self._worker.fileno() in readable:
            request, descriptors = fork_protocol.receive_request(self._worker)
            if request == fork_protocol.PING:
                fork_protocol.send_reply(self._worker, Pong())
                return
            self._node_folder = request.folder
            if request.adopted_pid is None:
                self._fork(request, descriptors)
            else:
                self._adopt(request.adopted_pid)
            for descriptor in descriptors:
                os.close(descriptor)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if pid not in self._children:
                continue  # An orphan, which only a subreaper gets.
            self._children.discard(pid)
            _signal_group(pid, signal.SIGTERM)
            exited = Exited(pid, os.waitstatus_to_exitcode(status))
            self._unreported[exited] = time.monotonic() + _GROUP_GRACE_S

    def _report_exits(self) -> None:
        """Report each exit once its group has ended, so that a successor finds its ports free."""
        for exited, kill_at in list(self._unreported.items()):
            pid, _ = exited
            if time.monotonic() >= kill_at or not _signal_group(pid, 0):
                kill_group(pid)
                del self._unreported[exited]
                fork_protocol.send_reply(self._worker, exited)

    def _adopt(self, pid: int) -> None:
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            fork_protocol.send_reply(self._worker, ForkFailed("the forked process has died"))
            return
        self._children.add(pid)
        fork_protocol.send_reply(self._worker, Forked(pid))

    def _fork(self, request: ForkRequest, descriptors: list[int]) -> None:
        if request.entry not in (entry_points.CONTROLLER, entry_points.PROXY):
            _become_subreaper()  # Only now, so that it does not delay the node's start.
        try:
            pid = os.fork()
        except OSError as error:
            fork_protocol.send_reply(self._worker, ForkFailed(str(error)))
            return
        if pid == 0:
            self._run_child(request, descriptors)
        with contextlib.suppress(OSError):
            # The child does this too. Doing it here makes the group exist before it is signalled.
            os.setpgid(pid, pid)
        self._children.add(pid)
        fork_protocol.send_reply(self._worker, Forked(pid))

    # The rest of the class runs in the new child.

    def _run_child(self, request: ForkRequest, descriptors: list[int]) -> NoReturn:
        try:
            output, *sockets = descriptors
            self._detach_from_server(output)
            os.environ.update(request.env)
            if request.cwd:
                os.chdir(request.cwd)
            if request.python or not _FORK_IS_SAFE:
                _exec(request.python or sys.executable, request.entry, sockets)
            enter(request.entry, *map(str, sockets))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # A child must never return into the server's loop.

    def _detach_from_server(self, output: int) -> None:
        """Take a new process group, default signal handling, and `output` as stdout and stderr."""
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in _HANDLED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, self._worker.detach(), self._wakeup_reader, self._wakeup_writer):
            os.close(descriptor)


@functools.cache
def _become_subreaper() -> None:
    """From now on, Linux makes this process the parent of any descendant that has lost its own."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _exec(python: str, entry: str, sockets: list[int]) -> NoReturn:
    """Replace this child with a fresh interpreter, which goes on in `enter`."""
    for descriptor in sockets:
        os.set_inheritable(descriptor, True)
    command = entry_points.python_command(entry_points.FRESH_CHILD, python)
    os.execv(python, [*command, entry, *map(str, sockets)])


def enter(entry: str, *descriptors: str) -> None:
    """Call a child's entry point with its sockets, in a fork or in a fresh interpreter."""
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors]
    for sock in sockets:
        sock.set_inheritable(False)
    gc.enable()
    sys.argv[:] = ["miniserve"]  # User code may parse its arguments as it is imported.
    entry_points.resolve(entry)(*sockets)


def _wait_for_children(pids: set[int]) -> None:
    """Wait for killed children, which hold their sockets open until they have exited.

    The wait is limited, because a child that is stuck in a driver may never exit.
    """
    deadline = time.monotonic() + _REAP_TIMEOUT_S
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while time.monotonic() < deadline:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            pids.discard(pid)
            if pid == 0 and not pids:
                return  # Orphans that have left their groups may run on.
            if pid == 0:
                time.sleep(_REAP_POLL_S)


def _remove_folder(folder: str) -> None:
    # A child that is being killed, or a node that it launched, may still add a file.
    for _ in range(_REMOVE_ATTEMPTS):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(_REMOVE_RETRY_S)
