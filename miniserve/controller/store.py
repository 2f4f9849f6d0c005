"""The controller's state in SQLite: records as JSON, and archives and pickles as blobs."""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from typing import TypeVar
from urllib.parse import quote

from miniserve.app.archive import blob_name
from miniserve.config.base import LENIENT
from miniserve.controller.records import Stored
from miniserve.exceptions import MiniserveError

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
    pass


class Store:
    def __init__(self, path: str) -> None:
        self._path = path
        self._changed: dict[tuple[str, str], Stored | None] = {}
        self._is_failing = False
        with self._reporting("open"):
            found = 0 if path == ":memory:" else _format_of(path)
            if found > FORMAT:
                raise StoreError(
                    f"{path} has format {found}, from a newer miniserve; this one reads up to "
                    f"{FORMAT}. It has not been touched. Upgrade, or use another MINISERVE_HOME."
                )
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA journal_mode = WAL")
            # A commit survives any process's death. `write_now` also waits for the disk.
            self._db.execute("PRAGMA synchronous = NORMAL")
            if not found:
                self._db.executescript(_SCHEMA)

    def load(self, kind: type[S]) -> list[S]:
        with self._reporting("read"):
            rows = self._db.execute("SELECT json FROM records WHERE kind = ?", [kind.table])
            return [kind.model_validate_json(text, context=LENIENT) for (text,) in rows]

    def put(self, record: Stored) -> None:
        """It is written, as it is by then, at the next commit."""
        self._changed[record.table, record.key] = record

    def delete(self, record: Stored) -> None:
        self._changed[record.table, record.key] = None

    def commit(self) -> None:
        """A full disk does not stop the controller: the changes wait for a later commit."""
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
        """All of them are on the disk when this returns, or none is and it raises."""
        with self._reporting("write"):
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            self._write({(record.table, record.key): record for record in records})
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")
        for record in records:
            self._changed.pop((record.table, record.key), None)

    def _write(self, changes: dict[tuple[str, str], Stored | None]) -> None:
        with self._reporting("write"), self._db:
            for place, record in changes.items():
                if record is None:
                    self._db.execute("DELETE FROM records WHERE kind = ? AND key = ?", place)
                else:
                    row = *place, record.model_dump_json()
                    self._db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)

    def put_blob(self, data: bytes) -> str:
        row = blob_name(data), time.time(), data
        with self._reporting("write"), self._db:
            again = "ON CONFLICT (name) DO UPDATE SET added = excluded.added"
            self._db.execute(f"INSERT INTO blobs VALUES (?, ?, ?) {again}", row)
        return row[0]

    def blob(self, name: str) -> bytes | None:
        with self._reporting("read"):
            row = self._db.execute("SELECT data FROM blobs WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def keep_only_blobs(self, names: Collection[str | None]) -> None:
        with contextlib.suppress(sqlite3.Error), self._db:
            old = time.time() - _BLOB_GRACE_S
            rows = self._db.execute("SELECT name FROM blobs WHERE added < ?", [old]).fetchall()
            unused = [row for row in rows if row[0] not in names]
            self._db.executemany("DELETE FROM blobs WHERE name = ?", unused)

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError) as error:
            advice = "" if verb == "write" else " Move it away to start without its applications."
            raise StoreError(f"cannot {verb} {self._path}: {error}.{advice}") from None


def _format_of(path: str) -> int:
    os.close(os.open(path, os.O_CREAT, 0o600))  # It holds env_vars.
    # Read-only, since closing any other connection moves the log into the file.
    with contextlib.closing(sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)) as db:
        return int(db.execute("PRAGMA user_version").fetchone()[0])
