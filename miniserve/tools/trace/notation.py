"""Reads a trace's column of numbers or dates, in whichever notation it was saved.

A notation is a function that reads one cell, such as "a number with a decimal comma" or "a date
with the day first". One notation must fit the whole column, so no cell is guessed at by itself.

Notations are tried in groups, the most usual group first. Those within a group are equally likely.
If two of them fit and give different values, as for 01/02/2024, the column is refused.
"""

import math
import re
import reprlib
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

_Notation = Callable[[Any], Any]

# As seconds since 1970 this is the year 5138, and as milliseconds it is 1973.
_MAX_EPOCH_SECONDS = 1e11
# Bounds the time that the regular expression can take.
_MAX_DATE_LENGTH = 80

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE_AND_TIME = re.compile(
    r"""
    (?:[a-z]{3,9},?[ ](?=\w+[ ]\w+,?[ ]\d{4}))?     # a weekday, which is ignored
    (?P<first>\w+) [-/. ]+ (?P<second>\w+) [-/., ]+ (?P<third>\d+)
    [t ,:]+
    (?P<hour>\d\d?)
    (?P<after_hour>:\d\d(?::\d\d(?:[.,]\d+)?)?)     # minutes, and perhaps seconds
    \s* (?P<am_pm>[ap]m)?
    \s* (?P<zone>z|utc|gmt|[-+][\d:]+)?
    """,
    re.VERBOSE,
)

# By decimal mark, what may separate thousands: the other mark, an apostrophe or a space.
_THOUSANDS_SEPARATORS = {".": r"[,'\u2019\s]", ",": r"[.'\u2019\s]"}


class Cell(NamedTuple):
    """A value in a trace: text from CSV, or any value from JSON."""

    line: int
    value: Any

    @property
    def is_empty(self) -> bool:
        return self.value in (None, "")


