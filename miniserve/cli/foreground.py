"""Signal handling for the commands that clean up after Ctrl-C, such as `run` and `start`."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from miniserve.instance.launch import WorkerProcess


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on SIGINT, on SIGTERM, and when the terminal closes."""
    # SIGINT needs setting too, since a shell starts a background job with it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup SIGHUP is ignored, and it must stay so.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def announce_drain() -> None:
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
