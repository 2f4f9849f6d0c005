"""The output of a node's processes: kept in rotated files, echoed, and read back on request.

A file's lines are the time in epoch seconds, a space, and the text.
"""

import contextlib
import heapq
import os
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from miniserve.exceptions import ConfigError
from miniserve.wire.messages import ReadLogs
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.logs.echo import _print_all
from miniserve.worker.logs.reading import _last_lines

ROTATE_BYTES = 10 * 2**20
"""A process keeps one file of this size, and the one before."""
KEPT_FILES = 500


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
