"""Telling systemd how the node is, as sd_notify(3) describes. Elsewhere this does nothing."""

import contextlib
import os
import socket
import threading
import time

from miniserve.instance.launch import WorkerProcess

_PINGS_PER_WATCHDOG_PERIOD = 4


def is_listening() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(state: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.sendto(state.encode(), address)


def feed_watchdog(node: WorkerProcess) -> None:
    """If the unit has WatchdogSec, keep it from expiring for as long as the worker answers."""
    period_us = os.environ.get("WATCHDOG_USEC", "")
    if not period_us.isdecimal() or not int(period_us):
        return

    def feed() -> None:
        while True:
            if node.answers_ping():
                notify("WATCHDOG=1")
            time.sleep(int(period_us) / 1e6 / _PINGS_PER_WATCHDOG_PERIOD)

    threading.Thread(target=feed, daemon=True).start()
