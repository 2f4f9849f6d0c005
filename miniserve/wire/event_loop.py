"""The event loop of every miniserve process."""

import importlib.util
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    # Messages arrive in protocol callbacks, outside any task. Where sniffio happens to be
    # installed anyio asks it which loop is running, and it answers only inside a task.
    if importlib.util.find_spec("sniffio"):
        importlib.import_module("sniffio").thread_local.name = "asyncio"
    return uvloop.run(main)
