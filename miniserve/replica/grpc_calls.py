"""Answering a gRPC call with the deployment's method of the same name. See `grpc/call.py`."""

import functools
import importlib
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from miniserve.app.annotations import signature
from miniserve.exceptions import BackPressureError, DeploymentUnavailableError, gRPCStatusError
from miniserve.grpc_util import RayServegRPCContext, gRPCInputStream
from miniserve.replica import threads
from miniserve.replica.exchange import Exchange
from miniserve.replica.user import UserObject
from miniserve.wire import frames
from miniserve.wire.link import inline_or_attach

_MAX_DETAILS_LENGTH = 1000
"""Escaped, it must fit in the 8 KiB of metadata that clients accept."""


async def answer(user: UserObject, exchange: Exchange) -> object:
    """Return the one response, or None after a stream."""
    start = exchange.start
    metadata = [_decode(key, value) for key, value in start.headers]
    context = RayServegRPCContext(metadata, start.request_id, start.origin[1])
    try:
        response = await _call_method(user, exchange, context)
    except gRPCStatusError as error:
        context.set_code(error.grpc_code or grpc.StatusCode.INTERNAL)
        context.set_details(error.grpc_details or str(error))
        response = None
    except Exception as error:
        if context.code() in (None, grpc.StatusCode.OK):
            context.set_code(_code_for(error))
        context.set_details(context.details() or str(error) or type(error).__name__)
        _send_status(exchange, context)
        raise
    _send_status(exchange, context)
    return response


async def _call_method(user: UserObject, exchange: Exchange, context: RayServegRPCContext) -> Any:
    start = exchange.start
    request_type, module, takes_stream, gives_stream = exchange.meta[frames.GRPC_METHOD][:4]
    name = start.path_and_query.decode().rpartition("/")[2]
    if inspect.isfunction(user.instance):  # A function gets every call.
        name = "__call__"
    method = user.method(name)
    parse = functools.partial(_parse, _message_class(request_type, module))
    if takes_stream:
        argument = gRPCInputStream(_read_messages(exchange, parse), exchange)
    else:
        argument = parse(start.body)
    keywords = {"grpc_context": context} if _takes_context(user, name) else {}
    result = await threads.call(method, argument, **keywords)
    if inspect.isawaitable(result):  # Such as the response of a handle.
        result = await result

    if not gives_stream:
        if result is None and context.code() not in (None, grpc.StatusCode.OK):
            return None
        return inline_or_attach(_serialize(result, name))
    if not threads.is_stream(result):
        raise TypeError(f"{name} answers with a stream, so it should be a generator.")
    async with aclosing(threads.items_of(result)) as messages:
        async for message in messages:
            data = _serialize(message, name)
            await exchange.send_data(inline_or_attach(data), len(data))
    return None


async def _read_messages(exchange: Exchange, parse: Callable[[bytes], Any]) -> AsyncIterator[Any]:
    while not (exchange.is_cancelled or exchange.is_over):
        frame = exchange.take_frame()
        if frame is None:
            await exchange.wait_for_change()
            continue
        data, is_message = frames.read_data(frame)
        if not is_message:
            return
        yield parse(data)


@functools.cache
def _message_class(full_name: str, module: str) -> Any:
    pool = descriptor_pool.Default()
    try:
        descriptor = pool.FindMessageTypeByName(full_name)
    except KeyError:  # The application has not imported it.
        importlib.import_module(module)
        descriptor = pool.FindMessageTypeByName(full_name)
    return message_factory.GetMessageClass(descriptor)


def _parse(message_class: Any, data: Any) -> Any:
    try:
        return message_class.FromString(bytes(data))
    except DecodeError as error:
        raise gRPCStatusError(error, grpc.StatusCode.INVALID_ARGUMENT) from None


def _serialize(message: Any, method_name: str) -> bytes:
    if not hasattr(message, "SerializeToString"):
        raise TypeError(
            f"{method_name} should give a protobuf message, not {type(message).__name__}."
        )
    data: bytes = message.SerializeToString()
    return data


@functools.cache
def _takes_context(user: UserObject, name: str) -> bool:
    return "grpc_context" in signature(user.method(name)).parameters


def _code_for(error: Exception) -> Any:
    if isinstance(error, BackPressureError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    if isinstance(error, DeploymentUnavailableError):
        return grpc.StatusCode.UNAVAILABLE
    return grpc.StatusCode.INTERNAL


def _decode(key: bytes, value: bytes) -> tuple[str, str | bytes]:
    return key.decode(), value if key.endswith(b"-bin") else value.decode(errors="replace")


def _send_status(exchange: Exchange, context: RayServegRPCContext) -> None:
    """Send a HEAD frame with the code, unless the method has set nothing."""
    code = context.code() or grpc.StatusCode.OK
    pairs = context.trailing_metadata()[:-1]
    if context.details():
        pairs.append((":details", str(context.details())[:_MAX_DETAILS_LENGTH]))
    if context._compression is not None:
        pairs.append((":compression", str(int(context._compression))))
    if pairs or code != grpc.StatusCode.OK:
        encoded = [
            (key.encode(), value.encode(errors="replace") if isinstance(value, str) else value)
            for key, value in pairs
        ]
        exchange.send(frames.make_head(exchange.call_id, code.value[0], encoded))
