"""The log files of a node: their names, their format, and writing to them.

A process's file is `APP#DEPLOYMENT#PROCESS.log`. When it is full it is renamed to end in `.log.1`,
replacing the one before. Each line is a time in epoch seconds, a space, and the text.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from miniserve.exceptions import ConfigError
from miniserve.worker.logs.echo import Echo

CURRENT_SUFFIX = ".log"
ROTATED_SUFFIX = ".log.1"
NAME_SEPARATOR = "#"
LINE = re.compile(r"^(\d+\.\d{6}) (.*)\n", re.MULTILINE)
"""Matches only whole lines, so that one which a full disk has torn does not hide the others."""

_ROTATE_VARIABLE = "MINISERVE_LOG_ROTATE_BYTES"
_DEFAULT_ROTATE_BYTES = 10 * 2**20
_KEPT_FILES = 500
_PRUNE_EVERY_FILES = 50
_MIN_TIME_STEP_S = 2e-6
"""Times are written in microseconds. A step of two still rises after rounding."""
_MAX_NAME_PART_LENGTH = 80
"""Three parts of this length fit in the 255 bytes of a file's name."""


class LogSource(NamedTuple):
    """The process that a file belongs to. A part that does not apply to it is empty."""

    app: str
    deployment: str
    process: str


def name_part(name: str) -> str:
    """Make one field of a LogSource safe for a file's name. A long one loses its middle."""
    quoted = quote(name, safe="")
    if len(quoted) <= _MAX_NAME_PART_LENGTH:
        return quoted
    return f"{quoted[:50]}~{quoted[-29:]}"


class LogStore:
    """Appends lines to the files in one folder, rotates those files, and removes the oldest."""

    def __init__(self, folder: Path, echo: Echo) -> None:
        self.folder = folder
        self.written_until = time.time()
        """Every line up to this time is in its file. A reader in another thread may rely on it."""
        self._last_time = self.written_until
        self._echo = echo
        self._rotate_bytes = _rotate_bytes()
        self._files_added = 0
        self._is_failing = False

    def add_file(self, source: LogSource) -> Path:
        """Return the path for a new process's lines, and now and then remove old files."""
        if self._files_added % _PRUNE_EVERY_FILES == 0:
            self._prune()
        self._files_added += 1
        stem = NAME_SEPARATOR.join(name_part(name) for name in source)
        return self.folder / f"{stem}{CURRENT_SUFFIX}"

    def append(self, path: Path, lines: list[str]) -> None:
        """Store lines. If that fails they are lost, and the first such failure is echoed."""
        timed_lines = [f"{self._next_time():.6f} {line}\n" for line in lines]
        try:
            self._write_and_rotate(path, timed_lines)
        except OSError as error:
            if not self._is_failing:
                warning = f"ERROR Cannot write logs, so lines are being lost: {error}"
                self._echo.write("worker", [warning])
            self._is_failing = True
        else:
            self._is_failing = False
        self.written_until = self._last_time

    def _next_time(self) -> float:
        """A strictly rising time, so that reading after a time neither repeats nor skips a line."""
        self._last_time = round(max(time.time(), self._last_time + _MIN_TIME_STEP_S), 6)
        return self._last_time

    def _write_and_rotate(self, path: Path, timed_lines: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(timed_lines)
            is_full = file.tell() > self._rotate_bytes
        if is_full:
            path.replace(str(path).removesuffix(CURRENT_SUFFIX) + ROTATED_SUFFIX)

    def _prune(self) -> None:
        with contextlib.suppress(OSError):
            oldest_first = sorted(
                filter(Path.is_file, self.folder.rglob("*")), key=os.path.getmtime
            )
            for path in oldest_first[:-_KEPT_FILES]:
                path.unlink()


def _rotate_bytes() -> int:
    text = os.environ.get(_ROTATE_VARIABLE, "").strip()
    if not text:
        return _DEFAULT_ROTATE_BYTES
    if not text.isdecimal() or int(text) == 0:
        raise ConfigError(
            f"{_ROTATE_VARIABLE} is {text!r}. It should be a count of bytes, above 0."
        )
    return int(text)
