"""The queue that makes the controller an actor.

Sockets, the admin API and the node scaler do not change the controller themselves. They put actions
into its mailbox, and one task runs these in order, with a step of the controller after each batch.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

T = TypeVar("T")


class _Entry(NamedTuple):
    action: Callable[[], Any]
    reply: asyncio.Future[Any] | None


class Mailbox:
    """The queue needs no bound, since it is emptied in every iteration of the event loop."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._wake_up = asyncio.Event()
        self._stepped = asyncio.Event()

    def tell(self, action: Callable[[], object]) -> None:
        """Queue an action, and do not wait for it."""
        self._entries.append(_Entry(action, None))
        self._wake_up.set()

    async def ask(self, action: Callable[[], T]) -> T:
        """Queue an action, and return its result or raise its exception.

        So a request to the admin API that meets a bug fails alone, and the controller goes on.
        """
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._entries.append(_Entry(action, reply))
        self._wake_up.set()
        return await reply

    async def next_step(self) -> None:
        """Wait until the controller has made another step."""
        await self._stepped.wait()

    async def run(self, prepare: Callable[[], None], step: Callable[[], float]) -> NoReturn:
        """Call `prepare`, the queued actions and `step`, again and again.

        The next round begins with the next action, or after the seconds that `step` returned.
        """
        while True:
            self._wake_up.clear()
            prepare()
            while self._entries:
                _run_entry(self._entries.popleft())
            delay_s = step()
            self._stepped.set()
            self._stepped.clear()
            timer = asyncio.get_running_loop().call_later(delay_s, self._wake_up.set)
            await self._wake_up.wait()
            timer.cancel()


def _run_entry(entry: _Entry) -> None:
    if entry.reply is None:
        entry.action()
        return
    try:
        result = entry.action()
    except Exception as error:
        if not entry.reply.cancelled():
            entry.reply.set_exception(error)
    else:
        if not entry.reply.cancelled():
            entry.reply.set_result(result)
