"""Keeps a node in the foreground."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from miniserve.instance.launch import WorkerProcess


def stop_on_signals() -> None:
    """Even where the shell has SIGINT ignored, as it does for a job in the background."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A closed terminal, unless under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


@contextlib.contextmanager
def _draining(node: WorkerProcess) -> Iterator[None]:
    """After the block, stay in the foreground until the node ends. A signal drains it."""
    try:
        yield
        node.wait()
    except KeyboardInterrupt:
        print("\nDraining. Press Ctrl-C again to stop at once.", file=sys.stderr)
        node.stop()
