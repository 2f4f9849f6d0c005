"""Undoes the threads, connections and locks that loading a model leaves in well-known libraries.

Each of these libraries makes them again when it needs them, so a replica loses nothing.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from miniserve.app.libraries.conditions import TOKENIZERS_PAUSED, TOKENIZERS_VARIABLE

_OPENMP_LIBRARY = re.compile(r"/\S*/lib(?:gomp|omp|iomp5)[-.]\S*")
_OMP_PAUSE_SOFT = 1


def before_constructor() -> None:
    # The pool of tokenizers cannot be stopped, and a fork that uses it deadlocks.
    os.environ.setdefault(TOKENIZERS_VARIABLE, TOKENIZERS_PAUSED)
    if importlib.util.find_spec("tqdm"):
        # A progress bar would make a lock for processes, which all replicas would share.
        lock_class = importlib.import_module("tqdm.std").TqdmDefaultWriteLock
        if not hasattr(lock_class, "mp_lock"):
            lock_class.mp_lock = None


def after_constructor() -> None:
    _stop_progress_bars()
    hub = sys.modules.get("huggingface_hub.utils._http")
    for name in ("close_session", "reset_sessions"):  # The second is that of versions before 1.
        if hasattr(hub, name):
            getattr(hub, name)()
    _pause_openmp()


def in_fork() -> None:
    if os.environ.get(TOKENIZERS_VARIABLE) == TOKENIZERS_PAUSED:
        del os.environ[TOKENIZERS_VARIABLE]


def _pause_openmp() -> None:
    """End each OpenMP library's threads. Otherwise a fork's first parallel work waits for ever."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    for path in set(_OPENMP_LIBRARY.findall(maps)):
        # An old library lacks the function. Its threads then remain, and count as a hazard.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _stop_progress_bars() -> None:
    module = sys.modules.get("tqdm.std")
    if module is None:
        return
    for bar_class in _with_subclasses(module.tqdm):
        monitor = vars(bar_class).get("monitor")
        if monitor is not None:
            monitor.exit()
            bar_class.monitor = None
        if "_lock" in vars(bar_class):
            del bar_class._lock
    if hasattr(module.TqdmDefaultWriteLock, "mp_lock"):
        del module.TqdmDefaultWriteLock.mp_lock


def _with_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)
