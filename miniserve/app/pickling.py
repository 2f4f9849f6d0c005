"""Pickles for handle calls and for `serve.run`. They travel only on authenticated links."""

import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cloudpickle

from miniserve._deployment import Deployment
from miniserve.actor.link import INLINE_BYTES, Blob, carry

Payload = Sequence[Any]
"""A pickle, then its out-of-band buffers, ready to go in a frame."""

_PLAIN = {str, bytes, int, float, bool, type(None)}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names what can be imported, and copies only the code that cannot."""

    has_code = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ != "__main__":
            # The decorator took the class's name in its module, which hides it from pickle.
            holder = getattr(sys.modules.get(value.__module__), value.__qualname__, None)
            if isinstance(holder, Deployment) and holder.func_or_class is value:
                return _decorated, (value.__module__, value.__qualname__)
        elif type(value).__module__ == "starlette.datastructures" and hasattr(value, "_state"):
            return type(value), (value._state,)  # Its __getattr__ recurses when unpickled.
        reduced = super().reducer_override(value)
        self.has_code |= reduced is not NotImplemented and isinstance(value, type | FunctionType)
        return reduced


def _decorated(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).func_or_class


def dumps(value: Any) -> bytes:
    return dumps_noting_code(value)[0]


def dumps_noting_code(value: Any) -> tuple[bytes, bool]:
    """The pickle, and whether a class or a function had to be copied into it."""
    (pickler := Pickler(file := io.BytesIO(), 5)).dump(value)
    return file.getvalue(), pickler.has_code


def pack(value: Any) -> Payload:
    """Large buffers, such as NumPy arrays, stay outside the pickle."""
    if type(value) in _PLAIN:
        return (carry(pickle.dumps(value, 5)),)
    buffers: list[Blob] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) <= INLINE_BYTES:
            return True
        # It is written later, and by then its owner may have changed it.
        buffers.append(Blob(view if isinstance(view.obj, bytes) else bytes(view)))
        return False

    Pickler(file := io.BytesIO(), 5, keep_inline).dump(value)
    return carry(file.getvalue()), *buffers


def unpack(payload: Payload) -> Any:
    """Arrays are built on the received buffers, without a copy."""
    return pickle.loads(payload[0], buffers=payload[1:])


def size_of(payload: Payload) -> int:
    return sum(len(part.data if type(part) is Blob else part) for part in payload)
