"""Encoding a handler's result as the body of an HTTP response.

Text and bytes are sent as they are, and anything else as JSON. orjson encodes nearly all of that.
The standard library's slower encoder takes over for the few values that orjson refuses.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Set
from datetime import timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import orjson
import pydantic

from miniserve.wire.frames import Headers
from miniserve.wire.responses import JSON, TEXT

BYTES: Headers = ((b"content-type", b"application/octet-stream"),)
JSON_LINES: Headers = ((b"content-type", b"application/x-ndjson"),)

_ORJSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_MODULES_OF_TEXT_TYPES = ("ipaddress", "pydantic.networks", "pydantic.types")
"""Addresses, URLs and secrets. A secret's text is masked, while its attributes would reveal it."""


def encode(value: Any) -> tuple[Headers, bytes]:
    """Return the content-type header and the body for a handler's result."""
    if type(value) is not dict:  # The commonest result skips these checks.
        if isinstance(value, str):
            return TEXT, value.encode("utf-8", "replace")
        if isinstance(value, bytes | bytearray | memoryview):
            return BYTES, bytes(value)
        if value is None:
            return TEXT, b""
    try:
        return JSON, orjson.dumps(value, _simplify_unless_iterator, _ORJSON_OPTIONS)
    except TypeError as error:
        # orjson wraps any error from `_simplify`. A second attempt would only raise that again.
        if error.__cause__ is not None and not isinstance(error.__cause__, _FoundIterator):
            raise error.__cause__ from None
    # The value holds an iterator, an integer above 64 bits, or a NumPy value as a key.
    return JSON, json.dumps(_to_builtins(value), separators=(",", ":")).encode()


class _FoundIterator(Exception):
    """Ends orjson's attempt before it consumes an iterator that a second attempt would need."""


def _simplify_unless_iterator(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise _FoundIterator
    return _simplify(value)


def _simplify(value: Any) -> Any:
    """Convert a value that orjson does not know into a simpler one. orjson converts its parts."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json", by_alias=True, fallback=_simplify)
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A data frame.
        return value.to_dict(orient="records")
    if hasattr(value, "tolist"):  # An array or a tensor.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | deque | tuple | range | Iterator):
        return list(value)
    if isinstance(value, Decimal | float):
        return float(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, BaseException | PurePath):
        return str(value)
    if type(value).__module__ in _MODULES_OF_TEXT_TYPES:
        return str(value)
    if hasattr(value, "__dict__") and not callable(value):
        return vars(value)
    raise TypeError(f"The handler returned a {type(value).__name__}, which JSON cannot hold.")


def _to_builtins(value: Any) -> Any:
    """Convert a value, with all its parts, into types that the standard library can encode."""
    if isinstance(value, dict):
        return {_to_builtins(key): _to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_to_builtins(item) for item in value]
    if isinstance(value, int | str):
        return value
    return orjson.loads(orjson.dumps(value, _simplify, _ORJSON_OPTIONS))
