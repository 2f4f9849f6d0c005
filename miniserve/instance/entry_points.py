"""The function in which each kind of process begins, and the command that runs one.

An entry point is a string, `module:function`, because the process that starts another must not
import that one's package. No such string is written anywhere else.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

# A fresh interpreter calls these with its command-line arguments.
WORKER = "miniserve.worker.main:main"
FORK_SERVER = "miniserve.worker.forkserver:serve"
FRESH_CHILD = "miniserve.worker.forkserver:enter"
"""Begins a child that cannot be a plain fork, and then calls one of the entry points below."""

# A worker's children are called with sockets: their link to the worker, then any that they serve.
CONTROLLER = "miniserve.controller.main:main"
PROXY = "miniserve.proxy.main:main"
REPLICA = "miniserve.replica.main:main"
BUILDER = "miniserve.replica.builder:main"
APP_CALLS = "miniserve.replica.app_calls:main"
GRPC_SERVER = "miniserve.grpc.main:main"
# A template's second socket is the one on which it is asked for forks.
LIBRARIES_TEMPLATE = "miniserve.warm.libraries:main"
MODEL_TEMPLATE = "miniserve.warm.model:main"
REPLICA_OF_MODEL = "miniserve.warm.model:run_replica"

PRELOADED = (REPLICA, BUILDER, PROXY, CONTROLLER)
"""The fork server imports these once, so that no child has to."""

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
"""The folder from which this `miniserve` was imported, and which another Python may not search."""


def resolve(entry: str) -> Callable[..., Any]:
    """Import an entry point's module, and return its function."""
    module, _, name = entry.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return function


def python_command(entry: str, python: str = sys.executable) -> list[str]:
    """A command line that calls an entry point with any arguments that are appended to it.

    The entry point begins with garbage collection off, and must turn it on. Collecting while the
    framework is imported finds nothing and takes a tenth of the time.
    """
    module, _, function = entry.partition(":")
    code = (
        f"import gc, sys; gc.disable(); sys.path.append({PACKAGE_PARENT!r}); "
        f"import {module} as m; sys.path.pop(); m.{function}(*sys.argv[1:])"
    )
    # -P: a user's queue.py in the working folder must not replace the standard library's.
    return [python, "-P", "-u", "-c", code]
