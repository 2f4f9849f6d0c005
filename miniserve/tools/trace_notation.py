"""Reads a column of numbers or dates. One notation must fit all of it, so nothing is guessed."""

import math
import re
import reprlib
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any

Cell = tuple[int, Any]
"""A line's number, and the value on it."""
_Notation = Callable[[Any], Any]

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE = re.compile(
    r"(?:[a-z]{3,9},? (?=\w+ \w+,? \d{4}))?(\w+)[-/. ]+(\w+)[-/., ]+(\d+)[t ,:]+"
    r"(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([ap]m)?\s*(z|utc|gmt|[-+][\d:]+)?"
)


class LineError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_seconds(cells: Sequence[Cell], per_second: int, separator: str) -> list[float]:
    """A column of durations."""
    readings = _readings(cells, _numbers(separator), "duration_s", "a number of seconds")
    return [number / per_second for number in _agreed(cells, readings, "write it as 1234.5")]


def read_times(cells: Sequence[Cell], per_second: int, separator: str) -> list[float]:
    """A column of timestamps, as seconds since the earliest."""
    orders = (partial(_date, day_first=first) for first in (True, False))
    dates: list[list[Callable[[Any], Any]]] = [[datetime.fromisoformat], [*orders]]
    wanted = "seconds, or a date such as 2024-05-17 09:30:00.25, written one way throughout"
    readings = _readings(cells, _numbers(separator) + dates, "timestamp", wanted)
    since_first = []
    for times in readings:
        for (line, value), time in zip(cells, times, strict=True):
            if isinstance(time, float) and time / per_second > 1e11:
                text = "is too large for seconds. For milliseconds, name the column timestamp_ms."
                raise LineError(line, f"timestamp {reprlib.repr(value)} {text}")
            if isinstance(time, datetime) and (time.tzinfo is None) != (times[0].tzinfo is None):
                raise LineError(line, "give a time zone on every line or on none.")
        start = min(times)
        if isinstance(start, datetime):
            since_first.append([(time - start).total_seconds() for time in times])
        else:
            # Epoch seconds in a float are good to a microsecond; the rest is noise.
            since_first.append([round((time - start) / per_second, 6) for time in times])
    return _agreed(cells, since_first, "write dates as 2024-05-17 and numbers as 1234.5")


def _readings(
    cells: Sequence[Cell], groups: list[list[_Notation]], name: str, wanted: str
) -> list[list[Any]]:
    """The column by each notation that fits, from the first group that has one."""
    furthest = 0
    for group in groups:
        readings = []
        for notation in group:
            values: list[Any] = []
            try:
                values.extend(notation(value) for _, value in cells)
                readings.append(values)
            except (ValueError, TypeError, OverflowError):
                furthest = max(furthest, len(values))
        if readings:
            return readings
    line, value = cells[furthest]
    raise LineError(line, f"{name} should be {wanted}, got {reprlib.repr(value)}.")


def _agreed(cells: Sequence[Cell], readings: list[list[float]], advice: str) -> list[float]:
    for (line, value), one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise LineError(line, f"{reprlib.repr(value)} can be read in two ways: {advice}.")
    return readings[0]


def _numbers(separator: str) -> list[list[_Notation]]:
    point, comma = partial(_grouped, mark="."), partial(_grouped, mark=",")
    # Spreadsheets separate by semicolons just where the comma is the decimal mark.
    return [[_plain], [comma], [point]] if separator == ";" else [[_plain], [point, comma]]


def _plain(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _grouped(value: Any, mark: str) -> float:
    """A number with this decimal mark, and perhaps with its thousands set apart."""
    if not isinstance(value, str):
        return _plain(value)
    gap = rf"[{',.'.replace(mark, '')}'\u2019\s]"
    if not re.fullmatch(
        rf"[-+]?([1-9]\d?\d?({gap}\d\d\d)+|\d*)([{mark}]\d+)?([eE][-+]?\d+)?", value
    ):
        raise ValueError(value)
    return _plain(re.sub(gap, "", value).replace(mark, "."))


def _date(value: Any, day_first: bool) -> datetime:
    if not (match := _DATE.fullmatch(str(value)[:80].strip().lower())):
        raise ValueError(value)
    day, month, year, hour, rest, half, zone = match.groups()
    if len(day) == 4 and day.isdigit():
        day, year = year, day
    elif day.isalpha() or not (day_first or month.isalpha()):
        day, month = month, day
    month = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
    hour = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    zone = "Z" if zone in ("z", "utc", "gmt") else zone or ""
    year = f"20{year}" if len(year) == 2 else year
    return datetime.fromisoformat(f"{year}-{month:02}-{int(day):02}T{hour:02}{rest}{zone}")
