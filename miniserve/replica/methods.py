"""Answering a handle call: unpickle its arguments, call the method, and pickle the result."""

import inspect
from contextlib import aclosing
from typing import Any

from miniserve.replica import threads, user
from miniserve.replica.exchange import Exchange
from miniserve.routing import payloads
from miniserve.wire.frames import MethodStart
from miniserve.wire.link import MAX_FRAME_BYTES


async def answer(user_object: user.UserObject, exchange: Exchange) -> payloads.Payload | None:
    """The handler of METHOD frames. Returns the result, or None once a stream has been sent."""
    start: MethodStart = exchange.start
    name = start.method_name
    method = user_object.method(name)
    args, kwargs = _unpack_arguments(start)
    result = await threads.call(method, *args, **kwargs)
    if start.is_stream:
        await _send_items(result, name, exchange)
        return None
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(f"{name} is a generator: call it with handle.options(stream=True).")
    return _pack_result(result, name)


def _unpack_arguments(start: MethodStart) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the keyword arguments, with other calls' results filled in."""
    arguments = payloads.unpack(start.arguments)
    for position_or_keyword, payload in start.inputs:
        arguments[position_or_keyword] = payloads.unpack(payload)
    args = []
    kwargs = {}
    for position_or_keyword, value in arguments.items():
        if isinstance(position_or_keyword, str):
            kwargs[position_or_keyword] = value
        else:
            args.append(value)
    return args, kwargs


async def _send_items(stream: Any, name: str, exchange: Exchange) -> None:
    if not threads.is_stream(stream):
        raise TypeError(f"{name} is not a generator, so it cannot be called with stream=True.")
    async with aclosing(threads.items_of(stream)) as items:
        async for item in items:
            payload = _pack_result(item, name)
            await exchange.send_data(payload, payloads.size_of(payload))


def _pack_result(value: Any, name: str) -> payloads.Payload:
    try:
        payload = payloads.pack(value)
    except Exception as error:
        raise TypeError(f"The result of {name} cannot be serialised: {error}") from None
    if payloads.size_of(payload) > MAX_FRAME_BYTES:
        raise ValueError(f"The result of {name} is above the limit of {MAX_FRAME_BYTES} bytes.")
    return payload
