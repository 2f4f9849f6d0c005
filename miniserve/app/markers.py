"""Attributes that `@serve.ingress` and `@serve.batch` set on a user's code, and their readers.

Stored pickles contain these attributes, so their names and their forms must not change.
"""

import inspect
from typing import Any

ASGI_APP = "_miniserve_asgi_app"
"""On an ingress class: its ASGI app, in a tuple so that a function does not become a method.

The tuple holds None if the class builds its app in its BUILD_ASGI_APP method.
"""

BUILD_ASGI_APP = "__serve_build_asgi_app__"
"""The method, named as in Ray Serve, that returns the ASGI app of an instance."""

BATCHING = "_batching"
"""On a batched function: its `Batching` object."""


def get_asgi_app(func_or_class: Any) -> Any:
    """Return what `@serve.ingress` was given for a class or its instance, or None."""
    (app,) = getattr(func_or_class, ASGI_APP, (None,))
    return app


def is_ingress(func_or_class: Any) -> bool:
    """True for a class that has or inherits `@serve.ingress`."""
    return hasattr(func_or_class, ASGI_APP)


def is_batched(function: Any) -> bool:
    """True if a function or a bound method is decorated with `@serve.batch`."""
    return hasattr(function, BATCHING)


def largest_batch_size(func_or_class: Any) -> int:
    """Return the largest `max_batch_size` of a function or of a class's methods, or 0."""
    # Static lookups run none of the user's descriptors. They also skip `__getattr__`, with which
    # a member such as a handle appears to have every attribute.
    members = [member for _, member in inspect.getmembers_static(func_or_class)]
    largest = 0
    for candidate in (func_or_class, *members):
        if inspect.getattr_static(candidate, BATCHING, False):
            largest = max(largest, candidate.max_batch_size)
    return largest
