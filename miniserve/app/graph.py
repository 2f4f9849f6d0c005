"""Flattens a bound `Application` into a list of deployments, and describes that list as a spec.

An application is a graph, because the arguments of `bind` may contain other applications. Each of
those is a callee, and its caller's constructor gets a handle in its place.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Set
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from miniserve.app.deployment import Application
from miniserve.app.markers import get_asgi_app, largest_batch_size
from miniserve.config import DeploymentConfig
from miniserve.spec import AppSpec, DeploymentSpec, Source

# Arguments are searched for applications only this deep, well within Python's recursion limit.
_MAX_DEPTH = 50
# These are not searched: they hold nothing, or they lead to much of the interpreter's state.
_OPAQUE_TYPES = (str, bytes, int, float, type, ModuleType, logging.Logger)
_COLLECTION_TYPES = (list, tuple, set, frozenset)

_MAX_MIDDLEWARE_DEPTH = 50


@dataclass(frozen=True)
class BoundDeployment:
    """One deployment of an application, with handles in place of the callees in its arguments."""

    name: str
    """Unique in the application: a second deployment that is named `Model` becomes `Model_1`."""
    config: DeploymentConfig
    func_or_class: Any
    """The user's class or function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    callees: list[str]


def flatten(app: Application[Any], make_handle: Callable[[str], object]) -> list[BoundDeployment]:
    """List the deployments with callees before their callers, so that the ingress is last.

    An `Application` object that is used twice is one deployment. `make_handle` is given a callee's
    name, and returns the argument that replaces it.
    """
    deployments: dict[int, BoundDeployment] = {}  # By the id of the Application.

    def visit(current: Application[Any]) -> BoundDeployment:
        if id(current) in deployments:
            return deployments[id(current)]
        callees: set[str] = set()

        def to_handle(callee: Application[Any]) -> object:
            name = visit(callee).name
            callees.add(name)
            return make_handle(name)

        args, kwargs = _replace_applications((current._args, current._kwargs), to_handle, seen={})
        taken_names = {other.name for other in deployments.values()}
        bound = BoundDeployment(
            name=_unique_name(current._deployment.name, taken_names),
            config=current._deployment._config,
            func_or_class=current._deployment.func_or_class,
            args=args,
            kwargs=kwargs,
            callees=sorted(callees),
        )
        deployments[id(current)] = bound
        return bound

    visit(app)
    return list(deployments.values())


def describe(deployments: list[BoundDeployment], app_name: str, source: Source) -> AppSpec:
    """Return the spec as the code gives it. The controller adds overrides and versions later."""
    specs = []
    for deployment in deployments:
        spec = DeploymentSpec(
            name=deployment.name,
            config=deployment.config,
            source=source,
            callees=deployment.callees,
            largest_batch=largest_batch_size(deployment.func_or_class),
            can_reconfigure=hasattr(deployment.func_or_class, "reconfigure"),
        )
        specs.append(spec)
    ingress = deployments[-1]
    docs_path = docs_path_of(get_asgi_app(ingress.func_or_class))
    return AppSpec(name=app_name, deployments=specs, docs_path=docs_path)


def docs_path_of(asgi_app: object) -> str | None:
    """The path of a FastAPI app's interactive documentation, even if middleware wraps the app."""
    for _ in range(_MAX_MIDDLEWARE_DEPTH):
        path = getattr(asgi_app, "docs_url", None)
        if isinstance(path, str):
            return path
        asgi_app = getattr(asgi_app, "app", None)
    return None


def _unique_name(wanted: str, taken: Set[str]) -> str:
    name = wanted
    suffix = 0
    while name in taken:
        suffix += 1
        name = f"{wanted}_{suffix}"
    return name


def _replace_applications(
    value: Any,
    replace: Callable[[Application[Any]], object],
    seen: dict[int, Any],
    depth: int = 0,
) -> Any:
    """Return `value` with each `Application` inside it replaced by `replace(application)`.

    `value` is not changed. A container or an object is copied only if it holds an application.
    `seen` maps the id of each visited value to its result, which ends cycles and keeps an object
    that is shared by two arguments shared.
    """
    if isinstance(value, Application):
        return replace(value)
    if isinstance(value, _OPAQUE_TYPES) or depth > _MAX_DEPTH or inspect.isroutine(value):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value

    parts = _parts_of(value)
    new_parts = {}
    for key, part in parts.items():
        new_parts[key] = _replace_applications(part, replace, seen, depth + 1)
    if any(new_parts[key] is not part for key, part in parts.items()):
        seen[id(value)] = _copy_with_parts(value, new_parts)
    return seen[id(value)]


def _parts_of(value: Any) -> dict[Any, Any]:
    """Return the items of a collection by index or key, or an object's attributes by name."""
    if isinstance(value, _COLLECTION_TYPES):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    attributes = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):
        if not name.startswith("__") and hasattr(value, name):
            attributes[name] = getattr(value, name)
    return attributes


def _copy_with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy of `value` that holds `parts`, which has the form that `_parts_of` returns."""
    if isinstance(value, _COLLECTION_TYPES):
        # A named tuple is made from an iterable by `_make`, and the others by their constructor.
        from_iterable = getattr(value, "_make", type(value))
        return from_iterable(parts.values())
    duplicate = copy.copy(value)
    if isinstance(duplicate, dict):
        duplicate.update(parts)
    else:
        for name, part in parts.items():
            object.__setattr__(duplicate, name, part)  # This also works on a frozen dataclass.
    return duplicate
