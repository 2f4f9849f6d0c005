"""Preparing the ASGI app of a class under `@serve.ingress`.

A FastAPI route on a method is registered before any instance exists, so it has to be bound to the
instance later. FastAPI has no public way to do that. This is the only module of the replica that
uses its private parts, which are:

- `route.dependant`, with its `call` and `query_params`
- `route.original_router`, on the route of an included router
- `router._mark_routes_changed()`
"""

import inspect
from types import MethodType
from typing import Any

from miniserve.app.annotations import signature
from miniserve.app.markers import get_asgi_app


def asgi_app_of(instance: object) -> Any:
    """The instance's ASGI app, ready to serve, or None if its class has none."""
    app: Any = get_asgi_app(instance)
    is_factory = inspect.isfunction(app) and not signature(app).parameters
    if is_factory:
        app = app()
    _bind_routes(getattr(app, "router", None), instance)
    return app


def _bind_routes(router: Any, instance: object) -> None:
    """Bind each route on a method of the instance. What is not a FastAPI router is left alone."""
    for route in getattr(router, "routes", ()):
        if not hasattr(route, "dependant"):  # An included router, or a mounted app.
            _bind_routes(getattr(route, "original_router", route), instance)
        elif _is_method_of(route.endpoint, type(instance)):
            _bind_route(route, instance)
    if hasattr(router, "_mark_routes_changed"):
        router._mark_routes_changed()  # FastAPI caches what it derives from included routes.


def _bind_route(route: Any, instance: object) -> None:
    """Give a route's method its `self`, which FastAPI took for a query parameter."""
    self_name = next(iter(signature(route.endpoint).parameters))
    method = MethodType(route.endpoint, instance)
    route.endpoint = method
    route.dependant.call = method
    parameters = route.dependant.query_params
    parameters[:] = [parameter for parameter in parameters if parameter.name != self_name]


def _is_method_of(function: Any, cls: type) -> bool:
    """Whether a function was defined as an instance method of the class or of one of its bases.

    This goes by the function's qualified name. The class may not hold the function itself, since a
    decorator or a later method of the same name can have replaced it.
    """
    if not inspect.isfunction(function):
        return False
    owner_path, _, name = function.__qualname__.rpartition(".")
    _, _, owner_name = owner_path.rpartition(".")
    return any(
        base.__name__ == owner_name and not isinstance(vars(base).get(name), staticmethod)
        for base in cls.__mro__
    )
