"""The first and last steps of a worker's children: controllers, proxies, replicas and builders."""

import contextlib
import logging
import os
import signal
import socket
import sys
from typing import NoReturn

from miniserve.instance.settings import NodeSettings
from miniserve.wire.channel import Channel, decode
from miniserve.wire.link import read_first_frame
from miniserve.wire.messages import Build, Message, StartReplica

_LARGE_BLOCK_BYTES = 31 * 2**20
"""Just under 32 MiB, the largest size to which glibc raises its mmap threshold."""


class Launch(Message):
    """The first message that a worker sends to each child."""

    settings: NodeSettings
    task: StartReplica | Build | None = None
    """The controller's command, for a replica or a builder."""
    archive: str | None = None
    """The path of the unpacked working_dir on this node."""
    tree: str | None = None
    """The root of the rest of the snapshot on this node. See `app/snapshot/tree.py`."""
    pickled: str | None = None
    """The path of the pickled deployment on this node, if it came from `serve.run`."""
    definitions: str | None = None
    """The path of the other definitions of the script that called `serve.run`."""


def start_up(parent: socket.socket) -> Launch:
    """Wait for the worker's first message, and set up this process's logging and memory."""
    launch = decode(read_first_frame(parent))
    assert isinstance(launch, Launch)
    _log_to_stderr()
    _keep_freed_memory()
    return launch


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    log = logging.getLogger("miniserve")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)


def _keep_freed_memory() -> None:
    """Make glibc reuse the memory of large payloads.

    glibc returns a large block to the kernel when it is freed, and faults it in again for the next
    payload, unless it has once freed a larger one. This block is never touched, so it is cheap.
    """
    bytes(_LARGE_BLOCK_BYTES)


def exit_now(code: int) -> NoReturn:
    """Flush the output and exit, without waiting for threads that user code left running."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def on_worker_lost(channel: Channel) -> None:
    """Kill this process and its group. With the worker gone, nothing else may be left to do so."""
    os.killpg(0, signal.SIGKILL)
