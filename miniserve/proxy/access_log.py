"""The access log: a line of JSON for each request, and optionally for its inner calls.

`miniserve simulate` and `miniserve load` read the file as a trace. Several proxies may append to
the same file.
"""

import asyncio
import errno
import json
import logging
import os
import time
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

import orjson

from miniserve.routing.call import Call
from miniserve.spec import ApiKey
from miniserve.wire import timings
from miniserve.wire.messages import PREVIEW_PATH, DeploymentKey

_FLUSH_DELAY_S = 0.1
"""Lines are collected for this long and written together. A crash loses those that wait."""

log = logging.getLogger("miniserve")


class AccessLog:
    """Appends to one file. If that fails, lines are lost, but no request is affected."""

    def __init__(self, path: str, has_inner_calls: bool = False) -> None:
        self._path = path
        self._has_inner_calls = has_inner_calls
        self._lines: list[bytes] = []
        self._is_failing = False

    def record(
        self,
        call: Call,
        method: bytes,
        path_and_query: bytes,
        request_id: bytes,
        ingress: DeploymentKey | None,
        api_key: ApiKey | None,
    ) -> None:
        """Log a request that has just ended. `call` provides its status and its times."""
        now = time.monotonic()
        arrived = call.arrived_at or now  # A request that the proxy answers itself has no times.
        app_name, deployment = ingress or (None, None)
        if call.sent_at and call.replica:
            duration_s = round(now - call.sent_at, 6)
            wait_s = call.sent_at - arrived
            version = call.replica.app_version or None
            slots = call.replica.slots
        else:
            duration_s = None
            wait_s = now - arrived
            version = None
            slots = None
        if app_name is None:  # A preview that was submitted has its ordinary path already.
            path_and_query = _without_secret(path_and_query)
        entry = {
            "timestamp": round(time.time() - (now - arrived), 6),
            "duration_s": duration_s,
            "wait_s": round(wait_s, 6),
            "latency_s": round(now - arrived, 6),
            "method": method.decode("latin-1"),
            "path": path_and_query.decode("latin-1"),
            "status": call.status,
            "request_id": request_id.decode("latin-1"),
            "app": app_name,
            "deployment": deployment,
            "version": version,
            "replica": call.replica_id or None,
            "max_ongoing_requests": slots,
        }
        if api_key is not None:
            entry["api_key"] = api_key.name
        self._add(entry)

    def record_inner(self, call: Call, request_id: bytes) -> None:
        """Log the handle calls and the batches of a request whose handler has ended."""
        if not self._has_inner_calls:
            return
        sent_at = time.time() - (time.monotonic() - call.sent_at)
        for _, step in timings.flatten(call.timings, sent_at):
            entry = {
                "timestamp": round(step.began_s, 6),
                "duration_s": round(step.run_s, 6) if step.replica_id else None,
                "wait_s": round(step.wait_s, 6),
                "latency_s": round(step.wait_s + step.run_s, 6),
                "kind": "batch" if step.batch_size else "call",
                "name": step.name,
                "status": step.status,
                "request_id": request_id.decode("latin-1"),
                "app": step.app,
                "deployment": step.deployment,
                "replica": step.replica_id or None,
                "max_ongoing_requests": step.slots or None,
            }
            if step.batch_size:
                entry["batch_size"] = step.batch_size
            self._add(entry)

    def _add(self, entry: Mapping[str, object]) -> None:
        line = orjson.dumps(entry)
        if not line.isascii():
            # Some characters outside ASCII control a terminal, or end a line for some readers.
            # `json` escapes them, and the faster `orjson` cannot.
            line = json.dumps(entry, separators=(",", ":")).encode()
        if not self._lines:
            asyncio.get_running_loop().call_later(_FLUSH_DELAY_S, self.flush)
        self._lines.append(line + b"\n")

    def flush(self) -> None:
        """Write the waiting lines. A run of failures is logged once."""
        data = b"".join(self._lines)
        self._lines = []
        try:
            self._append(data)
        except OSError as error:
            if not self._is_failing:
                log.error("Cannot write the access log, so lines are being lost: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _append(self, data: bytes) -> None:
        # The file is opened each time, so that it can be rotated by renaming it.
        with open(self._path, "ab", buffering=0) as file:
            written = file.write(data)
            if written < len(data):
                file.truncate(file.tell() - written)  # Half a line would spoil the next one.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _without_secret(path_and_query: bytes) -> bytes:
    """Cut off a preview path before its secret. Any other path is returned whole."""
    preview_path = PREVIEW_PATH.encode()
    if unquote_to_bytes(path_and_query).startswith(preview_path):
        return preview_path
    return path_and_query
