"""A gRPC call at the router.

Its start frame has HTTP's fields: the metadata are the headers, and a single request is the body.
Each message of a stream is a DATA frame, in either direction and under the usual flow control. The
client's stream ends with an empty frame whose `has_more` is false. A HEAD frame, just before the
last one, has the code and the trailing metadata. END has a single response.
"""

import asyncio
from collections import deque
from typing import Any

from grpc import StatusCode

from miniserve.exceptions import BackPressureError, MiniserveError, ReplicaDiedError
from miniserve.routing.call import MAX_DESCRIPTION_LENGTH, Call
from miniserve.spec import GrpcMethod
from miniserve.wire import frames
from miniserve.wire.frames import DATA_OVERHEAD_BYTES, WINDOW_BYTES
from miniserve.wire.link import Frame, inline_or_attach

_CODE_BY_NUMBER = {code.value[0]: code for code in StatusCode}
# Metrics, problems and verdicts count by HTTP status. Any other code is the client's fault.
_STATUS_BY_CODE = {
    StatusCode.OK: 200,
    StatusCode.CANCELLED: 499,
    StatusCode.DEADLINE_EXCEEDED: 408,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNKNOWN: 500,
    StatusCode.INTERNAL: 500,
    StatusCode.DATA_LOSS: 500,
    StatusCode.RESOURCE_EXHAUSTED: 503,
    StatusCode.UNAVAILABLE: 503,
}


class GrpcCall(Call):
    method = b"POST"

    def __init__(
        self,
        path: str,
        described: GrpcMethod,
        request_id: str,
        headers: list[tuple[bytes, bytes]],
        peer: dict[str, Any],
        request: bytes,
    ) -> None:
        self.path = path
        self.request_id = request_id
        self.headers = headers
        self.meta = {frames.GRPC_METHOD: tuple(vars(described).values())}
        self.size_bytes = len(request)
        self.is_done = False
        self.code = StatusCode.OK
        self.details = ""
        self.trailing: dict[bytes, list[bytes]] = {}
        self.response = b""
        self._takes_stream = described.takes_stream
        self._peer = peer
        self._request = request
        self._messages: deque[bytes] = deque()
        self._changed = asyncio.Event()
        self._credit = 0
        self._credit_owed = 0

    def end(self, code: StatusCode, details: str) -> None:
        """Only the first outcome counts."""
        if not self.is_done:
            self.is_done = True
            self.code = code
            self.details = details
            self.status = _STATUS_BY_CODE.get(code, 400)
            self._changed.set()

    async def next_message(self) -> bytes | None:
        """The next message of the replica's stream, or None once the call has ended."""
        while not (self._messages or self.is_done):
            await self._wait_for_change()
        if not self._messages:
            return None
        message = self._messages.popleft()
        self._credit_owed += len(message) + DATA_OVERHEAD_BYTES
        if self._credit_owed >= WINDOW_BYTES // 2:
            self.send(frames.make_credit(self.id, self._credit_owed))
            self._credit_owed = 0
        return message

    async def send_message(self, message: bytes | None) -> None:
        """Wait until the replica wants the message. None ends the stream."""
        while self._credit <= 0:
            await self._wait_for_change()
        self._credit -= len(message or b"") + DATA_OVERHEAD_BYTES
        self.send(frames.make_data(self.id, inline_or_attach(message or b""), message is not None))

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    # Called by the router.

    def describe(self) -> tuple[str, str]:
        return self.request_id[:MAX_DESCRIPTION_LENGTH], self.path

    def first_frame(self) -> Frame:
        return frames.make_http_start(
            frames.GRPC,
            self.id,
            self.request_id,
            self.model_id,
            "",
            "",
            self.method,
            self.path.encode(),
            "2",
            self.headers,
            ("grpc", self._peer, None),
            inline_or_attach(self._request),
            self._takes_stream,
            self.meta,
        )

    def receive(self, frame: Frame) -> None:
        if self.is_done:
            return
        kind = frame[frames.KIND]
        if kind == frames.DATA:
            self._messages.append(bytes(frames.read_data(frame)[0]))
        elif kind == frames.CREDIT:
            self._credit += frames.read_credit(frame)
        elif kind == frames.HEAD:
            number, pairs = frames.read_head(frame)
            self.code = _CODE_BY_NUMBER[number]
            for key, value in pairs:
                self.trailing.setdefault(key, []).append(value)
            self.details = b"".join(self.trailing.pop(b":details", [])).decode()
        self._changed.set()

    def finish(self, kind: int, result: Any) -> None:
        if kind == frames.END:
            self.response = bytes(result or b"")
        elif self.code == StatusCode.OK:
            self.code = StatusCode.INTERNAL
        self.end(self.code, self.details)

    def fail(self, error: MiniserveError) -> None:
        if isinstance(error, BackPressureError):
            self.end(StatusCode.RESOURCE_EXHAUSTED, str(error))
        elif isinstance(error, ReplicaDiedError):  # Clients retry UNAVAILABLE, and it may have run.
            self.end(StatusCode.INTERNAL, str(error))
        else:
            self.end(StatusCode.UNAVAILABLE, "The deployment is unavailable. Its status says why.")
