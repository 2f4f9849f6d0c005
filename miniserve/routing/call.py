"""One request, as a router sees it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from miniserve.exceptions import MiniserveError
from miniserve.wire.link import Frame

if TYPE_CHECKING:
    from miniserve.routing.peer import Peer
    from miniserve.routing.queue import DeploymentQueue


class Call(ABC):
    """An HTTP request or a handle call. A submitted call gets one `finish` or one `fail`,
    unless it is cancelled while it waits.
    """

    # Defaults on the class cost a request nothing.
    id = 0
    queue: "DeploymentQueue | None" = None
    """Set from submission until its slot is free again."""
    peer: "Peer | None" = None
    arrived = 0.0
    sent = 0.0
    model = ""
    size = 0
    """The bytes that it holds while it waits."""
    status = 0
    """How it ended for the caller, as an HTTP status."""
    is_cancelled = False

    @abstractmethod
    def first_frame(self) -> Frame:
        """The frame that begins it. It is asked for again if a replica refuses."""

    @abstractmethod
    def receive(self, frame: Frame) -> None:
        """A frame from the replica that does not end the call."""

    @abstractmethod
    def finish(self, kind: int, result: Any) -> None:
        """The replica's END or FAILED."""

    @abstractmethod
    def fail(self, error: MiniserveError) -> None:
        """No replica will answer."""

    def send(self, *frame: Any) -> None:
        if self.peer is not None:
            self.peer.link.send(frame)

    def cancel(self) -> None:
        if self.queue is not None and not self.is_cancelled:
            self.is_cancelled = True
            self.queue.cancel(self)
