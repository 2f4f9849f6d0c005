"""Ending a replica's process as Python ends a program.

The steps are those of `asyncio.run` and of the interpreter: cancel the remaining tasks, wait for
the threads, run the `atexit` hooks, and finalize all objects. Python would wait for ever for a task
or a thread that does not end. Here each gets a part of the time that is left, so that the later
steps still run before the worker kills the process.
"""

import asyncio
import atexit
import contextlib
import gc
import io
import logging
import signal
import threading
from time import monotonic
from typing import NoReturn

from miniserve import _context

# With the default limit of 20 s, a thread that never ends delays each stop by 5 s.
_WAIT_SHARE = 0.25
_MIN_WAIT_S = 0.01
_BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

log = logging.getLogger("miniserve")


class _OverdueError(BaseException):
    """Interrupts the wait for threads."""


def register_last_steps() -> None:
    """Call this before any user code, so that these steps follow the user's `atexit` hooks."""
    atexit.register(flush_files)
    atexit.register(_release_user_object)


async def cancel_other_tasks(deadline: float) -> None:
    """Let the user's background tasks and async generators run their `finally` blocks."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_wait_s(deadline)):
            if tasks:
                await asyncio.wait(tasks)
            await asyncio.get_running_loop().shutdown_asyncgens()


def exit_process(code: int, deadline: float) -> NoReturn:
    """Call this in the main thread, once the event loop has ended."""
    import ctypes

    _wait_for_threads(_wait_s(deadline))
    # `sys.exit` would unwind through the frames of the fork server and of the worker.
    ctypes.pythonapi.Py_Exit(code)
    raise AssertionError("Py_Exit does not return")


def _wait_s(deadline: float) -> float:
    return max(_MIN_WAIT_S, _WAIT_SHARE * (deadline - monotonic()))


def _wait_for_threads(timeout_s: float) -> None:
    """Shut down all executors, and join the threads that are not daemons."""

    def interrupt(number: int, frame: object) -> NoReturn:
        raise _OverdueError

    # The interpreter calls this private function as it exits, and multiprocessing does too.
    shut_down_threads = vars(threading)["_shutdown"]
    vars(threading)["_shutdown"] = lambda: None
    signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        shut_down_threads()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except _OverdueError:
        others = set(threading.enumerate()) - {threading.main_thread()}
        names = ", ".join(sorted(thread.name for thread in others if not thread.daemon))
        log.warning("Exiting, although these threads have not ended: %s", names)


def _release_user_object() -> None:
    """Free what the user's object holds by reference counts, as if the object had been deleted.

    Reference cycles keep the object itself, and the collector finalizes a cycle's members in any
    order. It could close the file under a gzip stream before the stream has written its end.
    """
    # The threads that are left are about to be stopped, and may miss the attributes until then.
    threading.excepthook = lambda failure: None
    if _context.replica is not None:
        getattr(_context.replica.servable_object, "__dict__", {}).clear()


def flush_files() -> None:
    """Finalizing alone loses the buffer of a file that a thread or a cycle still holds."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), _BUFFERED_FILE_TYPES):
            # It may be closed, or lead to a process that has ended.
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
