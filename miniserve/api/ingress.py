"""`@serve.ingress`: let an ASGI app answer a deployment's HTTP."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from miniserve.app.markers import ASGI_APP

C = TypeVar("C", bound=type)


class _Decorator(Protocol):
    @overload
    def __call__(self, cls: C, /) -> C: ...
    @overload
    def __call__(self) -> type[Any]: ...


def ingress(app: Callable[..., Any]) -> _Decorator:
    """Put it under `@serve.deployment`. `app` is an ASGI app, or a function that builds one.

    FastAPI routes that are declared on the class's methods get the replica as `self`.
    """
    if not callable(app):
        raise TypeError(f"serve.ingress takes an ASGI app, not {app!r}.")

    def decorate(cls: Any = None) -> Any:
        cls = cls or type("ASGIIngressDeployment", (), {})
        if not inspect.isclass(cls):
            raise ValueError("@serve.ingress goes on a class, under @serve.deployment.")
        if any("__call__" in vars(base) for base in cls.__mro__):
            raise ValueError(
                f"{cls.__name__} has a __call__ method, but its ASGI app answers HTTP. Rename it."
            )
        named: object = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None)
        if named is cls:
            # Called on a finished class, which a replica would import without this change.
            cls = type(cls.__name__, (cls,), {"__module__": cls.__module__})
        setattr(cls, ASGI_APP, (app,))
        return cls

    return decorate
