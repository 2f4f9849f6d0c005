"""Control messages over a link."""

import asyncio
import itertools
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any, Self

from miniserve.config.base import LENIENT
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.wire.auth import Credentials, Handshake
from miniserve.wire.link import MAX_FRAME_BYTES, Address, Frame, Link, connect
from miniserve.wire.messages import Answer, Message, Question, Route

log = logging.getLogger("miniserve")

_last_route: tuple[Route | None, Frame] = None, ()


def encode(message: Message) -> Frame:
    global _last_route
    if isinstance(message, Route):
        # One route, which lists every replica, goes to each router in turn.
        if _last_route[0] is not message:
            _last_route = message, ("Route", message.model_dump_json())
        return _last_route[1]
    # A blob's bytes travel as they are. All else goes as JSON, which has integers of any size.
    if isinstance(message, Answer) and isinstance(message.value, bytes):
        return "Answer", message.model_dump_json(exclude={"value"}), message.value
    return type(message).__name__, message.model_dump_json()


def decode(frame: Frame) -> Message | None:
    """None for a kind of message that only a newer release knows."""
    name, fields, *attached = frame
    if (kind := Message.kinds.get(name)) is None:
        return None
    message = kind.model_validate_json(fields, context=LENIENT)
    return message.model_copy(update={"value": attached[0]}) if attached else message


class Channel:
    """Calls `on_message` for each message, and `on_close` once, if it was ever open."""

    def __init__(
        self,
        on_message: Callable[["Channel", Message], None],
        on_close: Callable[["Channel"], None] = lambda channel: None,
    ) -> None:
        self._on_message = on_message
        self._on_close = on_close
        self._refs = itertools.count(1)
        self._questions: dict[int, asyncio.Future[Answer]] = {}
        self.closed = asyncio.Event()
        self.link: Link

    def protocol(self, handshake: Handshake | None = None) -> Link:
        self.link = Link(self._receive, self._lost, handshake)
        return self.link

    async def connect(self, address: Address, credentials: Credentials) -> Self:
        self.link = await connect(address, credentials, self._receive, self._lost)
        return self

    async def adopt(self, sock: socket.socket) -> Self:
        """Use one end of a socket pair."""
        await asyncio.get_running_loop().create_unix_connection(self.protocol, sock=sock)
        return self

    def send(self, message: Message) -> None:
        if self.link.is_open and self.link.transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            log.error("Closing a link whose other side has stopped reading.")
            self.link.abort()
        self.link.send(encode(message))

    def close(self) -> None:
        self.link.close()

    async def ask(self, question: Question, timeout_s: float) -> Any:
        """The answer's value. Raises its error, TimeoutError, or ConnectionError."""
        if self.closed.is_set():
            raise ConnectionResetError("the link is closed")
        ref = next(self._refs)
        waiter = self._questions[ref] = asyncio.get_running_loop().create_future()
        self.send(question.model_copy(update={"ref": ref}))
        try:
            async with asyncio.timeout(timeout_s):
                answer = await waiter
        finally:
            del self._questions[ref]
        if answer.error is not None:
            raise (ConfigError if answer.is_bad_input else MiniserveError)(answer.error)
        return answer.value

    def _receive(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            try:
                message = decode(frame)
            except (ValueError, TypeError) as error:
                log.error("Closing a link that sent a malformed message: %s", error)
                self.link.abort()
                return
            if isinstance(message, Answer) and message.ref:
                if (waiter := self._questions.get(message.ref)) and not waiter.done():
                    waiter.set_result(message)
            elif message is not None:
                self._on_message(self, message)

    def _lost(self) -> None:
        self.closed.set()
        for waiter in self._questions.values():
            if not waiter.done():
                waiter.set_exception(ConnectionResetError("the link closed"))
        self._on_close(self)
