"""Writes to one client's socket. Small pieces of a stream are coalesced."""

import asyncio

# Copying a larger piece to join it with others would cost more than a system call of its own.
_MAX_COALESCED_BYTES = 2**16


class Writer:
    """The sending half of a client connection. Writes after it has closed are dropped."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.is_paused = False
        """The transport's buffer is full, because the client reads too slowly."""
        self._loop = asyncio.get_running_loop()
        self._pending: list[bytes] = []
        self._sent_early = 0
        """How many bytes at the start of the next write `write_early` has already sent."""

    def write(self, data: bytes) -> None:
        """Write any pending pieces and then `data`, at once."""
        if self._pending:
            self._pending.append(data)
            data = b"".join(self._pending)
            self._pending.clear()
        if self._sent_early:
            data = data[self._sent_early :]
            self._sent_early = 0
        if not self.transport.is_closing():
            self.transport.write(data)

    def write_soon(self, data: bytes) -> None:
        """Write `data` in the next loop iteration, in one system call with the other pieces."""
        if len(data) > _MAX_COALESCED_BYTES:
            self.flush()
            self.write(data)
            return
        if not self._pending:
            self._loop.call_soon(self.flush)
        self._pending.append(data)

    def flush(self) -> None:
        if self._pending:
            self.write(self._pending.pop())

    def write_early(self, known_start: bytes) -> None:
        """Send one more byte of the next write, which is certain to begin with `known_start`."""
        self.flush()
        self.transport.write(known_start[self._sent_early : self._sent_early + 1])
        self._sent_early += 1
