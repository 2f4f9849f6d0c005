"""How an option is declared, and the types that several groups share."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from miniserve.config.base import Options

MAX_REPLICAS = 100_000


def _option(default: Any, help: str, *, restarts: bool = False, **bounds: Any) -> Any:
    return Field(default, description=help, json_schema_extra={"restarts": restarts}, **bounds)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _name(value: str) -> str:
    if not value or len(value) > 200 or "#" in value or not value.isprintable():
        raise ValueError("should be 1 to 200 printable characters, without '#'")
    return value


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"should be something that JSON can encode ({error})") from None


Int = Annotated[int, BeforeValidator(_no_bool)]

Float = Annotated[float, BeforeValidator(_no_bool)]

Amount = Annotated[Float, Field(ge=0)]

Name = Annotated[str, AfterValidator(_name)]

Json = Annotated[Any, AfterValidator(_as_json)]


def options_that_restart(options: Options) -> dict[str, Any]:
    """The set options of a group that cannot change in place."""
    marked = {
        key
        for key, field in type(options).model_fields.items()
        if isinstance(field.json_schema_extra, dict) and field.json_schema_extra.get("restarts")
    }
    return {
        key: value
        for key, value in options.model_dump(mode="json").items()
        if key in marked and value not in (None, {})
    }
