"""The controller's state in SQLite: records as JSON, and archives and pickles as blobs.

Most changes are collected by `put` and `delete`, and written together by `commit` at the end of a
step. A change that a user is waiting for goes through `write_now`, which reports failure.
"""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from miniserve.app.archive import blob_name
from miniserve.config.base import LENIENT
from miniserve.controller.records import Stored
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance import reserve

FORMAT = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (kind TEXT, key TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, key));
    CREATE TABLE blobs (name TEXT PRIMARY KEY, added REAL NOT NULL, data BLOB NOT NULL);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_BUSY_TIMEOUT_MS = 5000
"""The default of Python's sqlite3."""
_MAX_LOG_BYTES = 4 * 2**20
"""The write-ahead log is cut back to this size after a large change."""
_MAX_REWRITE_BYTES = 256 * 2**20
"""Rewriting a store that holds more would block the controller for seconds."""

S = TypeVar("S", bound=Stored)

log = logging.getLogger("miniserve")


class StoreError(MiniserveError):
    """The store cannot be opened, read or written."""


class BlobInfo(NamedTuple):
    name: str
    size: int
    age_s: float
    """The time since it was last uploaded."""


class _RowKey(NamedTuple):
    kind: str
    key: str


def _row_key(record: Stored) -> _RowKey:
    return _RowKey(record.table, record.key)


