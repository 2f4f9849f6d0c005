"""What makes an object an actor: everything that changes it runs here, one letter at a time."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from miniserve.exceptions import MiniserveError

T = TypeVar("T")


class Mailbox:
    """It is emptied on every turn of the loop, so it never holds more than one turn's input."""

    def __init__(self) -> None:
        self._letters: deque[tuple[Callable[[], Any], asyncio.Future[Any] | None]] = deque()
        self._has_mail = asyncio.Event()
        self._stepped = asyncio.Event()

    def tell(self, action: Callable[[], object]) -> None:
        self._letters.append((action, None))
        self._has_mail.set()

    async def ask(self, action: Callable[[], T]) -> T:
        """The action's result, or its MiniserveError. Any other error is the actor's end."""
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._letters.append((action, reply))
        self._has_mail.set()
        return await reply

    async def next_step(self) -> None:
        await self._stepped.wait()

    async def run(self, prepare: Callable[[], None], step: Callable[[], float]) -> NoReturn:
        """Call `step` after each delivery, and again within the seconds that it returns."""
        while True:
            self._has_mail.clear()
            prepare()
            while self._letters:
                self._deliver(*self._letters.popleft())
            delay_s = step()
            self._stepped.set()
            self._stepped.clear()
            timer = asyncio.get_running_loop().call_later(delay_s, self._has_mail.set)
            await self._has_mail.wait()
            timer.cancel()

    @staticmethod
    def _deliver(action: Callable[[], Any], reply: asyncio.Future[Any] | None) -> None:
        if reply is None:
            action()
            return
        with contextlib.suppress(asyncio.InvalidStateError):  # The asker has left.
            try:
                result = action()
            except MiniserveError as error:
                reply.set_exception(error)
            else:
                reply.set_result(result)
