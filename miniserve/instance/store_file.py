"""Work on the store's file that needs no knowledge of its records. See `controller/store.py`."""

import contextlib
import os
import sqlite3

from miniserve.exceptions import MiniserveError


def checkpoint(path: str) -> None:
    """Move the write-ahead log into the file, so that a copy of the file alone is complete.

    Call it once no controller runs. If it fails, the log stays, and the next start reads that.
    """
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def copy(path: str, destination: str) -> None:
    """Write a consistent copy of a store, which may be in use, to a file that is empty."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("VACUUM INTO ?", [os.path.abspath(destination)])
    except sqlite3.Error as error:
        raise MiniserveError(f"cannot copy {path}: {error}.") from None
