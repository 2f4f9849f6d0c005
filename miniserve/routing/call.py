"""A call as a router sees it: an HTTP request, a WebSocket or a handle call."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from miniserve._context import Span
from miniserve.config.priority import NORMAL
from miniserve.exceptions import MiniserveError
from miniserve.policy import affinity
from miniserve.policy.outliers import Draw
from miniserve.wire.frames import NO_META, PINS, PRIORITY, SESSION, Meta, Pin
from miniserve.wire.link import Frame, Link
from miniserve.wire.timings import Timings

# The statuses of calls that were given up. No client is sent the second, which is as in nginx.
TIMED_OUT = 408
CLIENT_LEFT = 499

MAX_DESCRIPTION_LENGTH = 200
"""A client chooses its request id and its path, so `describe` cuts them to this length."""


class CallQueue(Protocol):
    """What a call needs of its DeploymentQueue, whose module imports this one."""

    def cancel(self, call: "Call") -> None: ...

    def record_give_up(self, call: "Call", left_at: float) -> None: ...


class CallReplica(Protocol):
    """What a call needs of a ConnectionToReplica, whose module imports this one."""

    replica_id: str
    app_version: str
    slots: int


class Call(ABC):
    """The base class of everything that can be submitted to a DeploymentQueue.

    A submitted call ends with `finish` or `fail`, unless it is cancelled before it is sent. After
    `fail`, a subclass must ignore any further `receive`, `finish` or `fail`.
    """

    # These defaults are class attributes, so that creating a call does not have to set them.

    # Set by the subclass.
    model_id = ""
    """The multiplexed model that the call needs, if any."""
    session_key = 0
    """A hash of its session's id, or 0. Set it with `set_session`."""
    meta: Meta = NO_META
    """Sent in the start frame, and read in the replica as `Exchange.meta`. Assign a new dict.

    Its keys must be strings, and msgpack must be able to encode its values. Otherwise the link
    closes, and all its calls fail.
    """
    pins: dict[str, Pin] | None = None
    """The call's side of each application's canary. The calls of one request share this dict."""
    priority = NORMAL
    """Change it with `set_priority`, before the call is submitted."""
    is_patient = False
    """True if no client will give the call up, so that others' impatience must not shed it."""
    size_bytes = 0
    """The memory that the call holds while it is queued."""
    status = 0
    """How the call ended for its caller, as an HTTP status."""
    origin_id = ""
    """For a handle call, the id of the request that made it. One request can make many."""
    is_excused = False
    """True if the call failed because its replica was lost, or a nested call was refused or lost.

    That says nothing about the replica's version. The router sets this too.
    """
    is_timed_out = False
    """True if the proxy's timeout ended the call, whichever status that has."""
    has_hidden_error = False
    """True if the handler raised and `status` cannot show that, as in an open WebSocket."""

    is_outermost = True
    """False for a handle call that a handler or a batch makes."""
    span: Span | None = None
    """Set if tracing is on."""

    # Set by the router.
    id = 0
    queue: CallQueue | None = None
    """Set from submission until the call has ended and its slot is free."""
    link: Link | None = None
    """The link to the replica that holds the call. None while the call is queued."""
    arrived_at = 0.0
    sent_at = 0.0
    """Zero until a replica holds the call. Both times are from `time.monotonic`."""
    first_byte_at = 0.0
    """When the answer began, if that was before the call's last frame, as for a stream."""
    replica: CallReplica | None = None
    """The one that the call was last sent to. It has the call only if `sent_at` is set."""
    timings: Timings | None = None
    """From the last frame, if the handler has waited for handle calls or batches."""
    is_preview = False
    """True for a request to a preview path."""
    is_cancelled = False
    draw: Draw | None = None
    """Set if the call is part of a comparison between replicas. See `outliers.py`."""

    @property
    def has_timed_out(self) -> bool:
        return self.is_timed_out or self.status == TIMED_OUT

    @property
    def has_affinity(self) -> bool:
        return bool(self.model_id or self.session_key)

    @property
    def replica_id(self) -> str:
        """Empty if no replica has the call, or has had it."""
        if self.sent_at and self.replica is not None:
            return self.replica.replica_id
        return ""

    def describe(self) -> tuple[str, str]:
        """For people: the call's request id, and its method or path."""
        return self.origin_id, ""

    @abstractmethod
    def first_frame(self) -> Frame:
        """Build the start frame. Called again each time that the call is sent to a replica."""

    @abstractmethod
    def receive(self, frame: Frame) -> None:
        """Handle a stream frame from the replica."""

    @abstractmethod
    def finish(self, kind: int, result: Any) -> None:
        """Handle the replica's last frame: END with its result, or FAILED with its error."""

    @abstractmethod
    def fail(self, error: MiniserveError) -> None:
        """End the call with an error, because no replica will answer it."""

    def send(self, frame: Frame) -> None:
        """Send a frame to the replica that holds the call. Does nothing if there is none."""
        if self.link is not None:
            self.link.send(frame)

    def set_priority(self, priority: int) -> None:
        if priority != NORMAL:
            self.priority = priority
            self.meta = {**self.meta, PRIORITY: priority}

    def set_session(self, session_id: str) -> None:
        self.session_key = affinity.key_of(session_id)
        self.meta = {**self.meta, SESSION: session_id}

    def pin(self, app: str, pin: Pin) -> None:
        """Keep this call, and the other calls of its request, on one side of a canary."""
        if self.pins is None:
            self.pins = {}
        self.pins[app] = pin
        self._put_pins_in_meta()

    def unpin(self, app: str) -> None:
        """Remove a pin from this call alone."""
        assert self.pins is not None
        self.pins = {name: pin for name, pin in self.pins.items() if name != app}
        self._put_pins_in_meta()

    def _put_pins_in_meta(self) -> None:
        self.meta = {**self.meta, PINS: self.pins}

    def cancel(self) -> None:
        """Remove the call from its queue, or ask its replica to cancel it."""
        if self.queue is not None and not self.is_cancelled:
            self.is_cancelled = True
            self.queue.cancel(self)
