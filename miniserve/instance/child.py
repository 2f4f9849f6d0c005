"""The first and last steps of a worker's children: controllers, proxies, replicas and builders."""

import atexit
import contextlib
import functools
import logging
import os
import signal
import socket
import sys
from typing import NoReturn

from miniserve.instance.settings import NodeSettings
from miniserve.spec import GrpcSpec, Source
from miniserve.wire.channel import Channel, decode, encode
from miniserve.wire.link import read_first_frame, write_frame
from miniserve.wire.messages import Build, LibraryImport, Message, StartReplica

_EXIT_HOOKS_TIMEOUT_S = 5
_LARGE_BLOCK_BYTES = 31 * 2**20
"""Just under 32 MiB, the largest size to which glibc raises its mmap threshold."""

DUMP_STACKS_SIGNAL = signal.SIGURG
"""See `replica/stack_server.py`. Programs rarely use it, and by default it is ignored."""


class Launch(Message):
    """The first message that a worker sends to each child."""

    settings: NodeSettings
    task: StartReplica | Build | None = None
    """The controller's command, for a replica or a builder."""
    archive: str | None = None
    """The path of the unpacked working_dir on this node."""
    tree: str | None = None
    """The root of the rest of the snapshot on this node. See `app/snapshot/tree.py`."""
    py_modules: list[str] = []
    """The paths of the unpacked py_modules."""
    grpc: GrpcSpec | None = None
    """For a gRPC server."""
    pickled: str | None = None
    """The path of the pickled deployment on this node, if it came from `serve.run`."""
    definitions: str | None = None
    """The path of the other definitions of the script that called `serve.run`."""
    imports: list[LibraryImport] = []
    """For a template of libraries: the steps to take."""
    records_imports: bool = False
    """True if the process is to report its plan. See `app/libraries/`."""

    @property
    def source(self) -> Source:
        assert self.task is not None
        if isinstance(self.task, Build):
            return self.task.source
        return self.task.spec.source


def start_up(parent: socket.socket) -> Launch:
    """Wait for the worker's first message, and set up this process's logging and memory."""
    launch = read_launch(parent)
    _log_to_stderr()
    _keep_freed_memory()
    return launch


def read_message(parent: socket.socket) -> Message | None:
    """Wait for a message without an event loop. Raises EOFError."""
    return decode(read_first_frame(parent))


def read_launch(parent: socket.socket) -> Launch:
    launch = read_message(parent)
    assert isinstance(launch, Launch)
    return launch


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    log = logging.getLogger("miniserve")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


@functools.cache  # In a fork of a template the block would come from the heap, and be touched.
def _keep_freed_memory() -> None:
    """Make glibc reuse the memory of large payloads.

    glibc returns a large block to the kernel when it is freed, and faults it in again for the next
    payload, unless it has once freed a larger one. This block is never touched, so it is cheap.
    """
    bytes(_LARGE_BLOCK_BYTES)


def send_now(parent: socket.socket, message: Message) -> None:
    """Send the worker a message without an event loop."""
    write_frame(parent, encode(message))


def send_and_exit(parent: socket.socket, message: Message) -> NoReturn:
    send_now(parent, message)
    run_exit_hooks()
    exit_now(0)


def run_exit_hooks() -> None:
    """Clean up after an import, which may have made a temporary directory, for example."""
    signal.alarm(_EXIT_HOOKS_TIMEOUT_S)  # The worker waits for this process to end.
    vars(atexit)["_run_exitfuncs"]()


def exit_now(code: int) -> NoReturn:
    """Flush the output and exit, without waiting for threads that user code left running."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def on_worker_lost(channel: Channel) -> None:
    """Kill this process and its group. With the worker gone, nothing else may be left to do so."""
    os.killpg(0, signal.SIGKILL)
