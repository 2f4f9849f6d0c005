"""SIGTERM in a controller, a proxy or a replica.

A service manager may send SIGTERM to every process of a node at once. They must then still stop in
order. So such a process only tells its worker about the signal, and the worker decides.
"""

import asyncio
import os
import signal
import threading
import weakref

from miniserve.wire.channel import Channel
from miniserve.wire.messages import Terminated


def report_sigterm_to(worker: Channel) -> None:
    """Replace the default action of SIGTERM. A handler that the user's code has set is kept."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    loop = asyncio.get_running_loop()
    # The handler lasts until the exit, and must not keep the user's objects alive.
    find_worker = weakref.ref(worker)

    def handle(number: int, frame: object) -> None:
        channel = find_worker()
        if channel is not None and not loop.is_closed():
            loop.call_soon_threadsafe(channel.send, Terminated())

    signal.signal(signal.SIGTERM, handle)
    signal.siginterrupt(signal.SIGTERM, False)  # Native code may not expect EINTR.
    _restore_default_in_forks(handle)


def _restore_default_in_forks(handler: object) -> None:
    """Let `terminate()` end a process that the user's code has forked, as multiprocessing does.

    The signal is blocked during the fork. Python would drop one that came before the reset.
    """
    forking_thread = threading.local()

    def block() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def reset() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
