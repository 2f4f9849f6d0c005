"""`@serve.deployment`."""

import inspect
from collections.abc import Callable
from typing import (
    Any,
    Protocol,
    Unpack,
    overload,
)

from typing_extensions import TypeVar

from miniserve._unsupported import ADVICE, refusal
from miniserve.app.deployment import Deployment, DeploymentOptions, S
from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


class _Decorator(Protocol):
    @overload
    def __call__(self, cls: type[S], /) -> Deployment[S]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: F, /) -> Deployment[F]: ...


@overload
def deployment(cls: type[S], /, **options: Unpack[DeploymentOptions]) -> Deployment[S]: ...  # type: ignore[overload-overlap]


@overload
def deployment(function: F, /, **options: Unpack[DeploymentOptions]) -> Deployment[F]: ...


@overload
def deployment(**options: Unpack[DeploymentOptions]) -> _Decorator: ...


def deployment(func_or_class: Any = None, /, **options: Any) -> Any:
    """Make a class or a function a deployment. Use it with or without options."""
    name = options.get("name") or getattr(func_or_class, "__name__", "")
    config = DeploymentConfig.parse(options, f"deployment {name}".strip())

    def decorate(target: Any) -> Deployment[Any]:
        if not (inspect.isclass(target) or inspect.isfunction(target)):
            raise TypeError(f"@serve.deployment goes on a class or a function, not on {target!r}.")
        for hook in ADVICE:
            if hook.startswith("record_") and hasattr(target, hook):
                raise ConfigError(refusal(hook))
        return Deployment(target, config)

    return decorate if func_or_class is None else decorate(func_or_class)
