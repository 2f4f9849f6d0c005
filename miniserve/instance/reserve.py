"""A file in the home that holds a little disk space, so that a head can start on a full disk."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from miniserve.instance import home

_RESERVE_BYTES = 2 * 2**20
"""Enough for the small files of a start, and for the code of ordinary applications."""
_ROOMY_BYTES = 4 * _RESERVE_BYTES


def is_disk_full(folder: str) -> bool:
    try:
        return shutil.disk_usage(folder).free < _RESERVE_BYTES // 2
    except OSError:
        return False


def adjust(home_folder: str) -> None:
    """Give the reserve up if the disk is full, and set it aside again if there is room."""
    reserve = Path(home_folder, home.RESERVE_FILE)
    with contextlib.suppress(OSError):
        if is_disk_full(home_folder):
            reserve.unlink()
        elif shutil.disk_usage(home_folder).free > _ROOMY_BYTES and not reserve.exists():
            reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # A file system may compress zeros.


def explain(error: OSError, home_folder: str) -> str:
    """The message for an error that has kept a node from starting."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return str(error)
    path = error.filename or home_folder
    return (
        f"cannot write {path}: the disk is full ({error.strerror}). Free some space, and start "
        "again. The stored applications are unharmed."
    )
