"""Reads a trace of requests, for `miniserve load --trace` and `miniserve simulate`.

A trace is CSV or JSON Lines as people save them, or the proxy's access log. `table.py` splits the
file into rows, and `selection.py` chooses among them. `notation.py` reads numbers and dates,
`time_units.py` checks their unit, and `formula.py` computes durations. This file joins them.
"""

import logging
import math
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import orjson

from miniserve.config.priority import NORMAL, parse_priority
from miniserve.exceptions import ConfigError
from miniserve.tools.trace.formula import Formula
from miniserve.tools.trace.notation import Cell, LineError, read_counts, read_durations, read_times
from miniserve.tools.trace.selection import Selection
from miniserve.tools.trace.table import Row, Table, read_table
from miniserve.tools.trace.time_units import suspect_unit, units_per_second

MAX_REQUESTS = 5_000_000
MAX_SECONDS = 366 * 86400

T = TypeVar("T")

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
    bodies: list[bytes | None] | None = None
    """None if the file has none."""


def read_trace(
    path: Path,
    service_time: float | Formula | None = None,
    *,
    time_unit: str | None = None,
    selection: Selection | None = None,
) -> Trace:
    """Read a trace, or raise a ConfigError.

    A `service_time` in seconds stands in for missing durations. A formula gives all durations.
    """
    further: list[str] = []
    if isinstance(service_time, Formula):
        further = service_time.columns
    elif service_time is not None and not 0 <= service_time <= MAX_SECONDS:
        raise ConfigError(f"--service-time should be 0 to {MAX_SECONDS} s, got {service_time}.")
    per_second = None if time_unit is None else units_per_second(time_unit)
    try:
        with open(path, "rb") as file:
            table = read_table(file, further)
            raw = _read_rows(path, table, selection or Selection())
        return _build_trace(path, table, raw, service_time, per_second)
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
    bodies: list[bytes | None] = field(default_factory=list)
    further: dict[str, list[Cell]] = field(default_factory=dict)
    """The columns that a formula uses."""
    is_access_log: bool = False
    unrouted: int = 0
    """How many requests of an access log were left out because they matched no application."""
    unknown_priority: Cell | None = None
    """The first, if there is any."""

    def add(self, row: Row) -> None:
        line, values, further = row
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
        self.bodies.append(_as_body(values.get("body")))
        for name, value in further.items():
            self.further.setdefault(name, []).append(Cell(line, value))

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


def _as_body(value: Any) -> bytes | None:
    """Text is sent as it is, and any other JSON value as JSON."""
    if value is None or value == "":
        return None
    if isinstance(value, str):
        return value.encode()
    return orjson.dumps(value)


def _read_rows(path: Path, table: Table, selection: Selection) -> _RawTrace:
    raw = _RawTrace()
    for row in table.rows:
        if selection.admits(row.values):
            raw.add(row)
    selection.check_found(str(path))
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
    return raw


def _build_trace(
    path: Path,
    table: Table,
    raw: _RawTrace,
    service_time: float | Formula | None,
    per_second: float | None,
) -> Trace:
    """`per_second` is None unless the user has given the unit of the timestamps."""
    unit_of_header = table.per_second["timestamp"]
    arrivals, earliest = read_times(raw.timestamps, per_second or unit_of_header, table.separator)
    order = sorted(range(len(arrivals)), key=arrivals.__getitem__)
    if arrivals[order[-1]] > MAX_SECONDS:
        raise _too_long_error(earliest=raw.timestamps[order[0]], latest=raw.timestamps[order[-1]])
    if earliest is not None and per_second is None and unit_of_header == 1:
        warning = suspect_unit(earliest, arrivals)
        if warning:
            log.warning("%s: %s", path, warning)

    def in_order(column: list[T]) -> list[T]:
        return [column[index] for index in order]

    if isinstance(service_time, Formula):
        durations: list[float] | None = _compute_durations(raw, table, service_time)
    else:
        durations = _read_durations(raw, table, service_time)
    has_requests = any(method or target for method, target in raw.requests)
    has_priorities = any(priority != NORMAL for priority in raw.priorities)
    return Trace(
        arrivals=in_order(arrivals),
        durations=durations and in_order(durations),
        requests=in_order(raw.requests) if has_requests else None,
        priorities=in_order(raw.priorities) if has_priorities else None,
        bodies=in_order(raw.bodies) if any(raw.bodies) else None,
    )


def _too_long_error(earliest: Cell, latest: Cell) -> LineError:
    return LineError(
        latest.line,
        f"timestamp {reprlib.repr(latest.value)} is over a year after "
        f"{reprlib.repr(earliest.value)} on line {earliest.line}. "
        "Correct one of them, split the trace, or give --time-unit.",
    )


def _compute_durations(raw: _RawTrace, table: Table, formula: Formula) -> list[float]:
    columns = [read_counts(cells, table.separator, name) for name, cells in raw.further.items()]
    durations = []
    for timestamp, *numbers in zip(raw.timestamps, *columns, strict=True):
        seconds = formula.seconds(dict(zip(raw.further, numbers, strict=True)))
        if not 0 <= seconds <= MAX_SECONDS:
            message = f"--service-time should give 0 s to a year, but gives {seconds:g} here."
            raise LineError(timestamp.line, message)
        durations.append(seconds)
    return durations


def _read_durations(raw: _RawTrace, table: Table, default_s: float | None) -> list[float] | None:
    """The duration of each request, or None if there is neither any in the file nor a default."""
    cells = [cell for cell in raw.durations if not cell.is_empty]
    numbers = read_durations(cells, table.separator)
    seconds = [number / table.per_second["duration_s"] for number in numbers]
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
