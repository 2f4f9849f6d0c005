"""Reads request traces: CSV or JSON Lines as people save them, and the proxy's access log."""

import csv
import io
import itertools
import logging
import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from miniserve.exceptions import ConfigError
from miniserve.tools.trace_notation import Cell, LineError, read_seconds, read_times

MAX_REQUESTS = 5_000_000
MAX_LINE = 1_000_000
MAX_SECONDS = 366 * 86400
_MAX_TITLE_LINES = 50
# By a header's letters alone: the column that it names, and how many of its unit make a second.
_COLUMNS = {
    "timestamp": ("timestamp", 1),
    "timestamps": ("timestamp", 1),
    "timestampms": ("timestamp", 1000),
    "durations": ("duration_s", 1),
    "durationms": ("duration_s", 1000),
    "method": ("method", 1),
    "path": ("path", 1),
    "app": ("app", 1),
}

log = logging.getLogger("miniserve")
_Lines = Iterator[tuple[int, str]]
_Rows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Trace:
    """Requests in the order of their arrival. The lists are of one length."""

    arrivals: list[float]
    """Seconds since the first arrival."""
    durations: list[float] | None = None
    """Seconds at a replica, or None if neither the file nor the caller gave any."""
    requests: list[tuple[str | None, str | None]] | None = None
    """The method and the path with its query, or None if the file has neither."""


def read_trace(path: Path, service_time_s: float | None = None) -> Trace:
    """Read a trace, or raise a ConfigError. `service_time_s` stands in for missing durations."""
    if service_time_s is not None and not 0 <= service_time_s <= MAX_SECONDS:
        raise ConfigError(f"--service-time should be 0 to {MAX_SECONDS} s, got {service_time_s}.")
    try:
        with open(path, "rb") as file:
            return _Reader(path).read(_lines(file), service_time_s)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the trace: {error.strerror}.") from None
    except LineError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None


