"""From a bound Application to its deployments, each with handles in place of its callees."""

import copy
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from miniserve._unsupported import refusal
from miniserve.app.deployment import Application
from miniserve.app.markers import get_asgi_app, largest_batch_size
from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec, DeploymentSpec, Source

_MAX_DEPTH = 50
_LEAVES = (str, bytes, int, float, type, type(inspect), logging.Logger)


@dataclass(frozen=True)
class BoundDeployment:
    name: str
    config: DeploymentConfig
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    callees: list[str]


def flatten(app: Application[Any], make_handle: Callable[[str], object]) -> list[BoundDeployment]:
    """Callees before their callers. One bound object that is used twice is one deployment.

    `make_handle` is given a callee's name, and returns the argument that replaces it.
    """
    found: dict[int, BoundDeployment] = {}

    def visit(node: Application[Any]) -> BoundDeployment:
        if id(node) in found:
            return found[id(node)]
        callees: list[str] = []

        def to_handle(callee: Application[Any]) -> object:
            callees.append(visit(callee).name)
            return make_handle(callees[-1])

        args, kwargs = _replace((node._args, node._kwargs), to_handle, {})
        deployment = node._deployment
        name, taken, suffix = deployment.name, {bound.name for bound in found.values()}, 0
        while name in taken:
            name = f"{deployment.name}_{(suffix := suffix + 1)}"
        target = deployment.func_or_class
        found[id(node)] = BoundDeployment(
            name, deployment._config, target, args, kwargs, sorted({*callees})
        )
        return found[id(node)]

    visit(app)
    return list(found.values())


def describe(deployments: list[BoundDeployment], app_name: str, source: Source) -> AppSpec:
    """The plain spec, as the code gives it: without overrides and versions."""
    specs = [
        DeploymentSpec(
            name=bound.name,
            config=bound.config,
            source=source,
            callees=bound.callees,
            largest_batch=largest_batch_size(bound.target),
            can_reconfigure=hasattr(bound.target, "reconfigure"),
        )
        for bound in deployments
    ]
    for bound in deployments:
        hook = getattr(bound.target, "reconfigure", None)
        if inspect.isfunction(hook) and "rank" in inspect.signature(hook).parameters:
            raise ConfigError(f"deployment {bound.name}: reconfigure: {refusal('rank')}")
    asgi_app = get_asgi_app(deployments[-1].target)
    return AppSpec(name=app_name, deployments=specs, docs_path=getattr(asgi_app, "docs_url", None))


def _replace(value: Any, swap: Callable[[Any], Any], seen: dict[int, Any], depth: int = 0) -> Any:
    """`value` with each Application inside it swapped. Only what holds one is copied."""
    if isinstance(value, Application):
        return swap(value)
    if isinstance(value, _LEAVES) or depth > _MAX_DEPTH or inspect.isroutine(value):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = value

    parts: dict[Any, Any]
    if isinstance(value, list | tuple | set | frozenset):
        parts = dict(enumerate(value))
    else:
        parts = value if isinstance(value, dict) else _attributes(value)
    swapped = {key: _replace(part, swap, seen, depth + 1) for key, part in parts.items()}
    if all(swapped[key] is part for key, part in parts.items()):
        return value

    if isinstance(value, list | tuple | set | frozenset):
        altered = getattr(value, "_make", type(value))(swapped.values())
    elif isinstance(value, dict):
        (altered := copy.copy(value)).update(swapped)
    else:
        altered = copy.copy(value)
        for name, part in swapped.items():
            object.__setattr__(altered, name, part)
    seen[id(value)] = altered
    return altered


def _attributes(value: object) -> dict[Any, Any]:
    slots = getattr(type(value), "__slots__", ())
    names = [name for name in slots if not name.startswith("__") and hasattr(value, name)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in names}}
