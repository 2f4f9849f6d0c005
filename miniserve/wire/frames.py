"""The frames that a router and a replica exchange. Only this module knows their layout.

A frame is a tuple: its kind, the id of its call, and then the fields of that kind. Read the first
two as `frame[KIND]` and `frame[CALL_ID]`. Build a frame with a `make_` function, and get its fields
with a `read_` function. These are plain tuples and functions because every request pays for them.

A call is a start frame from the router, any stream frames in either direction, and one last frame
from the replica. `slot_protocol.py` explains the frames that share out a replica's slots.

Different releases talk to each other, so a kind keeps its number and a new field goes at the end.
A reader ignores fields that it does not know. A kind that the receiver does not know fails the
call that it names, and the link stays open. That failure could arrive after the call was refused
and sent again, so send a new kind of stream frame only once the replica has answered the call.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from miniserve.config.priority import HIGH, LOW, NORMAL
from miniserve.exceptions import MiniserveError
from miniserve.wire.link import Frame
from miniserve.wire.timings import Timings

# The positions of the two fields that every frame has.
KIND = 0
CALL_ID = 1

NO_CALL = 0
"""The call id of a frame that is about the replica as a whole. Routers number calls from 1."""

# Start frames, from the router.
HTTP = 0
WEBSOCKET = 1
METHOD = 2  # A handle call.
GRPC = 18  # It has the fields of HTTP. See `grpc/call.py`.

CANCEL = 3  # From the router. The replica still sends the call's last frame.

# Last frames, from the replica. Each start frame gets one, unless BYE or a disconnect comes first.
END = 4  # The handler returned.
FAILED = 5  # The handler raised, or was cancelled.
REFUSED = 6  # No slot was free, and nothing ran. The router may send the call again.

# Stream frames.
HEAD = 7  # From the replica: a response's status and headers.
DATA = 8  # A piece of a body, a WebSocket message, or an item of a generator.
CREDIT = 9  # The receiver of a stream lets its sender send more.
CLOSE = 10  # A WebSocket is closed.
WHOLE = 11  # From the replica: a complete response, although the handler has not returned yet.

# Frames with NO_CALL.
WANT = 12  # The router asks for another offer.
OFFER = 13  # The replica has reserved slots for this router.
DECLINE = 14  # The router returns the reserved slots that it has not used.
MODELS = 15  # The replica lists the multiplexed models that it has loaded.
BYE = 16  # The replica is exiting. Any call that it has not answered was never started.

OTHERS = 17  # From the replica, for a call with COUNT_OTHERS: how busy other routers keep it.

# Flow control. A DATA frame uses up as much credit as its payload's size plus the overhead.
WINDOW_BYTES = 2**21
"""How far the sender of a stream may run ahead of its reader."""
CHUNK_BYTES = 2**18
"""A larger response body is split into DATA frames of this size."""
DATA_OVERHEAD_BYTES = 128
"""Charged for each DATA frame, so that the window also bounds a flood of tiny frames."""

Headers = tuple[tuple[bytes, bytes], ...]

Meta = Mapping[str, Any]
"""Extra facts about a call, such as a priority. Pass a dict of values that msgpack can encode."""

NO_META: Meta = {}

Pin = tuple[int, bool]
"""A call's side of a canary: the canary's id or NO_CANARY, and whether it is part of a preview."""

PINS = "pins"
"""The key in `Meta` of a dict that has a Pin for each application, by its name."""

PRIORITY = "priority"
"""The key in `Meta` of the call's priority, as in `config/priority.py`. Absent if it is normal."""

GRPC_METHOD = "grpc"
"""The key in `Meta` of the fields of a call's `GrpcMethod`, in their order."""

SESSION = "session"
"""The key in `Meta` of the call's session id, which its handle calls inherit."""

TRACE = "trace"
"""The key in `Meta` of a dict with the W3C headers that name the call's parent span."""

COUNT_OTHERS = "count_others"
"""The key in `Meta` that asks for an OTHERS frame. Its value is a number of seconds.

The replica counts other routers' running calls, and one call for a router whose last ended within
that time. A handler that blocks the loop has often ended by when the next call is read.
"""


class FrameError(MiniserveError):
    """The other side of a link sent a frame that this side cannot act on."""


def describe_unknown_kind(frame: Frame, sender: str, receiver: str) -> str:
    return (
        f"{sender} sent a frame of kind {frame[KIND]!r}, which {receiver} does not accept. "
        "Install the same miniserve release on every node and client."
    )


