"""The admin port's HTTP protocol."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from miniserve.wire.link import HANDSHAKE_TIMEOUT_S

MAX_HEAD_BYTES = 2**16


class GuardedHttp(HttpToolsProtocol):
    """uvicorn takes a head of any size for any time, and the token is seen only after it."""

    _unparsed = 0
    _deadline: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        self._deadline = self._deadline or self.loop.call_later(HANDSHAKE_TIMEOUT_S, self._expire)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are above the limit of {MAX_HEAD_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        super().on_headers_complete()

    def _expire(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._deadline = self.loop.call_later(HANDSHAKE_TIMEOUT_S, self._expire)
        else:
            self.transport.close()

    def on_response_complete(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
        super().on_response_complete()
