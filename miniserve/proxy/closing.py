"""The ends of a client connection that need more than `transport.close()`.

- `reset_connection` makes the client see an error.
- `LingeringClose` closes without destroying a response that the client has not read yet.
- `EofProbe` finds out whether a client that has stopped sending is still there to read.
"""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

_NO_LINGER = struct.pack("ii", 1, 0)  # SO_LINGER with a time of zero: closing sends a TCP reset.
_LINGER_SILENCE_S = 1.0


def reset_connection(transport: asyncio.Transport) -> None:
    """Close with a TCP reset. The kernel then drops the output that it still holds."""
    if not transport.is_closing():
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    transport.abort()


class LingeringClose:
    """Closes a transport once its client has been silent for a while, or after `timeout_s`.

    Closing a socket that has unread input resets the connection, and the client may then lose the
    response. So the connection goes on reading, drops what arrives, and sets `had_input`.
    """

    def __init__(self, transport: asyncio.Transport, timeout_s: float) -> None:
        self.had_input = False
        self._transport = transport
        self._deadline = time.monotonic() + timeout_s
        self._check_later()

    def _check_later(self) -> None:
        asyncio.get_running_loop().call_later(_LINGER_SILENCE_S, self._close_if_silent)

    def _close_if_silent(self) -> None:
        if not self.had_input or time.monotonic() >= self._deadline or self._transport.is_closing():
            self._transport.close()
        else:
            self.had_input = False
            self._check_later()


class _ProbeStep(NamedTuple):
    wait_s: float
    """The time since the step before."""
    sends_byte: bool
    """Otherwise the step only checks whether a reset has arrived."""


# Checks come quickly after the first byte, since a nearby client's reset does. Only three steps
# send a byte, because clients accept few leading zeros in a chunk's size. The last step repeats.
_PROBE_STEPS = (
    _ProbeStep(0.005, sends_byte=True),
    _ProbeStep(0.002, sends_byte=False),
    _ProbeStep(0.02, sends_byte=False),
    _ProbeStep(0.1, sends_byte=False),
    _ProbeStep(0.4, sends_byte=False),
    _ProbeStep(1.0, sends_byte=True),
    *[_ProbeStep(0.5, sends_byte=False)] * 8,
    _ProbeStep(0.5, sends_byte=True),
    _ProbeStep(0.5, sends_byte=False),
)


class EofProbe:
    """Aborts a transport if its client, whose input has ended, turns out to have left.

    TCP reports the same EOF for a client that has left and for one that has only finished sending.
    But a client that has left answers any byte with a reset. So the probe calls `send_byte`, which
    sends a byte that the response needs anyway, and then watches for an error on the socket.
    """

    def __init__(self, transport: asyncio.Transport, send_byte: Callable[[], None]) -> None:
        self._transport = transport
        self._send_byte = send_byte
        self._step = 0

    def schedule_step(self) -> None:
        asyncio.get_running_loop().call_later(_PROBE_STEPS[self._step].wait_s, self.run_step)

    def run_step(self) -> None:
        if self._transport.is_closing():
            return
        if _PROBE_STEPS[self._step].sends_byte:
            self._send_byte()
        if self._transport.is_closing() or self._has_socket_error():
            self._transport.abort()
        else:
            self._step = min(self._step + 1, len(_PROBE_STEPS) - 1)
            self.schedule_step()

    def _has_socket_error(self) -> bool:
        sock: socket.socket = self._transport.get_extra_info("socket")
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
