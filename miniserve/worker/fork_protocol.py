"""The protocol between the worker (`spawner.py`) and its fork server (`forkserver.py`).

The two share a socket pair.

- The worker sends a `ForkRequest` as a four-byte length and then that much JSON. The child's
  descriptors travel with the length: first the pipe for its output, then its sockets.
- The fork server answers each request, in order, with `Forked` or `ForkFailed`. It also sends
  `Exited` whenever a child has ended. Each of these is one line of JSON.
- The request `PING` starts nothing, and is answered with `Pong`.

A template (`warm/forks.py`) answers the same requests, on a socket pair of its own.

When the socket closes, the side that remains kills all the children.
"""

import json
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

_LENGTH = struct.Struct(">I")
_MAX_DESCRIPTORS = 8


class ForkRequest(NamedTuple):
    entry: str
    """The child's entry point, from `instance/entry_points.py`."""
    env: dict[str, str]
    """Variables to add to the child's environment."""
    python: str | None
    """An interpreter for the child to exec, or None if it remains a plain fork."""
    cwd: str | None
    """The folder that the child starts in, or None for that of the fork server."""
    folder: str
    """The node's folder, which the fork server removes if the worker goes."""
    adopted_pid: int | None = None
    """If set, no fork is made. A template has forked this process, which is now the server's."""


PING = ForkRequest(entry="", env={}, python=None, cwd=None, folder="")


class Pong(NamedTuple):
    pass


class Forked(NamedTuple):
    pid: int


class ForkFailed(NamedTuple):
    error: str


class Exited(NamedTuple):
    exited: int
    """The child's pid."""
    code: int
    """The exit code, or the negated number of the signal that killed the child."""


Reply = Forked | ForkFailed | Exited | Pong


def send_request(sock: socket.socket, request: ForkRequest, descriptors: Sequence[int]) -> None:
    body = json.dumps(request._asdict()).encode()
    socket.send_fds(sock, [_LENGTH.pack(len(body))], descriptors)
    sock.sendall(body)


def receive_request(sock: socket.socket) -> tuple[ForkRequest, list[int]]:
    """Read a request and its descriptors. Raises ConnectionError if the worker has gone."""
    header, descriptors, _, _ = socket.recv_fds(sock, _LENGTH.size, _MAX_DESCRIPTORS)
    if not header:
        raise ConnectionResetError
    (size,) = _LENGTH.unpack(header)
    body = b""
    # MSG_WAITALL cannot replace this loop, because a child's exit interrupts even that read.
    while len(body) < size:
        part = sock.recv(size - len(body))
        if not part:
            raise ConnectionResetError
        body += part
    return ForkRequest(**json.loads(body)), descriptors


def send_reply(sock: socket.socket, reply: Reply) -> None:
    sock.sendall(json.dumps(reply._asdict()).encode() + b"\n")


def decode_reply(line: bytes) -> Reply:
    fields = json.loads(line)
    if not fields:
        return Pong()
    if "exited" in fields:
        return Exited(**fields)
    if "error" in fields:
        return ForkFailed(**fields)
    return Forked(**fields)
