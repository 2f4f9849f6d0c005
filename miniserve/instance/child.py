"""What every process under a worker does first, and last."""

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


class Launch(Message):
    """The first message to every child."""

    settings: NodeSettings
    task: StartReplica | Build | None = None
    archive: str | None = None
    """The path of the source's archive on this node, or of its unpacked working_dir."""
    pickled: str | None = None


def start_up(parent: socket.socket) -> Launch:
    """Wait for the worker's first message, and send the framework's log to stderr."""
    launch = decode(read_first_frame(parent))
    assert isinstance(launch, Launch)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    log = logging.getLogger("miniserve")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # glibc gives large blocks back to the kernel, and faults them in again for the next payload,
    # unless it has once freed a larger one. This one is never touched, so it costs nothing.
    bytes(31 * 2**20)
    return launch


def exit_now(code: int) -> NoReturn:
    """Exit now: a thread that user code left running must not keep the process."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def on_worker_lost(channel: Channel) -> None:
    """The worker is gone, so nobody else may be left to end this process group."""
    os.killpg(0, signal.SIGKILL)
