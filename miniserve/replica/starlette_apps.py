"""Adapts Starlette and FastAPI apps to a replica: above all, routes on methods get `self`.

Middleware can hide an app in any attribute, closure or global. So the routes are not searched for
from the app down, but among all objects of the process. That is safe because a replica has one
instance, and serves one app.

FastAPI has no public way to bind a route. This is the only module of the replica that uses its
private parts, which are:

- `route.dependant`, and the class `Dependant` with its `call` and `query_params`
- `Depends.dependency`, from which FastAPI derives new dependants for included routers
- `router._mark_routes_changed()`
"""

import gc
import sys
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp

from miniserve.replica.exchange import OVERLOADS
from miniserve.replica.root_path import JoinRootPaths
from miniserve.replica.route_methods import IngressMethods, first_parameter
from miniserve.wire.responses import CALLEE_UNAVAILABLE


def prepare(served: ASGIApp, instance: object) -> None:
    """Bind the instance's routes and dependencies, and prepare each app for running here."""
    methods = IngressMethods(instance)
    objects = _all_objects(including=(served, type(instance)))
    for router in _instances(objects, Router):
        _remove_unusable_routes(router, methods)
    for route in _instances(objects, Route, WebSocketRoute):
        _bind_route(route, methods)
    if "fastapi" in sys.modules:
        _bind_dependencies(objects, methods)
    for app in _instances(objects, Starlette):
        _prepare_app(app, methods)


def _all_objects(including: tuple[object, ...]) -> list[object]:
    objects = gc.get_objects()
    missing_ids = set(map(id, including)).difference(map(id, objects))
    if missing_ids:
        # The user's code has called `gc.freeze`, as some model servers do. Unfreezing is not the
        # rule, because a visit would copy the memory that is shared with the fork server.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def _instances(objects: list[object], *classes: type) -> list[Any]:
    # Not `isinstance`, which reads `__class__` and so runs the code of lazy proxy objects.
    return [found for found in objects if issubclass(type(found), classes)]


# Routes.


def _remove_unusable_routes(router: Router, methods: IngressMethods) -> None:
    """Remove the routes of other classes and of outdated code, which could hide the right ones."""
    kept: list[BaseRoute] = []
    positions: dict[object, int] = {}
    for route in getattr(router, "routes", ()):
        if not isinstance(route, Route | WebSocketRoute):
            kept.append(route)
            continue
        if _is_unusable(route, methods):
            continue
        key = route.path, frozenset(getattr(route, "methods", None) or ())
        earlier: Any = kept[positions[key]] if key in positions else None
        if earlier is not None and methods.overrides(route.endpoint, earlier.endpoint):
            kept[positions[key]] = route
        else:
            positions.setdefault(key, len(kept))
            kept.append(route)
    router.routes = kept
    if hasattr(router, "_mark_routes_changed"):
        router._mark_routes_changed()  # FastAPI caches what it derives from included routes.


def _is_unusable(route: Route | WebSocketRoute, methods: IngressMethods) -> bool:
    if hasattr(route, "dependant"):
        # A library for class-based views gives its methods `self` through a dependency.
        is_provided = any(one.name == "self" for one in route.dependant.dependencies)
        if is_provided:
            return False
    return methods.is_foreign(route.endpoint) or methods.is_outdated(route.endpoint)


def _bind_route(route: Any, methods: IngressMethods) -> None:
    if hasattr(route, "dependant"):
        method = methods.bind(route.endpoint)
        if method is not None and _bind_dependant(route.dependant, method):
            route.endpoint = method
        return
    method = _bind_if_it_has_self(getattr(route, "endpoint", None), methods)
    if method is not None:
        # A Starlette route keeps its function in a closure, inside the route's own middleware.
        holder = route
        while hasattr(holder.app, "app"):
            holder = holder.app
        route_class = Route if isinstance(route, Route) else WebSocketRoute
        holder.app = route_class("/", method).app
        route.endpoint = method


def _bind_dependant(dependant: Any, method: Any) -> bool:
    """Give a method the argument that FastAPI took for a query parameter. False if it did not."""
    name = first_parameter(method.__func__)
    others = [parameter for parameter in dependant.query_params if parameter.name != name]
    if len(others) == len(dependant.query_params):
        return False
    dependant.query_params[:] = others
    dependant.call = method
    return True


def _bind_dependencies(objects: list[object], methods: IngressMethods) -> None:
    from fastapi.dependencies.models import Dependant
    from fastapi.params import Depends

    for dependant in _instances(objects, Dependant):
        method = _bind_if_it_has_self(dependant.call, methods)
        if method is not None:
            _bind_dependant(dependant, method)
    for depends in _instances(objects, Depends):
        method = _bind_if_it_has_self(depends.dependency, methods)
        if method is not None:
            object.__setattr__(depends, "dependency", method)  # It may be a frozen dataclass.


def _bind_if_it_has_self(function: Any, methods: IngressMethods) -> Any:
    """A plain function in a class body also works as a dependency, so the name has to decide."""
    if first_parameter(function) not in ("self", "cls"):
        return None
    return methods.bind(function)


# Apps.


def _prepare_app(app: Starlette, methods: IngressMethods) -> None:
    overrides = getattr(app, "dependency_overrides", {})
    for dependency, replacement in list(overrides.items()):
        bound_dependency = _bind_if_it_has_self(dependency, methods) or dependency
        overrides[bound_dependency] = _bind_if_it_has_self(replacement, methods) or replacement
    for error_class in OVERLOADS:
        app.exception_handlers.setdefault(error_class, _answer_unavailable)
    if getattr(app, "root_path", ""):
        app.user_middleware.insert(0, Middleware(JoinRootPaths))
        app.middleware_stack = None  # It is built again at the next call.


async def _answer_unavailable(request: Request, error: Exception) -> Response:
    """Answer 503 when a handle call is refused, where the app would answer 500."""
    return Response(CALLEE_UNAVAILABLE, 503, {"retry-after": "1"}, "text/plain")
