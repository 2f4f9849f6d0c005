"""The output of a node's processes.

`capture.py` reads each process's pipe and splits it into lines. The lines go to `store.py`, which
keeps them in rotated files, and to `echo.py`, which prints them for the launcher's terminal.
`reading.py` answers `miniserve logs` from the files.
"""

from pathlib import Path
from typing import Any

from miniserve.wire.messages import ReadLogs
from miniserve.worker.logs.capture import ProcessLog
from miniserve.worker.logs.echo import Echo
from miniserve.worker.logs.reading import read_lines
from miniserve.worker.logs.store import LogSource, LogStore


class NodeLogs:
    """The logs of all the processes of one node."""

    def __init__(self, folder: Path, echoes: bool) -> None:
        self._echo = Echo(is_enabled=echoes)
        self._store = LogStore(folder, self._echo)

    def for_process(self, process: str, app: str = "", deployment: str = "") -> ProcessLog:
        """A log for a process that is about to start. `process` is a role or a replica's id."""
        path = self._store.add_file(LogSource(app, deployment, process))
        return ProcessLog(process, path, self._store, self._echo)

    def read(self, query: ReadLogs) -> list[dict[str, Any]]:
        """The lines that a query asks for, oldest first. This blocks, so call it in a thread."""
        return [line._asdict() for line in read_lines(self._store, query)]

    def flush_echo(self) -> None:
        self._echo.flush()
