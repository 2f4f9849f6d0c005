"""Finding the stored lines that a `ReadLogs` query asks for.

This runs in a thread, while the worker goes on writing and rotating the files.
"""

import contextlib
import heapq
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote

from miniserve.instance.terminal import escape_controls
from miniserve.wire.messages import ReadLogs
from miniserve.worker.logs.store import (
    CURRENT_SUFFIX,
    LINE,
    NAME_SEPARATOR,
    ROTATED_SUFFIX,
    LogStore,
    name_part,
)

_FIRST_TAIL_BYTES = 2**16
_TAIL_GROWTH = 4
_MTIME_PRECISION_S = 1
"""A file's modification time can be this much earlier than the time of its last line."""


class LogLine(NamedTuple):
    """One line of the answer. The controller receives these fields by name."""

    time: float
    app: str
    deployment: str
    process: str
    text: str


def read_lines(store: LogStore, query: ReadLogs) -> list[LogLine]:
    """The last `query.limit` lines, or the first that many after `query.after`. Oldest first."""
    # Lines that are written during the search are left for the next query. Otherwise a late line
    # in one file would make that query skip an earlier line in a file that had already been read.
    lines = _matching_lines(store.folder, query, until=store.written_until)
    if query.after:
        return heapq.nsmallest(query.limit, lines)
    return sorted(heapq.nlargest(query.limit, lines))


def _matching_lines(folder: Path, query: ReadLogs, until: float) -> Iterator[LogLine]:
    files = folder.glob(f"*{NAME_SEPARATOR}*{NAME_SEPARATOR}*{CURRENT_SUFFIX}*")
    stems = {file.name.rpartition(CURRENT_SUFFIX)[0] for file in files}
    for stem in stems:
        parts = stem.split(NAME_SEPARATOR)[:3]
        if not _is_wanted(parts, query):
            continue
        app, deployment, process = map(unquote, parts)
        # In this order, a rotation between the two reads can only repeat lines. The keys drop them.
        texts: dict[float, str] = {}
        for suffix in (CURRENT_SUFFIX, ROTATED_SUFFIX):
            with contextlib.suppress(OSError):
                texts.update(_read_file(folder / f"{stem}{suffix}", query, until))
        for time, text in texts.items():
            yield LogLine(time, app, deployment, process, text)


def _is_wanted(name_parts: list[str], query: ReadLogs) -> bool:
    filters = (query.app, query.deployment, query.replica)
    return all(
        name_part(wanted) == part
        for wanted, part in zip(filters, name_parts, strict=False)
        if wanted
    )


def _read_file(path: Path, query: ReadLogs, until: float) -> dict[float, str]:
    """A file's texts by their times, read from its end back only as far as the query needs."""
    if path.stat().st_mtime + _MTIME_PRECISION_S < query.after:
        return {}
    with path.open("rb") as file:
        if query.request:
            found = _records_of_request(file.read().decode(errors="replace"), query.request)
            return {time: text for time, text in found if query.after < time <= until}
        size = file.seek(0, os.SEEK_END)
        tail_bytes = _FIRST_TAIL_BYTES
        while True:
            start = max(0, size - tail_bytes)
            texts = _read_range(file, start, size)
            matches = {time: text for time, text in texts.items() if query.after < time <= until}
            if query.after:
                is_far_enough = any(time <= query.after for time in texts)
            else:
                is_far_enough = len(matches) >= query.limit
            if is_far_enough or start == 0:
                return matches
            tail_bytes *= _TAIL_GROWTH


def _records_of_request(content: str, request_id: str) -> Iterator[tuple[float, str]]:
    """The lines that have the id as a whole word, each with the indented lines that continue it."""
    spellings = {escape_controls(request_id), json.dumps(request_id)[1:-1]}
    if not any(spelling in content for spelling in spellings):
        return
    word = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, spellings))})(?![\w-])")
    is_in_record = False
    for time, text in LINE.findall(content):
        is_in_record = bool(word.search(text)) or (is_in_record and text.startswith("  "))
        if is_in_record:
            yield float(time), text


def _read_range(file: BinaryIO, start: int, end: int) -> dict[float, str]:
    file.seek(start)
    content = file.read(end - start).decode(errors="replace")
    if start > 0:
        _, _, content = content.partition("\n")  # The range may begin within a line.
    return {float(time): text for time, text in LINE.findall(content)}
