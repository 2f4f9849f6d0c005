"""`@serve.deployment`. The `Deployment` class that it returns is in `app/deployment.py`."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, Unpack, overload

from miniserve._unsupported import ADVICE, refusal
from miniserve.app.deployment import Deployment, DeploymentOptions, refuse_none_as_limit
from miniserve.config import DeploymentConfig
from miniserve.exceptions import ConfigError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Methods that Ray Serve would call. Ignoring one silently would hide that it has no effect.
_UNSUPPORTED_HOOKS = [name for name in ADVICE if name.startswith("record_")]


class _Decorator(Protocol):
    """What `deployment(...)` returns when it is given only options."""

    @overload
    def __call__(self, cls: type[T], /) -> Deployment[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: F, /) -> Deployment[F]: ...


@overload
def deployment(cls: type[T], /, **options: Unpack[DeploymentOptions]) -> Deployment[T]: ...  # type: ignore[overload-overlap]
@overload
def deployment(function: F, /, **options: Unpack[DeploymentOptions]) -> Deployment[F]: ...
@overload
def deployment(**options: Unpack[DeploymentOptions]) -> _Decorator: ...
def deployment(func_or_class: Any = None, /, **options: Any) -> Any:
    """Turn a class or a function into a `Deployment`. Use it with or without options.

        @serve.deployment(num_replicas=2)
        class Model:
            def __call__(self, request): ...

        serve.run(Model.bind())

    Each replica makes one instance of the class. An `async def` runs on the replica's event loop,
    and a plain `def` runs in a thread. The options are the fields of `config.DeploymentConfig`.

    Raises TypeError for an unknown option, and ConfigError for an invalid value.
    """
    name = options.get("name") or getattr(func_or_class, "__name__", "")
    subject = f"deployment {name}".strip()
    refuse_none_as_limit(options, subject)
    config = DeploymentConfig.parse(options, subject)

    def decorate(func_or_class: Any) -> Deployment[Any]:
        if not (inspect.isclass(func_or_class) or inspect.isfunction(func_or_class)):
            raise TypeError(
                f"@serve.deployment goes on a class or a function, not on {func_or_class!r}."
            )
        for hook in _UNSUPPORTED_HOOKS:
            if hasattr(func_or_class, hook):
                raise ConfigError(refusal(hook))
        return Deployment(func_or_class, config)

    if func_or_class is None:
        return decorate
    return decorate(func_or_class)
