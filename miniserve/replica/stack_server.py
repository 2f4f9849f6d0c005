"""Giving the worker a replica's stacks, whatever the replica is doing. See `worker/stacks.py`.

A thread answers on a Unix socket, so the event loop may be blocked. It reads the token, and writes
the stacks. But no thread runs while native code holds the GIL. For that case a signal makes
Python's fault handler, which needs no GIL, write the threads' frames to a file.
"""

import asyncio
import contextlib
import faulthandler
import hmac
import os
import socket
import threading
import time
from typing import NoReturn

from miniserve.instance.child import DUMP_STACKS_SIGNAL
from miniserve.instance.settings import NodeSettings
from miniserve.replica.stacks import describe_process

_RETRY_S = 0.1
_SOCKET_TIMEOUT_S = 1


class StackServer:
    def __init__(self, settings: NodeSettings) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """None during the import."""
        self._token = settings.token.encode()
        self._socket_path = settings.stacks_socket(os.getpid())
        self._dump_path = settings.stacks_dump_file(os.getpid())

    def open(self) -> None:
        """Create whichever file is missing. The replica can serve without them."""
        with contextlib.suppress(OSError):
            if not os.path.exists(self._socket_path):
                listener = socket.socket(socket.AF_UNIX)
                listener.bind(self._socket_path)
                listener.listen()
                threading.Thread(
                    target=self._serve, args=(listener,), name="miniserve-stacks", daemon=True
                ).start()
            if not os.path.exists(self._dump_path):
                dump_file = os.open(self._dump_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                faulthandler.register(DUMP_STACKS_SIGNAL, dump_file)

    def _serve(self, listener: socket.socket) -> NoReturn:
        while True:
            try:
                connection, _ = listener.accept()
                with connection:
                    self._answer(connection)
            except (OSError, RuntimeError):  # No descriptor is left, or a set has just changed.
                time.sleep(_RETRY_S)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_SOCKET_TIMEOUT_S)
        if hmac.compare_digest(connection.recv(len(self._token)), self._token):
            connection.sendall(describe_process(self.loop).encode(errors="replace"))
