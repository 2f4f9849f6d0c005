"""Pickling the arguments and results of handle calls for a frame."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from miniserve.app.pickling import Pickler
from miniserve.wire.link import INLINE_BYTES, Attachment, WritableAttachment, inline_or_attach

Payload = Sequence[Any]
"""A pickle, followed by its out-of-band buffers."""

_PICKLE_PROTOCOL = 5  # The first with out-of-band buffers.


class _NotBuiltinError(Exception):
    pass


class _BuiltinsPickler(pickle.Pickler):
    """Pickles only built-in scalars and containers, for which pickle never calls the method."""

    def reducer_override(self, value: Any) -> Any:
        raise _NotBuiltinError


def pack(value: Any) -> Payload:
    """Pickle a value. Large buffers, such as those of NumPy arrays, stay outside the pickle."""
    # Most values hold only built-in types. Those skip the cost of setting up cloudpickle.
    file = io.BytesIO()
    try:
        _BuiltinsPickler(file, _PICKLE_PROTOCOL).dump(value)
    except (_NotBuiltinError, RecursionError):
        pass
    else:
        return (inline_or_attach(file.getvalue()),)
    return _pack_with_buffers(value)


def _pack_with_buffers(value: Any) -> Payload:
    buffers: list[WritableAttachment] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) <= INLINE_BYTES:
            return True
        if isinstance(view.obj, bytes):
            buffers.append(WritableAttachment(view))
        else:
            # The frame is written later, and the buffer's owner may have changed it by then.
            buffers.append(WritableAttachment(bytes(view)))
        return False

    file = io.BytesIO()
    Pickler(file, _PICKLE_PROTOCOL, keep_inline).dump(value)
    return inline_or_attach(file.getvalue()), *buffers


def unpack(payload: Payload) -> Any:
    """Unpickle a received payload. Arrays are built on its buffers, without a copy."""
    return pickle.loads(payload[0], buffers=payload[1:])


def forward(payload: Payload) -> Payload:
    """Prepare a received payload to be sent on, without unpickling it."""
    pickled, *buffers = payload
    return inline_or_attach(pickled), *map(WritableAttachment, buffers)


def size_of(payload: Payload) -> int:
    """The size in bytes of a payload that was packed or received."""
    size_bytes = 0
    for part in payload:
        if isinstance(part, Attachment):
            size_bytes += len(part.data)
        else:
            size_bytes += len(part)
    return size_bytes