def _lines(file: io.BufferedReader) -> _Lines:
    start = file.peek(4)[:4]
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise LineError(1, "this is not text. Unpack it, or save it as CSV.")
    encoding = "utf-8"
    if start[:2] == b"\xff\xfe" or start[1:2] == b"\0":
        encoding = "utf-16-le"
    elif start[:2] == b"\xfe\xff" or start[:1] == b"\0":
        encoding = "utf-16-be"
    # The cells that matter are ASCII, so another column's legacy encoding does no harm.
    with io.TextIOWrapper(file, encoding, errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise LineError(number, f"the line is longer than {MAX_LINE:,} characters.")
            line = line.lstrip("\ufeff")
            if line.strip(" \t\n\x1a") and not line.startswith(("#", "```")):
                yield number, line


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.per_second = {"timestamp": 1, "duration_s": 1}
        self.separator = ""

    def read(self, lines: _Lines, service_time_s: float | None) -> Trace:
        times: list[Cell] = []
        durations: list[Cell] = []
        requests: list[tuple[str | None, str | None]] = []
        is_log, unrouted = False, 0
        for line, row in self._rows(lines):
            if "app" in row and "duration_s" in row:
                is_log = True
                if not row["app"] and row["duration_s"] in (None, ""):
                    unrouted += 1
                    continue
            if row.get("timestamp") in (None, ""):
                raise LineError(line, "there is no timestamp. Add one, or remove the line.")
            if len(times) == MAX_REQUESTS:
                raise LineError(line, f"a trace holds at most {MAX_REQUESTS:,} requests. Split it.")
            times.append((line, row["timestamp"]))
            durations.append((line, row.get("duration_s")))
            requests.append(
                (str(row.get("method") or "") or None, str(row.get("path") or "") or None)
            )
        if unrouted:
            log.warning("%s: left out %d requests that matched no application", self.path, unrouted)
        if not times:
            raise ConfigError(f"{self.path}: the trace holds no requests.")

        arrivals = read_times(times, self.per_second["timestamp"], self.separator)
        order = sorted(range(len(times)), key=arrivals.__getitem__)
        if arrivals[order[-1]] > MAX_SECONDS:
            (first, early), (line, late) = times[order[0]], times[order[-1]]
            text = (
                f"{reprlib.repr(late)} is over a year after {reprlib.repr(early)} on line {first}"
            )
            raise LineError(line, f"timestamp {text}. Correct one of them, or split the trace.")
        seconds = self._durations(durations, service_time_s, is_log)
        return Trace(
            [arrivals[index] for index in order],
            seconds and [seconds[index] for index in order],
            [requests[index] for index in order] if any(map(any, requests)) else None,
        )

    def _durations(self, cells: list[Cell], fill: float | None, is_log: bool) -> list[float] | None:
        given = [cell for cell in cells if cell[1] not in (None, "")]
        seconds = read_seconds(given, self.per_second["duration_s"], self.separator)
        for (line, value), duration in zip(given, seconds, strict=True):
            if not 0 <= duration <= MAX_SECONDS:
                text = f"duration_s should be from 0 to a year, got {reprlib.repr(value)}."
                raise LineError(line, text)
        if fill is None and not given:
            return None
        if fill is None and is_log:
            # A request that was refused or gave up would have taken as long as any other.
            fill = math.fsum(seconds) / len(seconds)
        known, filled = iter(seconds), []
        for line, value in cells:
            if (taken := fill if value in (None, "") else next(known)) is None:
                raise LineError(line, "there is no duration_s. Add one, or give --service-time.")
            filled.append(taken)
        return filled

    def _rows(self, lines: _Lines) -> _Rows:
        first = 1
        for index, (number, line) in enumerate(itertools.islice(lines, _MAX_TITLE_LINES)):
            first = first if index else number
            if line.lstrip().startswith("{"):
                return self._json_rows(itertools.chain([(number, line)], lines))
            if re.match(r"\s*\[\s*(\{|$)", line):
                raise LineError(number, "this is a JSON array. Write one object on each line.")
            # A lone column has no separator, and a comma in it is part of a number.
            for self.separator in sorted(";,\t|", key=line.count, reverse=True):
                header = next(csv.reader([line[:10_000]], **self._dialect()))
                if "timestamp" in self._columns(number, header).values():
                    return self._csv_rows(number, header, lines)
        raise LineError(first, "found no header with a 'timestamp' column, and no JSON object.")

    def _dialect(self) -> dict[str, Any]:
        return {"delimiter": self.separator, "skipinitialspace": True}

    def _columns(self, line: int, names: list[str]) -> dict[int, str]:
        """The columns that matter, by their position."""
        columns: dict[int, str] = {}
        for index, name in enumerate(names):
            if known := _COLUMNS.get(re.sub(r"[\s_()\[\]@-]", "", name.lower())):
                if known[0] in columns.values():
                    raise LineError(line, f"two columns give the {known[0]}. Remove one.")
                columns[index], self.per_second[known[0]] = known
        return columns

    def _csv_rows(self, number: int, header: list[str], lines: _Lines) -> _Rows:
        columns = self._columns(number, header)

        def texts() -> Iterator[str]:
            nonlocal number
            for number, line in lines:  # noqa: B007
                yield line

        try:
            for cells in csv.reader(texts(), strict=True, **self._dialect()):
                if any(cell.strip() for cell in cells[len(header) :]):
                    text = (
                        f"{len(cells)} cells under {len(header)} headers. Quote a cell that holds"
                    )
                    raise LineError(number, f"{text} {self.separator!r}, or write 1,5 as 1.5.")
                # Files that were joined repeat their header.
                if cells != header and any(map(str.strip, cells)):
                    yield number, {columns[i]: cells[i].strip() for i in columns if i < len(cells)}
        except csv.Error as error:
            raise LineError(number, f"this is not valid CSV ({error}). Check its quotes.") from None

    def _json_rows(self, lines: _Lines) -> _Rows:
        keys: list[str] = []
        units: dict[str, int | None] = {}
        columns: dict[int, str] = {}
        for index, (number, line) in enumerate(lines):
            try:
                row = orjson.loads(line)
            except orjson.JSONDecodeError:
                row = None
            if row is None and index and not line.endswith("\n"):
                # A log that is still being written.
                log.warning("%s:%d: left out the unfinished last line", self.path, number)
                return
            if not isinstance(row, dict):
                raise LineError(number, f"{reprlib.repr(line.strip())} is not one JSON object.")
            if keys != [*row]:
                columns = self._columns(number, keys := [*row])
                now = {name: self.per_second.get(name) for name in columns.values()}
                if any(units.setdefault(name, unit) != unit for name, unit in now.items()):
                    raise LineError(number, "the unit differs from that of the lines above.")
            yield number, {name: row[keys[position]] for position, name in columns.items()}
