"""Finds what a fork of this process would lose, or would wrongly share with other forks.

Each description names the thing, and fits after "has left". It reads /proc, so it needs Linux.
"""

import fcntl
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from miniserve.warm import forks
from miniserve.warm.threads import describe_threads

# A thread or a process that was told to end may need a moment.
_SETTLE_S = 0.5
_POLL_S = 0.01
_MAX_HAZARDS = 4
_SHAREABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


class _Descriptor(NamedTuple):
    number: int
    target: str


class Hazards:
    """Compares the process with how it was when this object was made."""

    def __init__(self) -> None:
        self._own_descriptors = set(_list_descriptors())
        self._own_mappings = set(_list_shared_mappings())
        self._temporary_paths: list[str] = []
        self._is_watching = True
        sys.addaudithook(self._on_audit_event)

    def stop(self) -> None:
        """An audit hook cannot be removed, so the forks keep one that does nothing."""
        self._is_watching = False

    def _on_audit_event(self, event: str, arguments: tuple[object, ...]) -> None:
        if self._is_watching and event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            self._temporary_paths.append(os.fsdecode(arguments[0]))  # type: ignore[arg-type]

    def find(self) -> list[str]:
        """Describe each hazard."""
        if _has_initialized_cuda():
            return ["CUDA initialised"]  # Its threads and descriptors would only add noise.
        hazards = _describe_running_work()
        for descriptor in sorted(set(_list_descriptors()) - self._own_descriptors):
            hazards += filter(None, [_describe_descriptor(descriptor)])
        for name in sorted(set(_list_shared_mappings()) - self._own_mappings):
            hazards.append(f"shared memory ({name})")
        for path in filter(os.path.exists, self._temporary_paths):
            hazards.append(f"the temporary path {path}")
        return list(dict.fromkeys(hazards))[:_MAX_HAZARDS]


def _describe_running_work() -> list[str]:
    """Describe the threads and child processes that do not end soon."""
    if _list_running_work():
        # Libraries such as OpenBLAS stop their threads before any fork, and restart them on demand.
        pid = forks.fork()
        if pid == 0:
            os._exit(0)
        psutil.Process(pid).wait()
    deadline = time.monotonic() + _SETTLE_S
    while _list_running_work() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return _list_running_work()


def _list_running_work() -> list[str]:
    work = describe_threads()
    if _has_children():
        work.append("a child process")
    return work


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_initialized_cuda() -> bool:
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return True
    return any(descriptor.target.startswith("/dev/nvidia") for descriptor in _list_descriptors())


def _list_descriptors() -> Iterator[_Descriptor]:
    for name in os.listdir("/proc/self/fd"):
        try:
            yield _Descriptor(int(name), os.readlink(f"/proc/self/fd/{name}"))
        except FileNotFoundError:
            continue  # It is the one with which the folder was listed.


def _describe_descriptor(descriptor: _Descriptor) -> str | None:
    """None if forks can share it, or if `separate_read_positions` gives each its own."""
    number, target = descriptor
    mode = os.fstat(number).st_mode
    flags = fcntl.fcntl(number, fcntl.F_GETFL)
    if stat.S_ISSOCK(mode):
        return _describe_socket(number)
    if target in _SHAREABLE_DEVICES or stat.S_ISDIR(mode):
        return None
    if not stat.S_ISREG(mode):
        return f"an open {target.removeprefix('anon_inode:').partition(':')[0]}"
    access = flags & os.O_ACCMODE
    if access == os.O_RDONLY or (access == os.O_WRONLY and flags & os.O_APPEND):
        return None
    return f"{target} open for writing"


def _describe_socket(number: int) -> str:
    for connection in psutil.Process().net_connections():
        if connection.fd == number and connection.raddr:
            return f"an open socket to {connection.raddr[0]}:{connection.raddr[1]}"
    return "an open socket"


def _list_shared_mappings() -> Iterator[str]:
    """The writable mappings that a fork would not copy, such as a lock of multiprocessing."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        _, permissions, _, _, _, *path = line.split(maxsplit=5)
        if permissions.startswith("rw") and permissions.endswith("s"):
            yield "".join(path).removesuffix(" (deleted)")


def separate_read_positions() -> None:
    """In a fork, reopen each file that is open for reading. Forks would share its position."""
    for number, _ in list(_list_descriptors()):
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(number).st_mode):
            reopened = os.open(f"/proc/self/fd/{number}", flags)
            os.lseek(reopened, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(reopened, number, inheritable=os.get_inheritable(number))
            os.close(reopened)
