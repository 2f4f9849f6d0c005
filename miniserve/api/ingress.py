"""`@serve.ingress`: let an ASGI app answer a deployment's HTTP."""

import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol, TypeVar, overload

C = TypeVar("C", bound=type)

ASGI_APP = "_miniserve_asgi_app"
"""The class attribute that holds the app, in a tuple so that a function does not bind."""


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


def asgi_app_of(instance: object) -> Any:
    """In a replica: the instance's ASGI app, ready to serve, or None."""
    app: Any
    (app,) = getattr(instance, ASGI_APP, (None,))
    if inspect.isfunction(app) and not inspect.signature(app).parameters:
        app = app()
    _bind_methods(getattr(app, "router", None), instance)
    return app


def _bind_methods(router: Any, instance: object) -> None:
    """Give each FastAPI route on a method its `self`, which FastAPI took for a query parameter."""
    for route in getattr(router, "routes", ()):
        if not hasattr(route, "dependant"):  # An included router, or a mounted app.
            _bind_methods(getattr(route, "original_router", route), instance)
        elif _is_method(route.endpoint, type(instance)):
            first, dependant = (
                next(iter(inspect.signature(route.endpoint).parameters)),
                route.dependant,
            )
            route.endpoint = dependant.call = MethodType(route.endpoint, instance)
            dependant.query_params[:] = [one for one in dependant.query_params if one.name != first]
    if hasattr(router, "_mark_routes_changed"):
        router._mark_routes_changed()  # FastAPI caches what it derives from included routes.


def _is_method(function: Any, cls: type) -> bool:
    # By name, since a decorator, or a later method of the same name, may have taken its place.
    path, _, name = getattr(function, "__qualname__", "").rpartition(".")
    owner = path.rpartition(".")[2]
    return inspect.isfunction(function) and any(
        base.__name__ == owner and not isinstance(vars(base).get(name), staticmethod)
        for base in cls.__mro__
    )
