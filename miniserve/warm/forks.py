"""A ready template's loop, which forks for each of the worker's requests (`fork_protocol.py`).

It forks twice, and the process in between exits. The fork server is a subreaper, so it becomes the
parent of the new process. It then reports that one's exit, whatever has happened to the template.
"""

import contextlib
import gc
import os
import socket
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from miniserve.worker import fork_protocol, forkserver
from miniserve.worker.fork_protocol import Forked, ForkFailed, ForkRequest


def serve(
    parent: socket.socket,
    requests: socket.socket,
    *,
    find_obstacle: Callable[[], str | None],
    prepare_child: Callable[[ForkRequest], None],
) -> NoReturn:
    """`find_obstacle` is asked before each fork. `prepare_child` runs first in each new process."""
    # A collection writes to every object that it looks at, which would unshare their pages.
    gc.freeze()
    while True:
        try:
            request, descriptors = fork_protocol.receive_request(requests)
        except ConnectionError:
            os._exit(0)
        obstacle = find_obstacle()
        if obstacle is not None:
            fork_protocol.send_reply(requests, ForkFailed(obstacle))
            os._exit(0)
        pid = _fork_twice()
        if pid == 0:
            parent.close()
            requests.close()
            _run_child(request, descriptors, prepare_child)
        for descriptor in descriptors:
            os.close(descriptor)
        fork_protocol.send_reply(requests, Forked(pid))


def fork() -> int:
    """Python warns of any native thread here, but `hazards.py` has found those to be harmless."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def _fork_twice() -> int:
    """Return 0 in the new process. Elsewhere return its pid, once it has its new parent."""
    reader, writer = os.pipe()
    middle = fork()
    if middle == 0:
        os.close(reader)
        try:
            pid = fork()
            if pid == 0:
                os.close(writer)
                return 0
            os.setpgid(pid, pid)
            os.write(writer, str(pid).encode())
        except OSError:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    with contextlib.suppress(ChildProcessError):  # The user's code may ignore SIGCHLD.
        os.waitpid(middle, 0)
    with open(reader, "rb") as pipe:
        return int(pipe.read())


def _run_child(
    request: ForkRequest, descriptors: list[int], prepare_child: Callable[[ForkRequest], None]
) -> NoReturn:
    try:
        output, *sockets = descriptors
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        prepare_child(request)
        forkserver.enter(request.entry, *map(str, sockets))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # A child must never return into the template's loop.
