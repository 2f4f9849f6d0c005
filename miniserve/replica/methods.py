"""Answering a handle's call."""

import inspect
from contextlib import aclosing
from typing import Any

from miniserve.replica import threads, user
from miniserve.replica.exchange import Exchange
from miniserve.routing import payloads
from miniserve.wire.frames import MethodStart
from miniserve.wire.link import MAX_FRAME_BYTES


async def answer(target: user.UserObject, exchange: Exchange) -> payloads.Payload | None:
    start: MethodStart = exchange.start
    name = start.method_name
    method = target.method(name)
    arguments = payloads.unpack(start.arguments)
    for place, result in start.inputs:
        arguments[place] = payloads.unpack(result)
    args = [value for place, value in arguments.items() if isinstance(place, int)]
    kwargs = {place: value for place, value in arguments.items() if isinstance(place, str)}

    value = await threads.call(method, *args, **kwargs)
    if not start.is_stream:
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            raise TypeError(f"{name} is a generator: call it with handle.options(stream=True).")
        return _packed(value, name)
    if not threads.is_stream(value):
        raise TypeError(f"{name} is not a generator, so it cannot be called with stream=True.")
    async with aclosing(threads.items_of(value)) as items:
        async for item in items:
            packed = _packed(item, name)
            await exchange.send_data(packed, payloads.size_of(packed))
    return None


def _packed(value: Any, name: str) -> payloads.Payload:
    try:
        payload = payloads.pack(value)
    except Exception as error:
        raise TypeError(f"The result of {name} cannot be serialised: {error}") from None
    if payloads.size_of(payload) > MAX_FRAME_BYTES:
        raise ValueError(f"The result of {name} is above the limit of {MAX_FRAME_BYTES} bytes.")
    return payload
