"""How an option is declared, and the types of value that several groups of options share."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.fields import FieldInfo

from miniserve.config.base import Options

MAX_REPLICAS = 100_000
_MAX_NAME_LENGTH = 200


def option(default: Any, help: str, *, restarts: bool = False, **bounds: Any) -> Any:
    """Declare an option. A `default` of `...` makes it required.

    `help` is its line in the reference page. `restarts` marks an option that a running process
    cannot change in place. `bounds` are pydantic's constraints, such as `ge=0`.
    """
    return Field(default, description=help, json_schema_extra={"restarts": restarts}, **bounds)


def options_that_restart(options: Options) -> dict[str, Any]:
    """The options of a group that are set, are not empty, and cannot change in place."""
    fields = type(options).model_fields
    return {
        key: value
        for key, value in options.model_dump(mode="json").items()
        if _restarts(fields[key]) and value not in (None, {})
    }


def _restarts(field: FieldInfo) -> bool:
    extra = field.json_schema_extra
    return isinstance(extra, dict) and bool(extra.get("restarts"))


def reject_bool(value: Any) -> Any:
    """Refuse True and False, which pydantic would accept as the numbers 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def check_name(value: str) -> str:
    # "#" separates the application from the deployment in `spec.full_name`.
    if not 1 <= len(value) <= _MAX_NAME_LENGTH or "#" in value or not value.isprintable():
        raise ValueError(f"should be 1 to {_MAX_NAME_LENGTH} printable characters, without '#'")
    return value


def to_json_value(value: Any) -> Any:
    """The value as it will be after it is stored or sent as JSON: a tuple becomes a list."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"should be something that JSON can encode ({error})") from None


Int = Annotated[int, BeforeValidator(reject_bool)]
Float = Annotated[float, BeforeValidator(reject_bool)]
Amount = Annotated[Float, Field(ge=0)]
Name = Annotated[str, AfterValidator(check_name)]
Json = Annotated[Any, AfterValidator(to_json_value)]
