"""What the commands that run until Ctrl-C share: `run`, `start` and `worker`.

A node ends with its launcher. So once a node runs, only a signal may end the command, and not a
failure to print or to read events.
"""

import atexit
import contextlib
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from miniserve.cli import systemd
from miniserve.instance.launch import WorkerProcess
from miniserve.instance.lossy_output import LossyOutput

_REPEATED_SIGNAL_S = 1
"""A wrapper such as `timeout` or `uv run` passes on a signal that this process has had already."""
_RETRY_S = 0.1
_REAP_INTERVAL_S = 0.5


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on SIGINT, on SIGTERM, and when the terminal closes."""
    signalled_at = -float("inf")

    def interrupt(number: int, frame: object) -> None:
        nonlocal signalled_at
        is_repeated = time.monotonic() - signalled_at < _REPEATED_SIGNAL_S
        if number == signal.SIGINT or not is_repeated:
            signalled_at = time.monotonic()
            raise KeyboardInterrupt

    # SIGINT needs setting too, since a shell starts a background job with it ignored.
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    # Under nohup SIGHUP is ignored, and it must stay so.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, interrupt)


def look_after(node: WorkerProcess) -> None:
    """Prepare this process for running as long as its node does."""
    make_output_lossy()
    systemd.feed_watchdog(node)
    if os.getpid() == 1:
        threading.Thread(target=_reap_orphans, args=(node,), daemon=True).start()


def announce_drain() -> None:
    systemd.notify("STOPPING=1")
    print("\nDraining. Press Ctrl-C again to stop at once.", file=sys.stderr)


@contextlib.contextmanager
def until_node_ends(node: WorkerProcess) -> Iterator[None]:
    """Run the block, then wait for the node to end. An interrupt during either drains the node."""
    try:
        yield
        node.wait()
    except KeyboardInterrupt:
        announce_drain()
        node.stop()


@contextlib.contextmanager
def ignoring_failure() -> Iterator[None]:
    """For a block that only reads from the instance, in a loop that runs while the node does."""
    try:
        yield
    except Exception:  # The controller may hang, restart or fail. The worker deals with that.
        time.sleep(_RETRY_S)


class _LossyFile(io.RawIOBase):
    def __init__(self, descriptor: int, output: LossyOutput) -> None:
        self._descriptor = descriptor
        self._output = output

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._output.write(self._descriptor, bytes(data))
        return len(data)


def make_output_lossy() -> None:
    """From now on, printing neither blocks nor raises."""
    output = LossyOutput()
    atexit.register(output.flush)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        file = io.BufferedWriter(_LossyFile(stream.fileno(), output))
        lossy = io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)
        setattr(sys, name, lossy)


def _reap_orphans(node: WorkerProcess) -> None:
    """As the first process of a container, this one inherits every orphan in it."""
    import psutil

    earlier: set[int] = set()
    while True:
        time.sleep(_REAP_INTERVAL_S)
        children = {child.pid for child in psutil.Process().children()} - {node.pid}
        # A subprocess of this command is short, and is left to the code that waits for it.
        for pid in children & earlier:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        earlier = children
