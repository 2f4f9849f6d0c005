"""Echoing lines to the terminal."""

import contextlib
import os
import queue
import sys


def _print_all(texts: queue.Queue[str]) -> None:
    while True:
        data = texts.get().encode()
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(sys.stderr.fileno(), data) :]
        texts.task_done()
