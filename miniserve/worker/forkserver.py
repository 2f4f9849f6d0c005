"""The parent of every child. It has imported the framework and nothing else, and has no threads,
so a child is a fork that shares its memory.

It reads requests from the worker, each with descriptors, and writes back lines of JSON:
`{"pid": ...}` or `{"error": ...}` for each request in order, and `{"exited": pid, "code": ...}`.
When the worker goes, however it goes, this process removes the children and the node's folder.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import sys
import time
import traceback
from typing import Any, NoReturn

from miniserve.instance.entry_points import python_command

LENGTH = struct.Struct(">I")

_PRELOADED = ("replica.main", "app.builder", "proxy.main", "controller.main")
# macOS's system libraries are not safe to use after a fork.
_CAN_FORK = sys.platform != "darwin"


def preload() -> None:
    for name in _PRELOADED if _CAN_FORK else ():
        importlib.import_module(f"miniserve.{name}")
    # Each child would import these on first use, and that would be half of its start.
    for name in ("anyio._backends._asyncio", "encodings.idna", "encodings.cp437"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # A collection writes to every object that it looks at, which would unshare their pages.
    gc.freeze()


def serve(descriptor: str) -> NoReturn:
    worker = socket.socket(fileno=int(descriptor))
    os.setpgid(0, 0)  # So that it outlives a signal to the worker's whole group.
    preload()
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    children: set[int] = set()
    folder, is_orphaned = "", False
    try:
        while True:
            ready, _, _ = select.select([worker.fileno(), signalled], [], [])
            if signalled in ready:
                os.read(signalled, 4096)
                _reap(worker, children)
            if worker.fileno() in ready:
                request, descriptors = _read_request(worker)
                folder = request["folder"]
                _fork(worker, children, request, descriptors, (signalled, wake))
    except ConnectionError:
        is_orphaned = True
    finally:
        for pid in children:
            kill_group(pid)
        _wait_for_all()
        if is_orphaned and folder:
            _remove(folder)
        os._exit(0)


def _wait_for_all() -> None:
    """A killed child keeps its sockets until it next runs. One stuck in a driver may never."""
    deadline = time.monotonic() + 2
    with contextlib.suppress(ChildProcessError):  # None is left.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.002)


def _remove(folder: str) -> None:
    # A child that is being killed, or a node that it launched, may still add a file.
    for _ in range(20):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.05)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _reap(worker: socket.socket, children: set[int]) -> None:
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        children.discard(ended[0])
        kill_group(ended[0])  # Whatever it started goes with it.
        _tell(worker, exited=ended[0], code=os.waitstatus_to_exitcode(ended[1]))


def _read_request(worker: socket.socket) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(worker, LENGTH.size, 8)
    text, size = b"", LENGTH.unpack(header)[0] if header else 0
    # In a loop, since a child's exit interrupts even a read that waits for all.
    while len(text) < size and (part := worker.recv(size - len(text))):
        text += part
    if not header or len(text) < size:
        raise ConnectionResetError
    return json.loads(text), descriptors


def _fork(
    worker: socket.socket,
    children: set[int],
    request: Any,
    descriptors: list[int],
    own: tuple[int, ...],
) -> None:
    try:
        pid = os.fork()
    except OSError as error:
        _tell(worker, error=str(error))
    else:
        if pid == 0:
            _become_child(request, descriptors, (worker.detach(), *own))
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # Here too, so that the group exists before anyone signals it.
        children.add(pid)
        _tell(worker, pid=pid)
    for descriptor in descriptors:
        os.close(descriptor)


def _tell(worker: socket.socket, **news: Any) -> None:
    worker.sendall(json.dumps(news).encode() + b"\n")


def _become_child(request: Any, descriptors: list[int], inherited: tuple[int, ...]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        output, *sockets = descriptors
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, *inherited):
            os.close(descriptor)
        os.environ.update(request["env"])
        arguments = [request["entry"], *map(str, sockets)]
        if python := request["python"] or (None if _CAN_FORK else sys.executable):
            for descriptor in sockets:
                os.set_inheritable(descriptor, True)
            os.execv(python, [*python_command(f"{__name__}:enter", python), *arguments])
        enter(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def enter(entry: str, *descriptors: str) -> None:
    """Run a child's `module:function` with its sockets."""
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors]
    for sock in sockets:
        sock.set_inheritable(False)
    gc.enable()
    sys.argv[:] = ["miniserve"]
    module, _, function = entry.partition(":")
    getattr(importlib.import_module(module), function)(*sockets)
