"""The node's temporary folder, which must survive the programs that clean up old files.

systemd-tmpfiles leaves a folder alone while it is locked. Other cleaners go by the age of each
file, so the files are also touched now and then. If they are removed all the same, the worker
notices, and each process restores what it owns.
"""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time

from miniserve.exceptions import MiniserveError

_MAX_PARENT_LENGTH = 60
"""A Unix socket's whole path holds about 100 bytes, and the node's folder and a name must fit."""


def make_temporary_folder() -> str:
    parent = tempfile.gettempdir()
    if len(parent) >= _MAX_PARENT_LENGTH:
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="miniserve-", dir=parent)


class NodeFolder:
    """Holds the locks on the folder and on its lock file, until `remove`."""

    def __init__(self, path: str, lock_file: str) -> None:
        self._path = path
        self._lock_file = lock_file
        # A lock stays after its file has been removed, since other nodes may have that file open.
        self._descriptors: list[int] = []

    def claim(self) -> None:
        """Create and lock whatever is missing. Raises OSError or MiniserveError."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path, 0o700)
        found = os.lstat(self._path)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise MiniserveError(f"{self._path} was removed, and another user has taken its name.")
        if not os.path.exists(self._lock_file):
            self._lock(self._path, os.O_RDONLY, fcntl.LOCK_SH)
            self._lock(self._lock_file, os.O_WRONLY | os.O_CREAT, fcntl.LOCK_EX)

    def touch_files(self) -> None:
        """Renew each file's time of access. This blocks, so call it in a thread."""
        now_ns = time.time_ns()
        for folder, _, names in os.walk(self._path):
            for name in names:
                path = os.path.join(folder, name)
                with contextlib.suppress(OSError):
                    # Python compares a source's time of modification with its bytecode's.
                    os.utime(path, ns=(now_ns, os.lstat(path).st_mtime_ns), follow_symlinks=False)

    def remove(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)
        shutil.rmtree(self._path, ignore_errors=True)

    def _lock(self, path: str, flags: int, mode: int) -> None:
        descriptor = os.open(path, flags, 0o600)
        self._descriptors.append(descriptor)
        fcntl.flock(descriptor, mode)
