"""Turns pydantic's validation errors into a ConfigError for the user."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import ErrorDetails, PydanticCustomError

from miniserve.exceptions import ConfigError

_SECRETS = re.compile("env_vars|ssl_keyfile_password")


class UnknownOptionError(ConfigError, TypeError):
    """Also a TypeError, as an unknown keyword is anywhere in Python."""


def fault(key: str | int, message: str, *more_keys: str | int) -> PydanticCustomError:
    """For a validator of a whole group to blame one of its keys."""
    return PydanticCustomError("option", "{text}", {"text": message, "keys": (key, *more_keys)})


def _explain(error: ErrorDetails, values: Any, subject: str) -> ConfigError:
    context = error.get("ctx", {})
    path = _written_path(error["loc"], values)
    if "keys" in context:
        text, where, path = error["msg"], path, [*path, *context["keys"]]
    elif error["type"] == "missing":
        text, where = f"{error['loc'][-1]!r} is required.", path
    else:
        cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        cause = "should be a mapping of options" if error["type"] == "model_type" else cause
        # A wrong value may be a secret, or hold one further down.
        is_secret = _SECRETS.search(f"{path} {error['input']}")
        got = "" if is_secret else f", got {reprlib.repr(error['input'])}"
        keys = [index for index, key in enumerate(path) if isinstance(key, str)]
        name, where = (path[keys[-1]], path[: keys[-1]]) if keys else ("the value", [])
        text = f"{name} {cause}{got}."
    kind = UnknownOptionError if error["type"] == "unknown_option" else ConfigError
    return kind(": ".join(filter(None, [subject, *_owners(where, values), text])), path)


def _written_path(location: Sequence[str | int], values: Any) -> list[str | int]:
    """The part of pydantic's location that is in the input: it also names a union's branches."""
    path: list[str | int] = []
    for key in location:
        in_list = isinstance(values, list) and isinstance(key, int)
        if in_list or (isinstance(values, Mapping) and key in values):
            path.append(key)
            values = values[key]
    return path


def _owners(path: Sequence[str | int], values: Any) -> list[str]:
    """Words for a path: ["deployments", 0] becomes "deployment Ranker"."""
    words: list[str] = []
    for key in path:
        values = values[key]
        if isinstance(key, int) and words:
            name = values.get("name") if isinstance(values, Mapping) else None
            words[-1] = f"{words[-1].removesuffix('s')} {name or key + 1}"
        else:
            words.append(str(key))
    return words