class LineError(Exception):
    """A trace is wrong on `line`. `read_trace` adds the name of the file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Times(NamedTuple):
    offsets: list[float]
    """Seconds since the earliest."""
    earliest_number: float | None
    """As it is written. None for a column of dates."""


def read_durations(cells: Sequence[Cell], separator: str) -> list[float]:
    """`separator` is that of the CSV file."""
    return _read_numbers(cells, _number_notations(separator), "duration_s", "a number of seconds")


def read_counts(cells: Sequence[Cell], separator: str, name: str) -> list[float]:
    """Any other column. Unlike a duration, its 1.374 between semicolons may well mean 1374."""
    groups = _number_notations(separator)
    if separator == ";":
        groups[:2] = [groups[0] + groups[1]]
    return _read_numbers(cells, groups, name, "a number")


def _read_numbers(
    cells: Sequence[Cell], groups: list[list[_Notation]], name: str, expected: str
) -> list[float]:
    readings = _read_column(cells, groups, name, expected)
    _check_unambiguous(cells, readings, advice="write it as 1234.5")
    return readings[0]


def read_times(cells: Sequence[Cell], per_second: float, separator: str) -> Times:
    """A column of timestamps, which must not be empty. `per_second` applies to numbers."""
    groups = _number_notations(separator)
    groups.append([datetime.fromisoformat])
    groups.append([partial(_date, day_first=True), partial(_date, day_first=False)])
    expected = "seconds, or a date such as 2024-05-17 09:30:00.25, written one way throughout"

    readings = []
    earliest_number = None
    for times in _read_column(cells, groups, "timestamp", expected):
        if isinstance(times[0], datetime):
            readings.append(_dates_to_offsets(cells, times))
        else:
            readings.append(_numbers_to_offsets(cells, times, per_second))
            earliest_number = min(times)
    _check_unambiguous(cells, readings, advice="write dates as 2024-05-17 and numbers as 1234.5")
    return Times(readings[0], earliest_number)


def _dates_to_offsets(cells: Sequence[Cell], dates: list[datetime]) -> list[float]:
    first_has_zone = dates[0].tzinfo is not None
    for cell, date in zip(cells, dates, strict=True):
        has_zone = date.tzinfo is not None
        if has_zone != first_has_zone:
            raise LineError(cell.line, "give a time zone on every line or on none.")
    start = min(dates)
    return [(date - start).total_seconds() for date in dates]


def _numbers_to_offsets(
    cells: Sequence[Cell], times: list[float], per_second: float
) -> list[float]:
    for cell, time in zip(cells, times, strict=True):
        if time / per_second > _MAX_EPOCH_SECONDS:
            raise LineError(
                cell.line,
                f"timestamp {reprlib.repr(cell.value)} is too large for its unit. Give "
                "--time-unit ms, us or ns, or name a column of milliseconds timestamp_ms.",
            )
    start = min(times)
    # A float holds epoch seconds to a microsecond. Further digits are rounding noise.
    return [round((time - start) / per_second, 6) for time in times]


def _read_column(
    cells: Sequence[Cell], groups: list[list[_Notation]], name: str, expected: str
) -> list[list[Any]]:
    """The column as each fitting notation reads it, from the first group in which one fits."""
    most_cells_read = 0
    for group in groups:
        readings = []
        for notation in group:
            values = _read_until_error(cells, notation)
            if len(values) == len(cells):
                readings.append(values)
            most_cells_read = max(most_cells_read, len(values))
        if readings:
            return readings
    # The notation that got furthest is probably the intended one. Blame the cell it stopped at.
    line, value = cells[most_cells_read]
    raise LineError(line, f"{name} should be {expected}, got {reprlib.repr(value)}.")


def _read_until_error(cells: Sequence[Cell], notation: _Notation) -> list[Any]:
    values = []
    for cell in cells:
        try:
            values.append(notation(cell.value))
        except (ValueError, TypeError, OverflowError):
            break
    return values


def _check_unambiguous(cells: Sequence[Cell], readings: list[list[float]], advice: str) -> None:
    first_reading, *other_readings = readings
    for reading in other_readings:
        for cell, first, other in zip(cells, first_reading, reading, strict=True):
            if first != other:
                message = f"{reprlib.repr(cell.value)} can be read in two ways: {advice}."
                raise LineError(cell.line, message)


def _number_notations(separator: str) -> list[list[_Notation]]:
    decimal_point = partial(_localized_number, decimal_mark=".")
    decimal_comma = partial(_localized_number, decimal_mark=",")
    # Spreadsheets separate cells by semicolons in the locales that have a decimal comma.
    if separator == ";":
        return [[_plain_number], [decimal_comma], [decimal_point]]
    return [[_plain_number], [decimal_point, decimal_comma]]


def _plain_number(value: Any) -> float:
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError(value)
    return number


def _localized_number(value: Any, decimal_mark: str) -> float:
    """Read a number such as `1,234.5` or `1.234,5`. Its thousands need not be separated."""
    if not isinstance(value, str):
        return _plain_number(value)
    thousands = _THOUSANDS_SEPARATORS[decimal_mark]
    whole = rf"[1-9]\d?\d?({thousands}\d\d\d)+|\d*"
    fraction = rf"[{decimal_mark}]\d+"
    exponent = r"[eE][-+]?\d+"
    if not re.fullmatch(rf"[-+]?({whole})({fraction})?({exponent})?", value):
        raise ValueError(value)
    return _plain_number(re.sub(thousands, "", value).replace(decimal_mark, "."))


def _date(value: Any, day_first: bool) -> datetime:
    """Read a date and time such as `17.05.2024 09:30` or `May 17, 2024 9:30 AM`."""
    match = _DATE_AND_TIME.fullmatch(str(value)[:_MAX_DATE_LENGTH].strip().lower())
    if match is None:
        raise ValueError(value)
    date = _iso_date(match["first"], match["second"], match["third"], day_first)

    hour = int(match["hour"])
    if match["am_pm"] == "am":
        hour = hour % 12
    elif match["am_pm"] == "pm":
        hour = hour % 12 + 12

    zone = match["zone"] or ""
    if zone in ("z", "utc", "gmt"):
        zone = "Z"
    return datetime.fromisoformat(f"{date}T{hour:02}{match['after_hour']}{zone}")


def _iso_date(first: str, second: str, third: str, day_first: bool) -> str:
    """Write the three parts of a date as YYYY-MM-DD.

    `day_first` decides the order only when neither a leading year nor a month's name does.
    """
    if len(first) == 4 and first.isdigit():
        return _format_date(year=first, month=second, day=third)
    if first.isalpha():
        return _format_date(month=first, day=second, year=third)
    if second.isalpha() or day_first:
        return _format_date(day=first, month=second, year=third)
    return _format_date(month=first, day=second, year=third)


def _format_date(year: str, month: str, day: str) -> str:
    if len(year) == 2:
        year = f"20{year}"
    if month.isalpha():
        month = str(_MONTHS.index(month[:3]) + 1)
    return f"{year}-{int(month):02}-{int(day):02}"
