"""From what a handler returns to the bytes of a body."""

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

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
# Addresses and URLs; and secrets, whose text is masked and whose attributes are not.
_WRITTEN_AS_TEXT = ("ipaddress", "pydantic.networks", "pydantic.types")


def encode(value: Any) -> tuple[Headers, bytes]:
    if type(value) is not dict:
        if isinstance(value, str):
            return TEXT, value.encode("utf-8", "replace")
        if isinstance(value, bytes | bytearray | memoryview):
            return BYTES, bytes(value)
        if value is None:
            return TEXT, b""
    try:
        return JSON, orjson.dumps(value, _plain_for_a_first_try, _OPTIONS)
    except TypeError as error:
        if error.__cause__ is not None and not isinstance(error.__cause__, _ReadOnce):
            raise error.__cause__ from None
    # orjson stops at integers of 64 bits, and at NumPy values as keys.
    return JSON, json.dumps(_spelled_out(value), separators=(",", ":")).encode()


class _ReadOnce(Exception):
    """A first try that failed later on would leave the iterator empty for the second."""


def _plain_for_a_first_try(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise _ReadOnce
    return _plain(value)


def _plain(value: Any) -> Any:
    """One step toward JSON, for what orjson does not know."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json", by_alias=True, fallback=_plain)
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict(orient="records")
    if hasattr(value, "tolist"):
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
    if isinstance(value, BaseException | PurePath) or type(value).__module__ in _WRITTEN_AS_TEXT:
        return str(value)
    if hasattr(value, "__dict__") and not callable(value):
        return vars(value)
    raise TypeError(f"The handler returned a {type(value).__name__}, which JSON cannot hold.")


def _spelled_out(value: Any) -> Any:
    if isinstance(value, dict):
        return {_spelled_out(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_spelled_out(item) for item in value]
    if isinstance(value, int | str):
        return value
    return orjson.loads(orjson.dumps(value, _plain, _OPTIONS))
