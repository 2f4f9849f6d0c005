"""The arguments and results of handle calls, pickled for a frame."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from miniserve.app.pickling import Pickler
from miniserve.wire.link import INLINE_BYTES, Blob, Buffer, inline_or_blob

Payload = Sequence[Any]
"""A pickle, then its out-of-band buffers, ready to go in a frame."""

_PLAIN = {str, bytes, int, float, bool, type(None)}


def pack(value: Any) -> Payload:
    """Large buffers, such as NumPy arrays, stay outside the pickle."""
    parts = (*value, *value.values()) if type(value) is dict else (value,)
    if _PLAIN.issuperset(map(type, parts)):  # As most arguments are. No Pickler has to be made.
        return (inline_or_blob(pickle.dumps(value, 5)),)
    buffers: list[Buffer] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) <= INLINE_BYTES:
            return True
        # It is written later, and by then its owner may have changed it.
        buffers.append(Buffer(view if isinstance(view.obj, bytes) else bytes(view)))
        return False

    Pickler(file := io.BytesIO(), 5, keep_inline).dump(value)
    return inline_or_blob(file.getvalue()), *buffers


def unpack(payload: Payload) -> Any:
    """Arrays are built on the received buffers, without a copy."""
    return pickle.loads(payload[0], buffers=payload[1:])


def size_of(payload: Payload) -> int:
    return sum(len(part.data if isinstance(part, Blob) else part) for part in payload)
