"""Splits a trace file into rows, whether it is CSV or JSON Lines. The values are not read yet."""

import csv
import io
import itertools
import json
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from miniserve.config.suggestions import name_hint_with_list
from miniserve.tools.trace.notation import LineError

MAX_LINE = 1_000_000

# The header is looked for within this many lines, and this many characters of each.
_MAX_TITLE_LINES = 50
_MAX_HEADER_LENGTH = 10_000

_SEPARATORS = ";,\t|"

# 0x1a is the mark that some Windows programs put at the end of a file.
_BLANK_CHARACTERS = " \t\n\x1a"

# Backticks fence a table that was copied from Markdown.
_COMMENT_PREFIXES = ("#", "```")
# A row that begins with one of these has lost its first cell, and is no comment.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")

_JSON_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")

_TEXT_ADVICE = (
    "A trace is text in UTF-8 or UTF-16. "
    "If this is an archive or a spreadsheet, unpack it or save it as CSV."
)

log = logging.getLogger("miniserve")


class _Column(NamedTuple):
    name: str
    per_second: int = 1
    """For a column of times, how many of its unit make a second."""


# By header, in lower case and without punctuation: "Duration (s)" is "durations".
_COLUMNS = {
    "timestamp": _Column("timestamp"),
    "timestamps": _Column("timestamp"),
    "timestampms": _Column("timestamp", per_second=1000),
    "durations": _Column("duration_s"),
    "durationms": _Column("duration_s", per_second=1000),
    "method": _Column("method"),
    "path": _Column("path"),
    "priority": _Column("priority"),
    "body": _Column("body"),
    "app": _Column("app"),
    "deployment": _Column("deployment"),
    "kind": _Column("kind"),
    "batchsize": _Column("batch_size"),
    "maxongoingrequests": _Column("max_ongoing_requests"),
}

_HEADER_PUNCTUATION = re.compile(r"[\s_()\[\]@-]")


class _Line(NamedTuple):
    number: int
    text: str


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    """By the name of each of `_COLUMNS` that the file has."""
    further: dict[str, Any]
    """By the name of each further column that was asked for."""


class Table(NamedTuple):
    """The rows of a trace, and what is needed to read the numbers in them."""

    rows: Iterator[Row]
    """Reads from the file as it is iterated."""
    per_second: dict[str, int]
    """By column, how many of its unit make a second. It is complete once `rows` is exhausted."""
    separator: str = ""
    """Empty for JSON Lines."""


def read_table(file: io.BufferedReader, further: Sequence[str] = ()) -> Table:
    """Skip any title lines, up to the CSV header or the first JSON object.

    `further` names columns that must be there.
    """
    lines = _read_lines(file)
    titles: list[_Line] = []
    for line in itertools.islice(lines, _MAX_TITLE_LINES):
        if line.text.lstrip().startswith("{"):
            per_second: dict[str, int] = {}
            rows = _json_rows(itertools.chain([line], lines), per_second, further, file.name)
            return Table(rows, per_second)
        if _JSON_ARRAY_START.match(line.text):
            raise LineError(line.number, "this is a JSON array. Write one object on each line.")
        header = _read_header(line)
        if header is not None:
            per_second = {column.name: column.per_second for column in header.columns.values()}
            positions = _find_further(line.number, header.cells, further)
            return Table(_csv_rows(lines, header, positions), per_second, header.separator)
        titles.append(line)
    first_line = titles[0].number if titles else 1
    message = f"found no header with a 'timestamp' column, and no JSON object. {_TEXT_ADVICE}"
    raise LineError(first_line, message)


def _read_lines(file: io.BufferedReader) -> Iterator[_Line]:
    """The lines of a file, without blank lines and comments."""
    encoding = json.detect_encoding(file.peek(4))
    # A byte that does not decode is no error by itself: it may be in a title or in a column that
    # is ignored, or end a log that is still being written.
    with io.TextIOWrapper(file, encoding, errors="replace") as stream:
        for number in itertools.count(1):
            text = stream.readline(MAX_LINE + 1)
            if not text:
                return
            if len(text) > MAX_LINE:
                raise LineError(number, f"the line is longer than {MAX_LINE:,} characters.")
            # In files that were joined, each part begins with its byte-order mark.
            text = text.lstrip("\ufeff")
            if text.strip(_BLANK_CHARACTERS) and not _is_comment(text):
                yield _Line(number, text)


def _is_comment(text: str) -> bool:
    return text.startswith(_COMMENT_PREFIXES) and not _SPREADSHEET_ERROR.match(text)


