"""A channel: control messages over a link.

Each message is one frame, which holds the name of its class and its fields as JSON. JSON is used
because a `user_config` may hold integers that are too large for msgpack.
"""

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
from miniserve.wire.messages import Answer, Message, Question, Route, RouteChange

log = logging.getLogger("miniserve")

# The route that was encoded last, and its frame. The controller sends the same object to each
# router in turn.
_route_cache: tuple[Message | None, Frame] = (None, ())


def encode(message: Message) -> Frame:
    if type(message) in (Route, RouteChange):
        return _encode_route(message)
    if isinstance(message, Answer) and isinstance(message.value, bytes):
        # JSON cannot hold bytes, so they follow it as a field of their own.
        return "Answer", message.model_dump_json(exclude={"value"}), message.value
    return type(message).__name__, message.model_dump_json()


def _encode_route(route: Message) -> Frame:
    global _route_cache
    cached_route, frame = _route_cache
    if cached_route is not route:
        frame = (type(route).__name__, route.model_dump_json())
        _route_cache = (route, frame)
    return frame


def decode(frame: Frame) -> Message | None:
    """Return the frame's message, or None if only a newer release knows its kind."""
    name, fields_json, *raw_values = frame
    message_class = Message.kinds.get(name)
    if message_class is None:
        return None
    message = message_class.model_validate_json(fields_json, context=LENIENT)
    if raw_values:
        return message.model_copy(update={"value": raw_values[0]})
    return message


class Channel:
    """Sends and receives messages. Give it a link with `connect`, `adopt` or `protocol`.

    `on_message` gets every message except the answers that `ask` returns. `on_close` is called
    once, when a link that was open has closed.
    """

    def __init__(
        self,
        on_message: Callable[["Channel", Message], None],
        on_close: Callable[["Channel"], None] = lambda channel: None,
    ) -> None:
        self.link: Link
        self.closed = asyncio.Event()
        self._on_message = on_message
        self._on_close = on_close
        self._refs = itertools.count(1)
        self._pending_answers: dict[int, asyncio.Future[Answer]] = {}
        """By the `ref` of the question."""

    async def connect(self, address: Address, credentials: Credentials) -> Self:
        """Open a link. Raises LinkRefusedError, or OSError if a retry may work."""
        self.link = await connect(address, credentials, self._handle_frames, self._on_disconnect)
        return self

    async def adopt(self, sock: socket.socket) -> Self:
        """Use one end of a socket pair, with no handshake."""
        await asyncio.get_running_loop().create_unix_connection(self.protocol, sock=sock)
        return self

    def protocol(self, handshake: Handshake | None = None) -> Link:
        """Create the channel's link, for the caller to attach to a transport."""
        self.link = Link(self._handle_frames, self._on_disconnect, handshake)
        return self.link

    def send(self, message: Message) -> None:
        """Send without waiting. A message for a link that has closed is dropped."""
        if self.link.is_open and self.link.transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            log.error("Closing a link whose other side has stopped reading.")
            self.link.abort()
        self.link.send(encode(message))

    async def ask(self, question: Question, timeout_s: float) -> Any:
        """Send a question, and return the value of its answer.

        Raises the answer's error as ConfigError or MiniserveError. Also raises TimeoutError, and
        ConnectionError if the link closes.
        """
        if self.closed.is_set():
            raise ConnectionResetError("the link is closed")
        ref = next(self._refs)
        self._pending_answers[ref] = asyncio.get_running_loop().create_future()
        self.send(question.model_copy(update={"ref": ref}))
        try:
            async with asyncio.timeout(timeout_s):
                answer = await self._pending_answers[ref]
        finally:
            del self._pending_answers[ref]
        if answer.error is None:
            return answer.value
        if answer.is_bad_input:
            raise ConfigError(answer.error)
        raise MiniserveError(answer.error)

    def close(self) -> None:
        """Close the link once everything sent has been written."""
        self.link.close()

    def _handle_frames(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            try:
                message = decode(frame)
            except (ValueError, TypeError) as error:
                log.error("Closing a link that sent a malformed message: %s", error)
                self.link.abort()
                return
            if isinstance(message, Answer) and message.ref != 0:
                self._handle_answer(message)
            elif message is not None:
                self._on_message(self, message)

    def _handle_answer(self, answer: Answer) -> None:
        """Wake the task that asked. An answer that comes after its timeout is dropped."""
        pending = self._pending_answers.get(answer.ref)
        if pending is not None and not pending.done():
            pending.set_result(answer)

    def _on_disconnect(self) -> None:
        self.closed.set()
        for pending in self._pending_answers.values():
            if not pending.done():
                pending.set_exception(ConnectionResetError("the link closed"))
        self._on_close(self)
