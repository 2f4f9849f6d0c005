"""Pickles for handle calls and for `serve.run`. They travel only on authenticated links."""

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

from miniserve.app.deployment import Deployment

_CachedFunction: Any = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names what can be imported, and copies only the code that cannot."""

    has_code = False
    _fastapi_parts: frozenset[int] = frozenset()

    def reducer_override(self, value: Any) -> Any:
        home = type(value).__module__
        if isinstance(value, type | FunctionType) and value.__module__ != "__main__":
            # The decorator took the class's name in its module, which hides it from pickle.
            holder = getattr(sys.modules.get(value.__module__), value.__qualname__, None)
            if isinstance(holder, Deployment) and holder.func_or_class is value:
                return _decorated, (value.__module__, value.__qualname__)
        elif home == "starlette.datastructures" and hasattr(value, "_state"):
            return type(value), (value._state,)  # Its __getattr__ recurses when unpickled.
        elif home == "fastapi.datastructures" and value is vars(sys.modules[home]).get("_Unset"):
            return getattr, (sys.modules[home], "_Unset")  # A sentinel, known by its identity.
        elif type(value) is _CachedFunction and value.__module__ == "__main__":
            self.has_code = True  # Pickle would name it, in a __main__ that is not the script.
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif home == "fastapi.routing":
            self._fastapi_parts |= {*map(id, getattr(value, "__dict__", {}).values())}
        elif type(value) is LockType and id(value) in self._fastapi_parts:
            return threading.Lock, ()  # It guards only a cache. A user's lock is still refused.
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type | FunctionType):
            return reduced
        self.has_code = True
        return _copy_function(value, *reduced) if isinstance(value, FunctionType) else reduced


def _copy_function(function: Any, make: Any, args: Any, state: Any, *rest: Any) -> Any:
    """Amend cloudpickle's copy, which has only the globals that the function's code names."""
    module, slots = function.__globals__.get("__name__", ""), state[1]
    if module.startswith(("fastapi.", "starlette.")):
        # The closures behind a route share sentinels and context variables with their module.
        slots["__globals__"] = {}
        return _in_module, (module, function.__code__, args[-1]), state, *rest
    # Routes and bodies go by annotations, and as strings those would name globals left behind.
    slots["__annotations__"] = evaluated = dict(function.__annotations__)
    for name, written in evaluated.items():
        if isinstance(written, str):
            with contextlib.suppress(Exception):
                evaluated[name] = eval(written, inspect.unwrap(function).__globals__)
    return make, args, state, *rest


def _in_module(module: str, code: CodeType, cells: Any) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _decorated(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).func_or_class


def dumps(value: Any) -> bytes:
    return dumps_noting_code(value)[0]


def dumps_noting_code(value: Any) -> tuple[bytes, bool]:
    """The pickle, and whether a class or a function had to be copied into it."""
    (pickler := Pickler(file := io.BytesIO(), 5)).dump(value)
    return file.getvalue(), pickler.has_code
