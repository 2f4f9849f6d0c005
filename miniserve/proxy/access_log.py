"""JSON Lines, which `simulate` and `load` read as a trace. Several proxies may append to it."""

import asyncio
import errno
import json
import logging
import os
import time
from typing import TYPE_CHECKING

import orjson

if TYPE_CHECKING:
    from miniserve.proxy.request import Responder

log = logging.getLogger("miniserve")


class AccessLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lines: list[bytes] = []
        self._is_failing = False

    def record(self, request: "Responder") -> None:
        now = time.monotonic()
        arrived = request.arrived_at or now
        entry = {
            "timestamp": round(time.time() - (now - arrived), 6),
            "duration_s": round(now - request.sent_at, 6) if request.sent_at else None,
            "wait_s": round((request.sent_at or now) - arrived, 6),
            "latency_s": round(now - arrived, 6),
            "method": request.method.decode("latin-1"),
            "path": request.target.decode("latin-1"),
            "status": request.status,
            "request_id": request.request_id,
            "app": request.mount.queue.key[0] if request.mount else None,
        }
        line = orjson.dumps(entry)
        if not line.isascii():  # A terminal obeys some of these, and some readers end a line there.
            line = json.dumps(entry, separators=(",", ":")).encode()
        if not self._lines:
            asyncio.get_running_loop().call_later(0.1, self.flush)
        self._lines.append(line + b"\n")

    def flush(self) -> None:
        data, self._lines = b"".join(self._lines), []
        try:
            # Opened each time, so that the file can be rotated by renaming it.
            with open(self._path, "ab", buffering=0) as file:
                if (written := file.write(data)) < len(data):
                    file.truncate(file.tell() - written)  # Half a line would spoil the next one.
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            if not self._is_failing:
                log.error("Cannot write the access log, so lines are being lost: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
