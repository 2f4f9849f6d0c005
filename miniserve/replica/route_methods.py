"""Decides what a route's function is to the ingress: one of its methods, or something else.

A route is declared while its class does not exist yet, so all that is known is the function. The
class may not hold that function: a decorator or a later method of the same name can replace it. And
an app may hold the routes of other classes, or of an earlier run of a notebook's cell.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any


class IngressMethods:
    """The methods of the replica's instance, including the inherited ones."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._classes = type(instance).__mro__
        self._members: dict[FunctionType, tuple[type, Any]] = {}
        """For each function that a class holds, that class and the member around the function."""
        for cls in self._classes:
            for member in vars(cls).values():
                function = _function_inside(member)
                if function is not None:
                    self._members[function] = cls, member

    def owner_of(self, endpoint: Any) -> type | None:
        """The instance's class or the base class that has the endpoint as a method, if any."""
        function = _function_inside(endpoint)
        if function is None:
            return None
        if function in self._members:
            owner, _ = self._members[function]
            return owner
        # The last match, since `serve.ingress` may have added an empty subclass of the same name.
        for cls in reversed(self._classes):
            if (cls.__module__, cls.__name__) == (function.__module__, _class_name(function)):
                return cls
        return None

    def bind(self, endpoint: Any) -> Callable[..., Any] | None:
        """The endpoint with its first argument filled in, or None if it needs no such argument."""
        owner = self.owner_of(endpoint)
        function = _function_inside(endpoint)
        if owner is None or function is None or first_parameter(endpoint) is None:
            return None
        _, member = self._members.get(function, (owner, _namesake(function, owner)))
        if isinstance(member, staticmethod):
            return None
        if isinstance(member, classmethod):
            return MethodType(endpoint, type(self._instance))
        return MethodType(endpoint, self._instance)

    def is_foreign(self, endpoint: Any) -> bool:
        """True for an instance method of a class that the instance does not belong to."""
        function = _function_inside(endpoint)
        if function is None or self.owner_of(endpoint) is not None:
            return False
        return bool(_class_name(function)) and first_parameter(endpoint) == "self"

    def is_outdated(self, endpoint: Any) -> bool:
        """True for a method from an earlier run of its class statement."""
        owner = self.owner_of(endpoint)
        function = _function_inside(endpoint)
        if owner is None or function is None or function in self._members:
            return False
        namesake = _namesake(function, owner)
        if namesake is None:
            return function.__code__.co_name != "<lambda>"  # The method was removed or renamed.
        current = _function_inside(namesake)
        if current is None or current.__code__.co_name != function.__code__.co_name:
            return False  # A decorator hides the function.
        old, new = function.__code__, current.__code__
        # One class body may define a name twice, or in a loop.
        is_above = old.co_filename == new.co_filename and old.co_firstlineno < new.co_firstlineno
        return not (is_above or old is new)

    def overrides(self, later: Any, earlier: Any) -> bool:
        """Whether one method takes the place of another, given that their routes are the same."""
        later_owner = self.owner_of(later)
        earlier_owner = self.owner_of(earlier)
        if later_owner is None or earlier_owner is None:
            return False
        if later_owner is earlier_owner:
            return _function_inside(earlier) not in self._members
        return issubclass(later_owner, earlier_owner)


def first_parameter(endpoint: Any) -> str | None:
    """The name of the parameter that would get `self`."""
    function = _function_inside(endpoint)
    if function is None or not function.__code__.co_argcount:
        return None
    return function.__code__.co_varnames[0]


def _function_inside(value: Any) -> FunctionType | None:
    """The function under any decorators that keep `__wrapped__`. None for a bound method."""
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    if inspect.ismethod(value) or not (is_wrapper or inspect.isfunction(value)):
        return None
    function = inspect.unwrap(value)
    return function if inspect.isfunction(function) else None


def _class_name(function: FunctionType) -> str:
    """The name of the class in whose body a function was defined, or an empty string."""
    path, _, _ = function.__qualname__.rpartition(".")
    _, _, name = path.rpartition(".")
    return "" if name == "<locals>" else name


def _namesake(function: FunctionType, cls: type) -> Any:
    """What the class holds under the name with which the function was defined, or None."""
    name = function.__code__.co_name
    if name.startswith("__") and not name.endswith("__"):
        name = f"_{cls.__name__.lstrip('_')}{name}"  # Python mangles a private name.
    return vars(cls).get(name)
