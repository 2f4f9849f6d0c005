"""Describing where a replica's threads and tasks are, and which requests they serve.

Any thread may call this, also while the event loop is blocked.
"""

import asyncio
import gc
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextvars import Context
from itertools import dropwhile
from types import AsyncGeneratorType, FrameType
from typing import Any

from miniserve import _context
from miniserve.app.tracebacks import is_internal

# Further threads or tasks with the same stack are only counted.
_MAX_NAMES_FOR_A_STACK = 20
# The function in which a thread of `concurrent.futures` takes its work and runs it.
_POOL_FUNCTION = "_worker"
_POOL_MODULE = "concurrent.futures.thread"
# The outer frames of every thread and task are in these, and say nothing.
_RUNNER_PACKAGES = {
    "anyio",
    "asyncio",
    "concurrent",
    "miniserve",
    "queue",
    "runpy",
    "threading",
    "uvloop",
}

_Stack = tuple[str, list[FrameType]]
"""The name of a thread or a task, and its frames with the outermost first."""


def describe_process(loop: asyncio.AbstractEventLoop | None) -> str:
    """The stacks of all threads and tasks, except those that are idle or miniserve's own."""
    tasks = {}
    if loop is not None:
        running = asyncio.current_task(loop)  # Its frames are those of the loop's thread.
        for task in asyncio.all_tasks(loop) - {running}:
            requests = _requests_of_task(task)
            tasks[task] = f"the task of {requests}" if requests else f"task {task.get_name()}"
    return describe_stacks(tasks, loop) or "It is idle: no thread or task runs your code."


def describe_stacks(
    tasks: Mapping[asyncio.Task[Any], str], loop: asyncio.AbstractEventLoop | None = None
) -> str:
    """The stacks of all other threads that are not idle, and of `tasks`, which gives their names.

    Threads or tasks that have the same stack are listed together.
    """
    stacks = list(_threads(loop))
    stacks += [(name, list(_frames_of_task(task))) for task, name in tasks.items()]
    names_by_stack: defaultdict[str, list[str]] = defaultdict(list)
    for name, frames in stacks:
        text = _format(frames)
        if text:
            names_by_stack[text].append(name)

    parts = []
    for stack, names in names_by_stack.items():
        listed = sorted(names)[:_MAX_NAMES_FOR_A_STACK]
        if len(names) > len(listed):
            listed.append(f"and {len(names) - len(listed)} more")
        parts.append(f"Stack of {', '.join(listed)} (most recent call last):\n{stack}")
    return "".join(parts).rstrip()


def _format(frames: Iterable[FrameType]) -> str:
    """Empty if no frame is worth showing."""
    frames = dropwhile(_is_runner, frames)
    shown = [frame for frame in frames if not is_internal(frame.f_code.co_filename)]
    summary = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in shown)
    return "".join(summary.format())


def _is_runner(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    filename = frame.f_code.co_filename
    return package in _RUNNER_PACKAGES or is_internal(filename) or filename == "<string>"


def _threads(loop: asyncio.AbstractEventLoop | None) -> Iterator[_Stack]:
    innermost_frames = sys._current_frames()
    for thread in threading.enumerate():
        innermost = innermost_frames.get(thread.ident or 0)
        if innermost is None or thread is threading.current_thread():
            continue
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        frames.reverse()
        if loop is not None and thread is threading.main_thread():
            yield _name_of_loop(loop), frames
        elif requests := _requests_of_thread(frames):
            yield f"the thread of {requests}", frames
        else:
            yield f"thread {thread.name}", frames


def _name_of_loop(loop: asyncio.AbstractEventLoop) -> str:
    task = asyncio.current_task(loop)
    requests = task and _requests_of_task(task)
    if requests:
        return f"the event loop, which is held by {requests}"
    return "the event loop"


def _requests_of_task(task: asyncio.Task[Any]) -> str:
    # Python 3.11 has no `Task.get_context`.
    contexts = [one for one in gc.get_referents(task) if isinstance(one, Context)]
    return next(map(_requests_in, contexts), "")


def _requests_of_thread(frames: list[FrameType]) -> str:
    """Python cannot tell the context of another thread, so this reads the pool's variables."""
    for frame in filter(_is_runner, frames):
        # anyio keeps the context itself. `concurrent.futures` keeps `partial(context.run, ...)`.
        context = frame.f_locals.get("context")
        module = frame.f_globals.get("__name__")
        if module == _POOL_MODULE and frame.f_code.co_name == _POOL_FUNCTION:
            work = getattr(frame.f_locals.get("work_item"), "fn", None)
            context = getattr(getattr(work, "func", None), "__self__", None)
        if isinstance(context, Context):
            return _requests_in(context)
    return ""


def _requests_in(context: Context) -> str:
    """Name the request or the batch that code in this context serves, if there is one."""
    request = context.get(_context.request)
    if request is None:
        return ""
    if request.batched_ids:
        return f"a batch of requests {' '.join(request.batched_ids)}"
    return request.request_id and f"request {request.request_id}"


def _frames_of_task(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of a suspended task, outermost first. `Task.get_stack` gives only the first."""
    awaited: Any = task.get_coro()
    while awaited is not None:
        if getattr(awaited, "cr_frame", None) is not None:
            yield awaited.cr_frame
            awaited = awaited.cr_await
        elif getattr(awaited, "ag_frame", None) is not None:
            yield awaited.ag_frame
            awaited = awaited.ag_await
        else:  # One step of an async generator has no attribute that leads to the generator.
            referents = gc.get_referents(awaited)
            awaited = next((one for one in referents if type(one) is AsyncGeneratorType), None)
