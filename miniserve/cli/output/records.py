"""Prints events and log lines."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import chain

from miniserve.instance.client import Json
from miniserve.instance.terminal import escape_controls


def _show(
    found: list[Json], later: Iterator[Json] | None, line: Callable[[Json], str] | None
) -> None:
    """Without `line`, as JSON."""
    if line is None and later is None:
        print(json.dumps(found, indent=2))
        return
    if not found and later is None:
        print("Nothing yet.", file=sys.stderr)
    for one in chain(found, later or ()):
        clock = time.strftime("%m-%d %H:%M:%S", time.localtime(one["time"]))
        print(escape_controls(f"{clock}  {line(one)}") if line else json.dumps(one))