def _find_columns(line: int, names: list[str]) -> dict[int, _Column]:
    """The known columns among a header's cells or an object's keys, by position."""
    columns: dict[int, _Column] = {}
    for position, name in enumerate(names):
        column = _COLUMNS.get(_simplify(name))
        if column is None:
            continue
        if any(earlier.name == column.name for earlier in columns.values()):
            raise LineError(line, f"two columns give the {column.name}. Remove one.")
        columns[position] = column
    return columns


def _simplify(name: str) -> str:
    return _HEADER_PUNCTUATION.sub("", name.lower())


def _find_further(line: int, names: list[str], further: Sequence[str]) -> dict[str, int]:
    """The position of each further column. `request_tokens` finds "Request tokens"."""
    positions = {_simplify(name): position for position, name in enumerate(names)}
    for name in further:
        if _simplify(name) not in positions:
            hint = name_hint_with_list(name, [one.strip() for one in names if one.strip()])
            raise LineError(line, f"--service-time uses {name!r}, which is no column. {hint}")
    return {name: positions[_simplify(name)] for name in further}


class _Header(NamedTuple):
    cells: list[str]
    columns: dict[int, _Column]
    separator: str


def _read_header(line: _Line) -> _Header | None:
    """The line as a CSV header, if some separator makes one of its cells the timestamp."""
    # The most frequent separator is tried first. A single column has none and so gets ";", which
    # leaves a comma in its numbers whole.
    for separator in sorted(_SEPARATORS, key=line.text.count, reverse=True):
        text = line.text[:_MAX_HEADER_LENGTH]
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        columns = _find_columns(line.number, cells)
        if any(column.name == "timestamp" for column in columns.values()):
            return _Header(cells, columns, separator)
    return None


def _csv_rows(lines: Iterable[_Line], header: _Header, further: dict[str, int]) -> Iterator[Row]:
    width = len(header.cells)
    for line, cells in _split_csv(lines, header.separator):
        if _has_content(cells[width:]):
            raise LineError(
                line,
                f"{len(cells)} cells under {width} headers. "
                f"Quote a cell that holds {header.separator!r}, or write 1,5 as 1.5.",
            )
        # Files that were joined repeat their header.
        if cells == header.cells or not _has_content(cells):
            continue
        values = {
            column.name: cells[position].strip()
            for position, column in header.columns.items()
            if position < len(cells)
        }
        cells += [""] * (width - len(cells))
        yield Row(line, values, {name: cells[index].strip() for name, index in further.items()})


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _split_csv(lines: Iterable[_Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The number of the last line of each record, and its cells. A quoted cell may span lines."""
    # The reader's own `line_num` would not count the lines that were skipped.
    last_line = 0

    def texts() -> Iterator[str]:
        nonlocal last_line
        for line in lines:
            last_line = line.number
            yield line.text

    try:
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True):
            yield last_line, cells
    except csv.Error as error:
        raise LineError(last_line, f"this is not valid CSV ({error}). Check its quotes.") from None


def _json_rows(
    lines: Iterable[_Line], per_second: dict[str, int], further: Sequence[str], filename: str
) -> Iterator[Row]:
    """The rows of JSON Lines. The unit of each column is added to `per_second` when it appears."""
    keys: list[str] = []
    columns: dict[int, _Column] = {}
    positions: dict[str, int] = {}
    for index, line in enumerate(lines):
        try:
            record = orjson.loads(line.text)
        except orjson.JSONDecodeError:
            record = None
        if record is None and index > 0 and not line.text.endswith("\n"):
            # The file is a log that is still being written.
            log.warning("%s:%d: left out the unfinished last line", filename, line.number)
            return
        if not isinstance(record, dict):
            raise _not_an_object_error(line)

        # Most lines have the keys of the line above, so its columns are used again.
        if list(record) != keys:
            keys = list(record)
            columns = _find_columns(line.number, keys)
            positions = _find_further(line.number, keys, further)
            _record_units(line.number, columns.values(), per_second)
        values = {column.name: record[keys[position]] for position, column in columns.items()}
        yield Row(line.number, values, {name: record[keys[at]] for name, at in positions.items()})


def _not_an_object_error(line: _Line) -> LineError:
    message = f"{reprlib.repr(line.text.strip())} is not one JSON object."
    # A line of a binary file may begin with a brace by chance.
    if "\N{REPLACEMENT CHARACTER}" in line.text:
        message += f" {_TEXT_ADVICE}"
    return LineError(line.number, message)


def _record_units(line: int, columns: Iterable[_Column], per_second: dict[str, int]) -> None:
    for column in columns:
        earlier_unit = per_second.setdefault(column.name, column.per_second)
        if column.per_second != earlier_unit:
            raise LineError(line, "the unit differs from that of the lines above.")
