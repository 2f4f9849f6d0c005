"""A node's copy of all that the controller has told routers, in files in the node's folder.

The worker writes it (`worker/route_mirror.py`). A process reads it when the controller does not
answer, so a proxy can start, and a replica can use a handle for the first time, without the head.
They are files so that a handler can also read them while its event loop is blocked.
"""

import os
from typing import TypeVar

from miniserve.config.base import LENIENT
from miniserve.spec import digest
from miniserve.wire.messages import DeploymentKey, Directory, Prefixes, Route

Cached = Route | Prefixes | Directory
C = TypeVar("C", Route, Prefixes, Directory)


def route_name(key: DeploymentKey) -> str:
    return f"Route-{digest(key)}"


def name_of(message: Cached) -> str:
    """The name of the file that holds the message, which replaces any earlier one of that name."""
    if isinstance(message, Route):
        return route_name(message.key)
    return type(message).__name__


class RouteCache:
    """Each method returns None if the worker has no such message, or could not write it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def route(self, key: DeploymentKey) -> Route | None:
        return self._read(route_name(key), Route)

    def prefixes(self) -> Prefixes | None:
        return self._read(Prefixes.__name__, Prefixes)

    def directory(self) -> Directory | None:
        return self._read(Directory.__name__, Directory)

    def _read(self, name: str, kind: type[C]) -> C | None:
        try:
            with open(os.path.join(self._folder, name), "rb") as file:
                return kind.model_validate_json(file.read(), context=LENIENT)
        except OSError:
            return None


of_node: RouteCache | None = None
"""Set inside a replica."""