class Store:
    """One SQLite file, and the changes that wait to be written to it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._changed: dict[_RowKey, Stored | None] = {}
        """The changes that wait for `commit`. None stands for a deletion."""
        self._is_failing = False
        self._open()

    def _open(self) -> None:
        path = self._path
        with self._translating_errors("open"):
            stored_format = _read_format(path)
            if stored_format > FORMAT:
                raise StoreError(
                    f"{path} has format {stored_format}, from a newer miniserve; this one reads up "
                    f"to {FORMAT}. It has not been touched. Upgrade, or use another MINISERVE_HOME."
                )
            self._db = sqlite3.connect(path)
            if stored_format == 0:
                self._db.execute("PRAGMA auto_vacuum = FULL")  # The file shrinks with its content.
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute(f"PRAGMA journal_size_limit = {_MAX_LOG_BYTES}")
            # With NORMAL, a commit survives the death of any process, but not a loss of power.
            self._db.execute("PRAGMA synchronous = NORMAL")
            if stored_format == 0:
                self._db.executescript(_SCHEMA)

    def restore_file(self) -> None:
        """Write the store again if its file was removed. The open connection still has it all."""
        if os.path.exists(self._path):
            return
        with self._translating_errors("write"):
            draft = f"{self._path}.draft"
            with contextlib.closing(sqlite3.connect(draft)) as restored:
                self._db.backup(restored)
            self._db.close()
            for suffix in ("-wal", "-shm"):
                Path(self._path + suffix).unlink(missing_ok=True)
            os.replace(draft, self._path)
        self._open()

    # Records

    def load(self, kind: type[S]) -> list[S]:
        with self._translating_errors("read"):
            rows = self._db.execute("SELECT json FROM records WHERE kind = ?", [kind.table])
            return [kind.model_validate_json(text, context=LENIENT) for (text,) in rows]

    def put(self, record: Stored) -> None:
        """Have the next commit write the record, with the values that it has by then."""
        self._changed[_row_key(record)] = record

    def delete(self, record: Stored) -> None:
        self._changed[_row_key(record)] = None

    def commit(self) -> None:
        """Write the collected changes. If that fails, as on a full disk, they wait for the next."""
        if not self._changed:
            return
        try:
            self._write(self._changed)
        except StoreError as error:
            if not self._is_failing:
                log.error("%s Serving goes on.", error)
            self._is_failing = True
        else:
            self._changed.clear()
            self._is_failing = False

    def write_now(self, records: Collection[Stored]) -> None:
        """Write the records and wait for the disk. If this raises, none of them was written."""
        for record in records:
            with self._translating_errors("write"):
                text = record.model_dump_json()
            _check_readable(record, text)
        with self._translating_errors("write"):
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            self._write({_row_key(record): record for record in records})
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")
        for record in records:
            self._changed.pop(_row_key(record), None)

    def _write(self, changes: dict[_RowKey, Stored | None]) -> None:
        with self._translating_errors("write"), self._db:
            for row_key, record in changes.items():
                if record is None:
                    self._db.execute("DELETE FROM records WHERE kind = ? AND key = ?", row_key)
                else:
                    row = (row_key.kind, row_key.key, record.model_dump_json())
                    self._db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)

    # Blobs

    def put_blob(self, data: bytes) -> str:
        """Store a blob and return its name. Storing it again renews its grace period."""
        name = blob_name(data)
        with self._translating_errors("write"), self._db:
            self._db.execute(
                "INSERT INTO blobs VALUES (?, ?, ?) "
                "ON CONFLICT (name) DO UPDATE SET added = excluded.added",
                (name, time.time(), data),
            )
        return name

    def blob(self, name: str) -> bytes | None:
        with self._translating_errors("read"):
            row = self._db.execute("SELECT data FROM blobs WHERE name = ?", [name]).fetchone()
        if row is None:
            return None
        data: bytes = row[0]
        return data

    def list_blobs(self) -> list[BlobInfo]:
        """The latest upload comes first. If the store cannot be read, the list is empty."""
        query = "SELECT name, length(data), ? - added FROM blobs ORDER BY added DESC"
        with contextlib.suppress(sqlite3.Error):
            return [BlobInfo(*row) for row in self._db.execute(query, [time.time()])]
        return []

    def delete_blobs(self, names: Collection[str]) -> None:
        """Delete blobs, and give their space back to the disk. A failure only wastes space."""
        with contextlib.suppress(sqlite3.Error):
            with self._db:
                self._db.executemany("DELETE FROM blobs WHERE name = ?", [[name] for name in names])
            free_pages = self._pragma("freelist_count")
            used_pages = self._pragma("page_count") - free_pages
            used_bytes = used_pages * self._pragma("page_size")
            if free_pages > used_pages and used_bytes < _MAX_REWRITE_BYTES:
                # Only the store of an earlier release has free pages. This converts it.
                self._db.execute("PRAGMA auto_vacuum = FULL")
                self._db.execute("VACUUM")
            self._db.execute("PRAGMA busy_timeout = 0")  # A backup may be reading for long.
            try:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    @contextlib.contextmanager
    def _translating_errors(self, action: Literal["open", "read", "write"]) -> Iterator[None]:
        """Turn a failure of SQLite, of the disk or of a record's validation into a StoreError."""
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            message = f"cannot {action} {self._path}: {error}."
            if self._path != ":memory:" and reserve.is_disk_full(os.path.dirname(self._path)):
                message += " The disk is full. Free some space. What is stored is unharmed."
            elif action != "write":
                message += " Move it away to start without its applications."
            raise StoreError(message) from None


def _check_readable(record: Stored, text: str) -> None:
    """Refuse a record whose JSON `load` could not read. It would stop every later controller."""
    try:
        type(record).model_validate_json(text, context=LENIENT)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise ConfigError(
            f"{record.table} {record.key} cannot be stored, as it could not be read back: {cause}. "
            "Simplify its user_config or args."
        ) from None


def _read_format(path: str) -> int:
    """The format of the store at `path`. It is 0 for a new store, whose file this creates."""
    if path == ":memory:":
        return 0
    os.close(os.open(path, os.O_CREAT, 0o600))  # Only for its owner, since it holds env_vars.
    # Read-only, since closing any other connection would move the write-ahead log into the file.
    with contextlib.closing(sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)) as db:
        return int(db.execute("PRAGMA user_version").fetchone()[0])
