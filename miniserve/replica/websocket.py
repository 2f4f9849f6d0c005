"""One WebSocket as ASGI. Until the app accepts it, the app may also deny it with a response."""

from typing import Any

from starlette.types import Message, Scope

from miniserve.replica.asgi import ASGIAdapter
from miniserve.replica.exchange import ClientGoneError
from miniserve.wire import frames
from miniserve.wire.frames import DATA, KIND

_SWITCHING_PROTOCOLS = 101
_NORMAL_CLOSURE = 1000
_ABNORMAL_CLOSURE = 1006  # The code for a connection that ended without a close frame.


class WebSocketAdapter(ASGIAdapter):
    """Turns the frames of one exchange into WebSocket messages, and such messages into frames."""

    _is_accepted = False
    _has_sent_close = False
    _disconnect: Message | None = None
    """How the WebSocket ended, once the app has received every message before that."""

    def scope(self, state: dict[str, Any]) -> Scope:
        scope = super().scope(state)
        offers = [value for name, value in scope["headers"] if name == b"sec-websocket-protocol"]
        del scope["method"]
        scope["type"] = "websocket"
        scope["scheme"] = scope["scheme"].replace("http", "ws")
        scope["subprotocols"] = b",".join(offers).decode("latin-1").replace(",", " ").split()
        scope["extensions"] = {"websocket.http.response": {}}
        return scope

    # From the client to the app.

    async def receive(self) -> Message:
        if not self._has_received:
            self._has_received = True
            return {"type": "websocket.connect"}

        exchange = self._exchange
        exchange.is_listening = True
        while self._disconnect is None:
            frame = exchange.take_frame()
            if frame is None:
                if self._is_complete or exchange.is_cancelled or exchange.is_over:
                    self._disconnect = _disconnect_message(_ABNORMAL_CLOSURE, "")
                else:
                    await exchange.wait_for_change()
            elif frame[KIND] == DATA:
                payload, _ = frames.read_data(frame)
                if isinstance(payload, str):
                    return {"type": "websocket.receive", "text": payload}
                return {"type": "websocket.receive", "bytes": bytes(payload)}
            else:
                self._disconnect = _disconnect_message(*frames.read_close(frame))
        await self._count_disconnect()
        return dict(self._disconnect)

    # From the app to the client.

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "websocket.send":
            await self._send_message(message)
        elif kind == "websocket.accept":
            self._accept(message)
        elif kind == "websocket.close":
            self._close(message)
        elif self._is_accepted or self._has_sent_close:
            raise RuntimeError(f"{kind!r} cannot be sent after a WebSocket is accepted or closed.")
        else:
            # A denial is an HTTP response whose types have a prefix.
            await super().send({**message, "type": kind.removeprefix("websocket.")})

    async def _send_message(self, message: Message) -> None:
        self._raise_if_closed()
        if not self._is_accepted:
            raise RuntimeError("A WebSocket's messages come after 'websocket.accept'.")
        payload = message.get("text")
        if not isinstance(payload, str):
            payload = bytes(memoryview(message["bytes"]))
        await self._exchange.send_data(payload, len(payload))

    def _accept(self, message: Message) -> None:
        self._raise_if_closed()
        headers = list(message.get("headers") or ())
        subprotocol = message.get("subprotocol")
        if subprotocol:
            headers.append((b"sec-websocket-protocol", subprotocol.encode()))
        self.start_response(_SWITCHING_PROTOCOLS, headers)
        self._send_pending_head()
        self._is_accepted = True

    def _close(self, message: Message) -> None:
        """Closing a closed WebSocket does nothing, so that an app may close in a `finally`."""
        if self._is_closed():
            return
        code = int(message.get("code", _NORMAL_CLOSURE))
        reason = str(message.get("reason") or "")
        self._exchange.send(frames.make_close(self._start.call_id, code, reason))
        self._has_sent_close = True

    def _raise_if_closed(self) -> None:
        # The sender is often another request's task, as in a broadcast. ASGI requires an OSError.
        if self._is_closed():
            raise ClientGoneError("The WebSocket is closed.")

    def _is_closed(self) -> bool:
        exchange = self._exchange
        has_ended = exchange.has_received_close or exchange.is_cancelled or exchange.is_over
        return has_ended or self._has_sent_close


def _disconnect_message(code: int, reason: str) -> Message:
    return {"type": "websocket.disconnect", "code": code, "reason": reason}
