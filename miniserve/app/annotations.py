"""Reading the annotations of a user's function."""

import inspect
import typing
from typing import Any

import pydantic


def parameter_type(function: Any, parameter: str) -> Any:
    """A parameter's type, evaluated if it is a string; None if that cannot be done."""
    written = inspect.signature(function).parameters[parameter].annotation
    holder = type("Holder", (), {"__annotations__": {parameter: written}})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace, {})[parameter]
    except Exception:
        return None


def is_pydantic_model(kind: Any) -> bool:
    is_class = inspect.isclass(kind) and typing.get_origin(kind) is None
    return is_class and issubclass(kind, pydantic.BaseModel)
