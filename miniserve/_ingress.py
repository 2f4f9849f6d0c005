"""`@serve.ingress`: let an ASGI app answer a deployment's HTTP."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from miniserve import _context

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
        setattr(cls, ASGI_APP, (app,))
        return cls

    return decorate


def asgi_app_of(instance: object) -> Any:
    """In a replica: the instance's ASGI app, ready to serve, or None."""
    app: Any
    (app,) = getattr(instance, ASGI_APP, (None,))
    if inspect.isfunction(app) and not inspect.signature(app).parameters:
        app = app()
    if hasattr(app, "add_api_route"):
        _bind_methods(app.router, type(instance))
    return app


def _bind_methods(router: Any, cls: type) -> None:
    """Declare again each FastAPI route on a method, with `self` as a dependency."""
    from fastapi import Depends

    methods = {id(value) for base in cls.__mro__ for value in vars(base).values()}
    for index, route in enumerate(router.routes):
        if included := getattr(route, "original_router", None):
            _bind_methods(included, cls)
        elif id(getattr(route, "endpoint", None)) in methods and hasattr(route, "dependant"):
            signature = inspect.signature(route.endpoint)
            first, *others = signature.parameters.values()
            parameters = [first.replace(default=Depends(_replica), annotation=Any), *others]
            route.endpoint.__signature__ = signature.replace(
                parameters=[one.replace(kind=one.KEYWORD_ONLY) for one in parameters]
            )
            names = inspect.signature(type(route)).parameters
            kept = {name: getattr(route, name) for name in names if hasattr(route, name)}
            router.routes[index] = type(route)(**kept)


async def _replica() -> Any:
    return _context.get_replica_context().servable_object
