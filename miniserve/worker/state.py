"""How far a node has got from start-up to shutdown. The parts of its worker share this."""

import anyio

from miniserve.exceptions import MiniserveError


class NodeState:
    def __init__(self) -> None:
        self.has_joined = False
        """The controller has welcomed this node at least once."""
        self.is_leaving = False
        """The node is draining: it still serves, but its proxies fail health checks."""
        self.failure: MiniserveError | None = None
        """Why the node is stopping, if it was not asked to."""
        self._stopping = anyio.Event()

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
