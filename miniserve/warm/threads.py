"""Lists the threads that a fork would lose, apart from those that their library restarts."""

import contextlib
import os
import re
import threading
from pathlib import Path

# jemalloc, which Arrow uses, restarts its thread after a fork.
_FORK_AWARE_NAMES = ("jemalloc_bg_thd",)
# So does the pool that `torch.set_num_threads` starts. PyTorch's other threads are named `pt_...`.
_FORK_AWARE_LIBRARY = "libtorch_cpu.so"
_SYSTEM_LIBRARY = re.compile(r"(libc|libpthread|libstdc\+\+|ld)[-.]")
_STACK_BYTES = 1024


def describe_threads() -> list[str]:
    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    descriptions = []
    for task in Path("/proc/self/task").iterdir():
        thread_id = int(task.name)
        if thread_id == os.getpid():
            continue
        if thread_id in python_names:
            descriptions.append(f"the thread {python_names[thread_id]!r}")
            continue
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            descriptions += filter(None, [_describe_native_thread(task)])
    return descriptions


def _describe_native_thread(task: Path) -> str | None:
    name = (task / "comm").read_text(errors="replace").strip()
    library = _waiting_library(task)
    is_torch_pool = library == _FORK_AWARE_LIBRARY and not name.startswith("pt_")
    if is_torch_pool or name in _FORK_AWARE_NAMES:
        return None
    if library is None:
        return "a native thread"
    return f"a native thread of {library}"


def _waiting_library(task: Path) -> str | None:
    """The library in which a thread waits: the first one that its stack has an address of.

    A native thread seldom has a name of its own. None if it is running, or cannot be inspected.
    """
    try:
        *_, stack_pointer, _ = (task / "syscall").read_text().split()
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            stack = os.pread(memory.fileno(), _STACK_BYTES, int(stack_pointer, 16))
    except (OSError, ValueError):
        return None
    libraries = _list_libraries()
    for address in memoryview(stack).cast("Q"):
        for addresses, name in libraries:
            if address in addresses:
                return name
    return None


def _list_libraries() -> list[tuple[range, str]]:
    """The addresses and the file name of all loaded code, except for the system's libraries."""
    libraries = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, permissions, *_, path = line.split(maxsplit=5)
        name = os.path.basename(path)
        if "x" in permissions and ".so" in name and not _SYSTEM_LIBRARY.match(name):
            start, end = addresses.split("-")
            libraries.append((range(int(start, 16), int(end, 16)), name))
    return libraries
