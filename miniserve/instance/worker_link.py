"""How the controller and the proxies talk to their worker: pings, and SIGTERM."""

import socket
from collections.abc import Callable
from time import monotonic

from miniserve.instance import child, termination
from miniserve.instance.settings import NodeSettings
from miniserve.wire.channel import Channel
from miniserve.wire.messages import Message, Ping


class WorkerLink:
    """Answers the worker's pings, and notices when they stop."""

    def __init__(self, settings: NodeSettings) -> None:
        self._hang_timeout_s = settings.hang_timeout_s
        self._pinged_at = monotonic()

    @property
    def is_worker_hung(self) -> bool:
        """A hung worker replaces nothing and reads no output, so the health checks must fail."""
        return monotonic() - self._pinged_at > self._hang_timeout_s

    async def open(self, parent: socket.socket, on_message: Callable[[Message], None]) -> None:
        """`on_message` gets every message except the pings."""

        def handle(channel: Channel, message: Message) -> None:
            if isinstance(message, Ping):
                self._pinged_at = monotonic()
                channel.send(message)
            else:
                on_message(message)

        self._channel = await Channel(handle, child.on_worker_lost).adopt(parent)
        termination.report_sigterm_to(self._channel)
