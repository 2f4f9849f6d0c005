"""The ASGI app of a class under `@serve.ingress`. It relies on private parts of FastAPI."""

import inspect
from types import MethodType
from typing import Any

from miniserve.app.markers import get_asgi_app


def asgi_app_of(instance: object) -> Any:
    """In a replica: the instance's ASGI app, ready to serve, or None."""
    app: Any
    app = get_asgi_app(instance)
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
