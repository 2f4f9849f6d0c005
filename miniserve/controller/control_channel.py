"""The part of a channel that the controller's logic uses."""

from typing import Protocol

from miniserve.wire.messages import Message


class ControlChannel(Protocol):
    """The other end of a channel, as the controller's logic sees it."""

    def send(self, message: Message) -> None: ...
    def close(self) -> None: ...
