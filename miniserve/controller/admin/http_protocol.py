"""The admin port's HTTP protocol: uvicorn's, with limits on the head of a request."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from miniserve.wire.link import HANDSHAKE_TIMEOUT_S

MAX_HEAD_BYTES = 2**16


class LimitedHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose request line and headers are too large or arrive too slowly.

    uvicorn limits neither, and the token can be checked only once the whole head has arrived.
    """

    _head_bytes = 0
    """The bytes received since the parser last produced a whole head or a piece of a body."""
    _head_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        if self._head_timer is None:
            self._start_timer()
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are above the limit of {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
        super().on_response_complete()

    def _start_timer(self) -> None:
        self._head_timer = self.loop.call_later(HANDSHAKE_TIMEOUT_S, self._on_timeout)

    def _on_timeout(self) -> None:
        is_handling_request = self.cycle and not self.cycle.response_complete
        if is_handling_request:
            self._start_timer()
        else:
            self.transport.close()
