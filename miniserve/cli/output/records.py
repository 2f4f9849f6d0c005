"""Prints the records of `events` and `logs`, as text or as JSON."""

import json
import sys
from collections.abc import Callable, Iterable

from miniserve.cli.output.console import format_time, say
from miniserve.instance.client import Json

Formatter = Callable[[Json], str]
"""Returns the part of a record's line that follows its time."""


def print_records(records: list[Json], formatter: Formatter, *, as_json: bool) -> None:
    """Print a complete list. As JSON, it is one array."""
    if as_json:
        print(json.dumps(records, indent=2))
    elif records:
        stream_records(records, formatter, as_json=False)
    else:
        print("Nothing yet.", file=sys.stderr)


def stream_records(records: Iterable[Json], formatter: Formatter, *, as_json: bool) -> None:
    """Print each record as it arrives. As JSON, each is one object on its own line."""
    for record in records:
        if as_json:
            print(json.dumps(record))
        else:
            say(f"{format_time(record['time'], '%m-%d %H:%M:%S')}  {formatter(record)}")
