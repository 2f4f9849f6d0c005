"""Starting the event loop of a miniserve process."""

import asyncio
import importlib.util
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a new uvloop loop, on which protocol callbacks may also use anyio."""
    allow_anyio_in_callbacks()
    return uvloop.run(main)


def run_without_waiting(main: Coroutine[Any, Any, T]) -> T:
    """Like `run`, but the end waits for no task and no thread that `main` has left behind."""
    allow_anyio_in_callbacks()
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        return loop.run_until_complete(main)
    finally:
        asyncio.set_event_loop(None)
        loop.close()


def allow_anyio_in_callbacks() -> None:
    # If sniffio is installed, anyio asks it which async library is running. By itself sniffio can
    # tell only inside a task, but messages arrive in protocol callbacks, outside any task.
    if importlib.util.find_spec("sniffio"):
        importlib.import_module("sniffio").thread_local.name = "asyncio"
