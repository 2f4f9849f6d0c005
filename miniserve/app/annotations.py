"""Reads the annotations of a user's function, which decide what the function is given.

An application builder or an HTTP handler whose parameter is a pydantic model gets validated input.
"""

import inspect
import typing
from typing import Any

import pydantic


def parameter_type(function: Any, parameter: str) -> Any:
    """Return a parameter's annotation, evaluated if it is a string. None if that fails."""
    annotation = inspect.signature(function).parameters[parameter].annotation
    # `get_type_hints` fails if any one annotation cannot be evaluated, such as a name that is
    # imported only for type checkers. So it is given a class that has this annotation alone.
    holder = type("Holder", (), {"__annotations__": {parameter: annotation}})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace, {})[parameter]
    except Exception:
        return None


def is_pydantic_model(annotation: Any) -> bool:
    if not inspect.isclass(annotation) or typing.get_origin(annotation) is not None:
        return False
    return issubclass(annotation, pydantic.BaseModel)
