"""Keeping a link connected. Workers and routers use this for every link that they open."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from miniserve.wire.auth import LinkRefusedError

Connection = TypeVar("Connection")

# A peer that accepts links and closes them at once must not cause a busy loop.
_PAUSE_AFTER_DISCONNECT_S = 0.02

# After a failed attempt, the delay is the minimum plus a share of the outage so far. A short outage
# ends with little extra delay, and a long one costs at most one attempt a second.
_MIN_DELAY_S = 0.05
_SHARE_OF_OUTAGE = 0.25
_MAX_DELAY_S = 1.0


async def stay_connected(
    connect: Callable[[], Awaitable[Connection]],
    use: Callable[[Connection], Awaitable[None]],
    on_failure: Callable[[Exception, float], None],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Connect, `use` the connection, and connect again each time that `use` returns.

    After each failed attempt, `on_failure` gets the error and the seconds since the outage began.
    Runs until it is cancelled, or until `should_stop()` is true before an attempt.
    """
    outage_began = monotonic()
    while not should_stop():
        try:
            connection = await connect()
        except (OSError, LinkRefusedError) as error:
            outage_s = monotonic() - outage_began
            on_failure(error, outage_s)
            delay_s = min(_MIN_DELAY_S + _SHARE_OF_OUTAGE * outage_s, _MAX_DELAY_S)
        else:
            await use(connection)
            outage_began = monotonic()
            delay_s = _PAUSE_AFTER_DISCONNECT_S
        await asyncio.sleep(delay_s)
