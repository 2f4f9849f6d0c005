"""Describing where a replica's threads and tasks are, and which requests they serve."""

import asyncio
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextvars import Context
from types import FrameType
from typing import Any

from miniserve import _context

# Further threads or tasks with the same stack are only counted.
_MAX_NAMES_FOR_A_STACK = 20
# The function in which a thread of `concurrent.futures` takes its work and runs it.
_POOL_FUNCTION = "_worker"
_POOL_MODULE = "concurrent.futures.thread"


def describe_stacks(tasks: Mapping[asyncio.Task[Any], str]) -> str:
    """The stacks of all other threads that are not idle, and of `tasks`, which gives their names.

    Threads or tasks that have the same stack are listed together.
    """
    names_by_stack: defaultdict[str, list[str]] = defaultdict(list)
    for name, frames in _busy_threads():
        names_by_stack[_format(frames)].append(name)
    for task, name in tasks.items():
        names_by_stack[_format(_frames_of_task(task))].append(name)

    parts = []
    for stack, names in names_by_stack.items():
        listed = names[:_MAX_NAMES_FOR_A_STACK]
        if len(names) > len(listed):
            listed.append(f"and {len(names) - len(listed)} more")
        parts.append(f"Stack of {', '.join(listed)} (most recent call last):\n{stack}")
    return "".join(parts).rstrip()


def _format(frames: Iterable[FrameType]) -> str:
    summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
    return "".join(summary.format())


def _busy_threads() -> Iterator[tuple[str, list[FrameType]]]:
    """The name and the frames of each thread, outermost frame first."""
    innermost_frames = sys._current_frames()
    for thread in threading.enumerate():
        innermost = innermost_frames.get(thread.ident or 0)
        if innermost is None or thread is threading.current_thread():
            continue
        if _is_pool_loop(innermost):
            continue  # It waits for work.
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        frames.reverse()
        request_id = _request_id_of_thread(frames)
        if request_id:
            yield f"the thread of request {request_id}", frames
        else:
            yield f"thread {thread.name}", frames


def _is_pool_loop(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module == _POOL_MODULE and frame.f_code.co_name == _POOL_FUNCTION


def _request_id_of_thread(frames: list[FrameType]) -> str:
    """The id of the request in whose context a pool's thread runs its work, or "" if none is found.

    Python cannot tell the context of another thread, so this reads the pool's local variables.
    """
    for frame in frames:
        # anyio keeps the context itself. `concurrent.futures` keeps `partial(context.run, ...)`.
        context = frame.f_locals.get("context")
        if _is_pool_loop(frame):
            work = getattr(frame.f_locals.get("work_item"), "fn", None)
            context = getattr(getattr(work, "func", None), "__self__", None)
        if isinstance(context, Context) and _context.request in context:
            return context[_context.request].request_id
    return ""


def _frames_of_task(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of a suspended task, outermost first. `Task.get_stack` gives only the first."""
    awaited: Any = task.get_coro()
    while getattr(awaited, "cr_frame", None) is not None:
        yield awaited.cr_frame
        awaited = awaited.cr_await