# Start frames.


class HttpStart(NamedTuple):
    """An HTTP or WEBSOCKET frame."""

    kind: int
    call_id: int
    request_id: str
    model_id: str
    route_prefix: str
    root_path: str
    method: bytes
    path_and_query: bytes
    """The path and the query, as the client wrote them."""
    http_version: str
    headers: Headers
    origin: tuple[str, Any, Any]
    """The scheme, the client's address and the server's address."""
    body: bytes
    has_more_body: bool
    """True if the body continues in DATA frames, which the router sends once it has CREDIT."""
    meta: Meta


class MethodStart(NamedTuple):
    """A METHOD frame."""

    kind: int
    call_id: int
    request_id: str
    model_id: str
    route_prefix: str
    method_name: str
    is_stream: bool
    arguments: Sequence[Any]
    """The payload of a dict that maps each argument's position or keyword to its value."""
    inputs: Sequence[tuple[int | str, Sequence[Any]]]
    """For each argument that is another call's result: its position or keyword, and its payload."""
    meta: Meta


Start = HttpStart | MethodStart

# For each kind of start frame, its class and the position of `meta`.
_START_LAYOUTS: dict[int, tuple[type[Start], int]] = {
    HTTP: (HttpStart, HttpStart._fields.index("meta")),
    WEBSOCKET: (HttpStart, HttpStart._fields.index("meta")),
    GRPC: (HttpStart, HttpStart._fields.index("meta")),
    METHOD: (MethodStart, MethodStart._fields.index("meta")),
}
START_KINDS = frozenset(_START_LAYOUTS)


def make_http_start(
    kind: int,
    call_id: int,
    request_id: str,
    model_id: str,
    route_prefix: str,
    root_path: str,
    method: bytes,
    path_and_query: bytes,
    http_version: str,
    headers: Sequence[tuple[bytes, bytes]],
    origin: tuple[str, Any, Any],
    body: Any,
    has_more_body: bool,
    meta: Meta,
) -> Frame:
    """`kind` is HTTP or WEBSOCKET. HttpStart describes the fields."""
    return (
        kind,
        call_id,
        request_id,
        model_id,
        route_prefix,
        root_path,
        method,
        path_and_query,
        http_version,
        headers,
        origin,
        body,
        has_more_body,
        meta,
    )


def make_method_start(
    call_id: int,
    request_id: str,
    model_id: str,
    route_prefix: str,
    method_name: str,
    is_stream: bool,
    arguments: Sequence[Any],
    inputs: Sequence[tuple[int | str, Sequence[Any]]],
    meta: Meta,
) -> Frame:
    """MethodStart describes the fields."""
    return (
        METHOD,
        call_id,
        request_id,
        model_id,
        route_prefix,
        method_name,
        is_stream,
        arguments,
        inputs,
        meta,
    )


def read_start(frame: Frame) -> Start:
    """Name the fields of a start frame. Raises FrameError if some are missing."""
    start_class, meta_position = _START_LAYOUTS[frame[KIND]]
    if len(frame) <= meta_position:
        if len(frame) < meta_position:
            raise FrameError(f"A start frame of kind {frame[KIND]} has only {len(frame)} fields.")
        frame = (*frame, NO_META)  # An older router sends none.
    # Unlike the class's constructor, this runs no Python code and allows extra fields.
    return tuple.__new__(start_class, frame)


def read_priority(meta: Meta) -> int:
    if PRIORITY in meta:
        return _nearest_priority(meta[PRIORITY])
    return NORMAL


def _nearest_priority(number: int) -> int:
    """A later release may have more priorities."""
    return max(LOW, min(number, HIGH))


def make_cancel(call_id: int) -> Frame:
    return CANCEL, call_id


# Last frames.


PLAIN_LAST_FRAME_LENGTH = 3
"""An END or FAILED frame that is longer has `is_excused`, and perhaps timings."""


def make_end(call_id: int, result: Any) -> Frame:
    """`result` is None if stream frames carried it.

    Otherwise it is `(status, headers, body)` for HTTP, and a payload for a handle call.
    """
    return END, call_id, result


def make_failed(
    call_id: int, error: int | tuple[str, bytes | None], *, is_excused: bool = False
) -> Frame:
    """`error` is a status for HTTP. For other calls it is a text, and a pickled error or None.

    With `is_excused`, the handler only passed on that a nested call was refused or lost.
    """
    if is_excused:
        return FAILED, call_id, error, True
    return FAILED, call_id, error


