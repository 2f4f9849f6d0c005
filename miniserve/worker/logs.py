"""The output of a node's processes: kept in rotated files, echoed, and read back on request.

A file's lines are the time in epoch seconds, a space, and the text.
"""

import asyncio
import contextlib
import heapq
import io
import os
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from miniserve.exceptions import ConfigError
from miniserve.instance.terminal import escape_controls
from miniserve.wire.messages import ReadLogs

ROTATE_BYTES = 10 * 2**20
"""A process keeps one file of this size, and the one before."""
KEPT_FILES = 500
_MAX_LINE_BYTES = 2**16
# A full disk can leave a torn line, which must not hide the others.
_LINE = re.compile(r"^(\d+\.\d{6}) (.*)\n", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Logs:
    def __init__(self, folder: Path, echoes: bool) -> None:
        self.folder = folder
        size = os.environ.get(name := "MINISERVE_LOG_ROTATE_BYTES", "").strip() or str(ROTATE_BYTES)
        if not size.isdecimal() or not int(size):
            raise ConfigError(f"{name} is {size!r}. It should be a count of bytes, above 0.")
        self._rotate_bytes = int(size)
        self._stamp = self._written = time.time()
        self._made = 0
        self._is_failing = False
        # A terminal that is not being read must not stop the worker, so a thread does the waiting.
        self._echoes: queue.Queue[str] | None = queue.Queue(1000) if echoes else None
        if self._echoes:
            threading.Thread(target=_print_all, args=(self._echoes,), daemon=True).start()

    def of(self, process: str, app: str = "", deployment: str = "") -> "ProcessLog":
        if self._made % 50 == 0:
            self._prune()
        self._made += 1
        name = "#".join(_file_part(part) for part in (app, deployment, process))
        return ProcessLog(self, process, self.folder / f"{name}.log")

    def write(self, path: Path, lines: list[str]) -> None:
        stamped = []
        for line in lines:
            # Strictly rising, so that "after this time" neither repeats nor skips a line.
            self._stamp = max(round(time.time(), 6), round(self._stamp + 2e-6, 6))
            stamped.append(f"{self._stamp:.6f} {line}\n")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.writelines(stamped)
                is_full = file.tell() > self._rotate_bytes
            if is_full:
                path.replace(f"{path}.1")
        except OSError as error:
            if not self._is_failing:
                self.echo("worker", [f"ERROR Cannot write logs, so lines are being lost: {error}"])
            self._is_failing = True
        else:
            self._is_failing = False
        self._written = self._stamp

    def echo(self, process: str, lines: list[str]) -> None:
        if self._echoes:
            with contextlib.suppress(queue.Full):
                self._echoes.put_nowait("".join(f"[{process}] {line}\n" for line in lines))

    def finish_echoing(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._echoes and self._echoes.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def read(self, wanted: ReadLogs) -> list[dict[str, Any]]:
        """The last lines; or with `after`, the first lines since then."""
        # This runs in a thread. Lines that are written meanwhile wait for the next question, or
        # one in a file that is read late would hide an earlier one in a file that was read before.
        until = self._written
        choose = heapq.nsmallest if wanted.after else heapq.nlargest
        found = sorted(choose(wanted.limit, self._lines(wanted, until)))
        keys = ("time", "app", "deployment", "process", "text")
        return [dict(zip(keys, line, strict=True)) for line in found]

    def _lines(self, wanted: ReadLogs, until: float) -> Iterator[tuple[float, str, str, str, str]]:
        asked = wanted.app, wanted.deployment, wanted.replica
        for stem in {path.name.rpartition(".log")[0] for path in self.folder.glob("*#*#*.log*")}:
            parts = stem.split("#")
            pairs = zip(asked, parts, strict=False)
            if any(name and _file_part(name) != part for name, part in pairs):
                continue
            app, deployment, process = map(unquote, parts[:3])
            # In this order a rotation in between repeats lines, which the dict drops.
            lines: dict[float, str] = {}
            for ending in (".log", ".log.1"):
                with contextlib.suppress(OSError):
                    lines.update(_last_lines(self.folder / f"{stem}{ending}", wanted, until))
            yield from ((stamp, app, deployment, process, text) for stamp, text in lines.items())

    def _prune(self) -> None:
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.iterdir(), key=os.path.getmtime)[:-KEPT_FILES]:
                path.unlink()


def _file_part(name: str) -> str:
    quoted = quote(name, safe="")
    return quoted if len(quoted) <= 80 else f"{quoted[:50]}~{quoted[-29:]}"


def _last_lines(path: Path, wanted: ReadLogs, until: float) -> list[tuple[float, str]]:
    """Whole lines from the file's end, going back only as far as the question needs."""
    if path.stat().st_mtime + 1 < wanted.after:  # File times are coarser than the stamps.
        return []
    with path.open("rb") as file:
        size, span = file.seek(0, os.SEEK_END), 2**16
        while True:
            start = file.seek(max(0, size - span))
            text = file.read(size - start).decode(errors="replace")
            whole = text.partition("\n")[2] if start else text
            lines = [(float(stamp), line) for stamp, line in _LINE.findall(whole)]
            newer = [line for line in lines if wanted.after < line[0] <= until]
            if wanted.after:
                is_enough = bool(lines) and lines[0][0] <= wanted.after
            else:
                is_enough = len(newer) >= wanted.limit
            if is_enough or not start:
                return newer
            span *= 4


def _print_all(texts: queue.Queue[str]) -> None:
    while True:
        data = texts.get().encode()
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(sys.stderr.fileno(), data) :]
        texts.task_done()


class ProcessLog:
    """One process's stdout and stderr."""

    def __init__(self, logs: Logs, name: str, path: Path) -> None:
        self.path = path
        self.tail: deque[str] = deque(maxlen=15)
        self._logs = logs
        self._name = name
        self._pipe: int | None = None
        self._unfinished = b""

    def open(self) -> io.FileIO:
        """The end that the process writes to."""
        self._pipe, theirs = os.pipe()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)
        return io.FileIO(theirs, "w")

    def close(self) -> None:
        for _ in range(16):  # A survivor of the process's group might write for ever.
            if not self._read():
                break
        self._stop_reading()

    def write(self, text: str, *, echo: bool = True) -> None:
        lines = escape_controls(_COLOUR.sub("", text.replace("\r\n", "\n"))).split("\n")
        self.tail.extend(lines)
        self._logs.write(self.path, lines)
        if echo:
            self._logs.echo(self._name, lines)

    def _read(self) -> bool:
        try:
            data = b"" if self._pipe is None else os.read(self._pipe, 2**16)
        except BlockingIOError:
            return False
        whole, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self.write(whole.decode(errors="replace").removesuffix("\r"))
        if len(self._unfinished) > _MAX_LINE_BYTES:
            self._write_unfinished()
        if not data:
            self._stop_reading()
        return bool(data)

    def _write_unfinished(self) -> None:
        # A progress bar redraws one line, and only its last state is worth keeping.
        text, self._unfinished = self._unfinished.rstrip(b"\r").rpartition(b"\r")[2], b""
        if text:
            self.write(text.decode(errors="replace"))

    def _stop_reading(self) -> None:
        self._write_unfinished()
        if self._pipe is not None:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = None
