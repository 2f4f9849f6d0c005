"""`@serve.ingress`, which lets an ASGI app answer the HTTP requests of a deployment.

The decorator only marks the class. `replica/ingress.py` connects the app to the replica's instance.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from miniserve.app.markers import ASGI_APP, BUILD_ASGI_APP

C = TypeVar("C", bound=type)


class _Decorator(Protocol):
    """What `ingress(app)` returns. Called without a class, it makes an empty one."""

    @overload
    def __call__(self, cls: C, /) -> C: ...
    @overload
    def __call__(self) -> type[Any]: ...


def ingress(app: Callable[..., Any] | None = None) -> _Decorator:
    """Answer a deployment's HTTP requests and WebSockets with an ASGI app, such as FastAPI.

        @serve.deployment
        @serve.ingress(api)
        class Shop:
            @api.get("/prices/{name}")
            def price(self, name: str): ...

    `app` is the ASGI app, or a function without parameters that builds one in each replica.
    Without `app`, the method `__serve_build_asgi_app__` returns it, after the constructor has run.
    A FastAPI route that is declared on a method gets the replica's instance as `self`.
    `serve.deployment(serve.ingress(app)())` serves an app without a class of your own. Its
    `bind` accepts any arguments, so that the deployments which the app calls can be bound to it.

    Raises ValueError if the class has a `__call__` method, if there is no app and no method to
    build one, or if this decorator is put above `@serve.deployment`.
    """
    if app is not None and not callable(app):
        raise TypeError(f"serve.ingress takes an ASGI app, not {app!r}.")

    def decorate(cls: Any = None) -> Any:
        if cls is None:
            cls = _make_empty_class()
        if not inspect.isclass(cls):
            raise ValueError("@serve.ingress goes on a class, under @serve.deployment.")
        if any("__call__" in vars(base) for base in cls.__mro__):
            raise ValueError(
                f"{cls.__name__} has a __call__ method, but its ASGI app answers HTTP. Rename it."
            )
        if app is None and not hasattr(cls, BUILD_ASGI_APP):
            raise ValueError(
                f"serve.ingress() was given no app, and {cls.__name__} has no {BUILD_ASGI_APP} "
                "method. Pass an ASGI app, or define that method to return one."
            )
        if _is_importable(cls):
            # This is a call such as `ingress(app)(Shop)`. Pickle would refer to the class by name,
            # and a replica would import it without the mark. A subclass is pickled by value.
            cls = type(cls.__name__, (cls,), {"__module__": cls.__module__})
        setattr(cls, ASGI_APP, (app,))
        return cls

    return decorate


def _make_empty_class() -> type:
    def ignore_arguments(self: object, /, *args: Any, **kwargs: Any) -> None:
        pass

    return type("ASGIIngressDeployment", (), {"__init__": ignore_arguments})


def _is_importable(cls: type) -> bool:
    """True if the class's module holds it under its name, as it does after the class statement."""
    module = sys.modules.get(cls.__module__)
    return getattr(module, cls.__qualname__, None) is cls
