"""Reads a trace of requests, for `miniserve load --trace` and `miniserve simulate`.

A trace is CSV or JSON Lines as people save them, or the proxy's access log. `table.py` splits
the file into rows, `notation.py` reads numbers and dates, and this module builds the `Trace`.
"""

import logging
import math
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from miniserve.config.priority import NORMAL, parse_priority
from miniserve.exceptions import ConfigError
from miniserve.tools.trace.notation import Cell, LineError, read_seconds, read_times
from miniserve.tools.trace.table import Row, Table, read_table

MAX_REQUESTS = 5_000_000
MAX_SECONDS = 366 * 86400


log = logging.getLogger("miniserve")


@dataclass(frozen=True)
class Trace:
    """Requests in the order of their arrival. Each list has one item per request."""

    arrivals: list[float]
    """Seconds since the first arrival."""
    durations: list[float] | None = None
    """Seconds at a replica, or None if neither the file nor the caller gave any."""
    requests: list[tuple[str | None, str | None]] | None = None
    """The method and the path with its query, or None if the file has neither."""
    priorities: list[int] | None = None
    """None if all requests are normal."""


def read_trace(path: Path, service_time_s: float | None = None) -> Trace:
    """Read a trace, or raise a ConfigError. `service_time_s` stands in for missing durations."""
    if service_time_s is not None and not 0 <= service_time_s <= MAX_SECONDS:
        raise ConfigError(f"--service-time should be 0 to {MAX_SECONDS} s, got {service_time_s}.")
    try:
        with open(path, "rb") as file:
            return _build_trace(path, read_table(file), service_time_s)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the trace: {error.strerror}.") from None
    except LineError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None


@dataclass
class _RawTrace:
    """The requests in the order of the file, before their numbers and dates are read."""

    timestamps: list[Cell] = field(default_factory=list)
    durations: list[Cell] = field(default_factory=list)
    requests: list[tuple[str | None, str | None]] = field(default_factory=list)
    priorities: list[int] = field(default_factory=list)
    is_access_log: bool = False
    unrouted: int = 0
    """How many requests of an access log were left out because they matched no application."""
    unknown_priority: Cell | None = None
    """The first, if there is any."""

    def add(self, row: Row) -> None:
        line, values = row
        timestamp = Cell(line, values.get("timestamp"))
        duration = Cell(line, values.get("duration_s"))
        if "app" in values and "duration_s" in values:
            self.is_access_log = True
            if not values["app"] and duration.is_empty:
                self.unrouted += 1
                return
        if timestamp.is_empty:
            raise LineError(line, "there is no timestamp. Add one, or remove the line.")
        if len(self.timestamps) == MAX_REQUESTS:
            raise LineError(line, f"a trace holds at most {MAX_REQUESTS:,} requests. Split it.")
        self.timestamps.append(timestamp)
        self.durations.append(duration)
        method = _text_or_none(values.get("method"))
        target = _text_or_none(values.get("path"))
        self.requests.append((method, target))
        self.priorities.append(self._read_priority(Cell(line, values.get("priority"))))

    def _read_priority(self, cell: Cell) -> int:
        """A trace from another system may have other values in such a column, and is still read."""
        if cell.is_empty:
            return NORMAL
        try:
            return parse_priority(str(cell.value).strip().lower())
        except ValueError:
            self.unknown_priority = self.unknown_priority or cell
            return NORMAL


def _text_or_none(value: Any) -> str | None:
    return str(value) if value else None


def _build_trace(path: Path, table: Table, service_time_s: float | None) -> Trace:
    raw = _RawTrace()
    for row in table.rows:
        raw.add(row)
    if raw.unrouted:
        log.warning("%s: left out %d requests that matched no application", path, raw.unrouted)
    if raw.unknown_priority:
        log.warning(
            "%s:%d: priority %s is not high, normal or low, so it counts as normal",
            path,
            raw.unknown_priority.line,
            reprlib.repr(raw.unknown_priority.value),
        )
    if not raw.timestamps:
        raise ConfigError(f"{path}: the trace holds no requests.")

    arrivals = read_times(raw.timestamps, table.per_second["timestamp"], table.separator)
    order = sorted(range(len(arrivals)), key=arrivals.__getitem__)
    if arrivals[order[-1]] > MAX_SECONDS:
        raise _too_long_error(earliest=raw.timestamps[order[0]], latest=raw.timestamps[order[-1]])

    durations = _read_durations(raw, table, service_time_s)
    if durations is not None:
        durations = [durations[index] for index in order]
    requests = None
    if any(method or target for method, target in raw.requests):
        requests = [raw.requests[index] for index in order]
    priorities = None
    if any(priority != NORMAL for priority in raw.priorities):
        priorities = [raw.priorities[index] for index in order]
    return Trace([arrivals[index] for index in order], durations, requests, priorities)


def _too_long_error(earliest: Cell, latest: Cell) -> LineError:
    return LineError(
        latest.line,
        f"timestamp {reprlib.repr(latest.value)} is over a year after "
        f"{reprlib.repr(earliest.value)} on line {earliest.line}. "
        "Correct one of them, or split the trace.",
    )


def _read_durations(raw: _RawTrace, table: Table, default_s: float | None) -> list[float] | None:
    """The duration of each request, or None if there is neither any in the file nor a default."""
    cells = [cell for cell in raw.durations if not cell.is_empty]
    seconds = read_seconds(cells, table.per_second.get("duration_s", 1), table.separator)
    for cell, duration in zip(cells, seconds, strict=True):
        if not 0 <= duration <= MAX_SECONDS:
            message = f"duration_s should be from 0 to a year, got {reprlib.repr(cell.value)}."
            raise LineError(cell.line, message)

    if default_s is None and not seconds:
        return None
    if default_s is None and raw.is_access_log:
        # A request that was refused or gave up would have taken as long as any other.
        default_s = math.fsum(seconds) / len(seconds)

    remaining = iter(seconds)
    durations = []
    for cell in raw.durations:
        if not cell.is_empty:
            durations.append(next(remaining))
        elif default_s is not None:
            durations.append(default_s)
        else:
            raise LineError(cell.line, "there is no duration_s. Add one, or give --service-time.")
    return durations
