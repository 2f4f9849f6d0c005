"""The part of a channel that the controller's logic uses."""

from typing import Protocol

from miniserve.wire.messages import Message


class ControlChannel(Protocol):
    """A `wire.channel.Channel` to a worker or a router, or a test's replacement for one."""

    def send(self, message: Message) -> None: ...

    def close(self) -> None: ...
