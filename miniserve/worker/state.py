"""How far a node has got from start-up to shutdown. The parts of its worker share this."""

import anyio

from miniserve.exceptions import MiniserveError

_SIGNAL_SPREAD_S = 0.5
"""When every process of a node is signalled, the last gets the signal within this time."""


class NodeState:
    def __init__(self) -> None:
        self.has_joined = False
        """The controller has welcomed this node at least once."""
        self.leaving_since: float | None = None
        """Set once the node is draining: it still serves, but its proxies fail health checks."""
        self.failure: MiniserveError | None = None
        """Why the node is stopping, if it was not asked to."""
        self._leaving = anyio.Event()
        self._stopping = anyio.Event()

    @property
    def is_leaving(self) -> bool:
        return self.leaving_since is not None

    def leave(self) -> None:
        if self.leaving_since is None:
            self.leaving_since = anyio.current_time()
            self._leaving.set()

    async def wait_until_leaving(self) -> None:
        await self._leaving.wait()

    async def is_signalled_too(self) -> bool:
        """After a child has got SIGTERM: True if the signal was meant for the whole node."""
        await anyio.sleep(_SIGNAL_SPREAD_S)
        return self.is_leaving

    @property
    def is_stopping(self) -> bool:
        """The shutdown has begun, so no child is started or restarted."""
        return self._stopping.is_set()

    def stop(self) -> None:
        self._stopping.set()

    def fail(self, reason: str) -> None:
        """Stop the node, and have its launcher raise an error with this reason."""
        self.failure = MiniserveError(reason)
        self.stop()

    async def wait_until_stopping(self) -> None:
        await self._stopping.wait()
