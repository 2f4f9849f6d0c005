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
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from miniserve.app.archive import blob_name
from miniserve.config.base import LENIENT
from miniserve.controller.records import Stored
from miniserve.exceptions import ConfigError, MiniserveError

FORMAT = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (kind TEXT, key TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, key));
    CREATE TABLE blobs (name TEXT PRIMARY KEY, added REAL NOT NULL, data BLOB NOT NULL);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
# A blob is uploaded before the deploy that names it, whose build may take this long.
_BLOB_GRACE_S = 3600

S = TypeVar("S", bound=Stored)

log = logging.getLogger("miniserve")


class StoreError(MiniserveError):
    """The store cannot be opened, read or written."""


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
        with self._translating_errors("open"):
            stored_format = _read_format(path)
            if stored_format > FORMAT:
                raise StoreError(
                    f"{path} has format {stored_format}, from a newer miniserve; this one reads up "
                    f"to {FORMAT}. It has not been touched. Upgrade, or use another MINISERVE_HOME."
                )
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA journal_mode = WAL")
            # With NORMAL, a commit survives the death of any process, but not a loss of power.
            self._db.execute("PRAGMA synchronous = NORMAL")
            if stored_format == 0:
                self._db.executescript(_SCHEMA)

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

    def keep_only_blobs(self, names: Collection[str | None]) -> None:
        """Delete the other blobs, once past their grace period. A failure only wastes space."""
        with contextlib.suppress(sqlite3.Error), self._db:
            cutoff = time.time() - _BLOB_GRACE_S
            rows = self._db.execute("SELECT name FROM blobs WHERE added < ?", [cutoff]).fetchall()
            unused = [(name,) for (name,) in rows if name not in names]
            self._db.executemany("DELETE FROM blobs WHERE name = ?", unused)

    @contextlib.contextmanager
    def _translating_errors(self, action: Literal["open", "read", "write"]) -> Iterator[None]:
        """Turn a failure of SQLite, of the disk or of a record's validation into a StoreError."""
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            message = f"cannot {action} {self._path}: {error}."
            if action != "write":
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
