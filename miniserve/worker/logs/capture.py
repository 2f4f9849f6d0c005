"""Capturing the output of one process."""

import asyncio
import io
import os
import re
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from miniserve.instance.terminal import escape_controls

if TYPE_CHECKING:
    from miniserve.worker.logs.store import Logs

_MAX_LINE_BYTES = 2**16

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class ProcessLog:
    """One process's stdout and stderr."""

    def __init__(self, logs: "Logs", name: str, path: Path) -> None:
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
