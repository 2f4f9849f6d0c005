"""The user's object: constructing it, finding its methods, and calling its hooks."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from miniserve import _context
from miniserve.app.annotations import signature
from miniserve.exceptions import MiniserveError
from miniserve.replica import threads


class UserObject:
    """An instance of the deployment's class, or the deployment's function."""

    def __init__(self, func_or_class: Any) -> None:
        """Allocate the instance without running its `__init__`, which `construct` does.

        That way `__init__` may be async, and finds the instance in the replica's context.
        """
        self._is_class = inspect.isclass(func_or_class)
        self.instance: Any = (
            func_or_class.__new__(func_or_class) if self._is_class else func_or_class
        )
        self._is_constructed = False
        _context.get_replica_context().servable_object = self.instance

    async def construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_class:
            return
        result = self.instance.__init__(*args, **kwargs)
        if inspect.isawaitable(result):
            await result
        self._is_constructed = True

    async def call_on_loop(self, name: str) -> None:
        """Call a method, if the class has it, in the thread that the constructor ran in."""
        if self._is_class and hasattr(type(self.instance), name):
            result = getattr(self.instance, name)()
            if inspect.isawaitable(result):
                await result

    async def destroy(self) -> None:
        """Call `__del__`, if the class has it. Python then does not call it a second time."""
        if not self._is_class or not hasattr(type(self.instance), "__del__"):
            return
        try:
            await self.call_hook("__del__")
        except AttributeError:
            if self._is_constructed:  # Otherwise the attribute was probably never set.
                raise
        finally:
            _skip_finalizer_of(self.instance)

    def method(self, name: str) -> Callable[..., Any]:
        """The method that a call names. A deployment's function is its `__call__`."""
        method: Callable[..., Any] | None = self.instance
        if self._is_class or name != "__call__":
            method = getattr(self.instance, name, None)
        if method is not None and callable(method):
            return method
        deployment = _context.get_replica_context().deployment
        names = ", ".join(self._public_method_names()) or "none"
        raise MiniserveError(f"Deployment {deployment} has no method {name!r}. It has: {names}.")

    @property
    def takes_rank(self) -> bool:
        hook = self._is_class and getattr(self.instance, "reconfigure", None)
        return callable(hook) and "rank" in signature(hook).parameters

    async def reconfigure(self, user_config: Any) -> None:
        if self.takes_rank:
            rank = _context.get_replica_context().rank
            await threads.call(self.instance.reconfigure, user_config, rank=rank)
        else:
            await self.call_hook("reconfigure", user_config)

    async def call_hook(self, name: str, *args: Any) -> None:
        """Call `reconfigure`, `check_health` or `__del__`, if the class defines that hook."""
        if not self._is_class:
            return
        hook = getattr(self.instance, name, None)
        if hook:
            await threads.call(hook, *args)

    def _public_method_names(self) -> list[str]:
        members = inspect.getmembers_static(type(self.instance), inspect.isfunction)
        return [name for name, _ in members if name == "__call__" or not name.startswith("_")]


def _skip_finalizer_of(destroyed: object) -> None:
    cls: Any = type(destroyed)
    original = cls.__del__
    destroyed_id = id(destroyed)  # A reference would keep the object, and all that it holds.

    def finalize(self: object) -> None:
        if id(self) != destroyed_id:
            original(self)

    with contextlib.suppress(TypeError):  # A class that is written in C cannot be changed.
        cls.__del__ = finalize
