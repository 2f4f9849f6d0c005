"""Capturing one process's stdout and stderr as lines."""

import asyncio
import io
import logging
import os
import re
from collections import deque
from pathlib import Path

from miniserve.instance.terminal import escape_controls
from miniserve.worker.logs.echo import Echo
from miniserve.worker.logs.store import LogStore

_READ_BYTES = 2**16
_MAX_LINE_BYTES = 2**16
_MAX_READS_AT_CLOSE = 16
"""A process that left the child's group and survived it might write for ever."""
_LINES_IN_ERRORS = 15
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class ProcessLog:
    """The log of one process: what it writes to its pipe, and what the worker writes about it."""

    def __init__(self, process: str, path: Path, store: LogStore, echo: Echo) -> None:
        self.path = path
        self._process = process
        self._store = store
        self._echo = echo
        self._last_lines: deque[str] = deque(maxlen=_LINES_IN_ERRORS)
        self._reader: int | None = None
        self._partial_line = b""

    def open_pipe(self) -> io.FileIO:
        """Begin to read a new pipe, and return the end that the process writes to."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._read_from(reader)
        return io.FileIO(writer, "w")

    def _read_from(self, reader: int) -> None:
        self._reader = reader
        asyncio.get_running_loop().add_reader(reader, self._read)

    def hand_over(self, successor: "ProcessLog") -> None:
        """The process has a new role. Its last lines and all later ones go to `successor`."""
        self._read()
        if self._last_lines:
            successor.write("\n".join(self._last_lines), echo=False)
        if self._reader is not None:
            successor._read_from(os.dup(self._reader))
        self._stop_reading()

    def close(self) -> None:
        """Read what is left in the pipe, and close it."""
        for _ in range(_MAX_READS_AT_CLOSE):
            if not self._read():
                break
        self._stop_reading()

    def write(self, text: str, *, echo: bool = True) -> None:
        """Add one or more lines, without their colours and with control characters escaped."""
        text = _COLOUR_CODE.sub("", text.replace("\r\n", "\n"))
        lines = escape_controls(text).split("\n")
        self._last_lines.extend(lines)
        self._store.append(self.path, lines)
        if echo:
            self._echo.write(self._process, lines)

    def with_last_lines(self, error: str) -> str:
        """An error message, followed by the last lines of this log."""
        return "\n".join([error, *self._last_lines])

    def _read(self) -> bool:
        """Read from the pipe once, and return whether there was any data."""
        if self._reader is None:
            return False
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._stop_reading()
            return False
        whole_lines, newline, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        if newline:
            self.write(whole_lines.decode(errors="replace").removesuffix("\r"))
        if len(self._partial_line) > _MAX_LINE_BYTES:
            self._write_partial_line()
        return True

    def _write_partial_line(self) -> None:
        # A progress bar redraws its line after each "\r", and only its last state is worth keeping.
        _, _, last_state = self._partial_line.rstrip(b"\r").rpartition(b"\r")
        self._partial_line = b""
        if last_state:
            self.write(last_state.decode(errors="replace"))

    def _stop_reading(self) -> None:
        self._write_partial_line()
        if self._reader is not None:
            asyncio.get_running_loop().remove_reader(self._reader)
            os.close(self._reader)
            self._reader = None


class ProcessLogHandler(logging.Handler):
    """Sends the worker's own log records to a ProcessLog, since no pipe captures them."""

    def __init__(self, output: ProcessLog) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        self._output.write(f"{record.levelname} {self.format(record)}")
