"""Pings for one WebSocket, which keep it open through gateways and detect a client that is gone.

A ping starts a deadline, and any input from the client ends it. Two rules protect a client that is
only slow:

- No deadline counts while backpressure holds up either direction. A client that reads nothing at
  all is reset by its connection, in `http1.py`.
- A ping waits in the sockets' buffers behind the messages before it, so the deadline allows time to
  read those. Its payload is the count of bytes sent so far, which the pong then confirms as read.
"""

from asyncio import TimerHandle
from collections.abc import Callable

from miniserve.proxy.state import ProxyState

_PAYLOAD_BYTES = 8
_SLOWEST_READER_BYTES_PER_S = 2**14
"""A poor mobile link. A client that reads its backlog more slowly than this may be dropped."""
_MAX_BACKLOG_BYTES = 2**23
"""About what the two sockets' buffers hold on Linux. More than that shows as backpressure."""


class Keepalive:
    """Calls `send_ping` at each interval, and `drop` if the client does not answer in time."""

    def __init__(
        self,
        proxy: ProxyState,
        send_ping: Callable[[bytes], None],
        is_held_up: Callable[[], bool],
        drop: Callable[[], None],
    ) -> None:
        self.sent_bytes = 0
        """The size of all messages to the client. The owner adds to it."""
        self._confirmed_bytes = 0
        self._proxy = proxy
        self._send_ping = send_ping
        self._is_held_up = is_held_up
        self._drop = drop
        self._next_ping: TimerHandle | None = None
        self._deadline: TimerHandle | None = None
        self._schedule_ping()

    def on_input(self) -> None:
        self._cancel_deadline()

    def on_pong(self, payload: bytes) -> None:
        if len(payload) == _PAYLOAD_BYTES:  # A client may also send pongs of its own.
            self._confirmed_bytes = min(int.from_bytes(payload), self.sent_bytes)

    def stop(self) -> None:
        self._cancel_deadline()
        if self._next_ping is not None:
            self._next_ping.cancel()

    def _schedule_ping(self) -> None:
        interval_s = self._proxy.options.ws_ping_interval_s
        if interval_s:
            self._next_ping = self._proxy.router.loop.call_later(interval_s, self._ping)

    def _ping(self) -> None:
        self._schedule_ping()
        timeout_s = self._proxy.options.ws_ping_timeout_s
        if timeout_s and self._deadline is None and not self._is_held_up():
            backlog_bytes = min(self.sent_bytes - self._confirmed_bytes, _MAX_BACKLOG_BYTES)
            timeout_s += backlog_bytes / _SLOWEST_READER_BYTES_PER_S
            self._deadline = self._proxy.router.loop.call_later(timeout_s, self._on_deadline)
        self._send_ping(self.sent_bytes.to_bytes(_PAYLOAD_BYTES))

    def _on_deadline(self) -> None:
        self._deadline = None
        if not self._is_held_up():
            self._drop()

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
