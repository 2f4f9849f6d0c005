"""Preparing the ASGI app of a class under `@serve.ingress`."""

import inspect
import sys
from collections.abc import Callable, Generator
from typing import Any

from starlette.types import ASGIApp

from miniserve.app.annotations import signature
from miniserve.app.markers import ASGI_APP, BUILD_ASGI_APP, get_asgi_app, is_ingress

_AWAITABLE_HOOKS = ("__init__", "__del__")


async def asgi_app_of(instance: object) -> ASGIApp | None:
    """The instance's ASGI app, ready to serve, or None if its class is not an ingress."""
    if not is_ingress(type(instance)):
        return None
    app: ASGIApp = get_asgi_app(type(instance))
    if app is None:
        app = await _build(getattr(instance, BUILD_ASGI_APP))
    elif _is_factory(app):
        app = await _build(app)
    if "starlette.routing" in sys.modules:  # Other apps do not pay for the import or the search.
        from miniserve.replica import starlette_apps

        starlette_apps.prepare(app, instance)
    return app


def _is_factory(app: Callable[..., Any]) -> bool:
    """True if the callable needs no arguments. An ASGI app needs three, or takes `*args`."""
    try:
        declared = signature(app)
        declared.bind()
    except (TypeError, ValueError):  # ValueError: an extension's callable may have no signature.
        return False
    kinds = [parameter.kind for parameter in declared.parameters.values()]
    return inspect.Parameter.VAR_POSITIONAL not in kinds


async def _build(factory: Callable[..., Any]) -> ASGIApp:
    result = factory()
    if inspect.isawaitable(result):
        result = await result
    if not callable(result):
        name = getattr(factory, "__qualname__", repr(factory))
        raise TypeError(f"{name} returned {result!r}. It must return the ASGI app to serve.")
    app: ASGIApp = result
    return app


def allow_awaiting_super(cls: Any) -> None:
    """Let an async `__init__` or `__del__` await that of an ingress base class, even a plain one.

    In Ray Serve, `@serve.ingress` makes both methods async, so its users' subclasses await them.
    The base's method still runs when it is called, so a call without `await` works too.
    """
    if not inspect.isclass(cls):
        return
    for name in _AWAITABLE_HOOKS:
        if not inspect.iscoroutinefunction(getattr(cls, name, None)):
            continue
        for base in cls.__mro__[1:]:
            if ASGI_APP in vars(base) and not inspect.iscoroutinefunction(
                getattr(base, name, None)
            ):
                _make_awaitable(base, name, for_class=cls)


def _make_awaitable(base: Any, name: str, for_class: type) -> None:
    own_method = vars(base).get(name)

    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        if own_method is not None:
            result = own_method(self, *args, **kwargs)
        elif hasattr(super(base, self), name):
            result = getattr(super(base, self), name)(*args, **kwargs)
        # Python requires None from the `__init__` of any other object.
        if result is None and type(self) is for_class:
            return _Done()
        return result

    setattr(base, name, method)


class _Done:
    """Can be awaited, and unlike a coroutine gives no warning if it is not."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()
