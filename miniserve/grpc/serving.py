"""One gRPC call: finding its application, checking its key, and passing its messages."""

import asyncio
import contextlib
from typing import Any

import grpc
from grpc import StatusCode

from miniserve import _context
from miniserve.config.priority import NORMAL, parse_priority
from miniserve.grpc.call import GrpcCall
from miniserve.proxy.api_keys import find_key
from miniserve.proxy.state import ProxyState
from miniserve.spec import ApiKey, GrpcMethod, GrpcSpec
from miniserve.wire.messages import GuardedPrefix

# A deadline that is this near has ended the call, and not the client.
_DEADLINE_SLACK_S = 0.05


class _Refusal(Exception):
    """Its arguments are a code and the details."""


class MethodHandler:
    def __init__(self, proxy: ProxyState, spec: GrpcSpec, path: str) -> None:
        self._proxy = proxy
        self._options = spec.options
        self._path = path
        self._method: GrpcMethod = spec.methods[path]

    def for_grpc(self) -> Any:
        """Without a deserializer and a serializer, grpc gives and takes bytes."""
        takes = "stream" if self._method.takes_stream else "unary"
        gives = "stream" if self._method.gives_stream else "unary"
        return getattr(grpc, f"{takes}_{gives}_rpc_method_handler")(self._handle)

    async def _handle(self, request: Any, context: Any) -> bytes | None:
        headers = [
            (key.encode(), value.encode() if isinstance(value, str) else value)
            for key, value in context.invocation_metadata()
        ]
        by_name = dict(headers)
        request_id = (by_name.get(b"request_id") or next(self._proxy.request_ids)).decode()
        first = b"" if self._method.takes_stream else request
        call = GrpcCall(self._path, self._method, request_id, headers, self._peer(context), first)
        app = None
        api_key = None
        try:
            app = self._find_app(by_name.get(b"application", b"").decode())
            api_key = _authenticate(app, by_name)
            _apply_metadata(call, by_name, api_key)
            if _context.tracer is not None:
                call.span = _context.tracer.begin_request(call, *app.key, self._path)
            await self._run(call, app, request, context)
        except _Refusal as refusal:
            call.end(*refusal.args)
        finally:
            if call.span is not None:
                call.span.end(call)
            if self._proxy.access_log:
                key = app.key if app else None
                path = self._path.encode()
                self._proxy.access_log.record(
                    call, b"GRPC", path, request_id.encode(), key, api_key
                )
        return await _respond(call, context, self._method.gives_stream)

    def _peer(self, context: Any) -> dict[str, Any]:
        peer = {"peer": context.peer(), "remaining_s": context.time_remaining()}
        if self._options.ssl_certfile:
            peer |= {"auth": context.auth_context(), "identity_key": context.peer_identity_key()}
        return peer

    def _find_app(self, name: str) -> GuardedPrefix:
        apps = self._proxy.grpc_apps
        if self._proxy.is_closing:
            raise _Refusal(StatusCode.UNAVAILABLE, "The server is shutting down.")
        if name in apps:
            return apps[name]
        if len(apps) == 1:
            return next(iter(apps.values()))
        known = ", ".join(apps) or "none"
        details = f"Name an application in the metadata key `application`. There are: {known}."
        raise _Refusal(StatusCode.NOT_FOUND, details)

    async def _run(self, call: GrpcCall, app: GuardedPrefix, requests: Any, context: Any) -> None:
        self._proxy.router.queue(app.key).submit(call)
        sending = None
        if self._method.takes_stream:
            sending = asyncio.create_task(_send_stream(requests, call))
        try:
            async with asyncio.timeout(self._options.request_timeout_s):
                while (message := await call.next_message()) is not None:
                    await context.write(message)
        except TimeoutError:
            call.end(StatusCode.DEADLINE_EXCEEDED, "The call has passed request_timeout_s.")
        finally:
            if not call.is_done:  # The client has left, or its deadline has passed.
                remaining_s = context.time_remaining()
                is_overdue = remaining_s is not None and remaining_s < _DEADLINE_SLACK_S
                call.end(StatusCode.DEADLINE_EXCEEDED if is_overdue else StatusCode.CANCELLED, "")
            call.cancel()
            if sending is not None:
                sending.cancel()


def _authenticate(app: GuardedPrefix, metadata: dict[bytes, bytes]) -> ApiKey | None:
    if app.api_keys is None:
        return None
    api_key = find_key(app.api_keys, metadata)
    if api_key is None:
        details = "The API key is missing or wrong. Send `authorization: Bearer KEY`."
        raise _Refusal(StatusCode.UNAUTHENTICATED, details)
    return api_key


def _apply_metadata(call: GrpcCall, metadata: dict[bytes, bytes], api_key: ApiKey | None) -> None:
    call.model_id = metadata.get(b"multiplexed_model_id", b"").decode()
    if metadata.get(b"session_id"):
        call.set_session(metadata[b"session_id"].decode())
    priority = api_key.priority if api_key else NORMAL
    if b"x-request-priority" in metadata:
        try:
            priority = min(priority, parse_priority(metadata[b"x-request-priority"].decode()))
        except ValueError:
            details = "x-request-priority must be high, normal or low."
            raise _Refusal(StatusCode.INVALID_ARGUMENT, details) from None
    call.set_priority(priority)


async def _send_stream(requests: Any, call: GrpcCall) -> None:
    with contextlib.suppress(grpc.aio.BaseError):  # The call has ended.
        async for message in requests:
            await call.send_message(message)
        await call.send_message(None)


async def _respond(call: GrpcCall, context: Any, gives_stream: bool) -> bytes | None:
    for number in call.trailing.pop(b":compression", []):
        if not gives_stream:
            context.set_compression(grpc.Compression(int(number)))
    trailing = [
        (key.decode(), value if key.endswith(b"-bin") else value.decode())
        for key, values in call.trailing.items()
        for value in values
    ]
    context.set_trailing_metadata((*trailing, ("request_id", call.request_id)))
    if call.code != StatusCode.OK:
        await context.abort(call.code, call.details)
    if call.details:
        context.set_details(call.details)
    return None if gives_stream else call.response