def read_is_excused(frame: Frame) -> bool:
    """Whether a FAILED frame was made with `is_excused`. An older replica never sets it."""
    return len(frame) > 3 and frame[3] is True


def add_timings(last_frame: Frame, timings: Timings) -> Frame:
    """Extend an END or FAILED frame. The timings come after the place of `is_excused`."""
    is_excused = len(last_frame) > 3 and last_frame[3]
    return last_frame[KIND], last_frame[CALL_ID], last_frame[2], is_excused, timings


def read_timings(last_frame: Frame) -> Timings | None:
    if len(last_frame) > 4:
        timings: Timings = last_frame[4]
        return timings
    return None


def read_outcome(frame: Frame) -> Any:
    """The result in an END frame, or the error in a FAILED frame."""
    return frame[2]


def make_refused(call_id: int) -> Frame:
    return REFUSED, call_id


# Stream frames.


def make_head(call_id: int, status: int, headers: Sequence[tuple[bytes, bytes]]) -> Frame:
    return HEAD, call_id, status, headers


def read_head(frame: Frame) -> tuple[int, Headers]:
    """The status and the headers."""
    return frame[2], frame[3]


def make_data(call_id: int, payload: Any, has_more: bool) -> Frame:
    return DATA, call_id, payload, has_more


def read_data(frame: Frame) -> tuple[Any, bool]:
    """The payload, and whether more DATA follows."""
    return frame[2], frame[3]


def make_credit(call_id: int, size_bytes: int) -> Frame:
    return CREDIT, call_id, size_bytes


def read_credit(frame: Frame) -> int:
    """How many more bytes the sender of the stream may send."""
    size_bytes: int = frame[2]
    return size_bytes


def make_close(call_id: int, code: int, reason: str) -> Frame:
    return CLOSE, call_id, code, reason


def read_close(frame: Frame) -> tuple[int, str]:
    """The WebSocket's close code and reason."""
    return frame[2], frame[3]


def make_whole(
    call_id: int, status: int, headers: Sequence[tuple[bytes, bytes]], body: Any
) -> Frame:
    return WHOLE, call_id, status, headers, body


def read_whole(frame: Frame) -> tuple[int, Headers, bytes]:
    """The status, the headers and the body."""
    return frame[2], frame[3], frame[4]


# Frames about the replica as a whole.


def make_want(priority: int, slots: int) -> Frame:
    return WANT, NO_CALL, priority, slots


def read_want(frame: Frame) -> tuple[int, int]:
    """The highest priority that waits in the router, and how many slots it could use at once.

    An older router names neither, or only the priority.
    """
    if len(frame) > 3:
        return _nearest_priority(frame[2]), max(1, int(frame[3]))
    if len(frame) > 2:
        return _nearest_priority(frame[2]), 1
    return NORMAL, 1


def make_offer(is_uncontended: bool, priority: int = NORMAL, slots: int = 1) -> Frame:
    return OFFER, NO_CALL, is_uncontended, priority, slots


def read_offer(frame: Frame) -> tuple[bool, int, int]:
    """Whether the replica is uncontended, the priority that the slots are for, and their number.

    Uncontended means that no other router is waiting and the replica has a further free slot. An
    older replica offers one slot. If it names no priority, any call may use that slot.
    """
    if len(frame) > 4:
        return frame[2], frame[3], frame[4]
    if len(frame) > 3:
        return frame[2], frame[3], 1
    return frame[2], LOW, 1


def make_decline() -> Frame:
    return DECLINE, NO_CALL


def make_models(model_ids: Sequence[str], can_share_memory: bool = False) -> Frame:
    """This is a replica's first frame on a link, so it also says what the replica's side can do."""
    return MODELS, NO_CALL, model_ids, can_share_memory


def read_can_share_memory(frame: Frame) -> bool:
    return len(frame) > 3 and frame[3] is True


def read_models(frame: Frame) -> Sequence[str]:
    model_ids: Sequence[str] = frame[2]
    return model_ids


def make_others(call_id: int, count: int) -> Frame:
    return OTHERS, call_id, count


def read_others(frame: Frame) -> int:
    count: int = frame[2]
    return count


def make_bye() -> Frame:
    return BYE, NO_CALL
