"""The user's object: making it, calling it on the loop or in a thread, and its hooks."""

import inspect
from collections.abc import Callable
from typing import Any

from miniserve import _context
from miniserve.exceptions import MiniserveError
from miniserve.replica.threads import call


class UserObject:
    """An instance of the deployment's class, or its function."""

    def __init__(self, target: Any) -> None:
        self._is_class = inspect.isclass(target)
        self.instance = target.__new__(target) if self._is_class else target
        _context.get_replica_context().servable_object = self.instance

    async def construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_class and inspect.isawaitable(made := self.instance.__init__(*args, **kwargs)):
            await made

    def method(self, name: str) -> Callable[..., Any]:
        if not self._is_class and name == "__call__":
            return self.instance  # type: ignore[no-any-return]
        if callable(found := getattr(self.instance, name, None)):
            return found  # type: ignore[no-any-return]
        members = inspect.getmembers_static(type(self.instance), inspect.isfunction)
        names = [key for key, _ in members if not key.startswith("_") or key == "__call__"]
        deployment = _context.get_replica_context().deployment
        raise MiniserveError(
            f"Deployment {deployment} has no method {name!r}. It has: {', '.join(names) or 'none'}."
        )

    async def hook(self, name: str, *args: Any) -> None:
        if self._is_class and (function := getattr(self.instance, name, None)):
            await call(function, *args)
