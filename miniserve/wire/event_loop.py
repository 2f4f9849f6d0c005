"""Starting the event loop of a miniserve process."""

import importlib.util
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a new uvloop loop, on which protocol callbacks may also use anyio."""
    # If sniffio is installed, anyio asks it which async library is running. By itself sniffio can
    # tell only inside a task, but messages arrive in protocol callbacks, outside any task.
    if importlib.util.find_spec("sniffio"):
        importlib.import_module("sniffio").thread_local.name = "asyncio"
    return uvloop.run(main)
