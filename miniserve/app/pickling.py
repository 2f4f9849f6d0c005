"""Writes the pickles of handle calls and of `serve.run`. They travel only on authenticated links.

cloudpickle refers to importable code by name, and copies other code, such as that of `__main__`,
by value. `Pickler` adds what a deployment needs beyond that: classes that a decorator has hidden,
cached functions, and FastAPI apps.

The hash of a `serve.run` pickle is part of a deployment's version. So a change to the bytes that
this module writes restarts unchanged deployments after an upgrade.
"""

import contextlib
import functools
import importlib
import inspect
import io
import sys
import threading
from _thread import LockType
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from miniserve.app.annotations import quote_undefined_annotations
from miniserve.app.deployment import Deployment

PROTOCOL = 5
_CachedFunction: Any = type(functools.cache(len))


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file, PROTOCOL).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles deployments, cached functions and FastAPI apps."""

    has_code = False
    """True once a class or a function has been pickled by value."""
    scripts = frozenset({"__main__"})
    """The modules that the process which loads the pickle cannot import."""
    _fastapi_attribute_ids: frozenset[int] = frozenset()
    """The id of each attribute of the FastAPI routing objects that have been pickled so far."""

    def reducer_override(self, value: Any) -> Any:
        # This runs for each object in a handle call, so the cases are inline and not functions.
        type_module = type(value).__module__
        is_code = isinstance(value, type | FunctionType)
        if is_code and value.__module__ not in self.scripts:
            # After `@serve.deployment`, the name in the module is the Deployment and not the class,
            # so pickle would not find the class there.
            module_member = getattr(sys.modules.get(value.__module__), value.__qualname__, None)
            if isinstance(module_member, Deployment) and module_member.func_or_class is value:
                return _decorated, (value.__module__, value.__qualname__)
        elif type_module == "starlette.datastructures" and hasattr(value, "_state"):
            # The `__getattr__` of a State recurses without end if `_state` is not yet set.
            return type(value), (value._state,)
        elif type_module == "fastapi.datastructures":
            # FastAPI compares this sentinel by identity, so it must not be copied.
            module = sys.modules[type_module]
            if value is vars(module).get("_Unset"):
                return getattr, (module, "_Unset")
        elif type(value) is _CachedFunction and value.__module__ in self.scripts:
            # Pickle would refer to it by name, but a replica's `__main__` is not the script.
            self.has_code = True
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif type_module == "fastapi.routing":
            attributes = getattr(value, "__dict__", {})
            self._fastapi_attribute_ids |= set(map(id, attributes.values()))
        elif type(value) is LockType and id(value) in self._fastapi_attribute_ids:
            # FastAPI's lock guards only a cache, so a new one will do. A user's lock is refused.
            return threading.Lock, ()

        if isinstance(value, FunctionType):
            quote_undefined_annotations(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not is_code:
            return reduced
        self.has_code = True
        if isinstance(value, FunctionType):
            return _amend_copied_function(value, reduced)
        return reduced


def _amend_copied_function(function: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Amend cloudpickle's copy of a function, which has only the globals that its code names."""
    constructor, args, state, *rest = reduced
    _, special_attributes = state
    module = function.__globals__.get("__name__", "")
    if module.startswith(("fastapi.", "starlette.")):
        # The closures behind a route share sentinels and context variables with their module, so
        # they need the real globals of that module and not copies.
        special_attributes["__globals__"] = {}
        cells = args[-1]
        return _in_module, (module, function.__code__, cells), state, *rest
    special_attributes["__annotations__"] = _evaluated_annotations(function)
    return constructor, args, state, *rest


def _evaluated_annotations(function: Any) -> dict[str, Any]:
    """Return the function's annotations, with each string evaluated where that is possible.

    A replica reads annotations to validate requests, and a string may name a global that the copy
    of the function lacks.
    """
    annotations = dict(function.__annotations__)
    for name, annotation in annotations.items():
        if isinstance(annotation, str):
            with contextlib.suppress(Exception):
                annotations[name] = eval(annotation, inspect.unwrap(function).__globals__)
    return annotations


# Pickles name this function, and released peers load them: keep its module, name and parameters.
def _in_module(module: str, code: CodeType, cells: Any) -> FunctionType:
    """Rebuild a closure whose globals are those of `module`."""
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


# Pickles name this function, and released peers load them: keep its module, name and parameters.
def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Rebuild a function that had `functools.lru_cache`, with an empty cache."""
    return functools.lru_cache(**parameters)(function)


# Pickles name this function, and released peers load them: keep its module, name and parameters.
def _decorated(module: str, name: str) -> Any:
    """Import the class or function that is inside the Deployment of this name."""
    return getattr(importlib.import_module(module), name).func_or_class
