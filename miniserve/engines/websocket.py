"""Passing a WebSocket to an engine. Each direction waits while its receiver is slow."""

import contextlib

import aiohttp
import anyio
from starlette.types import Receive, Scope, Send

from miniserve.engines.http import Upstream, as_text, headers_of, target_of

_NORMAL_CLOSURE = 1000
_INTERNAL_ERROR = 1011
# These report a close without a code, and a lost connection. Neither may be sent.
_NO_STATUS = 1005
_ABNORMAL_CLOSURE = 1006


async def forward_websocket(upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
    await receive()  # The message that asks to connect.
    headers = [pair for pair in headers_of(scope) if not pair[0].startswith(b"sec-websocket-")]
    try:
        engine = await upstream.session.ws_connect(
            upstream.url(target_of(scope)),
            headers=as_text(headers),
            protocols=scope["subprotocols"],
            max_msg_size=0,
        )
    except aiohttp.ClientError as error:
        status = getattr(error, "status", 0)
        start = {
            "type": "websocket.http.response.start",
            "status": status if status >= 400 else 502,
        }
        await send(start)
        await send({"type": "websocket.http.response.body"})
        return

    async with engine, anyio.create_task_group() as tasks:
        await send({"type": "websocket.accept", "subprotocol": engine.protocol})
        tasks.start_soon(_to_engine, receive, engine)
        with contextlib.suppress(OSError):  # The client has left.
            await _to_client(engine, send)
            tasks.cancel_scope.cancel()


async def _to_engine(receive: Receive, engine: aiohttp.ClientWebSocketResponse) -> None:
    with contextlib.suppress(OSError):  # The engine has closed, which `_to_client` passes on.
        while True:
            message = await receive()
            if message["type"] == "websocket.disconnect":
                reason = message.get("reason", "").encode()
                with anyio.CancelScope(shield=True):
                    await engine.close(code=_sendable(message["code"]), message=reason)
                return
            if message.get("text") is not None:
                await engine.send_str(message["text"])
            else:
                await engine.send_bytes(message["bytes"])


async def _to_client(engine: aiohttp.ClientWebSocketResponse, send: Send) -> None:
    while True:
        message = await engine.receive()
        match message.type:
            case aiohttp.WSMsgType.TEXT:
                await send({"type": "websocket.send", "text": message.data})
            case aiohttp.WSMsgType.BINARY:
                await send({"type": "websocket.send", "bytes": message.data})
            case aiohttp.WSMsgType.CLOSE:
                code = _sendable(message.data)
                await send({"type": "websocket.close", "code": code, "reason": message.extra or ""})
                return
            case _:
                await send({"type": "websocket.close", "code": _INTERNAL_ERROR})
                return


def _sendable(code: int) -> int:
    if code in (0, _NO_STATUS):
        return _NORMAL_CLOSURE
    return _INTERNAL_ERROR if code == _ABNORMAL_CLOSURE else code
