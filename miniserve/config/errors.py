"""Turns pydantic's validation errors into a ConfigError that a user can act on.

A message says where the option is, names it, and gives the cause:

    application shop: deployment Ranker: max_ongoing_requests should be a number, got True.

One error lists every problem, each on a line of its own. A problem's `path` leads from the
validated values to the wrong one, and `yaml_file.py` follows it to find the line. A value that may
be a secret is never put into a message.
"""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError, ValidationError

from miniserve.exceptions import ConfigError

KeyPath = list[str | int]
"""The keys and list indexes that lead to a value, such as `["applications", 0, "name"]`."""

MAX_PROBLEMS = 100
"""The most problems that an error lists. Wording one takes a search for similar names."""

_SECRET_OPTIONS = ("env_vars", "ssl_keyfile_password")
_OWN_CONTEXT = ("keys", "depends_on")


class UnknownOptionError(ConfigError, TypeError):
    """An option does not exist. It is a TypeError too, like any unknown keyword in Python."""


def option_error(
    path: KeyPath, message: str, depends_on: Sequence[str] = ()
) -> PydanticCustomError:
    """The error for a validator of a whole group to raise about the option at `path` within it.

    `depends_on` names the options whose defaults could cause this error. If the user's own value
    for one of them is wrong, only that is reported.
    """
    context = {"text": message, "keys": tuple(path), "depends_on": tuple(depends_on)}
    return PydanticCustomError("option", "{text}", context)


def depends_on(error: ErrorDetails) -> Sequence[str]:
    """What `option_error` was given under this name."""
    names: Sequence[str] = error.get("ctx", {}).get("depends_on", ())
    return names


def unknown_option_error(key: Any, message: str) -> PydanticCustomError:
    """Like `option_error`, for a key that the group lacks. It becomes an UnknownOptionError."""
    return PydanticCustomError("unknown_option", "{text}", {"text": message, "keys": (key,)})


def all_of(problems: Sequence[PydanticCustomError | ErrorDetails]) -> ValidationError:
    """The error for a validator to raise if it has found several problems."""
    details = []
    for problem in problems:
        if isinstance(problem, PydanticCustomError):
            details.append(InitErrorDetails(type=problem, input=None))
        else:
            details.append(_to_raise_again(problem))
    return ValidationError.from_exception_data("options", details, hide_input=True)


def _to_raise_again(error: ErrorDetails) -> InitErrorDetails:
    kept = {key: value for key, value in error.get("ctx", {}).items() if key in _OWN_CONTEXT}
    same_error = PydanticCustomError(error["type"], "{text}", kept | {"text": error["msg"]})
    return InitErrorDetails(type=same_error, loc=error["loc"], input=error["input"])


def to_config_error(invalid: ValidationError, values: Any, subject: str) -> ConfigError:
    """Word every error from the validation of `values`. Each begins with `subject`, if any."""
    problems: list[ConfigError] = []
    wrong_options = set()
    for error in invalid.errors():
        if len(problems) == MAX_PROBLEMS:
            problems.append(ConfigError(f"only the first {MAX_PROBLEMS} problems are listed."))
            break
        problem = _word_problem(error, values, subject)
        if "keys" not in error.get("ctx", {}) and error["type"] != "missing":
            # An option that has several types gets an error from each. The first will do.
            group_path, name = _split_at_last_key(list(problem.path))
            option = (*group_path, name)
            if option in wrong_options:
                continue
            wrong_options.add(option)
        problems.append(problem)
    # A conflict among the entries of a list can be found twice.
    distinct = {(str(problem), problem.path): problem for problem in problems}
    return ConfigError.combine(list(distinct.values()))


def _word_problem(error: ErrorDetails, values: Any, subject: str) -> ConfigError:
    path = _path_in_input(error["loc"], values)
    context = error.get("ctx", {})
    if "keys" in context:
        # From `option_error` or `unknown_option_error`: the message is complete.
        group_path = path
        path = [*group_path, *context["keys"]]
        text = error["msg"]
    elif error["type"] == "missing":
        group_path = path
        text = f"{error['loc'][-1]!r} is required."
    else:
        group_path, name = _split_at_last_key(path)
        text = _describe_wrong_value(error, name, path)

    parts = [subject, *_describe_path(group_path, values), text]
    message = ": ".join(part for part in parts if part)
    if error["type"] == "unknown_option":
        return UnknownOptionError(message, path)
    return ConfigError(message, path)


def _describe_wrong_value(error: ErrorDetails, name: str, path: KeyPath) -> str:
    if error["type"] == "model_type":
        cause = "should be a mapping of options"
    else:
        cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if _may_be_secret(path, error["input"]):
        return f"{name} {cause}."
    return f"{name} {cause}, got {reprlib.repr(error['input'])}."


def _may_be_secret(path: KeyPath, value: Any) -> bool:
    """True if the value is under a secret option, or has one anywhere inside it.

    The value has the wrong shape, so it is searched as text.
    """
    text = f"{path} {value}"
    return any(name in text for name in _SECRET_OPTIONS)


def _path_in_input(location: Sequence[str | int], values: Any) -> KeyPath:
    """The part of pydantic's location that exists in the input.

    The location also has items of pydantic's own, such as the branch of a union that failed.
    """
    path: KeyPath = []
    for key in location:
        is_index = isinstance(values, list) and isinstance(key, int)
        is_key = isinstance(values, Mapping) and key in values
        if is_index or is_key:
            path.append(key)
            values = values[key]
    return path


def _split_at_last_key(path: KeyPath) -> tuple[KeyPath, str]:
    """Split a path into the path of a group and the name of an option, without later indexes."""
    for position in reversed(range(len(path))):
        key = path[position]
        if isinstance(key, str):
            return path[:position], key
    return [], "the value"


def _describe_path(path: KeyPath, values: Any) -> list[str]:
    """Words for a path: `["deployments", 0]` becomes `["deployment Ranker"]`."""
    words: list[str] = []
    for key in path:
        values = values[key]
        if isinstance(key, int) and words:
            singular = words.pop().removesuffix("s")
            words.append(f"{singular} {_item_label(values, key)}")
        else:
            words.append(str(key))
    return words


def _item_label(item: Any, index: int) -> str:
    """The name of an item of a list, or else its position counted from 1."""
    if isinstance(item, Mapping) and item.get("name"):
        return str(item["name"])
    return str(index + 1)
