"""Reads the signature and the annotations of a user's function, which decide what it is given.

An application builder or an HTTP handler whose parameter is a pydantic model gets validated input.

From Python 3.14, annotations are evaluated when they are first read, so a module may use names in
them that it imports only for type checkers. `inspect.signature` and `__annotations__` then raise
NameError. Always read a user's function through this module.
"""

import inspect
import sys
import typing
from typing import Any

import pydantic

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature(function: Any) -> inspect.Signature:
        """Like `inspect.signature`, but an undefined name in an annotation is a ForwardRef."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def quote_undefined_annotations(function: Any) -> None:
        """Replace each annotation that has an undefined name by its text, in the function itself.

        Code that reads `__annotations__`, as cloudpickle does, then works.
        """
        annotations = get_annotations(function, format=Format.FORWARDREF)
        undefined = [name for name, value in annotations.items() if _has_forward_ref(value)]
        if undefined:
            texts = get_annotations(function, format=Format.STRING)
            function.__annotations__ = annotations | {name: texts[name] for name in undefined}

    def _has_forward_ref(annotation: Any) -> bool:
        if isinstance(annotation, typing.ForwardRef):
            return True
        # The parameters of a `Callable[[A], B]` are a list.
        parts = annotation if isinstance(annotation, list) else typing.get_args(annotation)
        return any(map(_has_forward_ref, parts))

else:

    def signature(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def quote_undefined_annotations(function: Any) -> None:
        """Before Python 3.14, an annotation with an undefined name can only be a string."""


def parameter_type(function: Any, parameter: str) -> Any:
    """Return a parameter's annotation, evaluated if it is a string. None if that fails."""
    annotation = signature(function).parameters[parameter].annotation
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
